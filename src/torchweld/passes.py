"""The graph passes that the backend runs, in this order. Each takes a functional ATen `torch.fx.Graph`."""

from torchweld._compiler.passes.cleanup import CleanupPass
from torchweld._compiler.passes.fusion import FusionPass
from torchweld._compiler.passes.noop import NoOpEliminationPass

__all__ = ["CleanupPass", "FusionPass", "NoOpEliminationPass"]
