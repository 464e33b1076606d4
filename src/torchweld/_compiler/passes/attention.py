"""Chooses what becomes of each attention: whether it takes a quantization, and whether PyTorch's gives way to ours."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from torchweld._compiler.graph import facts
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.placement import Group, is_read_elsewhere, late_operands
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Attended, Consumed, Declined, Expected, check_enabled
from torchweld._ir.gpus import Needs
from torchweld._ir.specs import GROUP_SIZES, Attention, AttentionOp, Quantize, fits_in_a_head


@dataclass(frozen=True)
class AttentionFusion:
    """The op goes where the old attention is."""

    op: AttentionOp[Node]
    producer: Attended
    consumers: list[Consumed]
    recomputed: list[Node]


class Reader(NamedTuple):
    group: Group
    path: list[Node]  # from the attention's output to the group's value


def decide(producer: Attended, reader: Reader | None, disabled: frozenset[str], notes: Notes) -> AttentionFusion | None:
    fusion = None
    with notes.attempt("attention_quant", producer.root):
        _check_allowed(producer, "attention_quant", disabled, notes)
        joined = _with_quantization(producer, reader, notes.position)
        description = wording.describe(joined.op, len(joined.consumers))
        notes.fuse("attention_quant", producer.root, description, Needs.of(joined.op.epilogue))
        fusion = joined
        if producer.spec.paging and joined.op.epilogue:  # one op serves all steps, but those with prefill fuse less
            _check_several_queries(joined.op.epilogue, producer.spec)
    if producer.is_pytorchs:
        with notes.attempt("attention", producer.root):
            _check_allowed(producer, "attention", disabled, notes)
            replaced = fusion or _alone(producer)
            notes.fuse("attention", producer.root, wording.describe_replacement(producer))
            fusion = replaced
    return fusion


def _check_allowed(producer: Attended, name: str, disabled: frozenset[str], notes: Notes) -> None:
    check_enabled(name, disabled)
    if producer.is_pytorchs:
        check_enabled("attention", disabled)
        if notes.gpu_of(producer.root) and facts.dtype(producer.spec.queries) == torch.float32:
            raise Declined("on a GPU, PyTorch's attention is replaced only in 16 bits", "run in bf16 or fp16")


def _with_quantization(producer: Attended, reader: Reader | None, position: dict[Node, int]) -> AttentionFusion:
    if reader is None:
        raise Expected("no quantization reads its output, token by token")
    group, path = reader
    assert isinstance(group.spec, Quantize)
    quant = _over_whole_tokens(group.spec, group.value, producer.spec)
    _check_scheme(quant, producer.spec)
    store_value = len(producer.outputs) > 1 or is_read_elsewhere(group, path)
    recomputed = late_operands([quant], position[producer.root], position, producer.root)
    return AttentionFusion(AttentionOp(producer.spec, quant, store_value), producer, group.consumers, recomputed)


def _alone(producer: Attended) -> AttentionFusion:
    """For PyTorch's attention, where ours pays with no quantization."""
    mask = producer.spec.mask
    if not (producer.drops_repeat or (mask is not None and facts.dtype(mask) == torch.bool)):
        raise Expected("it repeats no keys, has no boolean mask and takes no quantization, so PyTorch's is as fast")
    return AttentionFusion(AttentionOp(producer.spec), producer, [], [])


def _over_whole_tokens(quant: Quantize[Node], value: Node, spec: Attention[Node]) -> Quantize[Node]:
    """The same quantization, for rows that hold all heads of a token. `value` may be cut into other rows."""
    _, heads, _, head_size = facts.shape(spec.queries)
    if quant.granularity in ("static", "tensor") or facts.equal(facts.width(value), heads * head_size):
        return quant
    size = quant.group_size or facts.fixed(facts.width(value))
    widths = (facts.width(value), heads * head_size)
    if size not in GROUP_SIZES or quant.column_alignment or not all(facts.equal(each % size, 0) for each in widths):
        raise Declined("a scale covers neither a token's heads nor a group of 32, 64 or 128 of their values")
    return dataclasses.replace(quant, granularity="group", group_size=size)


def _check_scheme(quant: Quantize[Node], spec: Attention[Node]) -> None:
    """Decode ends in a merge that sees a token's whole row. Prefill holds one head at a time."""
    if quant.granularity == "tensor":
        raise Expected("a dynamic scale for the whole tensor needs every token's attention first", "use a static scale")
    if not facts.equal(facts.shape(spec.queries)[2], 1):
        _check_several_queries(quant, spec)


def _check_several_queries(quant: Quantize[Node], spec: Attention[Node]) -> None:
    if not fits_in_a_head(quant, facts.fixed(facts.width(spec.queries)) or 0):
        # With pages, decode gains from the fusion that prefill then lacks.
        kind = Declined if spec.paging else Expected
        raise kind("with several queries, only static scales and groups within a head fuse", "use a static scale")
