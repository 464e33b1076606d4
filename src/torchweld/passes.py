"""The graph passes that the backend runs, in this order. Each takes a functional ATen `torch.fx.Graph`."""

from torchweld._passes.cleanup import CleanupPass
from torchweld._passes.fusion import FusionPass
from torchweld._passes.noop import NoOpEliminationPass

__all__ = ["CleanupPass", "FusionPass", "NoOpEliminationPass"]
