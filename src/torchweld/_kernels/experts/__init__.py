"""Matmuls of each row with the experts that it chose."""
