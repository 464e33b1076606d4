"""The ways to compute a case."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._compiler import report as _report
from torchweld._compiler.backend import backend, isolation
from torchweld._tools.bench.cases import EPS, GROUP, Outputs, Step, Workload

OURS, COPY, EAGER, INDUCTOR, TUNED, VLLM = "torchweld", "copy", "eager", "Inductor", "tuned Inductor", "vLLM"
PEERS = (INDUCTOR, TUNED, VLLM)

_TUNING = {"coordinate_descent_tuning": True, "max_autotune_pointwise": True, "triton.enable_pdl": True}


def _compiled(workload: Workload, **settings: Any) -> Step:
    def step(pair: Tensor) -> Outputs:
        return workload(pair)

    return torch.compile(isolation.fresh_copy(step), fullgraph=True, **settings)


def ours(workload: Workload) -> Step:
    """The same plain code as the others get, with the token count dynamic."""
    compiled = _compiled(workload, backend=backend, dynamic=False)

    def step(pair: Tensor) -> Outputs:
        maybe_mark_dynamic(pair, pair.dim() - 2)
        with _report.collecting() as report:
            outputs = compiled(pair)
        if report.missed:
            raise RuntimeError(f"{workload.case.name} did not fuse:\n{report}")
        return outputs

    return step


def inductor(workload: Workload, tuned: bool) -> Step:
    """Compiled, and tuned, for each token count on its own."""
    return _compiled(workload, dynamic=False, options=_TUNING if tuned else None)


def same_bytes(workload: Workload) -> Step:
    """Moves the bytes of the operands, the sum and the codes; not those of scales, weights or padding."""
    from torchweld._kernels.common.copy import copy

    result = torch.int16 if workload.case.scales == "pad" else torch.int8
    dtypes = (torch.int16, result) if workload.case.op == "norm" else (result,)

    def step(pair: Tensor) -> Outputs:
        first, second = pair.view(2, -1)
        return {str(index): output for index, output in enumerate(copy(first, second, dtypes))}

    return step


def vllm(workload: Workload) -> Step:
    """vLLM's CUDA kernels, once their library is loaded. They work in place."""
    kernels, case = torch.ops._C, workload.case
    weight, scale = workload.weight, workload.scale

    def step(pair: Tensor) -> Outputs:
        tokens = pair.shape[-2]
        if case.scales == "pad":
            kernels.fused_add_rms_norm(pair[0], pair[1], weight, EPS)
            return {"padded": F.pad(pair[0], (0, case.padded_width - case.width)), "residual": pair[1]}
        codes = pair.new_empty(tokens, case.width, dtype=case.code_dtype)
        scales = pair.new_empty(tokens, case.width // GROUP if case.scales == "group" else 1, dtype=torch.float32)

        def silu_per_token() -> None:
            product = pair.new_empty(tokens, case.width)
            kernels.silu_and_mul(product, pair)
            kernels.dynamic_per_token_scaled_fp8_quant(codes, product, scales, None)

        calls: dict[tuple[str, str], Callable[[], None]] = {
            ("norm", "static"): lambda: kernels.fused_add_rms_norm_static_fp8_quant(codes, *pair, weight, scale, EPS),
            ("norm", "token"): lambda: kernels.rms_norm_dynamic_per_token_quant(
                codes, pair[0], weight, scales, EPS, None, pair[1]
            ),
            ("norm", "group"): lambda: kernels.rms_norm_per_block_quant(
                codes, pair[0], weight, scales, EPS, None, pair[1], GROUP, False
            ),
            ("silu", "static"): lambda: kernels.silu_and_mul_quant(codes, pair, scale),
            ("silu", "token"): silu_per_token,
            ("silu", "group"): lambda: kernels.silu_and_mul_per_block_quant(codes, pair, scales, GROUP, None, False),
        }
        calls[case.op, case.scales]()
        outputs = {"codes": codes} if case.scales == "static" else {"codes": codes, "scales": scales}
        return {**outputs, "residual": pair[1]} if case.op == "norm" else outputs

    return step
