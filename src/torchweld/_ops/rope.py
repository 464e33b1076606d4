"""The RoPE families: rotate, with a norm for each head before that, and perhaps quantize and cache after it."""

from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.gpus import Needs
from torchweld._ir.operands import Operand, bind, tensors_of
from torchweld._ir.specs import ACTIVATION_DTYPES, Norm, Producer, RopeOp, RotateOp, RowOp
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.family import ALL_AXES, LAST_AXIS, NO_AXES, Family, Plan, gpu_for
from torchweld._ops.rows import check as check_rows
from torchweld._reference import rope as reference

_INDICES = (torch.int32, torch.int64)
_FIXED_AXES = {"cos": LAST_AXIS, "sin": LAST_AXIS, "slots": NO_AXES, "rows": NO_AXES}
_FIXED_AXES |= dict.fromkeys(["x", "values", "key_cache", "value_cache"], slice(1, None, 2))


def _tokens(op: RopeOp[Tensor] | RotateOp[Tensor]) -> int:
    return sum(rows.x.shape[2] for rows in (op.queries, *getattr(op, "leads", ())[:1]))


def _check_rotation(op: RopeOp[Tensor] | RotateOp[Tensor]) -> None:
    q, k, cos, leads = op.queries.x, op.keys.x, op.rotation.cos, getattr(op, "leads", ())
    if len(leads) not in (0, 2) or any(rows.x.dim() != 4 for rows in (op.queries, op.keys, *leads)):
        raise ValueError("queries and keys must be [batch, heads, tokens, head size], and both or neither have leads")
    (batch, _, own_tokens, size), tokens = q.shape, _tokens(op)
    check_shape("keys", k, (batch, k.shape[1], own_tokens, size))
    for rows, lead in zip((op.queries, op.keys), leads, strict=False):
        check_shape("leads", lead.x, (batch, rows.x.shape[1], tokens - own_tokens, size))
    for name, angles in (("cos", cos), ("sin", op.rotation.sin)):
        check_operand(name, angles, ACTIVATION_DTYPES, q)
        *sizes, width = (1, 1, 1, 1, *angles.shape)[-4:]
        broadcasts = all(have in (1, want) for have, want in zip(sizes, (batch, 1, tokens), strict=True))
        covered = width * op.rotation.repeats
        if not (broadcasts and angles.dim() <= 4 and width == cos.shape[-1] and covered <= size and covered % 2 == 0):
            raise ValueError(f"{name} must broadcast to {[batch, 1, tokens]} by an even width of at most {size}")
    for rows in (op.queries, op.keys, *leads):
        check_operand("queries and keys", rows.x, ACTIVATION_DTYPES, q)
        check_rows(RowOp(rows))
    check_dtype("rotated_dtype", op.rotation.rotated_dtype, ACTIVATION_DTYPES)


def _check(op: RopeOp[Tensor]) -> None:
    _check_rotation(op)
    q, k, write = op.queries.x, op.keys.x, op.write
    batch, _, tokens, size = q.shape
    if not (write.key_cache.dim() == write.value_cache.dim() == 4):
        raise ValueError("caches must have four axes")
    check_shape("values", write.values, k.shape)
    for name, rows, quant, cache in (
        ("key_cache", op.keys, op.key_quant, write.key_cache),
        ("value_cache", Producer(write.values), op.value_quant, write.value_cache),
    ):
        check_operand("keys and values", rows.x, ACTIVATION_DTYPES, q)
        check_rows(RowOp(rows, quant))
        check_operand(name, cache, (quant.code_dtype, torch.uint8) if quant else (_dtypes(op)[name[:-6] + "s"],), q)
        places = (cache.shape[1], k.shape[1]) if write.is_token_major else (k.shape[1], cache.shape[2])
        count = batch if write.fills_rows else max(len(cache), batch if write.rows is None else 0)
        check_shape(name, cache, (count, *places, size))
        if cache.stride(3) != 1 or (quant and quant.granularity != "static"):
            raise ValueError(f"{name} must have dense heads, and a static scale if it holds codes")
    for name, indices in (("slots", write.slots), ("rows", write.rows)):
        if indices is not None:
            check_operand(name, indices, _INDICES, q)
            check_shape(name, indices, (tokens if write.rows is None else batch,))
    if write.rows is not None and tokens != 1:
        raise ValueError(f"with rows, each sequence has one token, but there are {tokens}")


def _dtypes(op: RopeOp[Any]) -> dict[str, torch.dtype]:
    return {
        "queries": op.rotation.rotated_dtype,
        "keys": op.key_quant.code_dtype if op.key_quant else op.rotation.rotated_dtype,
        "values": op.value_quant.code_dtype if op.value_quant else op.write.values.dtype,
    }


