"""Times what a live model adds to `LLM`: transformers' `generate`, an adapter, a weight update and `sleep`."""

import functools
import gc
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import typer

from torchweld import LLM, SamplingParams, optimize, quantize_, restore
from torchweld._tools.bench import models, results, timing
from torchweld._tools.bench.results import Record
from torchweld._tools.bench.workloads import FEW_TOKENS, MANY_TOKENS

_PROMPT_TOKENS, _REPEATS, _RANK = 1024, 3, 16
_SAMPLING: dict[str, Record] = {"greedy": {}, "sampled": {"temperature": 0.8, "top_p": 0.95, "top_k": 50}}


def _step_milliseconds(generate: Callable[[int], object]) -> float:
    """The difference of two lengths leaves out the prefill."""
    generate(MANY_TOKENS)
    few, many = (
        statistics.median(timing.wall_milliseconds(generate, tokens) for _ in range(_REPEATS))
        for tokens in (FEW_TOKENS, MANY_TOKENS)
    )
    return (many - few) / (MANY_TOKENS - FEW_TOKENS)


def _with_llm(llm: LLM, prompts: torch.Tensor, sampling: Record, tokens: int) -> None:
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, **sampling or {"temperature": 0})
    llm.generate(prompts.tolist(), params, use_tqdm=False)


def _with_generate(model: Any, prompts: torch.Tensor, sampling: Record, tokens: int) -> None:
    model.generate(prompts, max_new_tokens=tokens, eos_token_id=None, do_sample=bool(sampling), **sampling)


def _llm(model: Any) -> LLM:
    return LLM(model, max_model_len=_PROMPT_TOKENS + MANY_TOKENS, max_num_seqs=16, enable_prefix_caching=False)


def _prompts(model: Any, batch: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, _PROMPT_TOKENS), device=model.device)


def _decode(model: Any, weights: str) -> Iterator[Record]:
    llm = _llm(optimize(model))
    for batch, (name, sampling) in itertools.product((1, 16), _SAMPLING.items()):
        prompts = _prompts(model, batch)
        yield {
            "weights": weights,
            "batch": batch,
            "sampling": name,
            "LLM, ms": _step_milliseconds(functools.partial(_with_llm, llm, prompts, sampling)),
            "generate, ms": _step_milliseconds(functools.partial(_with_generate, model, prompts, sampling)),
        }
    restore(model)


def _reserved() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _upkeep(model: Any, trainer: Any) -> Record:
    import peft

    before = _reserved()
    llm, took = _llm(model), _reserved() - before
    updates = [timing.wall_milliseconds(llm.update_weights, trainer.named_parameters()) for _ in range(_REPEATS)]
    llm.sleep()
    kept = _reserved() - before
    del llm
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=_RANK, target_modules="all-linear"), autocast_adapter_dtype=False
    )
    step = _step_milliseconds(functools.partial(_with_llm, _llm(adapted), _prompts(model, 1), {}))
    return {
        "update_weights, ms": statistics.median(updates),
        "GB that LLM took": took / 1e9,
        "GB kept in sleep": kept / 1e9,
        f"batch 1 with a rank-{_RANK} adapter, ms": step,
    }


def measure(build: Callable[[], Any]) -> Record:
    trainer, model = build(), quantize_(build(), "fp8")
    return {"decode": [*_decode(trainer, "bf16"), *_decode(model, "fp8")], "upkeep": _upkeep(model, trainer)}


def main(layers: int = 32, output: Path = Path("bench-results")) -> None:
    """In Llama-3.1-8B's shape, with random weights. It needs PEFT."""
    output.mkdir(parents=True, exist_ok=True)
    measured: results.Record = {"machine": results.machine()}
    measured |= measure(lambda: models.plain_llama(num_hidden_layers=layers))
    print(
        results.write(output / "live", measured, results.table(measured["decode"]), results.table([measured["upkeep"]]))
    )


if __name__ == "__main__":
    typer.run(main)
