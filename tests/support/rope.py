"""Operands for the op between the projections and attention."""

import torch

from support.cases import epilogue_of, norm_weight
from torchweld import ops
from torchweld._ir import conventions
from torchweld._ir.specs import CacheWrite, Producer, RopeOp, RotateOp, Rotation


def make_rope(batch=3, tokens=1, heads=(6, 2), size=32, rotated=None, dtype=torch.bfloat16, device="cpu", **flags):
    """One token for each sequence goes to a row and a slot of its own. The `flags`: normed, fp8, wide, halved,
    interleaved, token_major, and strided for angles that are every other value of a table.
    """
    q, k, v = (
        torch.randn(batch, tokens, count, size, dtype=dtype, device=device).transpose(1, 2)
        for count in (*heads, heads[1])
    )
    inner = torch.float32 if flags.get("wide") else dtype
    repeats = 2 if flags.get("halved") else 1
    angles = 100 * torch.rand(batch, 1, tokens, (rotated or size) // repeats, device=device)
    tables = [each.to(inner) for each in (angles.cos(), angles.sin())]
    tables = torch.stack(tables, -1).unbind(-1) if flags.get("strided") else tables
    rotation = Rotation(*tables, inner, dtype, repeats, flags.get("interleaved", False))
    rows = torch.randperm(batch + 2, device=device)[:batch] if tokens == 1 else None
    slots = torch.randperm(tokens + 8, device=device)[: batch if tokens == 1 else tokens]
    token_major = flags.get("token_major", False)
    shape = (batch + 2 * (tokens == 1 or token_major), *(heads[1], tokens + 8)[:: -1 if token_major else 1], size)
    caches = [torch.full(shape, 7, dtype=torch.uint8 if flags.get("fp8") else dtype, device=device) for _ in "kv"]
    rows_of = [
        conventions.rms_norm(x, norm_weight(size, dtype, device), 1e-6) if flags.get("normed") else Producer(x)
        for x in (q, k)
    ]
    scales = [torch.tensor([scale], device=device) for scale in (0.031, 0.017) if flags.get("fp8")]
    quants = [epilogue_of(ops.Quant(scale=scale), k) for scale in scales] or [None, None]
    return RopeOp(*rows_of, rotation, CacheWrite(v, *caches, slots, rows, token_major), *quants, store_value=tokens > 1)


def make_rotate(lead_tokens=0, tokens=3, **case):
    """With no cache. The first `lead_tokens` come from other tensors, with norms of their own."""
    whole, lead, rest = (make_rope(tokens=count, **case) for count in (lead_tokens + tokens, lead_tokens or 1, tokens))
    return RotateOp(rest.queries, rest.keys, whole.rotation, [lead.queries, lead.keys] if lead_tokens else [])
