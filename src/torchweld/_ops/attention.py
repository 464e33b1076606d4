"""The attention family: its checks, and the choice among our kernels, PyTorch's and the reference."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention

from torchweld import _reference
from torchweld._ir import operands
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand
from torchweld._ir.paging import PAGE_SIZE, WorkSizes
from torchweld._ir.specs import ACTIVATION_DTYPES, FP8, Attention, AttentionOp, Producer, RowOp, fits_in_a_head
from torchweld._ops import outputs, rows
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.family import ALL_AXES, NO_AXES, Family, Plan, gpu_for
from torchweld._ops.registry import planner_of
from torchweld._reference import attention as reference
from torchweld._reference import paged_attention

HEAD_SIZES = range(8, 257, 8)  # that the kernels take
PAGED_HEAD_SIZES, ROTARY_SIZES = range(8, 513, 8), range(8, 129, 8)

# Measured on an H100. Up to these sizes our kernel with its epilogue is ahead of cuDNN and a quantize kernel.
_MOST_QUERIES = 127
_MOST_CAUSAL_ROWS = 32768  # queries of all heads; twice as many if heads share their keys
_MOST_SCORES = 2**21
_RECURRING_LENGTHS = 256  # cuDNN takes 80 ms to plan for each new length, so varying ones must be multiples of this


def _check(spec: Attention[Tensor]) -> None:
    q, k, v = spec.queries, spec.keys, spec.values
    check_dtype("queries", q.dtype, ACTIVATION_DTYPES)
    check_operand("keys", k, (q.dtype, FP8), q)
    check_operand("values", v, (k.dtype,), q)
    if q.dim() != 4 or k.dim() != 4:
        shapes = f"{list(q.shape)} and {list(k.shape)}"
        raise ValueError(f"queries and keys must be [batch, heads, tokens, head size], but have shapes {shapes}")
    if spec.paging is None:
        check_shape("keys", k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    else:
        check_shape("queries", q, (*q.shape[:2], 1, q.shape[3]))
        check_shape("keys", k, (*k.shape[:2], PAGE_SIZE, q.shape[3] - spec.is_latent * v.shape[-1]))
        check_operand("table", spec.paging.table, (torch.int32,), q)
    check_shape("values", v, (*k.shape[:3], v.shape[-1]) if spec.is_latent and spec.paging else k.shape)
    if q.shape[1] == 0 or q.shape[3] == 0:
        raise ValueError(f"queries need heads that are not empty, but have shape {list(q.shape)}")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"the keys' {k.shape[1]} heads must divide the queries' {q.shape[1]}")
    for name, scale in (("key_scale", spec.key_scale), ("value_scale", spec.value_scale)):
        if (scale is None) == (k.dtype == FP8):
            raise ValueError(f"FP8 keys and values need a {name}, and others take none")
        if scale is not None:
            check_operand(name, scale, (torch.float32,), q)
            if scale.numel() != 1:
                raise ValueError(f"{name} must have one element, but has shape {list(scale.shape)}")
    if spec.sinks is not None:
        check_operand("sinks", spec.sinks, ACTIVATION_DTYPES, q)
        check_shape("sinks", spec.sinks, q.shape[1:2])
    _check_visibility(spec)


def _broadcasts(mask: Sequence[int], shape: Sequence[int]) -> bool:
    sizes = zip(reversed(mask), reversed(shape), strict=False)
    return len(mask) <= 4 and all(have == want or have == 1 for have, want in sizes)


def _check_visibility(spec: Attention[Tensor]) -> None:
    q = spec.queries
    if spec.lengths is not None:
        check_operand("lengths", spec.lengths, (torch.int32, torch.int64), q)
        check_shape("lengths", spec.lengths, q.shape[:1])
    if spec.mask is not None:
        check_operand("mask", spec.mask, (torch.bool, *ACTIVATION_DTYPES), q)
        full = [*q.shape[:3], spec.keys.shape[2]]
        if not _broadcasts(spec.mask.shape, full):
            raise ValueError(f"mask must broadcast to {full}, but has shape {list(spec.mask.shape)}")
    if spec.window is not None and not (spec.causal and 0 < spec.window < 2**31):
        raise ValueError(f"window must be a count of 1 or more and needs causal=True, but is {spec.window}")
    if spec.softcap is not None and not 0 < spec.softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, but is {spec.softcap}")


def _outputs_of(op: AttentionOp[Any]) -> outputs.Outputs:
    return outputs.Outputs(op.epilogue, op.store_value, value=op.producer.queries.dtype)


def _gpu_for(spec: Attention[Any], device: torch.device) -> Gpu | None:
    needs = Needs.FP8 if spec.keys.dtype == FP8 else Needs.KERNELS
    gpu, size = gpu_for(device, needs), spec.sized_like_output.shape[3]
    if spec.paging is None:
        return gpu if size in HEAD_SIZES else None
    if gpu and spec.queries.dtype == torch.float32 and size > HEAD_SIZES[-1] and not gpu.large_shared_memory:
        return None  # the smallest tiles take 104 KB
    return gpu if size in PAGED_HEAD_SIZES and (not spec.is_latent or spec.keys.shape[3] in ROTARY_SIZES) else None


def _with_epilogue(op: AttentionOp[Tensor], value: Tensor) -> dict[str, Tensor]:
    return _reference.run(RowOp(Producer(value), op.epilogue)) if op.epilogue else {"value": value}


def _may_be_faster_in_pytorch(spec: Attention[Operand]) -> bool:
    """Our kernel skips what a boolean mask hides, and PyTorch's does not."""
    if spec.keys.dtype == FP8 or spec.lengths is not None or spec.window or not reference.has_plain_softmax(spec):
        return False
    return spec.mask is None or (spec.mask.dtype == spec.queries.dtype and not spec.causal)


