"""Checkpoint formats: files, quantization configs and tensors."""
