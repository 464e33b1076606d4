"""Matmuls of 8-bit codes, with one or several weights."""
