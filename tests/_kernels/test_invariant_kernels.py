"""With `batch_invariant`, each op gives a token the same bits in any batch, and those are right."""

import contextlib
import dataclasses
from array import array

import pytest
import torch
from support.attention import assert_within_contract, make_attention
from support.calls import call
from support.cases import EPILOGUES
from support.checks import assert_same_bits, relative_error
from support.experts import SILU, make_experts
from support.experts import exact_products as exact_experts
from support.interpreter import dots_like_tensor_cores, running_kernels
from support.matmul import FP8, exact_products, make_matmul
from support.weight_only import exact_products as exact_linears
from support.weight_only import make_linear

from torchweld._engine import shapes
from torchweld._engine.packing import Batch
from torchweld._engine.scheduler import Chunk
from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE, pages_for
from torchweld._ir.specs import (
    Activate,
    Adapter,
    AttentionOp,
    ExpertsOp,
    LinearOp,
    Lora,
    LoraOp,
    MatmulOp,
    Paging,
    SortOp,
)
from torchweld._reference import lora

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROUNDING = {BF16: 2**-8, FP16: 2**-10, FP32: 1e-6}  # of a result, with room for that of the weights


@pytest.fixture
def run(kernel_device):
    def invariant(op):
        with (
            running_kernels(kernel_device),
            dots_like_tensor_cores() if kernel_device == "cpu" else contextlib.nullcontext(),
        ):
            return list(call(dataclasses.replace(op, batch_invariant=True)).values())

    return invariant


@pytest.fixture
def counts(kernel_device):
    """Each has another tiling. The largest is the whole batch."""
    return (1, 20, 130) if kernel_device == "cpu" else (1, 2, 9, 17, 33, 65, 128, 129, 257, 1000, 5000)


def last(spec, count, *fields):
    """The last tokens, which so lie elsewhere in their tiles."""
    kept = {name: getattr(spec, name) for name in fields if getattr(spec, name) is not None}
    return dataclasses.replace(spec, **{name: each[-count:].clone() for name, each in kept.items()})


def whole_batch(results_of, counts):
    whole = results_of(counts[-1])
    for count in counts[:-1]:
        for part, every in zip(results_of(count), whole, strict=True):
            assert_same_bits(part, every[-len(part) :])
    return whole


@pytest.mark.parametrize(
    ("codes", "block"), [(FP8, None), (FP8, (128, 128)), (torch.int8, None), (torch.int8, (16, 64))]
)
def test_matmuls(codes, block, run, counts, kernel_device):
    spec = make_matmul(counts[-1], [128], 1024, codes, block, FP32, kernel_device)
    (product,) = whole_batch(lambda count: run(MatmulOp(last(spec, count, "codes", "scale"))), counts)
    assert relative_error(product, exact_products(spec)[0]) < 2**-11  # tensor cores keep about 14 bits of FP8 sums


def test_the_activation_of_a_matmul(run, counts, kernel_device):
    spec = make_matmul(counts[-1], [128, 128], 256, FP8, (128, 128), device=kernel_device)
    ending = Activate("silu", FP32, BF16, BF16), EPILOGUES["group128"](spec.codes)
    codes, scales = whole_batch(lambda count: run(MatmulOp(last(spec, count, "codes", "scale"), *ending)), counts)
    gate, up = exact_products(spec)
    assert relative_error(codes.float() * scales, torch.nn.functional.silu(gate) * up) < 2**-4


@pytest.mark.sweep(dtype=[FP16, FP32])  # bf16 rounds most differences away, unless results are as many as on a GPU
@pytest.mark.parametrize(
    ("name", "dtype"), [(None, BF16), (None, FP16), (None, FP32), ("int4", FP16), ("int4_zeros", FP32), ("nvfp4", BF16)]
)
def test_linear_layers(name, dtype, run, counts, kernel_device):
    spec = make_linear(name, counts[-1], [100], 512 if dtype == FP32 else 2048, dtype, kernel_device, biased=True)
    (product,) = whole_batch(lambda count: run(LinearOp(last(spec, count, "x"))), counts)
    assert relative_error(product, exact_linears(spec)[0]) < ROUNDING[dtype]


