"""Quantized layers in place of the stacked experts of transformers."""
