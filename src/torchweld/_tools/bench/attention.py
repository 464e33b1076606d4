"""The attention rows of the kernel benchmark: Llama-3.1-8B's heads, with the quantization that follows them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchweld import ops
from torchweld._ir.specs import FP8
from torchweld._reference.attention import dequantized
from torchweld._tools.bench import timing
from torchweld._tools.bench.cases import GROUP, WrongResult
from torchweld._tools.bench.contenders import COPY, OURS

PYTORCH = "cuDNN + quantize"
_HEADS, _KEY_HEADS, _HEAD_SIZE = 32, 8, 128
_TOLERANCE = 0.03  # rounding to FP8 alone costs 0.027


@dataclass(frozen=True)
class Case:
    phase: str  # decode or prefill
    scales: str  # static, token or group
    batch: int
    tokens: int  # in each sequence
    fp8_cache: bool = False
    slots: int | None = None  # if the cache has room for more

    @property
    def name(self) -> str:
        sizes = f"{self.batch} x {self.tokens}" + (f" of {self.slots}" if self.slots else "")
        return f"attention {self.phase} {self.scales} {'fp8' if self.fp8_cache else 'bf16'} {sizes}"


CASES = (
    *(
        Case("decode", scales, batch, tokens, fp8_cache)
        for batch, tokens in ((1, 1024), (16, 1024), (64, 1024), (1, 32768))
        for scales, fp8_cache in (
            ("static", False),
            ("group", False),
            ("token", False),
            ("static", True),
            ("token", True),
        )
    ),
    *(Case("decode", "token", batch, 1024, slots=32768) for batch in (1, 16)),
    *(Case("prefill", "static", 1, tokens) for tokens in (256, 1024, 2048, 4096, 8192)),
    *(Case("prefill", scales, 1, 2048) for scales in ("group", "token")),
)


@dataclass(frozen=True)
class AttentionRow:
    case: str
    cache_bytes: int  # that are in use
    microseconds: dict[str, float]


class Operands(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor


Step = Callable[[Operands], tuple[Tensor, ...]]


class Workload:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.is_prefill = case.phase == "prefill"
        self.cache_scale = torch.tensor([6 / 448], device=device) if case.fp8_cache else None
        self.lengths = None if self.is_prefill else torch.full((case.batch,), case.tokens, device=device)
        static = torch.tensor([6 / 448], device=device) if case.scales == "static" else None
        self.quant = ops.Quant(scale=static, group_size=GROUP if case.scales == "group" else None)
        self.cache_bytes = 2 * case.batch * case.tokens * _KEY_HEADS * _HEAD_SIZE * (1 if case.fp8_cache else 2)

    def make_input(self) -> Operands:
        """What a projection has just written lies token by token, and a cache head by head."""

        def projected(heads: int) -> Tensor:
            shape = (self.case.batch, self.case.tokens if self.is_prefill else 1, heads, _HEAD_SIZE)
            return torch.randn(shape, dtype=torch.bfloat16, device=self.device).transpose(1, 2)

        def cached() -> Tensor:
            shape = (self.case.batch, _KEY_HEADS, self.case.slots or self.case.tokens, _HEAD_SIZE)
            cache = torch.randn(shape, dtype=torch.bfloat16, device=self.device)
            return cache if self.cache_scale is None else (cache / self.cache_scale).clamp(-448, 448).to(FP8)

        keys, values = (projected(_KEY_HEADS) if self.is_prefill else cached() for _ in "kv")
        return Operands(projected(_HEADS), keys, values)

    def ours(self, given: Operands) -> tuple[Tensor, ...]:
        (queries, keys, values), scale = given, self.cache_scale
        return ops.attention_quant(
            queries, keys, values, self.quant, causal=True, lengths=self.lengths, key_scale=scale, value_scale=scale
        )

    def cudnn(self, given: Operands) -> tuple[Tensor, ...]:
        """It needs no mask, as it is given only the slots in use. The quantizer is torchweld's, the fastest at hand."""
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return ops.quantize(self._in_pytorch(given, torch.bfloat16), self.quant)

    def same_bytes(self, given: Operands) -> tuple[Tensor, ...]:
        """Reads half as many bytes as attention does, and writes as many."""
        from torchweld._kernels.common.copy import copy

        first, second = (each.view(torch.int16).view(-1)[: self.cache_bytes // 8] for each in given[1:])
        return copy(first, second, (torch.int16, torch.int16))

    def _in_pytorch(self, given: Operands, dtype: torch.dtype) -> Tensor:
        used = (dequantized(each[:, :, : self.case.tokens], self.cache_scale, dtype).to(dtype) for each in given[1:])
        keys, values = used
        heads = F.scaled_dot_product_attention(
            given.queries.to(dtype), keys, values, is_causal=self.is_prefill, enable_gqa=True
        )
        return heads.transpose(1, 2).flatten(2)

    def check(self, name: str, step: Step, given: Operands) -> None:
        (codes, scales), expected = step(given), self._in_pytorch(given, torch.float32)
        actual = codes.float().view(scales.numel(), -1) * scales.view(-1, 1)
        error = float((actual.view_as(expected) - expected).norm() / expected.norm())
        if not error < _TOLERANCE:
            raise WrongResult(f"{name} is wrong on {self.case.name}: relative error {error:.3g}")


@torch.no_grad()
def measure(case: Case, peers: bool) -> AttentionRow:
    workload = Workload(case, torch.device("cuda"))
    inputs = [workload.make_input()]
    # Enough inputs to outlast the L2 cache even for the copy, which reads half of each.
    count = timing.calls_per_replay(workload.cache_bytes // 2)
    inputs += [workload.make_input() for _ in range(count - 1)]
    steps = {OURS: workload.ours} | ({PYTORCH: workload.cudnn} if peers and not case.fp8_cache else {})
    times = {}
    for name, step in steps.items():
        workload.check(name, step, inputs[0])
        times[name] = timing.microseconds(step, inputs)
    if not workload.is_prefill:
        workload.same_bytes(inputs[0])
        times[COPY] = timing.microseconds(workload.same_bytes, inputs)
    return AttentionRow(case.name, workload.cache_bytes, times)
