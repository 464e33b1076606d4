"""The attention op: its kernels, on the GPU or in Triton's interpreter, its reference, and its public face."""

import dataclasses
import itertools

import pytest
import torch
from support.attention import MASKS, assert_within_contract, exact, make_attention
from support.calls import call
from support.cases import EPILOGUES
from support.checks import Contract, assert_same_bits, relative_error, saturated_share
from support.interpreter import DividingLikeAGpu, interpret_attention
from support.processes import launched_kernels

from torchweld import _reference, ops
from torchweld._ir.specs import AttentionOp, Producer, RowOp
from torchweld._ops import registry

BF16, FP32 = torch.bfloat16, torch.float32
RAGGED = [0, 1, 70, 150]

CASES = {
    "ragged": {"lengths": RAGGED},
    "ragged fp8": {"lengths": RAGGED, "fp8": True},
    "ragged fp32": {"lengths": RAGGED[1:], "dtype": FP32, "size": 16},
    "whole cache": {"size": 128, "heads": (3, 3), "batch": 1},
    "size 80": {"lengths": [97], "size": 80, "heads": (7, 1), "fp8": True},
    "size 96": {"lengths": [97], "size": 96, "scale": 0.2},
    "size 256": {"lengths": [97], "size": 256, "heads": (2, 1)},
    "one key head": {"lengths": [140], "heads": (24, 1)},
    "window": {"lengths": [3, 41, 150], "window": 40},
    "soft cap": {"lengths": [150], "softcap": 2.0},
    "distant cap fp32": {"lengths": [150], "softcap": 1e6, "dtype": FP32},
    "few queries": {"lengths": [2, 5, 130], "queries": 5},
    "prefill": {"queries": 100, "slots": 100, "batch": 1, "heads": (3, 1)},
    "prefill fp32": {"queries": 70, "slots": 70, "batch": 1, "heads": (1, 1), "dtype": FP32},
    "prefill after a past": {"lengths": [20, 145], "queries": 40, "fp8": True, "size": 96, "heads": (2, 1)},
    "prefill window cap": {"queries": 150, "batch": 1, "heads": (2, 1), "window": 100, "softcap": 3.0},
    "prefill after a long past": {"lengths": [1000], "slots": 1030, "queries": 35, "heads": (2, 1)},
    "not causal": {"lengths": [0, 75], "queries": 40, "causal": False, "heads": (2, 1)},
    **{f"mask {mask}": {"mask": mask, "causal": False} for mask in MASKS},
    **{f"prefill mask {mask}": {"mask": mask, "causal": False, "queries": 125, "heads": (2, 1)} for mask in MASKS},
    "mask and lengths": {"mask": "holes", "lengths": [60, 150], "queries": 3, "window": 50},
}


def run(op):
    """The kernels, wherever they can run."""
    return call(op) if op.producer.queries.is_cuda else interpret_attention(op)


def rows_of(spec):
    return run(AttentionOp(spec))["value"]


@pytest.mark.sweep(name=[name for name in CASES if "prefill mask" not in name or "padded" in name])
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_meet_the_contract(name, kernel_device):
    spec = make_attention(kernel_device, **CASES[name], sizes_vary=True)  # so PyTorch's kernel is not chosen
    assert_within_contract(rows_of(spec), spec)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_meets_the_contract(name):
    spec = make_attention(**CASES[name])
    if spec.key_scale is not None:  # it rounds what it dequantizes, which these scales make exact
        spec = dataclasses.replace(spec, key_scale=torch.tensor(2.0**-5), value_scale=torch.tensor(2.0**-6))
    assert_within_contract(call(AttentionOp(spec))["value"], spec)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if "fp32" not in name])
