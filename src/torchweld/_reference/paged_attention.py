"""Attention of a packed batch over a paged cache: dense attention for each work item, on a copy of its slots."""

import dataclasses

import torch
from torch import Tensor

from torchweld._ir.paging import PAGE_SIZE, WorkItem, WorkSizes
from torchweld._ir.specs import Attention
from torchweld._reference import attention


def as_dense(spec: Attention[Tensor], queries: Tensor, block_table: int, slots: Tensor) -> Attention[Tensor]:
    """For some `queries` of `spec`, over `slots` of the sequence whose block table starts there."""
    assert spec.paging is not None
    sizes = WorkSizes(*spec.paging.sizes.tolist())
    pages, offsets = spec.paging.table[block_table + sizes.group :: sizes.groups][slots // PAGE_SIZE], slots % PAGE_SIZE

    def gathered(cache: Tensor) -> Tensor:
        # PyTorch gathers element by element, so wide elements are faster.
        wide = cache if cache.shape[3] * cache.itemsize % 8 else cache.view(torch.int64)
        return wide[pages, :, offsets].view(cache.dtype).transpose(0, 1)[None]

    keys, values = gathered(spec.keys), gathered(spec.values)
    if spec.is_latent:
        values = attention.dequantized(values, spec.value_scale, queries.dtype)
        keys = torch.cat([values, attention.dequantized(keys, spec.key_scale, queries.dtype)], -1)
        spec = dataclasses.replace(spec, key_scale=None, value_scale=None, is_latent=False)
    return dataclasses.replace(spec, queries=queries.transpose(0, 2), keys=keys, values=values, paging=None)


def attend(spec: Attention[Tensor]) -> Tensor:
    """Prefix items only save reading, so they play no part here."""
    assert spec.paging is not None
    sizes, (tokens, heads, _, _) = WorkSizes(*spec.paging.sizes.tolist()), spec.queries.shape
    items = spec.paging.table[sizes.start : sizes.end].view(-1, len(WorkItem._fields))
    rows = spec.queries.new_zeros(tokens, 1, heads * spec.sized_like_output.shape[3])
    for item in map(WorkItem._make, items[: sizes.decodes + sizes.prefills].tolist()):
        if item.tokens and item.length:
            own = slice(item.first, item.first + item.tokens)
            first_seen = max(item.length - item.tokens - spec.window + 1, 0) if spec.window else 0
            slots = torch.arange(first_seen, item.length, device=rows.device)
            dense = as_dense(spec, spec.queries[own], item.block_table, slots)
            rows[own, 0] = attention.attend(dense, may_look=rows.is_cpu)[0]
    return rows
