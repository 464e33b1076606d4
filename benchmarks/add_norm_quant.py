"""Residual add + RMSNorm + per-token FP8 on a GPU: torchweld, stock torch.compile, and a copy of the same bytes.

Usage: python benchmarks/add_norm_quant.py
"""

import statistics
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from torchweld import ops

WIDTH = 4096
TOKENS = (1, 64, 1024, 16384)
ROTATION_BYTES = 400 << 20  # eight times the L2 cache of an H100
MOST_CALLS = 256
REPLAYS = 30

Step = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


@triton.jit
def _copy_kernel(x: tl.tensor, residual: tl.tensor, wide: tl.tensor, narrow: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mixed = tl.load(x + offsets) ^ tl.load(residual + offsets)
    tl.store(wide + offsets, mixed)
    tl.store(narrow + offsets, mixed.to(tl.int8))


def copy(x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
    """Reads two 16-bit tensors, and writes a 16-bit and an 8-bit one."""
    wide, narrow = (torch.empty_like(x, dtype=dtype) for dtype in (torch.int16, torch.int8))
    _copy_kernel[(x.numel() // 1024,)](x.view(torch.int16), residual.view(torch.int16), wide, narrow, 1024)
    return wide, narrow


def plain_quantize(y: Tensor) -> tuple[Tensor, Tensor]:
    scale = (y.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (512 * 448))
    return (y.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def microseconds(step: Step, inputs: list[tuple[Tensor, Tensor]]) -> float:
    """The median of replays of a CUDA graph that calls `step` on each input in turn."""
    step(*inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [step(*pair) for pair in inputs]  # all kept, so that writes rotate too
    times = []
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(outputs))
    return statistics.median(times)


@torch.no_grad()
def main() -> None:
    norm = LlamaRMSNorm(WIDTH, 1e-5).to("cuda", torch.bfloat16)
    norm.weight.normal_(1, 0.2)

    def plain(x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        total = x + residual
        return *plain_quantize(norm(total)), total

    def with_ops(x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        total = x + residual
        return *ops.scaled_fp8_quant(norm(total), use_per_token_if_dynamic=True), total

    steps: dict[str, Step] = {
        "copy": copy,
        "torch.compile": torch.compile(plain, dynamic=False),
        "torchweld": torch.compile(with_ops, backend="torchweld", dynamic=True),
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}; µs a call")
    print(f"| tokens | {' | '.join(steps)} | share of copy speed | codes equal to eager |")
    for tokens in TOKENS:
        calls = min(max(ROTATION_BYTES // (7 * tokens * WIDTH), 4), MOST_CALLS)
        inputs = [tuple(torch.randn(tokens, WIDTH, device="cuda").bfloat16() for _ in range(2)) for _ in range(calls)]
        equal = []
        for pair in inputs:
            (codes, scale, total), expected = steps["torchweld"](*pair), plain(*pair)
            torch.testing.assert_close(scale, expected[1], rtol=2**-7, atol=0)
            torch.testing.assert_close(total, expected[2], rtol=0, atol=0)
            equal.append((codes.float() == expected[0].float()).double().mean().item())
        if (share := statistics.mean(equal)) < 0.999:
            raise SystemExit(f"only {share:.3%} of the codes equal eager's at {tokens} tokens")
        times = {name: microseconds(step, inputs) for name, step in steps.items()}
        cells = " | ".join(f"{time:.2f}" for time in times.values())
        print(f"| {tokens} | {cells} | {times['copy'] / times['torchweld']:.0%} | {share:.4%} |")


if __name__ == "__main__":
    main()