def _pytorch_is_faster(
    spec: Attention[Operand], gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> bool:
    """Never looks at the epilogue, so that fusing one changes no bit."""
    (batch, heads, count, head_size), slots = q.shape, k.shape[2]
    if (spec.causal and count != slots) or (bias is None and count <= _MOST_QUERIES):
        return False
    if gpu.is_measured:
        if spec.sizes_vary and (count % _RECURRING_LENGTHS or slots % _RECURRING_LENGTHS):
            return False
        rows, most_causal_rows = batch * heads * count, _MOST_CAUSAL_ROWS * (1 + (heads > k.shape[1]))
        is_small = rows <= most_causal_rows if spec.causal else rows * slots <= _MOST_SCORES
        if is_small and bias is None and head_size in (64, 128):
            return False
    parameters = SDPAParams(q, k, v, bias, 0.0, spec.causal, True)
    # On some other GPUs, PyTorch would build the whole matrix of scores rather than call cuDNN.
    return (gpu.is_measured and can_use_cudnn_attention(parameters)) or can_use_flash_attention(parameters)


class _EpilogueChoice:
    """Runs an op's epilogue in its kernels where they can, or else in a row kernel after them."""

    def __init__(self, op: AttentionOp[Operand], gpu: Gpu, device: torch.device, kernels: Callable[..., Any]) -> None:
        heads, head_size, quant = op.producer.queries.shape[1], op.producer.sized_like_output.shape[3], op.epilogue
        self._width = heads * head_size
        self.after = rows.plan_epilogue(op, op.producer.queries.dtype, self._width, device)
        stored = _outputs_of(plain := dataclasses.replace(op, epilogue=None))
        self._allocate_plain, self.plain = stored.on(device), kernels(plain, stored.operands, gpu)
        self._fused = None
        if quant is not None and quant.granularity != "tensor" and gpu_for(device, Needs.of(quant)):
            self._fused = (stored := _outputs_of(op)).on(device), kernels(op, stored.operands, gpu)
        self.fits_in_a_head = quant is not None and fits_in_a_head(quant, head_size)  # or else only a merge fuses

    def run(
        self, tensors: Sequence[Tensor], q: Tensor, tokens: tuple[int, int], fuses: bool, *how: Any
    ) -> list[Tensor]:
        fused = self._fused if fuses else None
        allocate, kernels = fused or (self._allocate_plain, self.plain)
        batch, count = tokens
        kernels(tensors, results := allocate(q, (batch, count, self._width), batch * count), *how)
        return results if fused else self.after(*tensors, *results)


class _Plan:
    def __init__(self, op: AttentionOp[Operand], gpu: Gpu, device: torch.device) -> None:
        from torchweld._kernels.attention.plan import AttentionKernels, tiling_of  # a CPU needs no Triton

        self._op, self._gpu = op, gpu
        self._tiling = functools.partial(tiling_of, op.producer, gpu)
        self._tiles = functools.lru_cache(maxsize=1024)(self._tiles)  # type: ignore[method-assign]
        self._asks_pytorch = _may_be_faster_in_pytorch(op.producer)
        self._choice = _EpilogueChoice(op, gpu, device, AttentionKernels)

    def _tiles(self, q: torch.Size, k: torch.Size, v: torch.Size, mask: torch.Size | None, lengths: int | None) -> Any:
        """None if the shapes are empty, or do not fit together."""
        (batch, heads, count, _), (key_batch, _, slots, _) = q, k
        fits = batch and count and slots and batch == key_batch and v == k and lengths in (None, batch)
        if not fits or (mask is not None and not _broadcasts(mask, (batch, heads, count, slots))):
            return None
        return self._tiling(batch, count, slots)

    def __call__(self, *tensors: Tensor, digests: Any = None) -> list[Tensor]:
        spec = self._op.producer
        q, k, v = tensors[spec.queries.index], tensors[spec.keys.index], tensors[spec.values.index]
        mask = None if spec.mask is None else tensors[spec.mask.index]
        lengths = None if spec.lengths is None else tensors[spec.lengths.index].shape[0]
        tiles = self._tiles(shape := q.shape, k.shape, v.shape, None if mask is None else mask.shape, lengths)
        if tiles is None:
            return ATTENTION.run_reference(self._op, *tensors)
        if self._asks_pytorch:
            bias = None if mask is None else mask[(None,) * (4 - mask.dim())]  # as PyTorch's kernels need
            if _pytorch_is_faster(spec, self._gpu, q, k, v, bias):
                value = reference.through_pytorch(q, k, v, bias, spec.causal, spec.scale)
                # With the strides that the shape rule promises, even on axes of one element.
                return self._choice.after(*tensors, value.contiguous().view(-1).view(value.shape))
        fuses = self._choice.fits_in_a_head or tiles.splits > 1
        return self._choice.run(tensors, q, (shape[0], shape[2]), fuses, tiles, digests)


class _PagedPlan:
    def __init__(self, op: AttentionOp[Operand], gpu: Gpu, device: torch.device) -> None:
        from torchweld._kernels.attention.paged_plan import InvariantKernels, PagedKernels  # a CPU needs no Triton

        self._spec = spec = op.producer
        self._choice = _EpilogueChoice(op, gpu, device, InvariantKernels if op.batch_invariant else PagedKernels)
        self._may_be_dense = not (spec.window or spec.is_latent) and reference.has_plain_softmax(spec)
        self._may_be_dense &= spec.queries.shape[3] in HEAD_SIZES and not op.batch_invariant

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        assert self._spec.paging is not None
        sizes = WorkSizes(*tensors[self._spec.paging.sizes.index].tolist())
        q, plain = tensors[self._spec.queries.index], self._choice.plain
        if plain.is_persistent(q.shape[0], sizes):
            return self._choice.run(tensors, q, (q.shape[0], 1), False, sizes)
        if sizes.whole_prompt and self._may_be_dense:
            return self._choice.after(*tensors, _whole_prompt(operands.bind(self._spec, tensors), sizes))
        all_merge = not sizes.prefills and plain.decode_tiling(sizes.decodes, sizes.longest).splits > 1
        return self._choice.run(tensors, q, (q.shape[0], 1), self._choice.fits_in_a_head or all_merge, sizes)


def _whole_prompt(spec: Attention[Tensor], sizes: WorkSizes) -> Tensor:
    """A copy of its keys and values costs less than cuDNN saves. Padding repeats the last of them."""
    slots = torch.arange(len(spec.queries), device=spec.queries.device).clamp_(max=sizes.whole_prompt - 1)
    dense = paged_attention.as_dense(spec, spec.queries, sizes.end, slots)
    q = dense.queries
    k, v = (
        reference.dequantized(dense.keys, spec.key_scale, q.dtype),
        reference.dequantized(dense.values, spec.value_scale, q.dtype),
    )
    op, tensors = operands.split(AttentionOp(Attention(q, k, v, spec.scale, causal=True, sizes_vary=True)))
    return planner_of(operands.to_text(op))(*tensors)[0].view(len(slots), 1, -1)


def _attend(spec: Attention[Tensor], may_look: bool = False) -> Tensor:
    return paged_attention.attend(spec) if spec.paging else reference.attend(spec, may_look)


class AttentionFamily(Family):
    kind = AttentionOp
    op_names = fusion_names = ("attention", "attention_quant")
    reorders_sums = terms_cancel = True

    def name_of(self, op: AttentionOp[Any]) -> str:
        return "attention" if op.epilogue is None else "attention_quant"

    def output_names(self, op: AttentionOp[Any]) -> list[str]:
        return outputs.names(op.epilogue, op.store_value)

    def empty_outputs(self, op: AttentionOp[Tensor]) -> list[Tensor]:
        spec = op.producer
        given = spec.queries, spec.keys, spec.values, spec.mask, spec.lengths, spec.sinks
        sized = [each for each in given if each is not None]
        if all(isinstance(size, int) for each in sized for size in each.shape):  # or else at run time, with no guard
            _check(spec)
        outputs.check_epilogue(op.epilogue, spec.queries)
        batch, heads, count, _ = spec.queries.shape
        return _outputs_of(op)(spec.queries, (batch, count, heads * spec.sized_like_output.shape[3]))

    def reference(self, op: AttentionOp[Tensor]) -> dict[str, Tensor]:
        return _with_epilogue(op, _attend(op.producer, may_look=op.producer.queries.is_cpu))

    def oracle(self, op: AttentionOp[Tensor]) -> dict[str, Tensor]:
        """In fp32 where kernels run, since they do not round an FP8 cache's values to 16 bits."""
        spec = op.producer
        if _gpu_for(spec, spec.queries.device) is None:
            return self.reference(op)
        keys, values = (each if each.dtype == FP8 else each.float() for each in (spec.keys, spec.values))
        wide = dataclasses.replace(spec, queries=spec.queries.float(), keys=keys, values=values)
        return _with_epilogue(op, _attend(wide).to(spec.queries.dtype))

    def differentiable(self, op: AttentionOp[Tensor]) -> dict[str, Tensor]:
        _check(op.producer)
        return {} if op.epilogue else {"value": _attend(op.producer)}

    def digested(self, op: AttentionOp[Operand]) -> Operand | None:
        return None if op.producer.paging else op.producer.mask

    def fixed_axes(self, stage: Any, field: str) -> slice:
        if field in ("queries", "keys", "values"):
            return slice(1, None, 2)
        return NO_AXES if field in ("mask", "lengths", "table", "sizes") else ALL_AXES

    def plan_kernels(self, op: AttentionOp[Operand], device: torch.device) -> Plan | None:
        gpu = _gpu_for(op.producer, device)
        return gpu and (_PagedPlan if op.producer.paging else _Plan)(op, gpu, device)


ATTENTION = AttentionFamily()