class RopeFamily(Family):
    """Its results are the queries, keys and values as [batch, tokens, heads, head size], or empty if not wanted."""

    kind = RopeOp
    op_names = ("rope_cache", "rope_quant_cache", "norm_rope_cache", "norm_rope_quant_cache")
    fusion_names = ("rope_cache",)
    written = ("key_cache", "value_cache")
    fixed_results = 3
    terms_cancel = True

    def name_of(self, op: RopeOp[Any]) -> str:
        return "norm_" * isinstance(op.keys, Norm) + "rope" + "_quant" * bool(op.key_quant) + "_cache"

    def output_names(self, op: RopeOp[Any]) -> list[str]:
        """Values that are not quantized are there already."""
        return ["queries", "keys", "values"][: 1 if not op.store_value else 3 if op.value_quant else 2]

    def empty_outputs(self, op: RopeOp[Tensor]) -> list[Tensor]:
        if all(isinstance(size, int) for _, _, each in tensors_of(op) for size in each.shape):
            _check(op)  # or else at run time, with no guard
        return self._allocate(op, op.queries.x)

    def _allocate(self, op: RopeOp[Any], q: Tensor) -> list[Tensor]:
        (batch, heads, tokens, size), wanted = q.shape, len(self.output_names(op))
        shapes = [(batch, tokens, count, size) for count in (heads, op.keys.x.shape[1], op.keys.x.shape[1])]
        return [
            q.new_empty(shapes[at] if at < wanted else 0, dtype=each) for at, each in enumerate(_dtypes(op).values())
        ]

    def reference(self, op: RopeOp[Tensor]) -> dict[str, Tensor]:
        return {name: heads.transpose(1, 2) for name, heads in reference.run(op).items()}

    def fixed_axes(self, stage: Any, field: str) -> slice:
        if field in self.written and stage.is_token_major:
            return slice(2, None)
        return _FIXED_AXES.get(field, ALL_AXES)

    def plan_kernels(self, op: RopeOp[Operand], device: torch.device) -> Plan | None:
        gpu = gpu_for(device, max(Needs.of(op.key_quant), Needs.of(op.value_quant)))
        if gpu is None or not (op.queries.x.shape[1] and op.keys.x.shape[1]):
            return None
        from torchweld._kernels.rope.plan import RopeKernel  # a CPU needs no Triton

        outputs = {name: Operand(index, dtype) for index, (name, dtype) in enumerate(_dtypes(op).items(), -3)}
        kernel = RopeKernel(op, {name: outputs[name] for name in self.output_names(op)}, gpu)
        checked = None

        def plan(*tensors: Tensor) -> list[Tensor]:
            nonlocal checked
            # Ten tensors share their token counts, so the checks are worth skipping when all layers repeat them.
            if (sizes := [each.shape for each in tensors] + [each.stride(3) for each in tensors[:2]]) != checked:
                _check(bind(op, tensors))
                checked = sizes
            q = tensors[op.queries.x.index]
            results = self._allocate(op, q)
            if q.numel():
                kernel((*tensors, *results), q.shape[0], q.shape[2])
            return results

        return plan


class RotateFamily(Family):
    """Its results are the queries and keys as [batch, tokens, heads, head size]."""

    kind = RotateOp
    op_names = ("rope", "norm_rope")
    fusion_names = ()  # it has that of the family that caches
    terms_cancel = True

    def name_of(self, op: RotateOp[Any]) -> str:
        return "norm_" * isinstance(op.keys, Norm) + "rope"

    def output_names(self, op: RotateOp[Any]) -> list[str]:
        return ["queries", "keys"]

    def empty_outputs(self, op: RotateOp[Tensor]) -> list[Tensor]:
        if all(isinstance(size, int) for _, _, each in tensors_of(op) for size in each.shape):
            _check_rotation(op)  # or else at run time, with no guard
        q = op.queries.x
        shapes = [(q.shape[0], _tokens(op), rows.x.shape[1], q.shape[3]) for rows in (op.queries, op.keys)]
        return [q.new_empty(shape, dtype=op.rotation.rotated_dtype) for shape in shapes]

    def reference(self, op: RotateOp[Tensor]) -> dict[str, Tensor]:
        return {name: heads.transpose(1, 2) for name, heads in reference.rotate(op).items()}

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return _FIXED_AXES.get(field, ALL_AXES)

    def plan_kernels(self, op: RotateOp[Operand], device: torch.device) -> Plan | None:
        gpu = gpu_for(device, Needs.KERNELS)
        if gpu is None or not (op.queries.x.shape[1] and op.keys.x.shape[1]):
            return None
        from torchweld._kernels.rope.plan import RopeKernel  # a CPU needs no Triton

        dtype, empty = op.rotation.rotated_dtype, _compat.allocator(device)
        outputs = {name: Operand(at, dtype) for at, name in enumerate(self.output_names(op), -2)}
        kernel, checked = RopeKernel(op, outputs, gpu), None
        first, lead = op.queries.x.index, op.leads[0].x.index if op.leads else None
        (_, heads, _, size), key_heads = op.queries.x.shape, op.keys.x.shape[1]
        width, key_width = heads * size, key_heads * size

        def plan(*tensors: Tensor) -> list[Tensor]:
            nonlocal checked
            if (sizes := [each.shape for each in tensors]) != checked:
                _check_rotation(bind(op, tensors))
                checked = sizes
            batch, _, tokens, _ = sizes[first]
            tokens += 0 if lead is None else sizes[lead][2]
            queries = empty((batch, tokens, heads, size), ((tokens or 1) * width, width, size, 1), dtype)
            keys = empty((batch, tokens, key_heads, size), ((tokens or 1) * key_width, key_width, size, 1), dtype)
            if batch and tokens and size:
                kernel((*tensors, queries, keys), batch, tokens)
            return [queries, keys]

        return plan


ROPE, ROTATE = RopeFamily(), RotateFamily()
