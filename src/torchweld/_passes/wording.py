"""Names and descriptions of fusions, for remarks."""

import torch
from torch.fx import Node

from torchweld._graph import walk
from torchweld._recognize.records import Attended
from torchweld._specs import FP8, FP8_FNUZ, Activation, AttentionOp, Norm, Pad, Producer, Quantize, RowOp

_FORMATS = {FP8: "FP8", FP8_FNUZ: "FP8 (fnuz)", torch.int8: "INT8"}
_ACTIVATIONS = {"silu": "SiLU", "gelu": "GELU", "gelu_tanh": "tanh GELU", "relu2": "squared ReLU"}


def fusion_name(producer: Producer[Node], epilogue: Quantize[Node] | Pad | None) -> str:
    return ("norm" if isinstance(producer, Norm) else "act") + ("_pad" if isinstance(epilogue, Pad) else "_quant")


def describe(op: RowOp[Node] | AttentionOp[Node], readers: int) -> str:
    parts = []
    if isinstance(op, AttentionOp):
        parts.append("attention")
    elif op.add is not None:
        parts.append("add" if op.add.branch_scale == 1 else "scaled add")
    if isinstance(op.producer, Norm):
        parts.append(type(op.producer).__name__)
    if isinstance(op.producer, Activation):
        parts.append(("" if op.producer.up is None else "gated ") + _ACTIVATIONS[op.producer.function])
    if isinstance(quant := op.epilogue, Quantize):
        scales = {"static": "static", "group": f"group-{quant.group_size}"}.get(quant.granularity)
        parts.append(f"{scales or 'per-' + quant.granularity} {_FORMATS[quant.code_dtype]}")
    if isinstance(op.epilogue, Pad):
        parts.append(f"pad by {op.epilogue.count}")
    return " + ".join(parts) + (f", once for {readers} readers" if readers > 1 else "")


def describe_replacement(attention: Attended) -> str:
    return "scaled_dot_product_attention" + (", with no copy of grouped keys and values" * attention.drops_repeat)


def origin(node: Node) -> str:
    while walk.is_view(node) or walk.is_cast(node) or walk.is_call(node, walk.aten.clone.default):
        node = walk.operand(node)
    if node.op != "call_function":
        return "outside the graph"
    return "attention" if "attention" in str(node.target) else str(getattr(node.target, "overloadpacket", node.target))
