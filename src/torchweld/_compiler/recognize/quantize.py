"""Finds quantizations: torchweld's own op, or plain PyTorch that ends in a cast to 8 bits."""

import functools
import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from torchweld._compat.compiler import unset_fake_temporarily
from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import chains, idioms, scales
from torchweld._compiler.recognize.records import Consumed, Declined
from torchweld._ir.specs import CODE_RANGES, FP8, FP8_FNUZ, Producer, Quantize
from torchweld._ir.steps import OPERAND, Program, Step
from torchweld._ops.rows import ROWS
from torchweld._reference.steps import follow

_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
# Up to these, a value still rounds to a code of the format.
_ROUNDS_INTO_RANGE = {FP8: (-463.0, 463.0), FP8_FNUZ: (-247.0, 247.0), torch.int8: (-128.0, 127.0)}


def own_op(node: Node) -> Iterator[Consumed]:
    match calls.read(node, ROWS):
        case (op, outputs) if type(op.producer) is Producer and op.epilogue and not op.store_value:
            yield Consumed(op.epilogue, node, op.producer.x, outputs, frozenset({node}), frozenset({node}))


def plain_pytorch(node: Node, in_any_layout: bool = False) -> Iterator[Consumed]:
    if not (walk.is_cast(node) and facts.dtype(node) in CODE_RANGES and idioms.is_float(walk.operand(node))):
        return
    if idioms.constant(node) is not None:
        return
    after = chains.trace(walk.operand(node), stop=_is_tensor_scaling)
    scale, steps, nodes = _by_tensor(after) or _by_constant(after)
    spec = Quantize(facts.dtype(node), code_steps=Program(steps), **scale.fields)
    _check_range(spec.code_dtype, spec.code_steps, spec.factor_steps if _follows_the_maximum(spec) else None)
    if not (in_any_layout or facts.is_dense(node)):
        raise Declined("the codes are not laid out row by row", "call .contiguous() before the producer")
    members = frozenset({node, *nodes, *scale.members} - set(walk.lineage(scale.input, walk.keeps_order)))
    outputs = {"codes": [node], "scales": scale.stored}
    yield Consumed(spec, node, scale.input, outputs, members, frozenset({node, *scale.covered}))


def _is_tensor_scaling(node: Node) -> bool:
    return bool(idioms.scalings(node)) and all(idioms.constant(argument) is None for argument in node.args)


_Reading = tuple[scales.Scale, list[Step], list[Node]]  # the scale, the steps to the codes, and their nodes


def _plain_steps(chain: chains.Chain) -> list[Step]:
    if chain.operands or any(link.repeats or link.condition for link in chain.links):
        raise Declined("the codes are clamped, shifted or masked by a tensor")
    return chain.steps


def _products(chain: chains.Chain) -> list[int]:
    return [index for index, link in enumerate(chain.links) if walk.is_call(link.node, *_PRODUCTS)]


def _with_guard(chain: chains.Chain, guard: chains.Link, divides: bool) -> chains.Chain:
    """where(test, x / scale, 0) is x / where(test, scale, inf)."""
    assert guard.condition is not None
    (name, fallback), end = guard.steps[0], chain.values[-1]
    link = chains.Link(end, end, (Step(name, math.inf if divides else 0.0),), condition=guard.condition)
    guarded = chains.Chain(chain.start, [*chain.links, link])
    in_step = facts.same_shape(guard.node, guard.input) and idioms.repeats_in_runs(guard.condition, guard.node)
    keeps_dtype = facts.dtype(guard.node) == facts.dtype(guard.input)
    if not (idioms.is_zero(fallback) and in_step and guarded.is_valid and keeps_dtype):
        raise Declined("the scaled values are masked by something other than a test of their scale")
    return guarded


def _is_root(factor: Node) -> bool:
    statistic = idioms.reduction(chains.trace(factor).start)
    return statistic is not None and statistic.kind in ("mean", "sum", "variance")


