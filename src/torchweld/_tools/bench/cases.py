"""The rows of the kernel benchmark, each as the plain PyTorch that a user would write."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-5
GROUP = 128
PAD_MULTIPLE = 256
TOKENS = (1, 64, 1024, 16384)

Outputs = dict[str, Tensor]
Step = Callable[[Tensor], Outputs]  # of one input, which holds both of an op's operands


class WrongResult(ValueError):
    pass


@dataclass(frozen=True)
class Case:
    op: str  # norm: residual add + RMSNorm; silu: SiLU(gate) * up
    scales: str  # static, token or group; or pad, for no quantization
    width: int
    code_dtype: torch.dtype = torch.float8_e4m3fn
    has_peers: bool = True  # if not, it is only held against the copy

    @property
    def name(self) -> str:
        return f"{self.op} {self.scales}{' int8' if self.code_dtype == torch.int8 else ''} {self.width}"

    @property
    def padded_width(self) -> int:
        return self.width + -self.width % PAD_MULTIPLE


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

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.weight = (1 + 0.2 * torch.randn(case.width, device=device)).bfloat16()
        self.largest_code = 127.0 if case.code_dtype == torch.int8 else 448.0
        self.scale = torch.tensor([23.0 / self.largest_code], device=device)

    def make_input(self, tokens: int) -> Tensor:
        """x and the residual as [2, tokens, width], or gate and up as [tokens, 2 * width]."""
        shape = (2, tokens, self.case.width) if self.case.op == "norm" else (tokens, 2 * self.case.width)
        return torch.randn(shape, dtype=torch.bfloat16, device=self.weight.device)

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
            return {"padded": F.pad(y, (0, self.case.padded_width - self.case.width))}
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
