"""Reads checkpoints, quantized or not, into transformers models."""
