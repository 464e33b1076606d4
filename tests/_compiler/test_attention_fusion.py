"""The passes on attention: PyTorch's own and torchweld's, in every spelling of what lies around it."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import assert_same_bits, relative_error, saturated_share
from support.graphs import OPS, assert_like_eager, rewrite
from support.processes import launched_kernels
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchweld
from torchweld import ops
from torchweld.passes import FusionPass
from torchweld.testing import TestBackend, find_op_nodes

aten = torch.ops.aten
ON_CPU = aten._scaled_dot_product_flash_attention_for_cpu
FP8 = torch.float8_e4m3fn


def operands(queries=1, slots=35, batch=2, heads=4, key_heads=2, size=64, device="cpu", dtype=torch.bfloat16):
    q = torch.randn(batch, queries, heads, size, device=device, dtype=dtype).transpose(1, 2)
    return q, *(torch.randn(batch, key_heads, slots, size, device=device, dtype=dtype) for _ in "kv")


def padding(queries=1, slots=35, device="cpu"):
    """With many queries, the first of the second row see nothing."""
    positions, slot = slots - queries + torch.arange(queries)[:, None], torch.arange(slots)
    return ((slot <= positions) & (slot >= torch.tensor([0, 5]).view(2, 1, 1, 1))).to(device)


def repeated(x, times=2):
    batch, heads, slots, size = x.shape
    return x[:, :, None].expand(batch, heads, times, slots, size).reshape(batch, heads * times, slots, size)


def rows(heads):
    return heads.transpose(1, 2).contiguous().flatten(2)


def sdpa(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask, **options)


def static(x):
    return (x.float() / 0.013).clamp(-448, 448).to(FP8)


def grouped(x, size):
    groups = x.float().unflatten(-1, (-1, size))
    scales = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-10)
    return (groups / scales).clamp(-448, 448).to(FP8).flatten(-2), scales


def per_token(x):
    return grouped(x, x.shape[-1])


QUANTIZERS = {
    "static FP8": static,
    "group-32 FP8": lambda x: grouped(x, 32),
    "group-64 FP8": lambda x: grouped(x, 64),
    "group-128 FP8": lambda x: ops.quantize(x, ops.Quant(group_size=128, column_major=True, power_of_two=True)),
    "per-token FP8": per_token,
    "per-token INT8": ops.scaled_int8_quant,
    "per-tensor FP8": ops.scaled_fp8_quant,
}
WITHIN_A_HEAD = ("static FP8", "group-32 FP8", "group-64 FP8")


@pytest.mark.parametrize("queries", [1, 35])
@pytest.mark.parametrize("scheme", QUANTIZERS)
@pytest.mark.parametrize("own", [False, True])
def test_each_scheme_fuses_where_the_kernel_can_take_it(own, scheme, queries):
    def attend(q, k, v):
        attended = ops.attention(q, k, v, causal=True) if own else rows(sdpa(q, k, v, is_causal=queries > 1))
        return QUANTIZERS[scheme](attended)

    given = operands(queries)
    assert saturated_share(static(rows(sdpa(*given)))) == 0
    result = rewrite(attend, *given)
    fuses = scheme in WITHIN_A_HEAD or (queries == 1 and scheme != "per-tensor FP8")
    assert [result.count(op) for op in (OPS.attention_quant, OPS.attention, ON_CPU)] == [fuses, not fuses, 0]
    assert (f"attention + {scheme}" in result.fused) == fuses
    assert result.report.counts["attention"] == (not own)
    if fuses:
        assert result.report.missed == []
        assert [result.count(op) for op in (aten.clone, aten.amax, OPS.quantize)] == [0, 0, 0]
    else:
        assert ("whole tensor" if scheme == "per-tensor FP8" else "with several queries") in result.missed


@pytest.mark.parametrize(
    ("queries", "between"),
    [
        (5, lambda heads: heads.permute(0, 2, 1, 3).reshape(10, -1)),
        (5, lambda heads: heads.permute(2, 0, 1, 3).transpose(0, 1).contiguous().float().view(2, 5, -1)),
        (5, lambda heads: heads.transpose(1, 2)),
        (5, lambda heads: rows(heads).view(2, 5, 4, 64).transpose(1, 2).transpose(1, 2).flatten(2)),
        (1, lambda heads: heads.reshape(2, -1)),
        (1, lambda heads: heads.squeeze(2)),
    ],
)
def test_the_fusion_looks_through_transposes_and_reshapes(queries, between):
    result = rewrite(lambda *given: grouped(between(sdpa(*given)), 32), *operands(queries))
    assert result.report.counts == {"attention": 1, "attention_quant": 1}


@pytest.mark.parametrize(
    "between",
    [
        lambda heads: heads.reshape(2, 4, -1),
        lambda heads: heads.permute(2, 0, 1, 3).reshape(4, 2, -1),
        lambda heads: heads.permute(0, 2, 3, 1).reshape(2, 4, -1),
        lambda heads: rows(heads)[..., :128].contiguous(),
        lambda heads: rows(heads).half(),
        lambda heads: rows(heads) * rows(heads),
    ],
)
def test_values_in_another_order_or_changed_do_not_fuse(between):
    result = rewrite(lambda *given: grouped(between(sdpa(*given)), 32), *operands(queries=4))
    assert (result.count(OPS.attention_quant), result.count(OPS.attention)) == (0, 1)
    assert "no quantization reads its output" in result.missed


def test_a_scale_for_each_head_is_a_group_only_if_the_kernel_has_that_size():
    for size, fused in ((64, 1), (80, 0)):
        result = rewrite(lambda *given: per_token(sdpa(*given).transpose(1, 2)), *operands(size=size))
        assert result.count(OPS.attention_quant) == fused


@pytest.mark.parametrize("layout", [torch.preserve_format, torch.contiguous_format])
def test_other_readers_get_the_output_with_its_strides(layout):
    def attend(q, k, v, scale):
        heads = sdpa(q, k, v)
        flat = rows(heads)
        return heads, heads.sum(1), ops.scaled_fp8_quant(flat, scale)[0], static(flat), static(flat)

    q, k, v = operands(queries=6)
    result = rewrite(attend, q.clone(memory_format=layout), k, v, torch.tensor([0.01]))
    assert (result.count(OPS.attention_quant), result.count(ON_CPU)) == (1, 0)
    assert "attention + static FP8, once for 2 readers" in result.fused


def test_a_scale_that_comes_later_is_computed_early_unless_it_needs_the_attention():
    def attend(q, k, v, scale):
        early, late = rows(sdpa(q, k, v)), rows(sdpa(q, v, k))
        return ops.scaled_fp8_quant(early, scale.exp())[0], ops.scaled_fp8_quant(late, late.float().std() / 50)[0]

    result = rewrite(attend, *operands(), torch.tensor([-4.0]))
    assert [result.count(op) for op in (OPS.attention_quant, OPS.attention)] == [1, 1]


@pytest.mark.parametrize(
    ("key_heads", "repeat", "drops"),
    [
        (2, repeated, True),
        (2, lambda x: x.repeat_interleave(2, 1), True),
        (1, lambda x: repeated(x, 4), True),
        (1, lambda x: x.expand(-1, 4, -1, -1), True),
        (2, lambda x: x.repeat(1, 2, 1, 1), False),
        (2, lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), False),
        (2, lambda x: x[:, :, :, None].expand(-1, -1, -1, 2, -1).reshape(2, 4, 2, 64), False),
        (4, lambda x: x[:1].expand(2, -1, -1, -1), False),
    ],
)
def test_only_a_repeat_of_each_head_in_place_is_dropped(key_heads, repeat, drops):
    given = operands(key_heads=key_heads, slots=2)
    result = rewrite(lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v)), *given)
    assert (result.count(OPS.attention), result.count(aten.expand) + result.count(aten.repeat) == 0) == (drops, drops)
    assert drops or "PyTorch's is as fast" in result.missed


def test_keys_and_values_must_be_repeated_alike():
    q, k, v = operands()
    result = rewrite(lambda *given: F.scaled_dot_product_attention(given[0], repeated(k), given[1]), q, repeated(v))
    assert result.count(OPS.attention) == 0


@pytest.mark.sweep
@pytest.mark.parametrize("queries", [1, 35])
@pytest.mark.parametrize("kind", ["boolean", "flat", "bias", "least float"])
def test_masks(kind, queries):
    seen = padding(queries)
    mask = {"boolean": seen, "flat": seen[1, 0], "bias": torch.randn(1, 4, 1, 35).bfloat16()}.get(kind, seen)

    def attend(q, k, v, mask):
        mask = torch.where(mask, 0, torch.finfo(q.dtype).min).to(q.dtype) if kind == "least float" else mask
        return static(rows(sdpa(q, k, v, mask, scale=0.2)))

    result = rewrite(attend, *operands(queries), mask)
    (call,) = find_op_nodes(OPS.attention_quant, result.graphs[-1])
    assert (torch.bool in [node.meta["val"].dtype for node in call.all_input_nodes]) == (kind in ("boolean", "flat"))


@pytest.mark.parametrize(
    ("options", "sizes", "reason"),
    [
        ({"is_causal": True}, {"queries": 5}, "keys of another length"),
        ({}, {"dtype": torch.float64}, "computes in torch.float64"),
        ({}, {"size": 20}, "head size of 20"),
    ],
)
def test_what_the_op_lacks_is_left_with_a_remark(options, sizes, reason):
    result = rewrite(lambda *given: sdpa(*given, **options), *operands(**sizes))
    assert (result.report.counts, result.count(ON_CPU)) == ({}, 1)
    assert reason in result.missed


def test_a_reader_of_the_log_sum_exp_keeps_pytorchs_attention():
    result = rewrite(lambda q, k, v: ON_CPU(q, repeated(k), repeated(v)), *operands())
    assert "log-sum-exp" in result.missed


@pytest.mark.parametrize(
    ("disable", "counts"),
    [((), [1, 0, 0]), (["attention_quant"], [0, 1, 0]), (["attention"], [0, 0, 1])],
)
def test_disabling(disable, counts):
    fusion = FusionPass(disable=[*disable, "quant"])
    result = rewrite(lambda *given: static(rows(sdpa(*given))), *operands(), passes=[fusion])
    assert [result.count(op) for op in (OPS.attention_quant, OPS.attention, ON_CPU)] == counts
    assert fusion.matched_count == 1 - counts[2]
    assert all(f"{name} is disabled" in result.missed for name in disable)


@pytest.mark.parametrize("queries", [1, 7])
def test_one_graph_serves_every_batch_and_length(queries):
    def attend(q, k, v, mask):
        heads = sdpa(q, k, v, mask)
        return static(rows(heads)), heads

    result = rewrite(attend, *operands(queries, batch=3), torch.rand(3, 1, queries, 35) < 0.8, dynamic=True)
    given = (*operands(queries * 2 - 1, slots=50, batch=5), torch.rand(5, 1, queries * 2 - 1, 50) < 0.8)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_like_eager(result.function, attend, *given)
    assert result.count(OPS.attention_quant) == 1


def test_a_batch_size_that_takes_no_guard():
    given = (*operands(batch=3), padding()[:1])
    for tensor in given[:3]:
        torch._dynamo.decorators.mark_unbacked(tensor, 0)

    def attend(q, k, v, mask):
        for other in (k, v):
            torch._check(other.shape[0] == q.shape[0])
        torch._check(q.shape[0] > 1)  # or some versions of PyTorch's own attention would ask
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    assert rewrite(attend, *given).count(OPS.attention) == 1


def test_a_static_cache_is_written_in_place_and_read_by_the_fused_op(device):
    def step(q, k, v, new, slot):
        k.index_copy_(2, slot, new)
        return static(rows(sdpa(q, k, v, torch.arange(35, device=slot.device).view(1, -1) <= slot)))

    (q, k, v), backend = operands(device=device), TestBackend(FusionPass())
    given, written = (torch.randn_like(k[:, :, :1]), torch.tensor([20], device=device)), k.clone()
    assert relative_error(torch.compile(step, backend=backend)(q, k, v, *given), step(q, written, v, *given)) < 0.02
    assert_same_bits(k, written)
    backend.check_after_ops([OPS.attention_quant])


FORMS = {
    SDPBackend.CUDNN_ATTENTION: aten._scaled_dot_product_cudnn_attention,
    SDPBackend.EFFICIENT_ATTENTION: aten._scaled_dot_product_efficient_attention,
    SDPBackend.FLASH_ATTENTION: aten._scaled_dot_product_flash_attention,
}


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 203])
@pytest.mark.parametrize(
    ("form", "kind"),
    [(form, kind) for form in FORMS for kind in (None, "boolean", "bias") if not (kind and "FLASH" in form.name)],
)
def test_each_form_on_a_gpu(form, kind, queries):
    def attend(q, k, v, mask):
        with sdpa_kernel(form):
            heads = sdpa(q, k, v, mask, is_causal=mask is None and queries > 1)
        return heads, per_token(rows(heads)) if queries == 1 else grouped(rows(heads), 64)

    masks = {"boolean": padding(queries, 203, "cuda"), "bias": torch.randn(2, 1, queries, 203).bfloat16().cuda()}
    given, backend = (*operands(queries, 203, device="cuda"), masks.get(kind)), TestBackend(FusionPass())
    compiled = torch.compile(attend, backend=backend, fullgraph=True)
    (heads, quantized), (theirs, _) = compiled(*given), attend(*given)
    backend.check_before_ops([FORMS[form], aten.clone])
    backend.check_after_ops([OPS.attention_quant])
    assert heads.stride() == theirs.stride() or queries == 1
    # Queries that see nothing are not zeros with cuDNN, and stay as they were.
    mask = given[3]
    if kind == "boolean":
        mask = mask | ~mask.any(-1, keepdim=True) if form == SDPBackend.CUDNN_ATTENTION else mask
    wide = [each.double() if each is not None and each.is_floating_point() else each for each in (*given[:3], mask)]
    exact = sdpa(*wide, is_causal=mask is None and queries > 1)
    assert relative_error(heads, exact) <= 2 * min(relative_error(theirs, exact), 2**-8)
    assert relative_error(heads, theirs) < 2**-7
    expected = per_token(rows(heads)) if queries == 1 else grouped(rows(heads), 64)
    for fused, unfused in zip(quantized, expected, strict=True):
        assert_same_bits(fused, unfused)
    kernels = launched_kernels(lambda: compiled(*given))
    assert any("torchweld_attention" in name for name in kernels) or kind == "bias"  # for which cuDNN is faster


@pytest.mark.gpu
def test_dropout_and_fp32_keep_pytorchs_attention_on_a_gpu():
    given = operands(device="cuda")
    for function, reason in [
        (lambda: sdpa(*given, dropout_p=0.5), "dropout"),
        (lambda: sdpa(*(each.float() for each in given)), "only in 16 bits"),
    ]:
        report = torchweld.explain(function)
        assert report.fused == []
        assert reason in report.missed[0].reason + report.missed[-1].reason
