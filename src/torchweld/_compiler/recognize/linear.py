"""Finds products of an input that is not quantized: torchweld's `linear`, and PyTorch's own 16-bit linear layers."""

import torch
from torch.fx import Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, Expected, Product
from torchweld._ir.specs import ACTIVATION_DTYPES, Linear, Weight
from torchweld._ops import linear_family
from torchweld._ops.linear_family import LINEAR

_TIMED_DTYPES = (torch.float16, torch.bfloat16)


def find(node: Node, notes: Notes, even_if_slower: bool = False) -> Product | None:
    if call := calls.read(node, LINEAR):
        picks, is_single = walk.results(node, 0), len(call.op.producer.weights) == 1 and call.op.activation is None
        return Product(call.op.producer, node, picks[0]) if is_single and len(picks) == 1 else None
    if not walk.is_call(node, aten.mm.default, aten.addmm.default):
        return None
    if even_if_slower:
        return _unquantized(node, ACTIVATION_DTYPES)
    found = _unquantized(node, _TIMED_DTYPES) if (gpu := notes.gpu_of(node)) and gpu.is_measured else None
    if found is None:
        return None
    # A count that varies goes by its example: with many rows, our op would only add to the host's time.
    tokens, most = facts.example(facts.shape(node)[0]) or 0, linear_family.most_tokens(None, facts.dtype(node))
    if tokens > most:
        raise Expected(f"it has {tokens} rows, and PyTorch's matmul takes over from {most + 1}")
    return found


def _unquantized(node: Node, dtypes: tuple[torch.dtype, ...]) -> Product | None:
    named = walk.arguments(node)
    x, bias = (named["mat1"], named["self"]) if "mat1" in named else (named["self"], None)
    transposed = named["mat2"]
    is_linear = walk.is_call(transposed, aten.permute.default) and list(walk.operand(transposed, 1)) == [1, 0]
    if not is_linear or facts.dtype(node) not in dtypes:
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
    return Product(Linear(x, [Weight(weight, bias=bias)]), node, node)
