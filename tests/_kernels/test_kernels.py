"""The Triton kernels against the reference: on the GPU if there is one, or else in the interpreter."""

import contextlib
import dataclasses

import pytest
import torch
from support.calls import empty_outputs
from support.cases import CELLS, EPILOGUES, activations, dtype_of, make_op
from support.checks import Contract, assert_same_bits, saturated_share, steps_apart
from support.interpreter import DividingLikeAGpu, interpret, run_row_kernel

from torchweld import _reference, ops
from torchweld._ir import conventions
from torchweld._ir.gpus import installed
from torchweld._ir.specs import FP8, FP8_FNUZ, Activation, Producer, Quantize, RowOp
from torchweld._ir.steps import NO_STEPS, parse
from torchweld._kernels.rows.kernel import row_kernel


def run_kernel(op, outputs=None):
    outputs = outputs or empty_outputs(op)
    if op.producer.x.is_cuda:
        name = f"test_{type(op.producer).__name__}_{type(op.epilogue).__name__}"
        return run_row_kernel(op, outputs, installed(op.producer.x.device), name)
    return interpret(op, outputs)


def reference(op):
    with contextlib.nullcontext() if op.producer.x.is_cuda else DividingLikeAGpu():
        return _reference.run(op)


def static_quantize(x, scale, dtype=FP8):
    return RowOp(Producer(x), conventions.quantize(torch.tensor([scale], device=x.device), dtype, "static"))


@pytest.mark.sweep
@pytest.mark.parametrize(("producer", "epilogue"), CELLS)
def test_every_cell_meets_the_contract(producer, epilogue, kernel_device):
    dtype = dtype_of((producer, epilogue))
    # The interpreter's time goes by the number of tiles, so it gets few rows.
    rows, contract = (533, Contract()) if kernel_device == "cuda" else (2, Contract(fewest_codes=3000))
    op = make_op(producer, epilogue, activations(rows, 1664, dtype=dtype, device=kernel_device))
    outputs = run_kernel(op)
    with contract:
        contract.check(outputs, reference(op), dtype)
    if "codes" in outputs:
        assert saturated_share(outputs["codes"]) < (
            0.3 if epilogue == "bounded" else 0.001 if "static" in epilogue else 0.06
        )


RAGGED = [
    ("add_norm", "none"),
    ("add_norm", "token"),
    ("add_layer_norm", "group64_pow2_column"),
    ("norm", "pad"),
    ("gated_silu", "pad"),
    ("gated_silu", "token"),
    ("gated_silu", "int8_group32"),
    ("none", "tensor"),
    ("lead_and_gelu_tanh", "fnuz_token"),
    ("lead_and_gelu_tanh", "int8_group32"),
    ("gated_gelu", "int8_token"),
    ("gated_add_layer_norm", "int8_token"),
]


@pytest.mark.sweep(epilogue=["token", "group64_pow2_column", "pad", "tensor"])
@pytest.mark.parametrize(("producer", "epilogue"), RAGGED)
def test_ragged_shapes_write_all_of_their_outputs_and_nothing_else(producer, epilogue, kernel_device):
    margin = 64
    with Contract() as contract:
        for rows, width in [(3, 1), (19, 48), (7, 769), (2, 3584), (2, 5137), (2, 14336), (1, 16385), (1, 131072)]:
            x = activations(rows, width, dtype=torch.float16, device=kernel_device)
            op = make_op(producer, epilogue, x, store_value=producer != "none")
            arenas, outputs = [], {}
            for name, empty in empty_outputs(op).items():
                size = empty.untyped_storage().nbytes() + 2 * margin
                arenas.append(torch.full((size,), 0xFF, dtype=torch.uint8, device=kernel_device))
                outputs[name] = arenas[-1][margin:-margin].view(empty.dtype).as_strided(empty.shape, empty.stride())
            contract.check(run_kernel(op, outputs), reference(op), x.dtype)
            assert all((arena[:margin] == 0xFF).all() and (arena[-margin:] == 0xFF).all() for arena in arenas)


