"""Splits a transformers model among ranks."""