@pytest.mark.sweep(name=["fp8_block_codes"])
@pytest.mark.parametrize("name", ["fp8_block_codes", "fp8_codes", "mxfp4", "values"])
def test_experts(name, run, counts, kernel_device):
    dtype = FP32 if name.endswith("codes") else BF16
    spec = make_experts(name, counts[-1], 2, 4, 128, 512, dtype, kernel_device)
    factors = torch.rand(counts[-1], 2, device=kernel_device)

    def summed(count):
        part = last(spec, count, "x", "scale", "chosen")
        (order,) = run(SortOp(part.chosen, 4))
        return run(ExpertsOp(dataclasses.replace(part, order=order), factors=factors[-count:].clone()))

    expected = (next(exact_experts(spec)).unflatten(0, factors.shape) * factors[..., None]).sum(1)
    assert relative_error(whole_batch(summed, counts)[0], expected) < max(ROUNDING[dtype], 2**-11)


def test_the_activation_of_experts(run, counts, kernel_device):
    spec = make_experts("fp8_block_codes", counts[-1], 1, 2, 128, 256, device=kernel_device, stacks=2)
    ending = SILU, EPILOGUES["group128"](spec.x)
    codes, scales = whole_batch(
        lambda count: run(ExpertsOp(last(spec, count, "x", "scale", "chosen"), *ending)), counts
    )
    gate, up = exact_experts(spec)
    assert relative_error(codes.float() * scales, torch.nn.functional.silu(gate) * up) < 2**-4


def test_lora(run, kernel_device):
    x, base, down, up = (torch.randn(shape, device=kernel_device) for shape in [(20, 300), (20, 40), (2, 300), (40, 2)])
    adapter = Adapter(base, down, up, torch.ones((), device=kernel_device))
    (total,) = whole_batch(lambda count: run(LoraOp(Lora(x[-count:], [last(adapter, count, "base")]))), (1, 20))
    assert relative_error(total, lora.updated(x, adapter)) < 1e-5
    many = dataclasses.replace(adapter, base=base[:1].expand(70000, -1))
    with pytest.raises(ValueError, match="needs max_num_batched_tokens <= 65535"):
        run(LoraOp(Lora(x[:1].expand(70000, -1), [many])))


def paged(dense, chunks):
    """Each (start, end) is a chunk of the one sequence in `dense`. Pages that its window has left hold NaN."""
    blocks, window = pages_for(dense.keys.shape[2]), dense.window
    keys, values = (
        torch.cat([each.new_full((each.shape[1], PAGE_SIZE, each.shape[3]), torch.nan), each[0]], 1)
        .unflatten(1, (-1, PAGE_SIZE))
        .transpose(0, 1)
        .contiguous()
        for each in (dense.keys, dense.values)
    )

    def block_table(start):
        left = max(start - window + 1, 0) // PAGE_SIZE if window else 0
        return array("i", [NULL_PAGE] * left + list(range(left + 1, blocks + 1)))

    batch = Batch([Chunk(array("q", [0] * (end - at)), at, block_table(at), end - at) for at, end in chunks], [window])
    shape = shapes.exact(batch, may_pad=False)
    table = torch.from_numpy(batch.pack(shape)).to(keys.device)
    places = table[shape.work.start - shape.rows : shape.work.start].long()
    wanted = [position for start, end in chunks for position in range(start, end)]
    queries = dense.queries.transpose(0, 2)[wanted]
    queries[places] = queries.clone()
    paging = Paging(table, torch.tensor(shape.work))
    return dataclasses.replace(dense, queries=queries, keys=keys, values=values, paging=paging), places, wanted


@pytest.mark.parametrize(
    "case",
    [{}, {"dtype": FP32, "window": 70, "softcap": 3.0}, {"fp8": True, "sinks": True, "window": 21, "heads": (3, 1)}],
    ids=["plain", "window and cap", "fp8, sinks and window"],
)
def test_attention_however_a_sequence_is_cut(case, run, kernel_device):
    length = 208 if kernel_device == "cpu" else 2208
    sizes = {"heads": (2, 1), "size": 32 if kernel_device == "cpu" else 128}
    dense = make_attention(kernel_device, batch=1, queries=length, slots=length, **sizes | case)

    def rows(chunks):
        spec, places, wanted = paged(dense, chunks)
        return run(AttentionOp(spec))[0][places], wanted

    whole, _ = rows([(0, length)])
    assert_within_contract(whole.transpose(0, 1), dense)
    decodes = [(position, position + 1) for position in (0, 63, 64, 150, length - 1)]
    for chunks in decodes, decodes[-1:], [(0, 37), (37, 101), *decodes[3:], (101, length)]:
        part, wanted = rows(chunks)
        assert_same_bits(part, whole[wanted])
