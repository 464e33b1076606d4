"""The attention rows of the kernel benchmark: Llama-3.1-8B's heads, with the quantization that follows them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchweld._kernels.common.copy import copy
from torchweld._tools.bench import timing
from torchweld._tools.bench.results import COPY, OURS, Record, require_close
from torchweld.ops import Quant, attention_quant, quantize

PYTORCH = "cuDNN + quantize"
_HEADS, _KEY_HEADS, _HEAD_SIZE = 32, 8, 128
_TOLERANCE = 0.03  # rounding to FP8 alone costs 0.027

Tensors = tuple[Tensor, ...]


class Case(NamedTuple):
    phase: str  # decode or prefill
    scales: str  # static, token or group
    cache: str  # bf16 or fp8
    batch: int
    tokens: int  # in each sequence
    slots: int | None = None  # if the cache has room for more

    @property
    def name(self) -> str:
        room = f" of {self.slots}" if self.slots else ""
        return f"attention {self.phase} {self.scales} {self.cache} {self.batch} x {self.tokens}{room}"


_KINDS = (("static", "bf16"), ("group", "bf16"), ("token", "bf16"), ("static", "fp8"), ("token", "fp8"))
CASES = (
    *(Case("decode", *kind, *sizes) for sizes in ((1, 1024), (16, 1024), (64, 1024), (1, 32768)) for kind in _KINDS),
    *(Case("decode", "token", "bf16", batch, 1024, slots=32768) for batch in (1, 16)),
    *(Case("prefill", "static", "bf16", 1, tokens) for tokens in (256, 1024, 2048, 4096, 8192)),
    *(Case("prefill", scales, "bf16", 1, 2048) for scales in ("group", "token")),
)


class Workload:
    """A case with its parameters on a device. A step's input is (queries, keys, values)."""

    def __init__(self, case: Case, device: torch.device = timing.DEVICE) -> None:
        self.case, self.device, self.is_prefill = case, device, case.phase == "prefill"
        scale = torch.tensor([6 / 448], device=device)
        self.cache_scale = scale if case.cache == "fp8" else None
        self.lengths = None if self.is_prefill else torch.full((case.batch,), case.tokens, device=device)
        self.quant = {"static": Quant(scale=scale), "token": Quant(), "group": Quant(group_size=128)}[case.scales]
        self.cache_bytes = 2 * case.batch * case.tokens * _KEY_HEADS * _HEAD_SIZE * (1 if case.cache == "fp8" else 2)

    def make_input(self) -> Tensors:
        """Random operands. What a projection has just written lies token by token, and a cache head by head."""

        def noise(*sizes: int) -> Tensor:
            return torch.randn(self.case.batch, *sizes, _HEAD_SIZE, dtype=torch.bfloat16, device=self.device)

        if self.is_prefill:
            return tuple(noise(self.case.tokens, heads).transpose(1, 2) for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS))
        cache = [noise(_KEY_HEADS, self.case.slots or self.case.tokens) for _ in "kv"]
        if self.cache_scale is not None:
            cache = [(each / self.cache_scale).clamp(-448, 448).to(torch.float8_e4m3fn) for each in cache]
        return noise(1, _HEADS).transpose(1, 2), *cache

    def ours(self, operands: Tensors) -> Tensors:
        (q, k, v), scale, lengths = operands, self.cache_scale, self.lengths
        return attention_quant(q, k, v, self.quant, causal=True, lengths=lengths, key_scale=scale, value_scale=scale)

    def cudnn(self, operands: Tensors) -> Tensors:
        """cuDNN's attention, and then torchweld's quantizer, the fastest at hand."""
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return quantize(self._in_pytorch(*operands), self.quant)

    def same_bytes(self, operands: Tensors) -> Tensors:
        """Reads half as many bytes as attention does, and writes as many."""
        first, second = (each.view(torch.int16).view(-1)[: self.cache_bytes // 8] for each in operands[1:])
        return copy(first, second, (torch.int16, torch.int16))

    def _in_pytorch(self, queries: Tensor, *cache: Tensor) -> Tensor:
        keys, values = (each[:, :, : self.case.tokens] for each in cache)  # only the slots in use, so no mask
        heads = F.scaled_dot_product_attention(queries, keys, values, is_causal=self.is_prefill, enable_gqa=True)
        return heads.transpose(1, 2).flatten(2)

    def check(self, name: str, step: Callable[[Tensors], Tensors], operands: Tensors) -> None:
        cache = (each.float() * (1 if self.cache_scale is None else self.cache_scale) for each in operands[1:])
        (codes, scales), expected = step(operands), self._in_pytorch(operands[0].float(), *cache)
        actual = codes.float().view(scales.numel(), -1) * scales.view(-1, 1)
        require_close(name, self.case.name, actual.view_as(expected), expected, _TOLERANCE)


@torch.no_grad()
def measure(case: Case, peers: bool) -> Record:
    workload, times = Workload(case), {}
    # Enough inputs to outlast the L2 cache even for the copy, which reads half of each.
    inputs = [workload.make_input() for _ in range(timing.calls_per_replay(workload.cache_bytes // 2))]
    steps = {OURS: workload.ours} | ({PYTORCH: workload.cudnn} if peers and case.cache == "bf16" else {})
    for name, step in steps.items():
        workload.check(name, step, inputs[0])
        times[name] = timing.microseconds(step, inputs)
    if not workload.is_prefill:
        workload.same_bytes(inputs[0])  # compiles it
        times[COPY] = timing.microseconds(workload.same_bytes, inputs)
    return {"case": case.name, "cache_bytes": workload.cache_bytes, "microseconds": times}
