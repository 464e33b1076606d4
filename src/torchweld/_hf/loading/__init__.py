"""Builds a transformers model and fills it from a checkpoint."""
