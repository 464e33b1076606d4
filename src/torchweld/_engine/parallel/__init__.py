"""Tensor parallelism for `LLM`: the ranks, the part of a model that each holds, and processes to run them."""
