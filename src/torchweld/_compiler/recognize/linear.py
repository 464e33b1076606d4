"""Finds products of an input that is not quantized: torchweld's `linear`, and PyTorch's own 16-bit linear layers."""

import torch
from torch.fx import Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, Expected, Product
from torchweld._ir.specs import Linear, Weight
from torchweld._ops import linear_family
from torchweld._ops.linear_family import LINEAR


def find(node: Node, notes: Notes) -> Product | None:
    if call := calls.read(node, LINEAR):
        picks, is_single = walk.results(node, 0), len(call.op.producer.weights) == 1 and call.op.activation is None
        return Product(call.op.producer, node, picks[0]) if is_single and len(picks) == 1 else None
    if walk.is_call(node, aten.mm.default, aten.addmm.default) and (gpu := notes.gpu_of(node)) and gpu.is_measured:
        return _unquantized(node)
    return None


def _unquantized(node: Node) -> Product | None:
    named = walk.arguments(node)
    x, bias = (named["mat1"], named["self"]) if "mat1" in named else (named["self"], None)
    transposed = named["mat2"]
    is_linear = walk.is_call(transposed, aten.permute.default) and list(walk.operand(transposed, 1)) == [1, 0]
    if not is_linear or facts.dtype(node) not in (torch.float16, torch.bfloat16):
        return None
    weight = walk.operand(transposed)
    channels, depth = map(facts.fixed, facts.shape(weight))
    if not (channels and depth):
        raise Declined("the weight's shape is not fixed, or is empty", "fix its shape with torch._dynamo.mark_static")
    if not facts.is_dense(weight):
        raise Declined("the weight is not a dense matrix", "store it as [out features, in features]")
    if bias is not None and not (
        facts.same_sizes(facts.shape(bias), [channels]) and named["alpha"] == named["beta"] == 1
    ):
        raise Declined("its bias is not a vector, or it scales a term")
    # A count that varies goes by its example: with many rows, our op would only add to the host's time.
    if (tokens := facts.example(facts.shape(x)[0]) or 0) > (most := linear_family.most_tokens(None, facts.dtype(x))):
        raise Expected(f"it has {tokens} rows, and PyTorch's matmul takes over from {most + 1}")
    return Product(Linear(x, [Weight(weight, bias=bias)]), node, node)
