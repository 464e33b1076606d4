"""The row kernels' cases, each as the plain PyTorch that a user would write, and the contenders that compute them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._compiler import report as _report
from torchweld._compiler.backend import backend, isolation
from torchweld._kernels.common.copy import copy
from torchweld._tools.bench import timing

EPS, GROUP, PAD_MULTIPLE = 1e-5, 128, 256
TUNING = {"coordinate_descent_tuning": True, "max_autotune_pointwise": True, "triton.enable_pdl": True}

Outputs = dict[str, Tensor]
Step = Callable[[Tensor], Outputs]  # of one input, which holds both of an op's operands


class Case(NamedTuple):
    op: str  # norm: residual add + RMSNorm; silu: SiLU(gate) * up
    scales: str  # static, token or group; or pad, for no quantization
    width: int
    code_dtype: torch.dtype = torch.float8_e4m3fn
    has_peers: bool = True  # if not, it is only held against the copy

    @property
    def name(self) -> str:
        return f"{self.op} {self.scales}{' int8' if self.code_dtype == torch.int8 else ''} {self.width}"


CASES = (
    *(Case("norm", scales, 4096) for scales in ("static", "token", "group")),
    Case("norm", "token", 5120),
    *(Case("silu", scales, 14336) for scales in ("static", "token", "group")),
    Case("norm", "pad", 2880),
    *(Case("norm", scales, 8192, has_peers=False) for scales in ("static", "token", "group")),
    *(Case("silu", scales, 28672, has_peers=False) for scales in ("static", "token", "group")),
    *(Case("norm", scales, 4096, torch.int8, has_peers=False) for scales in ("static", "token")),
    *(Case("silu", scales, 14336, torch.int8, has_peers=False) for scales in ("static", "token")),
)


class Workload:
    """A case with its parameters on a device."""

    def __init__(self, case: Case, device: torch.device = timing.DEVICE) -> None:
        self.case = case
        self.weight = (1 + 0.2 * torch.randn(case.width, device=device)).bfloat16()
        self.largest_code = 127.0 if case.code_dtype == torch.int8 else 448.0
        self.scale = torch.tensor([23.0 / self.largest_code], device=device)

    def inputs(self, tokens: int) -> list[Tensor]:
        """A replay's inputs: x and the residual as [2, tokens, width], or gate and up as [tokens, 2 * width]."""
        shape = (2, tokens, self.case.width) if self.case.op == "norm" else (tokens, 2 * self.case.width)
        count = timing.calls_per_replay(4 * tokens * self.case.width)
        return [torch.randn(shape, dtype=torch.bfloat16, device=self.weight.device) for _ in range(count)]

    def __call__(self, pair: Tensor) -> Outputs:
        if self.case.op == "silu":
            gate, up = pair.chunk(2, -1)
            return self._epilogue(F.silu(gate) * up)
        total = pair[0] + pair[1]
        v = total.float()
        normed = v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + EPS)
        return {"residual": total, **self._epilogue(self.weight * normed.to(total.dtype))}

    def _epilogue(self, y: Tensor) -> Outputs:
        if self.case.scales == "pad":
            return {"padded": F.pad(y, (0, -self.case.width % PAD_MULTIPLE))}
        if self.case.scales == "static":
            return {"codes": self._codes(y.float() / self.scale)}
        groups = y.float().view(len(y), -1, GROUP if self.case.scales == "group" else self.case.width)
        scales = (groups.abs().amax(-1, keepdim=True) / self.largest_code).clamp(min=1 / (512 * 448))
        return {"codes": self._codes(groups / scales).view(y.shape), "scales": scales.squeeze(-1)}

    def _codes(self, scaled: Tensor) -> Tensor:
        clamped = scaled.clamp(-self.largest_code, self.largest_code)
        return (clamped.round() if self.case.code_dtype == torch.int8 else clamped).to(self.case.code_dtype)

    def dequantized(self, outputs: Outputs) -> Tensor:
        if "padded" in outputs:
            return outputs["padded"].float()
        scales = outputs.get("scales", self.scale.view(1, 1))
        return outputs["codes"].float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]


def compiled(function: Step, **settings: Any) -> Step:
    """Compiled for each shape on its own, with graphs that no other contender shares."""
    return torch.compile(isolation.fresh_copy(lambda pair: function(pair)), fullgraph=True, dynamic=False, **settings)


def ours(workload: Workload) -> Step:
    """The same plain code as the others get, with the token count dynamic."""
    fused = compiled(workload, backend=backend)

    def step(pair: Tensor) -> Outputs:
        maybe_mark_dynamic(pair, pair.dim() - 2)
        with _report.collecting() as report:
            outputs = fused(pair)
        if report.missed:
            raise RuntimeError(f"{workload.case.name} did not fuse:\n{report}")
        return outputs

    return step


def same_bytes(workload: Workload) -> Callable[[Tensor], object]:
    """Moves the bytes of the operands, the sum and the codes; not those of scales, weights or padding."""
    result = torch.int16 if workload.case.scales == "pad" else torch.int8
    dtypes = (torch.int16, result) if workload.case.op == "norm" else (result,)
    return lambda pair: copy(pair.view(2, -1)[0], pair.view(2, -1)[1], dtypes)


def vllm(workload: Workload, pair: Tensor) -> Outputs:
    """vLLM's CUDA kernels, once their library is loaded. They work in place."""
    kernels, case, weight, tokens = torch.ops._C, workload.case, workload.weight, pair.shape[-2]
    if case.scales == "pad":
        kernels.fused_add_rms_norm(pair[0], pair[1], weight, EPS)
        return {"padded": F.pad(pair[0], (0, -case.width % PAD_MULTIPLE)), "residual": pair[1]}
    codes = pair.new_empty(tokens, case.width, dtype=case.code_dtype)
    scales = pair.new_empty(tokens, case.width // GROUP if case.scales == "group" else 1, dtype=torch.float32)
    match case.op, case.scales:
        case "norm", "static":
            kernels.fused_add_rms_norm_static_fp8_quant(codes, *pair, weight, workload.scale, EPS)
        case "norm", "token":
            kernels.rms_norm_dynamic_per_token_quant(codes, pair[0], weight, scales, EPS, None, pair[1])
        case "norm", "group":
            kernels.rms_norm_per_block_quant(codes, pair[0], weight, scales, EPS, None, pair[1], GROUP, False)
        case "silu", "static":
            kernels.silu_and_mul_quant(codes, pair, workload.scale)
        case "silu", "token":
            kernels.silu_and_mul(product := pair.new_empty(tokens, case.width), pair)
            kernels.dynamic_per_token_scaled_fp8_quant(codes, product, scales, None)
        case "silu", "group":
            kernels.silu_and_mul_per_block_quant(codes, pair, scales, GROUP, None, False)
    outputs = {"codes": codes} if case.scales == "static" else {"codes": codes, "scales": scales}
    return {**outputs, "residual": pair[1]} if case.op == "norm" else outputs
