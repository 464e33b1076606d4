"""Matmuls of an input that is not quantized, with weights of any format."""
