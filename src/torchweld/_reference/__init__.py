"""What each spec means, in plain PyTorch: the CPU path, and the oracle that kernels are tested against."""

from torch import Tensor

from torchweld._ir.specs import RowOp
from torchweld._reference import epilogues, producers


def run(op: RowOp[Tensor]) -> dict[str, Tensor]:
    """Every output that `op` could have, by name."""
    outputs = {}
    v = op.producer.x.float()
    if op.add is not None:
        v, outputs["residual"] = producers.add(op.producer.x, op.add)
    outputs["value"] = producers.BY_KIND[type(op.producer)](v, op.producer)
    if op.epilogue is not None:
        outputs.update(epilogues.BY_KIND[type(op.epilogue)](outputs["value"], op.epilogue))
    return outputs