def test_the_kernels_meet_the_contract_in_bf16(name):
    spec = make_attention("cuda", **CASES[name], dtype=BF16, sizes_vary=True)
    assert_within_contract(rows_of(spec), spec)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        {"lengths": [32768], "slots": 32768},
        {"lengths": [0, 1, 32768, 4097, 63, 20000], "slots": 33000, "heads": (8, 4)},
        {"lengths": [17 * row for row in range(64)], "slots": 1100},
        {"lengths": [9000], "slots": 9100, "heads": (8, 1), "window": 8500},
        {"mask": "padded", "causal": False, "batch": 16, "slots": 1280},
        *({"queries": count, "slots": count, "batch": 1} for count in (511, 2048)),
        {"queries": 256, "slots": 256, "batch": 9},
        {"queries": 40, "lengths": [5000, 30], "slots": 5000},
        {"queries": 300, "slots": 2500, "batch": 1, "mask": "holes", "causal": False},
        {"queries": 700, "slots": 900, "mask": "padded", "causal": False},
        {"queries": 700, "slots": 700, "window": 300, "softcap": 5.0},
        *({"queries": 700, "slots": 700, "size": size} for size in (64, 80, 96, 256)),
        *({"lengths": [700, 3], "slots": 700, "size": size} for size in (64, 80, 96, 256)),
    ],
    ids=lambda case: " ".join(f"{name} {value}"[:24] for name, value in case.items()),
)
def test_full_sizes_meet_the_contract(case, fp8):
    spec = make_attention("cuda", **{"heads": (32, 8), "size": 128, **case}, dtype=BF16, fp8=fp8, sizes_vary=True)
    assert_within_contract(rows_of(spec), spec)


SHAPES = {
    "one split": {"lengths": [60, 9], "slots": 60, "size": 128},
    "two splits": {"lengths": [150, 9], "size": 96},
    "shared merge": {"lengths": [900], "slots": 900, "heads": (24, 2), "size": 128},
    "prefill": {"queries": 37, "slots": 37, "batch": 1, "size": 128},
}
QUANTIZERS = ["static", "token", "bounded", "tensor", "group128", "group64_pow2_column", "int8_token", "int8_static"]


@pytest.mark.parametrize("shape", SHAPES)
def test_an_epilogue_changes_no_bit_and_quantizes_as_eager_does(shape, kernel_device):
    spec = make_attention(kernel_device, **SHAPES[shape])
    spec = dataclasses.replace(spec, values=spec.values * 3)
    value = rows_of(spec)
    with Contract(fewest_codes=5000) as contract:
        for name, store_value in zip(QUANTIZERS, itertools.cycle([False, False, True])):
            quant = EPILOGUES[name](value)
            outputs = run(AttentionOp(spec, quant, store_value))
            with DividingLikeAGpu():
                expected = _reference.run(RowOp(Producer(value), quant))
            assert name == "bounded" or saturated_share(expected["codes"]) < 0.05
            assert_same_bits(outputs.pop("value", value), value)
            assert_same_bits(outputs["codes"], expected["codes"])
            contract.check(outputs, expected, value.dtype)


@pytest.mark.parametrize("slots", [60, 300])
def test_a_nan_or_a_length_that_does_not_fit_spoils_its_own_sequence(slots, kernel_device):
    spec = make_attention(kernel_device, lengths=[50] * 5, slots=slots, heads=(2, 1), fp8=True)
    clean = rows_of(spec)
    spec.keys[0, 0, 7, 3] = spec.values[1, 0, 49] = torch.nan
    spec.lengths[2:4] = torch.tensor([slots + 1, -1])
    for rows in (rows_of(spec), _reference.attention.attend(spec)):
        assert rows[:4].isnan().all()
        assert relative_error(rows[4], clean[4]) < 2e-3


def test_strided_operands_give_the_same_numbers(kernel_device):
    spec = make_attention(kernel_device, lengths=[33, 150], fp8=True)
    by_slot = spec.keys.transpose(1, 2).contiguous().transpose(1, 2)
    off_by_one = torch.cat([spec.values[..., :1], spec.values], -1)[..., 1:]
    every_other = spec.queries.repeat_interleave(2, -1)[..., ::2]
    lengths = spec.lengths.int().repeat_interleave(2)[::2]
    strided = dataclasses.replace(spec, queries=every_other, keys=by_slot, values=off_by_one, lengths=lengths)
    assert_within_contract(rows_of(strided), spec)


