"""Chooses what becomes of each attention: whether it takes a quantization, and whether PyTorch's gives way to ours."""

import dataclasses
from dataclasses import dataclass

import torch
from torch.fx import Node

from torchweld._graph import facts
from torchweld._passes.placement import Group, is_read_elsewhere, late_operands
from torchweld._recognize.records import Attended, Consumed, Declined
from torchweld._specs import GROUP_SIZES, Attention, AttentionOp, Quantize, fits_in_a_head


@dataclass(frozen=True)
class AttentionFusion:
    """The op goes where the old attention is."""

    op: AttentionOp[Node]
    producer: Attended
    consumers: list[Consumed]
    recomputed: list[Node]


def with_quantization(producer: Attended, group: Group, path: list[Node], position: dict[Node, int]) -> AttentionFusion:
    """`path` leads from the attention's output to the group's value."""
    assert isinstance(group.spec, Quantize)
    _check_speed(producer)
    quant = _over_whole_tokens(group.spec, group.value, producer.spec)
    _check_scheme(quant, producer.spec)
    store_value = len(producer.outputs) > 1 or is_read_elsewhere(group, path)
    recomputed = late_operands([quant], position[producer.root], position, producer.root)
    return AttentionFusion(AttentionOp(producer.spec, quant, store_value), producer, group.consumers, recomputed)


def alone(producer: Attended) -> AttentionFusion:
    """For PyTorch's attention, where ours pays with no quantization."""
    _check_speed(producer)
    mask = producer.spec.mask
    if not (producer.drops_repeat or (mask is not None and facts.dtype(mask) == torch.bool)):
        raise Declined("it repeats no keys, has no boolean mask and takes no quantization, so PyTorch's is as fast")
    return AttentionFusion(AttentionOp(producer.spec), producer, [], [])


def _is_decode(spec: Attention[Node]) -> bool:
    return facts.equal(facts.shape(spec.queries)[2], 1)


def _check_speed(producer: Attended) -> None:
    queries = producer.spec.queries
    if producer.is_pytorchs and facts.device(queries).type != "cpu" and facts.dtype(queries) == torch.float32:
        raise Declined("on a GPU, PyTorch's attention is replaced only in 16 bits")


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
        raise Declined("a dynamic scale for the whole tensor needs every token's attention first")
    if not (_is_decode(spec) or fits_in_a_head(quant, facts.fixed(facts.width(spec.queries)) or 0)):
        raise Declined(
            "with several queries, attention takes only static scales, or groups within a head of 2^n values"
        )
