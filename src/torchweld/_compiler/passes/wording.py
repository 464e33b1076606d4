"""Names and descriptions of fusions, for remarks."""

import functools
from typing import Any

import torch
from torch.fx import Node

from torchweld import _compat
from torchweld._compat.compiler import unset_fake_temporarily
from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.recognize.records import Attended
from torchweld._ir import formulas, specs
from torchweld._ir.specs import Activation, AttentionOp, Epilogue, ExpertsOp, Producer, Quantize, RouterOp, RowOp
from torchweld._ops.attention import ATTENTION
from torchweld._reference.formulas import evaluate

_FORMATS = {specs.FP8: "FP8", specs.FP8_FNUZ: "FP8 (fnuz)", torch.int8: "INT8"}
_ACTIVATIONS = {"silu": "SiLU", "gelu": "GELU", "gelu_tanh": "tanh GELU", "relu2": "squared ReLU"}


def fusion_name(producer: Producer[Node], epilogue: Epilogue | None) -> str:
    return f"{producer.fusion_name}_{(epilogue or Quantize).op_name}"


def describe(op: RowOp[Node] | AttentionOp[Node], readers: int) -> str:
    parts = []
    if isinstance(op, AttentionOp):
        parts.append("attention")
    elif op.add is not None:
        parts.append("gated add" if op.add.gate else "add" if op.add.branch_scale == 1 else "scaled add")
    if isinstance(op.producer, Activation):
        parts.append(_activation(op.producer.function, op.producer.up is not None))
        parts += ["concatenation"] * (op.producer.lead is not None)
    elif isinstance(op, RowOp) and type(op.producer) is not Producer:
        parts.append("modulated " * bool(op.producer.modulations) + type(op.producer).__name__)
    if isinstance(op.epilogue, Quantize):
        parts.append(_quantization(op.epilogue))
    elif isinstance(op.epilogue, specs.Pad):
        parts.append(f"pad by {op.epilogue.count}")
    elif op.epilogue is not None:
        parts.append(op.epilogue.op_name)
    return " + ".join(parts) + (f", once for {readers} readers" if readers > 1 else "")


@functools.lru_cache(maxsize=256)
def _activation(formula: str, has_up: bool) -> str:
    """By a few of its values, since a well-known function has many spellings."""
    with unset_fake_temporarily():
        x, up = torch.tensor([[-2.0, -1.0, 0.5, 3.0], [2.0 if has_up else 1.0] * 4], device="cpu")
        values = evaluate(formula, x, up) / (up if formulas.reads_up(formula) else 1)
        known = [text for name, text in _ACTIVATIONS.items() if torch.allclose(values, evaluate(name, x), 0.01, 0.004)]
    ops = list(dict.fromkeys(op for op, _ in formulas.parse(formula) if op not in formulas.ROUNDINGS))
    return "gated " * has_up + known[-("tanh" in ops)] if known else f"chain of {', '.join(ops)}"


def _quantization(quant: Quantize[Node]) -> str:
    scales = {"static": "static", "group": f"group-{quant.group_size}"}.get(quant.granularity)
    return f"{scales or 'per-' + quant.granularity} {_FORMATS[quant.code_dtype]}"


def describe_matmul(spec: specs.Matmul[Node] | specs.Linear[Node] | specs.Lora[Node]) -> str:
    if isinstance(spec, specs.Lora):
        return "LoRA's two matmuls + scale + add"
    if isinstance(spec, specs.Matmul):
        scales = " with block scales" if spec.block else " into int32" if spec.scale is None else ""
        return f"{_FORMATS[facts.dtype(spec.codes)]} matmul{scales}"
    if spec.format is None:
        return "16-bit matmul"
    return f"weight-only {spec.format.upper()} matmul" + f" with groups of {spec.group_size}" * bool(spec.group_size)


def describe_experts(op: ExpertsOp[Node]) -> str:
    spec, dtype = op.producer, facts.dtype(op.producer.x)
    format = f"weight-only {spec.format.upper()}" if spec.format else _FORMATS.get(dtype, f"{8 * dtype.itemsize}-bit")
    more = ", gate and up in one launch" * (len(spec.weights) > 1) + " + weighted sum" * (op.factors is not None)
    return f"{format} matmul of the chosen experts{more}"


def describe_activated(name: str, op: Any, products: int) -> str:
    """For a matmul of any kind that has taken in the activation of its `products`."""
    epilogue = [_quantization(op.epilogue)] if getattr(op, "epilogue", None) else []
    return " + ".join([name, _activation(op.activation.function, products > 1), *epilogue])


def describe_router(op: RouterOp[Node]) -> str:
    groups = op.groups and op.groups.kept < op.groups.count and f"{op.groups.kept} of {op.groups.count} groups"
    normalize = "renormalizing" if op.normalize == "sum" else op.normalize
    parts = [op.function, op.bias and "bias", groups, f"top {op.choices}", normalize]
    return " + ".join(each for each in parts if isinstance(each, str))


def describe_rope(rows: Producer[Node], quant: Quantize[Node] | None, has_cache: bool) -> str:
    norm = ["RMSNorm of each head"] if isinstance(rows, specs.Norm) else []
    return " + ".join([*norm, "RoPE", *([_quantization(quant)] if quant else []), *["cache write"] * has_cache])


def describe_replacement(attention: Attended) -> str:
    return "scaled_dot_product_attention" + (", with no copy of grouped keys and values" * attention.drops_repeat)


def origin(node: Node) -> str:
    if node.op != "call_function":
        return "outside the graph"
    if walk.is_call(node, *_compat.ATTENTIONS) or calls.family_of(node) is ATTENTION:
        return "attention"
    return op_name(node)


def op_name(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", node.target))
