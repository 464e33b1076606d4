"""The `torch.compile` hook."""

from torchweld._compiler.backend.entry import backend

__all__ = ["backend"]
