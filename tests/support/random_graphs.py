"""Random programs of the things that the passes look for, and of things that resemble them.

A program is a list of steps. Each reads earlier tensors by their distance from the newest, and is skipped where it
does not fit them, so every program runs. Its inputs may lie anywhere in their storages, and may share one.
"""

import contextlib
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from support.cases import activations, norm_weight
from torchweld import ops

FP8, INT8, EPS = torch.float8_e4m3fn, torch.int8, 1e-2


def _mean_square(x, axis=-1):
    return x.float().pow(2).mean(axis, keepdim=True)


def _normed(x):
    return x.float() * torch.rsqrt(_mean_square(x) + EPS)


def _amax(x, axis=-1):
    return x.float().abs().amax(axis, keepdim=True).clamp(min=1e-3)


def _fp8(scaled):
    return scaled.clamp(-448, 448).to(FP8)


def _per_token(x):
    return _fp8(x.float() / (scale := _amax(x) / 448)), scale


def _in_groups(x, adjust=lambda scale: scale, layout=lambda scales: scales):
    groups = x.reshape(-1, x.shape[-1] // 32, 32).float()
    scales = adjust(groups.abs().amax(-1).clamp(min=1e-3) / 448)
    return _fp8(groups / scales[..., None]).view(x.shape), layout(scales)


def _with_insides(x):
    scaled = x.float() / (scale := (top := _amax(x)) / 448)
    return top + 1, _fp8(scaled), scale, scaled


def _write_scale(x):
    codes, scale = _per_token(x)
    return codes, scale.mul_(2)


def _slice_write(x, y):
    x[..., :32] = y[..., -32:].clone()
    return x


# Each takes two tensors of one shape, a weight for their rows and a static scale. It gives a tensor that later steps
# may read, or a tuple of results.
NORMS = {
    "llama norm": lambda x, y, w, s: w * _normed(x).to(x.dtype),
    "gemma norm": lambda x, y, w, s: (_normed(x) * (1 + w.float())).to(x.dtype),
    "16-bit norm": lambda x, y, w, s: x / torch.sqrt((x * x).mean(-1, keepdim=True) + EPS) * w,
    "bare norm": lambda x, y, w, s: _normed(x),
    "F.rms_norm": lambda x, y, w, s: F.rms_norm(x, x.shape[-1:], w.to(x.dtype), EPS),
    "own norm": lambda x, y, w, s: ops.rms_norm(x, w, EPS),
    "own add and norm": lambda x, y, w, s: [*ops.rms_norm(x, w, EPS, residual=y)][::-1],
    "layer norm": lambda x, y, w, s: (
        (v := x.float() - x.float().mean(-1, keepdim=True)) * torch.rsqrt((v * v).mean(-1, keepdim=True) + EPS) * w + w
    ).to(x.dtype),
}
ACTIVATIONS = {
    "silu": lambda x, y, w, s: F.silu(x),
    "gated silu": lambda x, y, w, s: F.silu(x) * y,
    "halves": lambda x, y, w, s: F.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
    "gated gelu": lambda x, y, w, s: y * F.gelu(x, approximate="tanh"),
    "gelu by hand": lambda x, y, w, s: x * 0.5 * (1 + torch.erf(x * 0.5**0.5)),
    "relu2": lambda x, y, w, s: x.relu().square(),
    "relu": lambda x, y, w, s: x.relu(),
    "quick gelu": lambda x, y, w, s: x * torch.sigmoid(1.702 * x),
    "another's sigmoid": lambda x, y, w, s: x * torch.sigmoid(y),
    "leaky": lambda x, y, w, s: F.leaky_relu(x, 0.25) - y,
    "clamped": lambda x, y, w, s: x.clamp(max=1.5).tanh() * (y.clamp(-1, 1) + 1),
    "three tensors": lambda x, y, w, s: F.silu(x + y) * x.flip(-1),
    "after other columns": lambda x, y, w, s: torch.cat([y[..., :32], F.gelu(x)], -1),
}
NEAR_PRODUCERS = {
    "eps outside": lambda x, y, w, s: (x / (_mean_square(x).sqrt() + EPS)).to(x.dtype),
    "another's norm": lambda x, y, w, s: (y * torch.rsqrt(_mean_square(x) + EPS)).to(x.dtype),
    "norm of columns": lambda x, y, w, s: (x * torch.rsqrt(_mean_square(x, -2) + EPS)).to(x.dtype),
    "gated norm": lambda x, y, w, s: _normed(x) * y,
    "a broadcast gate": lambda x, y, w, s: F.silu(x) * y[:1],
    "before other columns": lambda x, y, w, s: torch.cat([F.gelu(x), y[..., :32]], -1),
}
EPILOGUES = {
    "per token": lambda x, y, w, s: _per_token(x),
    "codes alone": lambda x, y, w, s: _per_token(x)[:1],
    "static": lambda x, y, w, s: (_fp8(x.float() / s),),
    "by a number": lambda x, y, w, s: (_fp8(x * 32),),
    "int8": lambda x, y, w, s: ((x / (scale := _amax(x) / 127)).round().clamp(-128, 127).to(INT8), scale),
    "per tensor": lambda x, y, w, s: (_fp8(x.float() / (scale := x.float().abs().max().clamp(min=1e-3) / 448)), scale),
    "groups": lambda x, y, w, s: _in_groups(x),
    "powers of two": lambda x, y, w, s: _in_groups(x, lambda scale: scale.log2().ceil().exp2()),
    "column-major": lambda x, y, w, s: _in_groups(x, layout=lambda scales: scales.t().contiguous().t()),
    "insides read": lambda x, y, w, s: _with_insides(x),
    "scale written to": lambda x, y, w, s: _write_scale(x),
    "own per token": lambda x, y, w, s: ops.quantize(x, ops.Quant()),
    "own static": lambda x, y, w, s: ops.quantize(x, ops.Quant(INT8, scale=s)),
    "own groups": lambda x, y, w, s: ops.quantize(x, ops.Quant(group_size=32, column_major=True, column_alignment=4)),
    "own, in place": lambda x, y, w, s: ops.rms_norm_dynamic_per_token_quant(x, w, EPS, FP8, residual=y),
    "pad": lambda x, y, w, s: F.pad(x, (0, 32)),
    "cat zeros": lambda x, y, w, s: torch.cat([x, x.new_zeros(*x.shape[:-1], 64)], -1),
}
NEAR_EPILOGUES = {
    "another's maximum": lambda x, y, w, s: (_fp8(x.float() / (_amax(y) / 448)),),
    "per column": lambda x, y, w, s: (_fp8(x.float() / (_amax(x, -2) / 448)),),
    "scale from itself": lambda x, y, w, s: (_fp8(x.float() / (x.float().flatten()[0].abs() + 0.03)),),
    "truncated": lambda x, y, w, s: ((x.float() / s).clamp(-128, 127).to(INT8),),
    "pad with ones": lambda x, y, w, s: F.pad(x, (0, 32), value=1.0),
    "pad in front": lambda x, y, w, s: F.pad(x, (32, 0)),
}
ADDS = {
    "add": lambda x, y, w, s: x + y,
    "scaled add": lambda x, y, w, s: y + x * 0.25,
    "fp32 add": lambda x, y, w, s: [(total := x.float() + y.float()).to(x.dtype), total],
    "gated add": lambda x, y, w, s: y + x * y[..., :1, :],
    "gated by a vector": lambda x, y, w, s: (y.float() + w * x).to(x.dtype),
    "gated by position": lambda x, y, w, s: y + x * y[:1],
    "add with alpha": lambda x, y, w, s: torch.add(x, y, alpha=2),
    "broadcast add": lambda x, y, w, s: x + y[:1],
}
VIEWS = {
    "flatten": lambda x, y, w, s: x.reshape(-1, x.shape[-1]),
    "unsqueeze": lambda x, y, w, s: x[None],
    "same shape": lambda x, y, w, s: x.flatten().view(x.shape),
    "whole slice": lambda x, y, w, s: x[..., 0 : x.shape[-1]],
    "regroup": lambda x, y, w, s: x.unflatten(-1, (-1, 32)),
    "join rows": lambda x, y, w, s: x.flatten(-2) if x.dim() > 2 else x,
    "transpose": lambda x, y, w, s: x.transpose(0, -2),
    "column-major rows": lambda x, y, w, s: x.mT.contiguous().mT,
    "first columns": lambda x, y, w, s: x[..., :32],
    "odd offset": lambda x, y, w, s: x[..., 1:33],
    "later rows": lambda x, y, w, s: x[1:],
    "expand": lambda x, y, w, s: x.expand(2, *x.shape),
    "clone": lambda x, y, w, s: x.clone(),
    "contiguous": lambda x, y, w, s: x.contiguous(),
    "widen": lambda x, y, w, s: x.float(),
    "narrow": lambda x, y, w, s: x.bfloat16(),
}
WRITES = {
    "add_": lambda x, y, w, s: x.add_(y.clone()),
    "mul_": lambda x, y, w, s: x.mul_(0.5),
    "copy_": lambda x, y, w, s: x.copy_(y.clone()),
    "assign all": lambda x, y, w, s: x[:].copy_(y.clone()),
    "assign columns": lambda x, y, w, s: _slice_write(x, y),
    "write the weight": lambda x, y, w, s: (w.mul_(0.5),),
    "write the scale": lambda x, y, w, s: (s.mul_(2),),
}
READERS = {
    "return": lambda x, y, w, s: (x,),
    "read": lambda x, y, w, s: (x * y,),
    "peak": lambda x, y, w, s: (x.amax(),),
}
STEPS = NORMS | ACTIVATIONS | NEAR_PRODUCERS | EPILOGUES | NEAR_EPILOGUES | ADDS | VIEWS | WRITES | READERS
_WIDTHS = (32, 64, 96, 128, 160, 192, 256)


def _after_an_offset(x, offset):
    return torch.cat([x.new_full([offset], 3), x.flatten(), x.new_full([offset], 5)])[offset:-offset].view(x.shape)


# Each lays two tensors of one shape out in memory.
MEMORIES = {
    "own": lambda x, y: (x, y),
    "offsets": lambda x, y: (_after_an_offset(x, 64), _after_an_offset(y, 3)),
    "first rows": lambda x, y: (torch.cat([x, y])[: len(x)], torch.cat([y, x])[: len(x)]),
    "gaps": lambda x, y: (torch.cat([x, y], -1)[..., : x.shape[-1]], torch.cat([y, x], -1)[..., : x.shape[-1]]),
    "two of one": lambda x, y: ((both := torch.stack([x, y]))[0], both[1]),
    "interleaved": lambda x, y: ((both := torch.stack([x, y], 1))[:, 0], both[:, 1]),
    "overlapping": lambda x, y: ((both := torch.cat([x, y[:1]]))[:-1], both[1:]),
    "the same": lambda x, y: (x, x),
}


@dataclass(frozen=True)
class Program:
    steps: tuple  # of (name, distance of x, distance of y)
    leading: tuple
    width: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    dynamic: str  # "none", "tokens" or "all"
    memory: str = "own"

    def inputs(self, more_tokens=0, data=0, device="cpu"):
        torch.manual_seed(data)
        leading = [size + more_tokens * (size > 1) for size in self.leading]
        x, y = (activations(*leading, self.width, dtype=self.dtype, device=device) for _ in range(2))
        return *MEMORIES[self.memory](x, y), norm_weight(max(_WIDTHS), self.weight_dtype), torch.tensor([0.047])

    def fitted(self):
        """A function of the steps that fit. It returns their results, and the tensors that none of them takes."""
        tensors, kept = list((given := self.inputs())[:2]), []
        for name, first, second in self.steps:
            x = max(len(tensors) - 1 - first, 0)
            alike = [at for at, each in enumerate(tensors) if each.shape == tensors[x].shape and at != x]
            step = STEPS[name], x, alike[-1 - second % len(alike)] if alike else x
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                new, _ = _apply(step, tensors, *given[2:])
                if all(2 <= each.dim() <= 5 and each.shape[-1] in _WIDTHS and each.numel() for each in new):
                    tensors += new
                    kept.append(step)

        def function(x, y, weight, scale):
            tensors, outputs = [x, y], []
            for step in kept:
                new, results = _apply(step, tensors, weight, scale)
                tensors += new
                outputs += results
            read = {at for step in kept for at in step[1:]}
            return *outputs, *(each for at, each in enumerate(tensors) if at > 1 and at not in read)

        return function


def _apply(step, tensors, weight, scale):
    function, x, y = step
    result = function(tensors[x], tensors[y], weight[: tensors[x].shape[-1]], scale)
    if isinstance(result, tuple):
        return [], list(result)
    return result if isinstance(result, list) else [result], []


def _step(*tables, distances=(0,)):
    names = st.sampled_from([name for table in tables for name in table])
    return st.tuples(names, st.sampled_from(distances), st.integers(0, 2))


def _up_to(count, steps):
    return st.lists(steps, max_size=count)


_ANYTHING = _step(VIEWS, WRITES, READERS, READERS, distances=(0, 0, 0, 1, 2, 3))
_BLOCK = st.tuples(
    _up_to(1, _step(ADDS)),
    _up_to(1, _ANYTHING),
    st.tuples(_step(NORMS, NORMS, ACTIVATIONS, ACTIVATIONS, NEAR_PRODUCERS)),
    _up_to(1, _step(VIEWS)) | _up_to(2, _ANYTHING) | st.just([]),
    st.lists(_step(EPILOGUES, EPILOGUES, NEAR_EPILOGUES, distances=(0, 0, 0, 0, 1)), min_size=1, max_size=2),
    _up_to(2, _ANYTHING),
)
_DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])

_ROWS = st.builds(
    Program,
    steps=st.sampled_from([1] * 9 + [2, 2, 3])
    .flatmap(lambda count: st.tuples(*[_BLOCK] * count))
    .map(lambda blocks: tuple(step for block in blocks for part in block for step in part)),
    leading=st.sampled_from([(5,), (1,), (3, 7), (1, 6), (4, 1), (64,)]),
    width=st.sampled_from([64, 128, 32]),
    dtype=_DTYPES,
    weight_dtype=_DTYPES,
    dynamic=st.sampled_from(["none"] * 13 + ["tokens", "tokens", "all"]),
)
PROGRAMS = st.builds(
    # PyTorch refuses to write to inputs that share memory and vary in size.
    lambda program, memory: replace(
        program, memory=memory if program.dynamic == "none" or memory == "offsets" else "own"
    ),
    _ROWS,
    st.sampled_from(["own"] * 4 + ["offsets", *MEMORIES]),
)
