"""The ops under `torch.ops.torchweld`: schemas, shape rules and the choice of implementation."""
