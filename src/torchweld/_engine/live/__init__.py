"""The engine on a model that its owner keeps: `LLM(model)` and `optimize`."""
