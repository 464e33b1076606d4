"""Gated DeltaNet, one token after the other."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.recurrent import L2_EPS, NO_SLOT, GatedDeltaOp, Span, SpanCounts


def run(op: GatedDeltaOp[Tensor]) -> Tensor:
    """It updates the slots."""
    counts, value = SpanCounts(*op.counts.tolist()), op.qkv.new_zeros(op.gate.shape)
    for span in map(Span._make, op.spans[: counts.decodes + counts.tiles].tolist()):
        if span.tokens and span.slot != NO_SLOT and not span.before:
            rows = slice(span.first, span.first + span.tokens)
            heads = _delta_rule(op, span, _convolved(op, span, op.qkv[rows]), op.b[rows], op.a[rows])
            value[rows] = _gated_norm(op, heads, op.gate[rows].view_as(heads)).flatten(1)
    return value


def apply_log(state: Tensor, log: Tensor) -> Tensor:
    """Updates the heads of a slot's `state` in place, by each of their rows in `log`."""
    for row in log.unbind(1):
        key, correction, decay = row[:, None, : sum(state.shape[1:]) + 1].split([*state.shape[1:], 1], -1)
        state.mul_(decay).addcmul_(key.mT, correction)
    return state


def _convolved(op: GatedDeltaOp[Tensor], span: Span, new: Tensor) -> Tensor:
    ring, taps = op.conv_states[span.slot], op.conv_states.shape[1]
    positions = torch.arange(span.position - taps + 1, span.position + span.tokens, device=ring.device)
    inputs = torch.cat([ring[positions[: taps - 1] % taps].masked_fill(positions[: taps - 1, None] < 0, 0), new])
    ring[positions[-taps:] % taps] = inputs[-taps:]
    total = sum(inputs[tap:][: span.tokens].float() * op.conv_weight[:, 0, tap].float() for tap in range(taps))
    return F.silu(torch.as_tensor(total if op.conv_bias is None else total + op.conv_bias).to(new.dtype))


def _delta_rule(op: GatedDeltaOp[Tensor], span: Span, mixed: Tensor, b: Tensor, a: Tensor) -> Tensor:
    """[tokens, value heads, value size]."""
    heads, key_size, value_size = (state := op.states[span.slot]).shape
    state = apply_log(state.clone() if span.defers else state, (log := op.logs[span.slot])[:, : span.logged])
    qk = mixed[:, : -heads * value_size].float().view(span.tokens, 2, -1, 1, key_size)
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
    queries, keys = qk.repeat_interleave(heads // qk.shape[2], 2).unbind(1)
    values = mixed[:, -heads * value_size :].float().view(span.tokens, heads, 1, value_size)
    decays = torch.exp(-op.a_log.float().exp() * F.softplus(a.float() + op.dt_bias))[..., None, None]
    if span.position == 0:
        state.zero_()
    outputs = []
    for q, k, v, decay, beta in zip(queries, keys, values, decays, b.sigmoid()[..., None, None], strict=True):
        state *= decay
        state.addcmul_(k.mT, correction := (v - k @ state) * beta)
        if span.defers:
            log[:, span.logged, None, : key_size + value_size + 1] = torch.cat([k, correction, decay], -1)
        outputs.append((q * key_size**-0.5 @ state)[:, 0])
    return torch.stack(outputs).to(mixed.dtype)


def _gated_norm(op: GatedDeltaOp[Tensor], heads: Tensor, gate: Tensor) -> Tensor:
    wide = heads.float()
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + op.eps)).to(heads.dtype)
    return op.norm_weight * normed * F.silu(gate.float())
