"""Finds quantizations."""

from collections.abc import Iterator

from torch.fx import Node

from torchweld._graph import facts, walk
from torchweld._recognize.records import Consumed, Declined, own_row_op
from torchweld._specs import FP8, Producer


def own_op(node: Node) -> Iterator[Consumed]:
    match own_row_op(node):
        case (op, outputs) if type(op.producer) is Producer and op.epilogue and not op.store_value:
            yield Consumed(op.epilogue, node, op.producer.x, outputs)


def plain_pytorch(node: Node) -> tuple[Consumed, ...]:
    if walk.is_cast(node) and facts.dtype(node) == FP8:
        raise Declined("a quantizer in plain PyTorch is not recognised; those in torchweld.ops are")
    return ()
