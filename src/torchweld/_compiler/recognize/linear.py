"""Finds products of an input that is not quantized: torchweld's `linear`, and PyTorch's own 16-bit linear layers."""

import torch
from torch.fx import Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize.matmul import fixed_shape
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, Expected, Product
from torchweld._ir.specs import ACTIVATION_DTYPES, Linear, Weight
from torchweld._ops import linear_family
from torchweld._ops.linear_family import LINEAR
from torchweld._ops.router import ROUTER

_TIMED_DTYPES = (torch.float16, torch.bfloat16)


def find(node: Node, notes: Notes, even_if_slower: bool = False) -> Product | None:
    if call := calls.read(node, LINEAR):
        picks, is_single = walk.results(node, 0), len(call.op.producer.weights) == 1 and call.op.activation is None
        return Product(call.op.producer, node, picks[0]) if is_single and len(picks) == 1 else None
    if not walk.is_call(node, aten.mm.default, aten.addmm.default):
        return None
    if not (even_if_slower or ((gpu := notes.gpu_of(node)) and gpu.is_measured)):
        return None
    is_routers = all(calls.family_of(each) is ROUTER for each in walk.readers(node))
    found = _unquantized(node, ACTIVATION_DTYPES if even_if_slower else _TIMED_DTYPES, may_narrow=is_routers)
    if found is None or even_if_slower or found.spec.in_fp32:
        return found
    # A count that varies goes by its example: with many rows, our op would only add to the host's time.
    tokens, most = facts.example(facts.shape(node)[0]) or 0, linear_family.most_tokens(None, facts.dtype(node))
    if tokens > most:
        raise Expected(f"it has {tokens} rows, and PyTorch's matmul takes over from {most + 1}")
    return found


def _unquantized(node: Node, dtypes: tuple[torch.dtype, ...], may_narrow: bool) -> Product | None:
    """With `may_narrow`, operands that were widened to fp32 are read in 16 bits. Their products stay exact."""
    named = walk.arguments(node)
    x, bias = (named["mat1"], named["self"]) if "mat1" in named else (named["self"], None)
    transposed = named["mat2"]
    is_linear = walk.is_call(transposed, aten.permute.default) and list(walk.operand(transposed, 1)) == [1, 0]
    if not is_linear:
        return None
    weight = walk.operand(transposed)
    if in_fp32 := may_narrow and bias is None and _is_widened(node, x, weight):
        x, weight = map(walk.before_widening, (x, weight))
    elif facts.dtype(node) not in dtypes:
        return None
    channels, _ = fixed_shape(weight)
    if not facts.is_dense(weight):
        raise Declined("the weight is not a dense matrix", "store it as [out features, in features]")
    if bias is not None and not (
        facts.same_sizes(facts.shape(bias), [channels]) and named["alpha"] == named["beta"] == 1
    ):
        raise Declined("its bias is not a vector, or it scales a term")
    return Product(Linear(x, [Weight(weight, bias=bias)], in_fp32=in_fp32), node, node)


def _is_widened(product: Node, *operands: Node) -> bool:
    """Whether `product` is in fp32 only because its operands, of one 16-bit dtype, were cast to that."""
    dtypes = {facts.dtype(walk.before_widening(each)) for each in operands}
    return facts.dtype(product) == torch.float32 and len(dtypes) == 1 and dtypes.issubset(_TIMED_DTYPES)