@pytest.mark.parametrize(
    "view",
    [
        lambda base: base[..., :1536],
        lambda base: base[..., 1:1537],
        lambda base: base[:, 1, :1536],
        lambda base: base[..., :1536].transpose(0, 1),
        lambda base: base[..., :2048:2],
        lambda base: base[:1, :1, :1536].expand(2, 3, -1),
        lambda base: base.flatten()[: 3 * 1537].view(3, 1537)[:, :1536],
    ],
    ids=["columns", "odd offset", "one position", "transposed", "every other", "expanded", "odd stride"],
)
def test_a_strided_input_gives_the_bits_of_a_dense_one(view, kernel_device):
    x = view(activations(2, 3, 2112, dtype=torch.float32, device=kernel_device))
    residual = view(activations(2, 3, 2112, dtype=torch.float32, device=kernel_device))
    op = make_op("add_norm", "token", x)
    strided = dataclasses.replace(op, add=dataclasses.replace(op.add, residual=residual))
    dense = dataclasses.replace(
        op,
        producer=dataclasses.replace(op.producer, x=x.clone(memory_format=torch.contiguous_format)),
        add=dataclasses.replace(op.add, residual=residual.clone(memory_format=torch.contiguous_format)),
    )
    for name, expected in run_kernel(dense).items():
        assert_same_bits(run_kernel(strided)[name], expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "epilogue",
    ["static", "token", "bounded", "tensor", "fnuz_static", "int8_static", "int8_group32", "group64_pow2_column"],
)
@pytest.mark.parametrize("producer", ["none", "add_norm", "layer_norm", "gated_silu", "gated_gelu_tanh", "relu2"])
def test_nan_and_infinity_dequantize_as_they_do_unfused(producer, epilogue, kernel_device):
    x = activations(5, 128, device=kernel_device)
    x[0, 7], x[1, 127], x[2, 0] = torch.nan, torch.inf, -torch.inf
    op = make_op(producer, epilogue, x)

    def dequantized(outputs):
        scales = outputs.get("scales", op.epilogue.operand)
        scales = scales.reshape(-1, scales.shape[-1], 1)
        return (outputs["codes"].float().view(5, scales.shape[1], -1) * scales).view(5, 128)

    actual, expected = dequantized(run_kernel(op)), dequantized(reference(op))
    assert expected[0, 7].isnan() or epilogue == "int8_static"  # INT8 has no NaN, and this scale cannot hold one
    assert epilogue == "tensor" or not expected[3:].isnan().any()
    assert torch.equal(actual.isnan(), expected.isnan())
    torch.testing.assert_close(actual, expected, rtol=0.15, atol=0.05, equal_nan=True)


def test_a_zero_row_gets_zero_codes_and_the_scale_floor(kernel_device):
    x = activations(3, 64, device=kernel_device)
    x[1] = 0
    outputs = run_kernel(make_op("norm", "token", x))
    assert not outputs["codes"][1].float().any()
    assert outputs["scales"][1].item() == pytest.approx(1 / (512 * 448))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [FP8, FP8_FNUZ, torch.int8], ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.037, 3 / 448])
