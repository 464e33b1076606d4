"""The `torch.compile` hook."""

from torchweld._backend.entry import backend

__all__ = ["backend"]
