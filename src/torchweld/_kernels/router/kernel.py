"""The router kernel. One warp takes a token, with its experts as [groups, experts of a group]."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.steps import follow, round_to

_NAN = tl.constexpr(0x7FFFFFFF)
_ABSENT = tl.constexpr(-0x7FFFFFFF)  # below the key of any number


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    return tl.where(bits < 0, bits ^ _NAN, bits)


@triton.jit
def _keys(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Integers that order as `torch.sort` orders the values: NaN is the largest, and the zeros are equal."""
    keys = tl.where(values == 0, 0, _flipped(values.to(tl.int32, bitcast=True)))
    return tl.where(inside, tl.where(values == values, keys, _NAN), _ABSENT)


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    return _flipped(keys).to(tl.float32, bitcast=True)


@triton.jit
def _ranks(keys: tl.tensor, places: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """From 0 for the largest. All but the first `COUNT` get that."""
    ranks = tl.full(keys.shape, COUNT, tl.int32)
    for rank in range(COUNT):
        is_next = places == tl.min(tl.where(keys == tl.max(keys), places, _NAN))
        ranks, keys = tl.where(is_next, rank, ranks), tl.where(is_next, _ABSENT, keys)
    return ranks


@triton.jit
def _softmax(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    powers = tl.where(inside, tl.exp(values - _value(tl.max(_keys(values, inside)))), 0.0)
    return tl.div_rn(powers, tl.sum(powers))


@triton.jit
def _in_kept_groups(keys: tl.tensor, shape: tl.tuple) -> tl.tensor:
    groups, members = tl.arange(0, keys.shape[0])[:, None], tl.arange(0, keys.shape[1])[None, :]
    best = tl.max(keys, 1, keep_dims=True)
    scores = _value(best)
    if shape.summed == 2:
        is_best = members == tl.min(tl.where(keys == best, members, _NAN), 1, keep_dims=True)
        scores += _value(tl.max(tl.where(is_best, _ABSENT, keys), 1, keep_dims=True))
    return _ranks(_keys(scores, groups < shape.groups), groups, shape.kept) < shape.kept


@triton.jit(repr=lambda kernel: kernel.constants["NAME"])
def router_kernel(
    logits: tl.tuple,
    bias: "tl.tensor | None",
    weights: tl.tensor,
    chosen: tl.tensor,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    groups, members = tl.arange(0, shape.group_span)[:, None], tl.arange(0, shape.member_span)[None, :]
    inside, token = (groups < shape.groups) & (members < shape.members), tl.program_id(0).to(tl.int64)
    experts = groups * shape.members + members
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    scores = tl.load(logits.pointer + token * logits.stride + experts, inside, 0.0).to(tl.float32)
    offsets = 0.0 if bias is None else tl.load(bias + experts, inside, 0.0).to(tl.float32)
    if shape.function == "softmax":
        scores = _softmax(scores, inside)
    elif shape.function == "sigmoid":
        scores = tl.div_rn(1.0, 1.0 + tl.exp(-scores))
    scores = round_to(scores, shape.score_dtype)

    ranked = scores + offsets
    if shape.kept < shape.groups:
        ranked = tl.where(_in_kept_groups(_keys(ranked, inside), shape), ranked, shape.fill)
    ranks = _ranks(_keys(ranked, inside), tl.where(inside, experts, _NAN), shape.choices)

    is_chosen = ranks < shape.choices
    if shape.normalize == "softmax":
        scores = _softmax(scores, is_chosen)
    elif shape.normalize == "sum":
        scores = tl.div_rn(scores, follow(shape.sum_steps, tl.sum(tl.where(is_chosen, scores, 0.0)), None))
    tl.store(weights + token * shape.choices + ranks, follow(shape.steps, scores, None), is_chosen)
    tl.store(chosen + token * shape.choices + ranks, experts, is_chosen)
