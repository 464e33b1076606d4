"""Names and descriptions of fusions, for remarks."""

import torch
from torch.fx import Node

from torchweld import _compat
from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.recognize.records import Attended
from torchweld._ir.specs import (
    FP8,
    FP8_FNUZ,
    Activation,
    AttentionOp,
    Epilogue,
    ExpertsOp,
    Linear,
    LinearOp,
    Matmul,
    MatmulOp,
    Norm,
    Pad,
    Producer,
    Quantize,
    RopeOp,
    RouterOp,
    RowOp,
)
from torchweld._ops.attention import ATTENTION

_FORMATS = {FP8: "FP8", FP8_FNUZ: "FP8 (fnuz)", torch.int8: "INT8"}
_ACTIVATIONS = {"silu": "SiLU", "gelu": "GELU", "gelu_tanh": "tanh GELU", "relu2": "squared ReLU"}


def fusion_name(producer: Producer[Node], epilogue: Epilogue | None) -> str:
    return f"{producer.fusion_name}_{(epilogue or Quantize).op_name}"


def describe(op: RowOp[Node] | AttentionOp[Node], readers: int) -> str:
    parts = []
    if isinstance(op, AttentionOp):
        parts.append("attention")
    elif op.add is not None:
        parts.append("add" if op.add.branch_scale == 1 else "scaled add")
    if isinstance(op.producer, Activation):
        parts.append(_activation(op.producer.function, op.producer.up is not None))
    elif isinstance(op, RowOp) and type(op.producer) is not Producer:
        parts.append("modulated " * bool(op.producer.modulations) + type(op.producer).__name__)
    if isinstance(op.epilogue, Quantize):
        parts.append(_quantization(op.epilogue))
    elif isinstance(op.epilogue, Pad):
        parts.append(f"pad by {op.epilogue.count}")
    elif op.epilogue is not None:
        parts.append(op.epilogue.op_name)
    return " + ".join(parts) + (f", once for {readers} readers" if readers > 1 else "")


def _activation(function: str, is_gated: bool) -> str:
    return "gated " * is_gated + _ACTIVATIONS.get(function, function)


def _quantization(quant: Quantize[Node]) -> str:
    scales = {"static": "static", "group": f"group-{quant.group_size}"}.get(quant.granularity)
    return f"{scales or 'per-' + quant.granularity} {_FORMATS[quant.code_dtype]}"


def describe_matmul(spec: Matmul[Node]) -> str:
    scales = " with block scales" if spec.block else " into int32" if spec.scale is None else ""
    return f"{_FORMATS[facts.dtype(spec.codes)]} matmul{scales}"


def describe_linear(spec: Linear[Node]) -> str:
    if spec.format is None:
        return "16-bit matmul"
    return f"weight-only {spec.format.upper()} matmul" + f" with groups of {spec.group_size}" * bool(spec.group_size)


def describe_experts(op: ExpertsOp[Node]) -> str:
    spec, dtype = op.producer, facts.dtype(op.producer.x)
    format = f"weight-only {spec.format.upper()}" if spec.format else _FORMATS.get(dtype, f"{8 * dtype.itemsize}-bit")
    more = ", gate and up in one launch" * (len(spec.weights) > 1) + " + weighted sum" * (op.factors is not None)
    return f"{format} matmul of the chosen experts{more}"


def describe_gating(op: ExpertsOp[Node]) -> str:
    assert op.activation is not None
    activation = _activation(op.activation.function, len(op.producer.weights) > 1)
    return " + ".join(["experts", activation, *([_quantization(op.epilogue)] if op.epilogue else [])])


def describe_router(op: RouterOp[Node]) -> str:
    groups = op.groups and op.groups.kept < op.groups.count and f"{op.groups.kept} of {op.groups.count} groups"
    normalize = "renormalizing" if op.normalize == "sum" else op.normalize
    parts = [op.function, op.bias and "bias", groups, f"top {op.choices}", normalize]
    return " + ".join(each for each in parts if isinstance(each, str))


def describe_matmul_act(op: MatmulOp[Node] | LinearOp[Node]) -> str:
    assert op.activation is not None
    epilogue = [_quantization(op.epilogue)] if isinstance(op, MatmulOp) and op.epilogue else []
    return " + ".join(["matmul", _activation(op.activation.function, len(op.producer.weights) > 1), *epilogue])


def describe_rope(op: RopeOp[Node]) -> str:
    norm = ["RMSNorm of each head"] if isinstance(op.keys, Norm) else []
    return " + ".join([*norm, "RoPE", *([_quantization(op.key_quant)] if op.key_quant else []), "cache write"])


def describe_replacement(attention: Attended) -> str:
    return "scaled_dot_product_attention" + (", with no copy of grouped keys and values" * attention.drops_repeat)


def origin(node: Node) -> str:
    while walk.is_view(node) or walk.is_cast(node) or walk.is_call(node, walk.aten.clone.default):
        node = walk.operand(node)
    if node.op != "call_function":
        return "outside the graph"
    if walk.is_call(node, *_compat.ATTENTIONS) or calls.family_of(node) is ATTENTION:
        return "attention"
    return op_name(node)


def op_name(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", node.target))
