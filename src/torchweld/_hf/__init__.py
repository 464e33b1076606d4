"""All that adapts transformers' models."""