@pytest.mark.gpu
@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_bf16_queries_outside_the_range_of_fp16_meet_an_fp8_cache(magnitude):
    spec = make_attention("cuda", lengths=[150, 80], fp8=True, dtype=BF16)
    spec = dataclasses.replace(spec, queries=spec.queries * magnitude, key_scale=spec.key_scale / magnitude)
    assert relative_error(rows_of(spec), exact(spec)) < 2**-8


@pytest.mark.gpu
def test_offsets_past_32_bits():
    spec = make_attention("cuda", lengths=[150, 80], dtype=BF16)
    wide = torch.empty(2**31 + spec.keys[0].numel(), dtype=BF16, device="cuda")
    keys = wide.as_strided(spec.keys.shape, (2**31, *spec.keys.stride()[1:])).copy_(spec.keys)
    assert_same_bits(rows_of(dataclasses.replace(spec, keys=keys)), rows_of(spec))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("batch", [1, 3, 16])
def test_a_cuda_graph_follows_changing_lengths(batch, fp8):
    full = make_attention("cuda", lengths=[9000] * batch, slots=9000, heads=(32, 8), size=128, dtype=BF16, fp8=fp8)
    spec = dataclasses.replace(full, keys=full.keys.clone(), values=full.values.clone())
    op = AttentionOp(spec, EPILOGUES["token"](spec.queries), store_value=True)
    call(op)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = [call(op) for _ in range(3)]
    for longest in (9000, 1, 64, 65, 4097, 700):
        spec.lengths.copy_(torch.randint(longest + 1, (batch,)))[0] = longest
        unused = (torch.arange(9000, device="cuda") >= spec.lengths[:, None])[:, None, :, None]
        for cache, whole in ((spec.keys, full.keys), (spec.values, full.values)):
            cache.copy_(whole.float().masked_fill(unused, torch.nan))
        launched = call(op)
        for _ in range(30):  # a race in the merge would show in some
            graph.replay()
            for outputs, name in itertools.product(replayed, launched):
                assert_same_bits(outputs[name], launched[name])
        if longest > 1:  # one slot leaves PyTorch's kernel no error to compare with
            assert_within_contract(launched["value"], spec)
        else:
            assert relative_error(launched["value"], exact(spec)) < 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "quantizer", "kernels"),
    [
        ({"lengths": [150] * 16}, "static", ["attention_quant"]),
        ({"lengths": [150] * 16}, "group128", ["attention_quant"]),
        ({"lengths": [150] * 16}, "token", ["attention", "quantize"]),
        ({"lengths": [150]}, "token", ["attention_split", "attention_quant_merge"]),
        ({"queries": 2048, "slots": 2048, "batch": 1}, "static", ["attention_quant"]),
        ({"queries": 3100, "slots": 3100, "batch": 1, "sizes_vary": True}, "static", ["attention_quant"]),
        ({"queries": 3072, "slots": 3072, "batch": 1, "sizes_vary": True}, "static", ["quantize"]),
    ],
)
def test_which_kernels_run(case, quantizer, kernels):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the choices are those for an H100")
    spec = make_attention("cuda", **case, heads=(32, 8), size=128, dtype=BF16)
    op = AttentionOp(spec, EPILOGUES[quantizer](spec.queries))
    call(op)
    launched = launched_kernels(lambda: call(op))
    assert [name.removeprefix("torchweld_") for name in launched if "torchweld" in name] == kernels
    assert any("cudnn" in name for name in launched) == (kernels == ["quantize"])