def test_every_bf16_value_gets_the_code_of_a_true_division(scale, dtype, kernel_device):
    x = torch.arange(-(2**15), 2**15, device=kernel_device).short().view(torch.bfloat16)
    op = static_quantize(x[~x.isnan()].view(1, -1), scale, dtype)
    assert_same_bits(run_kernel(op)["codes"], reference(op)["codes"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_silu_of_every_value_is_within_one_step_of_eagers_and_its_gated_product_within_two(dtype):
    """SiLU of 5.9375 is 1e-7 from a tie in bf16, and its two roundings give 7.1875 and 7.25 with this `up`."""
    gates = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    gates = gates[(gates.abs() > 1e-30) & (gates.abs() < 80), None].repeat(1, 8)  # beyond, exp overflows in fp32
    for up, most in ((1.0, 1), (1.21875, 2)):
        silu = Activation(gates, "silu", torch.full_like(gates, up), torch.float32, dtype, dtype)
        outputs = run_kernel(op := RowOp(silu, EPILOGUES["token"](gates), store_value=True))
        steps = steps_apart(outputs["value"], (expected := reference(op))["value"])
        assert steps.max() <= most
        assert_same_bits(*(each["scales"][steps[:, 0] == 0] for each in (outputs, expected)))


def test_a_value_just_past_a_tie_is_rounded_once(kernel_device):
    op = static_quantize(torch.tensor([[400.2, -400.01, 400.0, 1e9]], device=kernel_device), 1.0)
    assert run_kernel(op)["codes"].float().tolist() == [[416, -416, 384, 448]]


def test_fp8_by_integer_arithmetic_equals_the_cast(kernel_device):
    x = torch.cat([torch.arange(-(2**15), 2**15).short().view(torch.float16).float(), torch.tensor([400.2, 1e-30])])
    op = static_quantize(x.to(kernel_device).view(1, -1), 1.0)
    outputs = empty_outputs(op)
    if kernel_device == "cuda":
        run_row_kernel(op, outputs, installed(op.producer.x.device)._replace(casts_to_fp8=False))
    else:
        interpret(op, outputs, casts_to_fp8=False)
    torch.testing.assert_close(outputs["codes"].float(), reference(op)["codes"].float(), rtol=0, atol=0, equal_nan=True)


STEPS = [
    *(f"{name} 1.5; keep_if 7.0" for name in ("gt", "ge", "lt", "le", "eq", "ne")),
    *(
        f"{name} {argument}"
        for name in ("add", "mul", "div", "true_div", "over", "min", "max")
        for argument in (1.7, "$")
    ),
    *("square", "sqrt", "rsqrt", "log2", "exp2", "ceil", "floor", "rint", "pow2", "float16", "bfloat16"),
    "eq 0.0; mul 2.0; keep_unless 1.0",
]


@pytest.mark.parametrize("steps", STEPS)
def test_each_step_equals_its_reference(steps, kernel_device):
    x = torch.tensor([0, 0.3337, 0.5, 1, 1.5, 2.5, 4, 4.001, 77.7, torch.nan], device=kernel_device)[:, None]
    op = RowOp(
        Producer(x),
        Quantize(FP8, "token", parse("min 1.0"), torch.tensor(2.3, device=kernel_device), NO_STEPS, parse(steps)),
    )
    torch.testing.assert_close(run_kernel(op)["scales"], reference(op)["scales"], rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [769, 4096])
def test_a_row_does_not_depend_on_its_batch_or_on_the_run(width):
    x = activations(2048, width, dtype=torch.float32, device="cuda")
    op = make_op("norm", "token", x, store_value=True)
    whole = run_kernel(op)
    for rows in (1, 255, 256, 257, *[2048] * 200):
        part = run_kernel(dataclasses.replace(op, producer=dataclasses.replace(op.producer, x=x[-rows:])))
        for name, output in part.items():
            assert_same_bits(output, whole[name][-rows:])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [14336, 28672])
def test_wide_rows_that_prefetch_meet_the_contract(width):
    op = make_op("gated_silu", "token", activations(1031, width, device="cuda"))
    with Contract() as contract:
        contract.check(run_kernel(op), reference(op), torch.bfloat16)


@pytest.mark.gpu
def test_a_chain_of_dependent_launches_reads_what_the_last_one_wrote():
    x, weight = activations(300, 4096, device="cuda"), torch.ones(4096, dtype=torch.bfloat16, device="cuda")

    def chain(after_each=lambda: None):
        y, total = x, x
        for _ in range(50):
            y, total = ops.rms_norm(y, weight, 1e-5, residual=total)
            after_each()
        return total

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = chain()
    for _ in range(20):
        graph.replay()
        assert_same_bits(total, expected)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.empty(175000, 12288, dtype=torch.float16, device="cuda")
    x[0], x[-1] = activations(2, 12288, dtype=torch.float16, device="cuda")
    far_apart = x.as_strided((2, 12288), (2**31, 1))
    far_apart[1] = x[-1]
    op = make_op("norm", "token", x[-1:])
    expected = run_kernel(op)
    for rows in (x, far_apart):
        outputs = run_kernel(dataclasses.replace(op, producer=dataclasses.replace(op.producer, x=rows)))
        for name, output in outputs.items():
            assert_same_bits(output[-1:], expected[name])


@pytest.mark.gpu
def test_token_counts_share_one_build():
    def builds():
        return sum(len(cache[0]) for cache in row_kernel.device_caches.values())

    for producer, epilogue, width in [("add_norm", "group64_pow2_column", 4096), ("gated_silu", "token", 96)]:
        counts = []
        for tokens in (1, 2, 16, 17, 1024, 4097):
            run_kernel(make_op(producer, epilogue, activations(tokens, width, device="cuda")))
            counts.append(builds())
        assert len(set(counts)) == 1
