"""Times a whole model through `LLM.generate`: with torchweld, without each of its fusions, and with stock Inductor."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchweld import LLM, SamplingParams
from torchweld._hf.experts.layer import has_quantized_experts
from torchweld._tools.bench import models, results, routing, timing
from torchweld._tools.bench.results import OURS, Record
from torchweld._tools.bench.workloads import FEW_TOKENS, MANY_TOKENS

STOCK_16, STOCK_8 = "torch.compile, 16-bit", "torch.compile, FP8"
_DECODE_REPEATS, _PREFILL_REPEATS = 3, 15


def copy_bandwidth() -> float:
    """The bytes a second that a copy reads and writes."""
    source = torch.zeros(1 << 27, device=timing.DEVICE)
    return 2 * source.nbytes / timing.microseconds(torch.neg, [source] * 3) * 1e6


def runs(model: Any, load: Callable[[], Any], workload: Record, fusions: bool, peers: bool) -> Iterator[Record]:
    """`model` is quantized, and `load` gives it again as it was before."""
    if peers and has_quantized_experts(model):
        raise ValueError("stock torch.compile has no quantized experts to compare with, so add --no-peers")
    static = any(getattr(layer, "input_scale", None) is not None for layer in models.quant_linears(model).values())
    yield (whole := _measure(OURS, model, workload))
    # The model is reused, and once it has gone back to its own attention, it keeps that.
    for fusion in sorted(whole["fusions"], key="attention".__eq__) if fusions else ():
        yield _measure(OURS, model, workload | {"batches": workload["batches"][:1]}, fusion)
    for name in (STOCK_16, STOCK_8) if peers else ():
        del model
        models.make_stock(model := load())
        if name == STOCK_8:
            models.quantize_in_plain_pytorch(model, static)
        yield _measure(name, model, workload)


def _measure(name: str, model: Any, workload: Record, without: str | None = None) -> Record:
    batches, prompt_tokens, prefill_tokens = (workload[key] for key in ("batches", "prompt_tokens", "prefill_tokens"))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    longest = max(prompt_tokens + MANY_TOKENS, prefill_tokens + 1)
    if longest > (context := getattr(model.config.get_text_config(), "max_position_embeddings", None) or longest):
        raise ValueError(f"it takes {longest} positions, and the model has {context}; shorten the prompts")
    backend, started = "torchweld" if name == OURS else "inductor", time.perf_counter()
    # Each prompt is timed many times, and the prefix cache would serve all but the first.
    options: Record = {"max_model_len": longest, "max_num_seqs": max(batches), "enable_prefix_caching": False}
    llm: Any = LLM._around(model, backend, [without] if without else [], **options)
    run: Record = {"contender": name, "without": without, "compile_seconds": time.perf_counter() - started}
    vocabulary, engine = model.get_input_embeddings().num_embeddings, llm._engine
    prompts = torch.randint(vocabulary, (1, prefill_tokens)).tolist()
    run["prefill_milliseconds"] = _milliseconds(llm, prompts, 1, _PREFILL_REPEATS)
    for batch in batches:
        prompts = torch.randint(vocabulary, (batch, prompt_tokens)).tolist()
        if not engine.runs_together(batch, prompt_tokens + MANY_TOKENS):
            raise ValueError(f"{batch} prompts of this length cannot run as one batch; choose a smaller --batch")
        _milliseconds(llm, prompts, FEW_TOKENS)
        # The difference of two lengths leaves out the prefill.
        few, many = (_milliseconds(llm, prompts, tokens, _DECODE_REPEATS) for tokens in (FEW_TOKENS, MANY_TOKENS))
        step = {"batch": batch, "milliseconds": (many - few) / (MANY_TOKENS - FEW_TOKENS)}
        if choices := routing.choices(llm, prompts):
            step["experts"] = routing.touched(choices, batch)
        step["least_bytes"] = routing.step_bytes(llm, batch, prompt_tokens, step.get("experts"))
        run.setdefault("decode", []).append(step)
        if "launches" not in run:
            run["launches"] = _launches(llm, prompts, 3) - _launches(llm, prompts, 2)
    return run | {"peak_bytes": torch.cuda.max_memory_allocated(), "fusions": dict(llm.report.counts)}


def _milliseconds(llm: LLM, prompts: list[list[int]], tokens: int, repeats: int = 1) -> float:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    times = (timing.wall_milliseconds(llm.generate, prompts, params, use_tqdm=False) for _ in range(repeats))
    return statistics.median(times)


def _launches(llm: LLM, prompts: list[list[int]], tokens: int) -> int:
    _milliseconds(llm, prompts, tokens)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _milliseconds(llm, prompts, tokens)
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def write(measured: Record, folder: Path) -> str:
    """Writes model.md, .json and .png, and returns the Markdown."""
    bandwidth, lines, worths = measured["copy_bytes_per_second"], [], []
    for run in measured["runs"]:
        times = {f"decode, batch {step['batch']}": step["milliseconds"] for step in run["decode"]}
        times |= {"prefill": run["prefill_milliseconds"], "launches": run["launches"]}
        for step in run["decode"]:
            step["tokens_per_second"] = 1000 * step["batch"] / step["milliseconds"]
            step["share_of_limit"] = 1000 * step["least_bytes"] / bandwidth / step["milliseconds"]
        shares = " / ".join(f"{step['share_of_limit']:.0%}" for step in run["decode"])
        costs = {"peak GB": run["peak_bytes"] / 1e9, "compile, s": round(run["compile_seconds"])}
        if "experts" in run["decode"][0]:
            costs["experts touched"] = " / ".join(f"{step['experts']:.1f}" for step in run["decode"])
        if run["without"] is None:
            lines.append({"contender": run["contender"], **times, "of the bandwidth limit": shares, **costs})
        else:
            worths.append({"change without": run["without"]} | {key: times[key] - lines[0][key] for key in times})
    title = "{model} on {machine}".format_map(measured)
    phases = [key for key in lines[0] if key.startswith(("decode", "prefill"))]
    with results.plot(folder / "model.png", title, "ms", phases) as panels:
        for axes, line in itertools.product(panels, lines):
            axes.bar_label(axes.bar(line["contender"], line[axes.get_title()], label=line["contender"]), fmt="%.2f")
            axes.set(xticks=[], ymargin=0.12)
    heading = f"Milliseconds for {title}, where a copy moves {bandwidth / 1e12:.2f} TB/s."
    sizes = "Decode follows a prompt of {prompt_tokens} tokens. Prefill is of {prefill_tokens}."
    paragraphs = heading, sizes.format_map(measured["workload"]), results.table(lines), results.table(worths)
    return results.write(folder / "model", measured, *paragraphs)
