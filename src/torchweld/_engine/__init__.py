"""`LLM`: requests, batches, sampling and workers."""
