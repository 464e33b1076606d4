"""Plots a race of a dense model in 8 bits on an H100, beside the time that its bytes or its arithmetic must take."""

import json
from pathlib import Path
from typing import Any

import typer

from torchweld._hf.loading import quantized
from torchweld._tools.bench import models, results
from torchweld._tools.bench.results import OURS, VLLM
from torchweld._tools.bench.workloads import WORKLOADS, Step

_BYTES_PER_SECOND = 3.0e12  # of a copy
_FLOPS_IN_8_BITS, _FLOPS_IN_16_BITS = 1979e12, 989e12  # from the data sheet
_BOUND = "the bound"
_COLORS = {OURS: "tab:blue", VLLM: "tab:orange", _BOUND: "silver"}


def bound_milliseconds(model: Any, step: Step) -> float:
    """The head, the cache and attention are in 16 bits."""
    config, head = model.config, model.get_output_embeddings().weight.numel()
    linears = sum(model.get_submodule(name).weight.numel() for name in quantized.linears_to_quantize(model))
    channels = config.num_hidden_layers * config.head_dim
    cache = 2 * channels * config.num_key_value_heads * step.sequences * (step.past + step.tokens)
    tokens = step.sequences * step.tokens
    attention = 2 * channels * config.num_attention_heads * tokens * (step.past + step.tokens / 2)
    arithmetic = 2 * linears * tokens / _FLOPS_IN_8_BITS + 2 * (attention + head * step.sequences) / _FLOPS_IN_16_BITS
    return 1000 * max((linears + 2 * (head + cache)) / _BYTES_PER_SECOND, arithmetic)


def main(config: str, race: Path, picture: Path) -> None:
    """Draws the RACE.json of the model in CONFIG to PICTURE."""
    model, measured = models.without_weights(config, None), json.loads(race.read_text("utf-8"))
    rows, title = measured["workloads"], "{model} on {machine}".format_map(measured)
    with results.plot(picture, title, "", list(rows)) as panels:
        for axes, (name, row) in zip(panels, rows.items(), strict=True):
            if step := WORKLOADS[name].step:
                row[_BOUND] = bound_milliseconds(model, step)
            for who in filter(row.__contains__, _COLORS):
                bar = axes.bar(who, row[who], label=who, color=_COLORS[who])
                axes.bar_label(bar, fmt=lambda figure: f"{figure:,.0f}" if figure >= 100 else f"{figure:#.3g}")
            axes.set(xticks=[], yticks=[], ymargin=0.12, xlabel=row["unit"])


if __name__ == "__main__":
    typer.run(main)