@pytest.mark.parametrize("case", ["ragged fp8", "prefill", "mask bias"])
def test_opcheck(case, device):
    spec = make_attention(device, **CASES[case])
    spec = dataclasses.replace(spec, keys=spec.keys.float().nan_to_num(0).to(spec.keys.dtype))
    # PyTorch's schema check compares inputs with an op that FP8 lacks.
    checks = ("test_faketensor", "test_aot_dispatch_dynamic", *(("test_schema",) * (spec.key_scale is None)))
    spec = dataclasses.replace(spec, values=spec.keys.clone())
    for op in (AttentionOp(spec), AttentionOp(spec, EPILOGUES["int8_token"](spec.queries), store_value=True)):
        assert set(torch.library.opcheck(*registry.encode(op), test_utils=checks).values()) == {"SUCCESS"}


def test_the_public_functions(device):
    spec = make_attention(device, lengths=RAGGED, window=40, softcap=4.0, scale=0.2, fp8=True, dtype=FP32)
    q, k, v, options = spec.queries, spec.keys, spec.values, dict(list(vars(spec).items())[3:11])
    rows = ops.attention(q, k, v, **options)
    assert relative_error(rows, exact(spec)) < 1e-5
    quant = ops.Quant(group_size=64)
    for fused, unfused in zip(ops.attention_quant(q, k, v, quant, **options), ops.quantize(rows, quant), strict=True):
        assert_same_bits(fused, unfused)


@pytest.mark.parametrize("case", [{"slots": 0}, {"queries": 0}, {"batch": 0}, {"size": 20}, {"size": 264}])
def test_empty_operands_and_head_sizes_that_the_kernels_lack(case, device):
    spec = make_attention(device, **case, dtype=FP32)
    rows = ops.attention(spec.queries, spec.keys, spec.values, causal=True)
    torch.testing.assert_close(rows.double(), exact(spec), atol=1e-5, rtol=0)


def test_a_bias_may_have_one_axis(device):
    spec = make_attention(device, causal=False, queries=256, slots=256)
    spec = dataclasses.replace(spec, mask=torch.randn(256, device=device).half())
    assert_within_contract(ops.attention(spec.queries, spec.keys, spec.values, mask=spec.mask), spec)


def test_gradients_flow():
    spec = make_attention(lengths=[0, 70], queries=3, softcap=3.0, dtype=FP32)
    q = spec.queries.requires_grad_()
    rows = ops.attention(q, spec.keys, spec.values, causal=True, lengths=spec.lengths, softcap=3.0)
    ours, expected = (torch.autograd.grad(each.square().sum(), q)[0] for each in (rows, exact(spec)))
    assert relative_error(ours[1], expected[1]) < 1e-5
    assert not ours[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": torch.ones(2, 4, 64)}, r"must be \[batch, heads, tokens, head size\]"),
        ({"queries": torch.ones(2, 3, 1, 64)}, "2 heads must divide the queries' 3"),
        ({"queries": torch.ones(1, 4, 1, 64)}, r"keys must have shape \[1, 2, 9, 64\]"),
        ({"values": torch.ones(2, 2, 9, 32)}, r"values must have shape \[2, 2, 9, 64\]"),
        ({"keys": torch.ones(2, 2, 9, 64).half()}, "keys must be torch.float32 or torch.float8_e4m3fn"),
        ({"key_scale": torch.ones(1)}, "others take none"),
        (dict.fromkeys(["keys", "values"], torch.ones(2, 2, 9, 64).to(torch.float8_e4m3fn)), "need a key_scale"),
        ({"lengths": torch.ones(2)}, "lengths must be torch.int32 or torch.int64"),
        ({"lengths": torch.ones(3).int()}, r"lengths must have shape \[2\]"),
        ({"mask": torch.ones(8).bool()}, r"mask must broadcast to \[2, 4, 1, 9\]"),
        ({"window": 4}, "needs causal=True"),
        ({"window": 0, "causal": True}, "1 or more"),
        ({"softcap": 0.0}, "softcap must be positive"),
    ],
)
def test_bad_input(change, message):
    operands = {"queries": torch.ones(2, 4, 1, 64), "keys": torch.ones(2, 2, 9, 64), "values": torch.ones(2, 2, 9, 64)}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.attention(**operands | change)
