"""Packed batches over a paged cache, made from dense sequences that an oracle can attend to."""

import dataclasses
import random
from array import array
from typing import NamedTuple

import torch

from support.attention import make_attention
from torchweld._engine import shapes
from torchweld._engine.limits import Limits
from torchweld._engine.packing import Batch
from torchweld._engine.scheduler import Chunk
from torchweld._ir.paging import PAGE_SIZE, pages_for
from torchweld._ir.specs import Attention, Paging

GROUPS, GROUP = 2, 1


class Paged(NamedTuple):
    spec: Attention
    sequences: list[tuple[Attention, list[int]]]  # each as a dense attention, with its tokens' places in the batch


def make_paged(device, chunks, shared=0, padded=False, unused=torch.nan, **case):
    """`chunks` are (tokens, length). The first `shared` slots of those that are longer lie in the same pages."""
    dense = [make_attention(device, batch=1, queries=count, slots=length, **case) for count, length in chunks]
    blocks = [pages_for(length) for _, length in chunks]
    free = random.Random(0).sample(range(1, 1 + sum(blocks)), sum(blocks))
    like = dense[0].keys
    pools = [torch.full((1 + len(free), like.shape[1], PAGE_SIZE, like.shape[3]), unused, device=device) for _ in "kv"]
    scheduled, first_pages = [], None
    for index, ((count, length), spec) in enumerate(zip(chunks, dense, strict=True)):
        pages = [free.pop() for _ in range(blocks[index])]
        start = shared if first_pages and length - count >= shared else 0
        first_pages = first_pages or pages
        pages[: start // PAGE_SIZE] = first_pages[: start // PAGE_SIZE]
        slots = torch.arange(start, length, device=device)
        for pool, own, first in zip(pools, (spec.keys, spec.values), (dense[0].keys, dense[0].values), strict=True):
            own[:, :, :start] = first[:, :, :start]
            held = torch.tensor(pages, device=device)[slots // PAGE_SIZE]
            pool[held, :, slots % PAGE_SIZE] = own[0, :, start:].float().transpose(0, 1)
        table = array("i", [each for page in pages for each in (0, page)])
        scheduled.append(Chunk(array("q", [0] * count), length - count, table, count))

    windows = (8, None)
    batch = Batch(scheduled, windows)
    shape = shapes.recurring(batch, Limits(1, 1 << 14, 1 << 14, 512, 1 << 14, 512, windows)) if padded else None
    shape = shape or shapes.exact(batch, may_pad=padded)
    table = torch.from_numpy(batch.pack(shape))
    places = table[shape.work.start - shape.rows :][: batch.rows].split([count for count, _ in chunks])
    queries = dense[0].queries.new_ones(shape.tokens, dense[0].queries.shape[1], 1, like.shape[3])
    for spec, own in zip(dense, places, strict=True):
        queries[own] = spec.queries.transpose(0, 2)
    paging = Paging(table.to(device), torch.tensor(shape.work._replace(group=GROUP)))
    keys, values = (pool.to(like.dtype) for pool in pools)
    spec = dataclasses.replace(dense[0], queries=queries, keys=keys, values=values, paging=paging)
    return Paged(spec, [(each, own.tolist()) for each, own in zip(dense, places, strict=True)])


def make_latent(device, chunks, latent_size=64, rotary_size=16, heads=4, **case):
    """The oracle's keys are whole, and its values are their latents, with zeros for the rotary part."""
    size, scale = latent_size + rotary_size, 0.11
    spec, sequences = make_paged(device, chunks, heads=(heads, 1), size=size, scale=scale, **case)
    latents, rotary = (each.contiguous() for each in spec.keys.split([latent_size, rotary_size], -1))
    spec = dataclasses.replace(spec, keys=rotary, values=latents, value_scale=spec.key_scale, is_latent=True)
    if spec.key_scale is not None:  # other scales for the same products
        queries = torch.cat([spec.queries[..., :latent_size], spec.queries[..., latent_size:] / 2], -1)
        spec = dataclasses.replace(spec, queries=queries, key_scale=spec.key_scale * 2)
    own = [
        (each, each.keys.float().index_fill(3, torch.arange(latent_size, size, device=device), 0), places)
        for each, places in sequences
    ]
    return Paged(
        spec,
        [
            (dataclasses.replace(each, values=values.to(each.keys.dtype), value_scale=each.key_scale), places)
            for each, values, places in own
        ],
    )
