"""Times prompts in a Gated DeltaNet layer of Qwen3.5-9B, against the rule of flash-linear-attention (FLA)."""

import functools
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

from torchweld._engine import gated_delta as tables
from torchweld._engine import shapes
from torchweld._engine.packing import Batch
from torchweld._engine.scheduler import Chunk
from torchweld._hf.slots import empty_log
from torchweld._ops.recurrent import gated_delta
from torchweld._tools.bench import results, timing

_KEY_HEADS, _HEADS, _SIZE, _TAPS, _LAYERS = 16, 32, 128, 4, 3
CASES = ((1, 512), (1, 2048), (8, 128), (8, 2048))  # prompts, and the tokens of each


def _random(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(sizes, dtype=dtype, device=timing.DEVICE)


def _layer(prompts: int, length: int) -> list[Tensor | None]:
    batch = Batch([Chunk(array("q", [0] * length), 1, array("i"), 1)] * prompts, (None,))
    counts, tokens = tables.counts_of(shapes.exact(batch, may_pad=False)), prompts * length
    spans = torch.from_numpy(tables.spans(batch.ordered, range(prompts), tokens, counts)).to(timing.DEVICE)
    channels, states = (2 * _KEY_HEADS + _HEADS) * _SIZE, _random(prompts, _HEADS, _SIZE, _SIZE, dtype=torch.float32)
    rows = (_random(tokens, width) for width in (channels, _HEADS * _SIZE, _HEADS, _HEADS))
    weights = _random(channels, 1, _TAPS), None, _random(_HEADS) - 2, _random(_HEADS), _random(_SIZE)
    return [_random(prompts, _TAPS, channels), states, empty_log(states), *rows, *weights, spans, torch.tensor(counts)]


def _rule_operands(prompts: int, length: int) -> dict[str, Tensor]:
    """Its best case: prompts of one length, with queries and keys that have unit length already."""
    q, k = (torch.nn.functional.normalize(_random(prompts, length, _KEY_HEADS, _SIZE), dim=-1) for _ in range(2))
    decays, beta = -_random(prompts, length, _HEADS).float().abs() / 8, _random(prompts, length, _HEADS).sigmoid()
    states = _random(prompts, _HEADS, _SIZE, _SIZE, dtype=torch.float32)
    values = _random(prompts, length, _HEADS, _SIZE)
    return {"q": q, "k": k, "v": values, "g": decays, "beta": beta, "initial_state": states}


def _microseconds(step: Callable[[Any], object], operands: Callable[[], object]) -> float:
    step((layers := [operands() for _ in range(_LAYERS)])[0])
    return timing.microseconds(step, layers)


@torch.no_grad()
def measure(prompts: int, length: int) -> results.Record:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # type: ignore[import-not-found]

    ours = _microseconds(functools.partial(gated_delta, eps=1e-6), lambda: _layer(prompts, length))
    rule = functools.partial(chunk_gated_delta_rule, output_final_state=True)
    theirs = _microseconds(lambda given: rule(**given), lambda: _rule_operands(prompts, length))
    sizes = {"prompts": prompts, "tokens of each": length}
    return sizes | {"torchweld's convolution, rule and norm, µs": ours, "FLA's rule alone, µs": theirs}


def main(output: Path = Path("bench-results")) -> None:
    """It needs flash-linear-attention."""
    output.mkdir(parents=True, exist_ok=True)
    rows = [measure(*case) for case in CASES]
    print(results.write(output / "gated-delta", {"machine": results.machine(), "prompts": rows}, results.table(rows)))


if __name__ == "__main__":
    typer.run(main)
