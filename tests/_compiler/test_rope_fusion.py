"""`rope_cache` in graphs that were not written for it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import rotations
from support.checks import assert_same_bits
from support.graphs import OPS, rewrite
from torch.utils._pytree import tree_leaves

import torchweld
from torchweld._compiler.passes.rope import RopePass
from torchweld._compiler.report import collecting
from torchweld.passes import CleanupPass, NoOpEliminationPass

aten = torch.ops.aten
BATCH, HEADS, KEY_HEADS, SIZE, SLOTS = 3, 4, 2, 32, 12


def half_turned(x):
    return torch.cat([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1)


def rotated(x, cos, sin):
    return x * cos + half_turned(x) * sin


def by_chunks(x, cos, sin):
    first, second = x.chunk(2, -1)
    return sin * torch.cat([second.neg(), first], dim=3) + cos * x


def by_halves(x, cos, sin, first_half=lambda a, b, c, s: a * c - b * s, second_half=lambda a, b, c, s: b * c + a * s):
    parts = *x.chunk(2, -1), cos, sin
    return torch.cat([first_half(*parts), second_half(*parts)], -1)


def in_fp32(x, cos, sin):
    return rotated(x.float(), cos.float(), sin.float()).to(x.dtype)


def at_slots(cache, new, slots):
    return cache.index_copy_(2, slots, new)


def at_rows(cache, new, slots):
    cache[slots[0], :, slots[1]] = new[:, :, 0]
    return cache


def as_codes(cache, new, slots):
    codes = (new.float() / 0.02).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    cache.index_copy_(2, slots, codes)
    return codes.view(torch.float8_e4m3fn).float()


def layer(rotate=rotated, write=at_slots, norm=lambda x: x, rotate_keys=None):
    def function(qkv, cos, sin, caches, slots):
        q, k, v = qkv.unflatten(-1, (-1, SIZE)).split([HEADS, KEY_HEADS, KEY_HEADS], 2)
        q, k, v = norm(q).transpose(1, 2), norm(k).transpose(1, 2), v.transpose(1, 2)
        q, k = rotate(q, cos, sin), (rotate_keys or rotate)(k, cos, sin)
        return q.float(), write(caches[0], k, slots).float(), write(caches[1], v, slots).float()

    return function


def inputs(tokens=5, write=at_slots, device="cpu", angle_heads=1):
    qkv = torch.randn(BATCH, tokens, (HEADS + 2 * KEY_HEADS) * SIZE, device=device).bfloat16()
    angles = 9 * torch.rand(BATCH, angle_heads, tokens, SIZE, device=device)
    dtype = torch.uint8 if write is as_codes else torch.bfloat16
    caches = [torch.ones(BATCH, KEY_HEADS, SLOTS, SIZE, dtype=dtype, device=device) for _ in "kv"]
    slots = torch.randperm(SLOTS, device=device)
    slots = (torch.randperm(BATCH, device=device), slots[:BATCH]) if write is at_rows else slots[:tokens]
    return qkv, angles.cos().bfloat16(), angles.sin().bfloat16(), caches, slots


@torch.no_grad()
def assert_same_results_and_caches(compiled, eager, *args):
    twins = copy.deepcopy(args)
    for actual, expected in zip(tree_leaves((compiled(*args), args)), tree_leaves((eager(*twins), twins)), strict=True):
        assert_same_bits(*map(torch.as_tensor, (actual, expected)))


def fuse(function, *args, disable=(), dynamic=None):
    passes = [NoOpEliminationPass(), RopePass(disable), CleanupPass()]
    return rewrite(function, *args, passes=passes, dynamic=dynamic, check=assert_same_results_and_caches)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("parts", "tokens", "reason"),
    [
        ({}, 5, "RoPE + cache write"),
        ({"rotate": by_chunks, "write": at_rows}, 1, "RoPE + cache write"),
        ({"rotate": in_fp32}, 1, "RoPE + cache write"),
        ({"rotate": lambda *parts: rotated(*parts).contiguous()}, 3, "RoPE + cache write"),
        ({"write": as_codes}, 4, "RoPE + static FP8 + cache write"),
        ({"norm": lambda x: F.rms_norm(x, [SIZE])}, 2, "RMSNorm of each head + RoPE + cache write"),
    ],
)
def test_spellings(parts, tokens, reason, dynamic):
    function, args = layer(**parts), inputs(tokens, parts.get("write"))
    if dynamic:
        for tensor in args[0], args[1], args[2], *args[3]:
            torch._dynamo.mark_dynamic(tensor, 0)
    result = fuse(function, *args)
    assert (result.fused, result.missed) == ([reason], "")
    assert [result.count(op) for op in (torch.ops.aten.index_put, torch.ops.aten.neg, OPS.quantize)] == [0, 0, 0]
    assert sum(result.count(getattr(OPS, name)) for name in OPS if "rope" in name) == 1


def attention_inputs(spelling, order, width, write):
    """`order` says where the tokens are while the heads are rotated, and then in the caches."""

    def swapped(x, one, other):
        return x if one == other else x.transpose(one, other)

    def function(qkv, caches, start, slots, *tables):
        q, k, v = qkv.unflatten(-1, (-1, SIZE)).split([HEADS, KEY_HEADS, KEY_HEADS], 2)
        q, k = (swapped(F.rms_norm(x, [SIZE]), 1, order[0]) for x in (q, k))
        q, k = (rotations.rotated(spelling, x, tables, width) for x in (q, k))
        if write == "none":
            return q, k
        places = slots if write == "index" else slice(start, start + qkv.shape[1])
        for cache, new in zip(caches, (swapped(k, *order), swapped(v, 1, order[1])), strict=True):
            cache[slice(None if write == "index" else BATCH), *[slice(None)] * (order[1] - 1), places] = new
        return q

    return function


def operands_of(spelling, order, width, write, tokens=5, start=3, device="cpu"):
    qkv, *_, slots = inputs(tokens, device=device)
    angles = 9 * torch.rand(1, tokens, 1, (width or SIZE) // 2, device=device).transpose(1, order[0])
    shape = (BATCH + (write == "slice"), *(SLOTS, KEY_HEADS)[:: 1 if order[1] == 1 else -1], SIZE)
    caches = [torch.ones(shape, dtype=qkv.dtype, device=device) for _ in "kv"]
    return qkv, caches, start, slots, *rotations.SPELLINGS[spelling][1](angles, qkv.dtype)


@torch.no_grad()
def assert_nearly_the_same(compiled, eager, *args):
    """A complex product may use a fused multiply-add, and a norm may sum in another order."""
    twins = copy.deepcopy(args)
    for actual, expected in zip(
        tree_leaves((compiled(*args), args[1])), tree_leaves((eager(*twins), twins[1])), strict=True
    ):
        assert (actual != expected).float().mean() < 2e-3
        torch.testing.assert_close(actual, expected, rtol=2**-7, atol=2**-6)


@pytest.mark.sweep
@pytest.mark.parametrize("write", ["none", "index", "slice"])
@pytest.mark.parametrize("width", [None, 12])
@pytest.mark.parametrize("order", [(1, 1), (1, 2), (2, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("spelling", rotations.SPELLINGS)
def test_a_rotation_is_known_by_what_it_computes(spelling, order, width, write):
    case, passes = (spelling, order, width, write), [NoOpEliminationPass(), RopePass(), CleanupPass()]
    check = assert_nearly_the_same if "complex" in spelling else assert_same_results_and_caches
    result = rewrite(attention_inputs(*case), *operands_of(*case), passes=passes, check=check)
    assert (result.fused, result.missed) == (["RMSNorm of each head + RoPE" + " + cache write" * (write != "none")], "")
    assert [result.count(op) for op in (aten.mul, aten.cat, aten.index_put, aten.slice_scatter)] == [0] * 4


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        ("complex numbers", (1, 1), None, "slice"),
        ("stacked pairs", (1, 2), 12, "index"),
        ("every two", (2, 2), None, "none"),
    ],
    ids=str,
)
def test_other_spellings_through_inductor_as_sizes_and_places_change(case, device):
    function = attention_inputs(*case)
    compiled = torch.compile(function, backend="torchweld", fullgraph=True)
    with collecting() as report:
        for tokens, start in (5, 0), (4, 5), (3, 2), (1, 9), (1, 10):
            assert_nearly_the_same(compiled, function, *operands_of(*case, tokens, start, device))
    assert (report.counts["rope_cache"] >= 3, report.missed) == (True, [])


def test_the_tokens_of_two_streams_keep_their_own_norms():
    def function(text, image, weights, *tables):
        joined = [
            torch.cat(
                [F.rms_norm(x[at], [SIZE], weight[at]) for x, weight in zip((text, image), weights, strict=True)], 1
            )
            for at in range(2)
        ]
        return [rotations.every_two(x, *tables) for x in joined]

    text, image = (torch.randn(2, BATCH, tokens, HEADS, SIZE).bfloat16() for tokens in (2, 5))
    tables = rotations.SPELLINGS["every two"][1](9 * torch.rand(7, 1, SIZE // 2), torch.bfloat16)
    result = fuse(function, text, image, torch.randn(2, 2, SIZE).bfloat16(), *tables)
    assert (result.fused, result.count(aten.cat), result.count(aten.rsqrt)) == (["RMSNorm of each head + RoPE"], 0, 0)


def test_columns_that_are_not_rotated():
    def function(qkv, cos, sin, caches, slots):
        cos, sin = cos[..., :16], sin[..., :16]

        def rotate(x, *_):
            turning = x[..., :16]
            turned = turning * cos + torch.cat([-turning[..., 8:], turning[..., :8]], -1) * sin
            return torch.cat([turned, x[..., 16:]], -1)

        return layer(rotate)(qkv, cos, sin, caches, slots)

    assert fuse(function, *inputs()).report.counts == {"rope_cache": 1}


def with_half_angles(rotate, width=SIZE // 2):
    return lambda qkv, cos, sin, *others: layer(rotate)(qkv, cos[..., :width], sin[..., :width], *others)


@pytest.mark.parametrize("rotated_width", [SIZE, 16])
def test_halves_that_share_their_angles(rotated_width):
    def rotate(x, cos, sin):
        if rotated_width == SIZE:
            return by_halves(x, cos, sin)
        turned = by_halves(x[..., :rotated_width], cos, sin, second_half=lambda a, b, c, s: s * a + c * b)
        return torch.cat([turned, x[..., rotated_width:]], -1)

    result = fuse(with_half_angles(rotate, rotated_width // 2), *inputs())
    assert (result.fused, result.missed, result.count(torch.ops.aten.cat)) == (["RoPE + cache write"], "", 0)


@pytest.mark.sweep(case=[0, 2])
@pytest.mark.parametrize("case", range(5))
def test_halves_that_turn_otherwise_are_left_alone(case):
    halves = [
        {"second_half": lambda a, b, c, s: b * s + a * c},
        {"second_half": lambda a, b, c, s: b * c - a * s},
        {"first_half": lambda a, b, c, s: b * s - a * c},
        {"first_half": lambda a, b, c, s: torch.sub(a * c, b * s, alpha=2)},
        {"first_half": lambda a, b, c, s: a * c - b * (2 * s)},
    ][case]
    assert fuse(with_half_angles(lambda *parts: by_halves(*parts, **halves)), *inputs()).fused == []


def _adding(cache, new, slots):
    return cache.index_add_(2, slots, new)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"rotate": lambda x, cos, sin: x * cos - half_turned(x) * sin}, ""),
        ({"rotate": lambda x, cos, sin: x * cos + torch.cat([x[..., 16:], -x[..., :16]], -1) * sin}, ""),
        ({"rotate": lambda x, cos, sin: x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin}, ""),
        ({"rotate": lambda x, cos, sin: x * cos + half_turned(x * 2) * sin}, ""),
        ({"rotate": lambda x, cos, sin: torch.add(x * cos, half_turned(x) * sin, alpha=2)}, ""),
        ({"rotate_keys": lambda x, cos, sin: rotated(x, sin, cos)}, ""),
        ({"rotate_keys": lambda x, cos, sin: rotated(x, cos, sin) * 2}, "not written to a cache"),
        ({"write": lambda cache, new, slots: torch.cat([cache, new], 2)}, "not written to a cache"),
        ({"write": _adding}, "not written to a cache"),
    ],
)
def test_near_misses_are_left_alone(parts, reason):
    result = fuse(layer(**parts), *inputs())
    assert (result.fused, reason in result.missed) == ([], True)


def test_values_in_other_places_and_a_cache_that_is_read_first():
    def elsewhere(qkv, cos, sin, caches, slots):
        return layer(write=lambda cache, new, _: at_slots(cache, new, slots.flip(0) if cache is caches[1] else slots))(
            qkv, cos, sin, caches, slots
        )

    def reading_first(qkv, cos, sin, caches, slots):
        before = caches[0].clone()
        return *layer()(qkv, cos, sin, caches, slots), before

    assert "no values are cached beside the keys" in fuse(elsewhere, *inputs()).missed
    assert fuse(reading_first, *inputs()).report.counts == {"rope_cache": 1}
    assert "rope_cache is disabled" in fuse(layer(), *inputs(), disable=["rope_cache"]).missed


@pytest.mark.parametrize("source", ["keys", "values"])
def test_tokens_that_move_within_a_cache_are_left_alone(source):
    def function(qkv, cos, sin, caches, slots):
        q, k, v = qkv.unflatten(-1, (-1, SIZE)).transpose(1, 2).split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        k, v = (caches[0][:, :, :5], v) if source == "keys" else (k, caches[1][:, :, :5].clone() * 1)
        return rotated(q, cos, sin), at_slots(caches[0], rotated(k, cos, sin), slots), at_slots(caches[1], v, slots)

    result = fuse(function, *inputs())
    assert (result.fused, "comes from the cache itself" in result.missed) == ([], True)


def test_norms_of_one_tensor_in_two_layouts():
    def function(qkv, cos, sin, caches, slots):
        x = qkv[..., : KEY_HEADS * SIZE].unflatten(-1, (KEY_HEADS, SIZE)).contiguous()
        q, k = F.rms_norm(x, [SIZE]).transpose(1, 2), F.rms_norm(x, [SIZE])
        return rotated(q, cos, sin), at_slots(caches[0], rotated(k, cos, sin), slots), at_slots(caches[1], x, slots)

    assert fuse(function, *inputs(tokens=KEY_HEADS)).fused == ["RMSNorm of each head + RoPE + cache write"]


@pytest.mark.parametrize(("write", "tokens"), [(at_slots, 5), (at_rows, 1)])
def test_inductor_lets_the_op_write_in_place(write, tokens, device):
    def function(qkv, cos, sin, caches, slots):
        return layer(write=write)(qkv, cos, sin, caches, slots)[0]

    compiled, args = torch.compile(function, backend="torchweld", fullgraph=True), inputs(tokens, write, device)
    _, (code,) = torch._inductor.utils.run_and_get_code(compiled, *copy.deepcopy(args))
    assert "torchweld.rope_cache" in code
    assert f"({BATCH}, {KEY_HEADS}, {SLOTS}, {SIZE})" not in "".join(
        line for line in code.splitlines() if "= empty" in line
    )
    for _ in range(3):
        assert_same_results_and_caches(compiled, function, *inputs(tokens, write, device))
    assert torchweld.explain(function, *args).counts["rope_cache"] == 1


def _two_of_one(shape, **keywords):
    return list(both := torch.randn(2, *shape, **keywords)), [both]


def _later_rows(shape, **keywords):
    wholes = [torch.randn(shape[0] + 2, *shape[1:], **keywords) for _ in "kv"]
    return [whole[2:] for whole in wholes], wholes


def _first_rows(shape, **keywords):
    wholes = [torch.randn(shape[0] + 2, *shape[1:], **keywords) for _ in "kv"]
    return [whole[:-2] for whole in wholes], wholes


@pytest.mark.parametrize(("make", "fuses"), [(_two_of_one, False), (_later_rows, False), (_first_rows, True)])
@torch.no_grad()
def test_caches_that_are_views_keep_all_that_is_not_written(make, fuses, device):
    def function(qkv, cos, sin, caches, slots):
        before = caches[1].clone()
        return layer()(qkv, cos, sin, caches, slots)[0], before * 2  # a late read has Inductor copy the cache

    *floats, _, slots = inputs(device=device)
    qkv, cos, sin = (each.round() for each in floats)  # so unfused code has nothing to round
    outcomes = []
    for run in (torch.compile(function, backend="torchweld", fullgraph=True), function):
        torch.manual_seed(1)
        caches, storages = make((BATCH, KEY_HEADS, SLOTS, SIZE), dtype=torch.bfloat16, device=device)
        outcomes.append([run(qkv, cos, sin, caches, slots)[0], *storages])
    for actual, expected in zip(*outcomes, strict=True):
        assert torch.equal(actual, expected)
    report = torchweld.explain(function, qkv, cos, sin, caches, slots)
    missed = " ".join(remark.reason for remark in report.missed)
    assert (report.counts["rope_cache"], "view of a larger tensor" in missed) == (fuses, not fuses)