def _by_constant(after: chains.Chain) -> _Reading:
    products = _products(after)
    if not products:
        raise Declined(
            "the cast has no scale of one element or from the tensor's maximum, or has an offset",
            "quantize symmetrically, with a scale for the tensor, each token or each group",
        )
    first = after.links[products[-1]]
    chain = chains.Chain(first.input, after.links[products[-1] :])
    return scales.static(first.input, None, first.node), _plain_steps(chain), chain.nodes


def _by_tensor(after: chains.Chain) -> _Reading | None:
    guard = chains.selection(after.start)
    product = guard.input if guard else after.start
    readings = idioms.scalings(product) if _is_tensor_scaling(product) else []

    def steps(divides: bool) -> list[Step]:
        scaling = Step("div" if divides else "mul", OPERAND)
        return [scaling, *chains.rounding(facts.dtype(product)), *_plain_steps(after)]

    maxima = [(reading, found) for reading in readings if (found := scales.find_maximum(reading[1]))]
    for (values, factor, divides), (maximum, chain) in maxima:
        # As in 127 * x / max, the tensor may have been scaled by a constant first.
        before = chains.trace(values, stop=functools.partial(idioms.same_values, maximum.input))
        only_scales = set(chains.names(chains.arithmetic(before.steps))) <= {"mul", "div"}
        if only_scales and idioms.same_values(before.start, maximum.input):
            guarded = _with_guard(chain, guard, divides) if guard else chain
            scale = scales.dynamic(before.start, factor, product, maximum, guarded)
            return scale, _plain_steps(before) + steps(divides), [product, after.start, *before.nodes, *after.nodes]
    for values, factor, divides in () if guard else readings:
        # With one token, a norm's root has one element too.
        if (scalar := scales.one_element(factor)) and not (_products(after) and _is_root(scalar)):
            return scales.static(values, scalar, product), steps(divides), [product, *after.nodes]
    if any(not idioms.same_values(reading[0], found[0].input) for reading, found in maxima):
        raise Declined("the scale comes from the maximum of another tensor than the one it scales")
    return None


def _follows_the_maximum(spec: Quantize[Node]) -> bool:
    return spec.granularity != "static" and spec.operand is None


@functools.lru_cache(maxsize=256)
def _check_range(code_dtype: torch.dtype, code_steps: Program, factor_steps: Program | None) -> None:
    """The kernel rounds and saturates. The code must too, or its `factor_steps` of the maximum must see to it."""
    ending = chains.arithmetic(code_steps.steps)
    while any(step.name not in ("min", "max", "rint") and step != Step("add", 0.0) for step in ending):
        ending.pop(0)
    if code_dtype == torch.int8:
        rounding = [step for step in ending if step.name == "rint" or not float(step.argument or 0).is_integer()]
        if not rounding or rounding[-1].name != "rint":
            raise Declined("the INT8 codes are truncated, not rounded", "call .round() before the cast")
    extremes = [step for step in ending if step.name in ("min", "max")]
    with unset_fake_temporarily():
        reached = follow(Program(extremes), torch.tensor([-torch.inf, torch.inf], device="cpu"))
        if not reached.isfinite().all() and factor_steps is not None:
            # Every 16-bit maximum of any use, and the values that lie farthest from zero under it.
            amax = torch.arange(0x0D00, 0x7200, dtype=torch.int16, device="cpu").view(torch.bfloat16).float()
            if "float16" in chains.names(factor_steps):
                amax = amax[(amax >= 2.0**-24) & (amax <= 65504)]
            reached = follow(code_steps, torch.stack([-amax, amax]), follow(factor_steps, amax))
        low, high = _ROUNDS_INTO_RANGE[code_dtype]
        if not bool(((reached >= low) & (reached <= high)).all()):
            raise Declined(f"the values are not clamped to the range of {code_dtype}", "clamp before the cast")
