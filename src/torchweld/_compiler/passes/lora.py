"""Joins the LoRA updates of one input, such as those of q, k and v."""

from torch.fx import Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.passes.launches import LaunchPass
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Product
from torchweld._ir.specs import Lora, LoraOp
from torchweld._ops.lora import LORA


class LoraPass(LaunchPass):
    """It comes after the passes that join the base layers' products, which an update must wait for."""

    _op, _per_weight, _most_weights = LoraOp, ("adapters",), 3  # an op has no room for the tensors of more

    @staticmethod
    def _find(node: Node, notes: Notes) -> Product | None:
        if (call := calls.read(node, LORA)) and [len(each) for each in call.results.values()] == [1]:
            return Product(call.op.producer, node, walk.results(node, 0)[0])
        return None

    @staticmethod
    def _input_of(spec: Lora[Node]) -> object:
        (adapter,) = spec.adapters
        kinds = facts.dtype(spec.x), facts.dtype(adapter.base), facts.dtype(adapter.down)
        return walk.lineage(spec.x)[0], kinds, str(facts.shape(adapter.down)[0])
