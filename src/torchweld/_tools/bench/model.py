"""Times a whole model through `LLM.generate`: with torchweld, without each of its fusions, and with stock Inductor."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchweld._engine.engine import Engine
from torchweld._engine.llm import LLM
from torchweld._engine.sampling import SamplingParams
from torchweld._hf.attention import probe
from torchweld._hf.loading import loader
from torchweld._tools.bench import models, timing
from torchweld._tools.bench.contenders import OURS
from torchweld._tools.bench.model_results import STOCK_8, STOCK_16, Decode, Run, Workload

_FEW_TOKENS, _MANY_TOKENS = 8, 136
_DECODE_REPEATS, _PREFILL_REPEATS = 3, 15
_COPIED_BYTES = 1 << 29


@dataclass(frozen=True)
class Subject:
    name: str
    quant: str | None
    random_weights: bool
    layers: int | None
    device: torch.device

    def __post_init__(self) -> None:
        if self.quant not in (None, *models.QUANTS):
            raise ValueError(f"--quant {self.quant} is not supported; choose from {', '.join(models.QUANTS)}")
        if self.layers is not None and not self.random_weights:
            raise ValueError("--layers needs a config file or --random-weights")

    @property
    def title(self) -> str:
        depth = None if self.layers is None else f"{self.layers} layers"
        return ", ".join(filter(None, (Path(self.name).name.removesuffix(".json"), self.quant, depth)))

    def as_stored(self) -> Any:
        torch.manual_seed(0)
        if self.random_weights:
            return models.with_random_weights(self.name, self.layers, self.device)
        return loader.load(self.name, device=self.device)

    def quantized(self) -> Any:
        model = self.as_stored()
        if not models.is_quantized(model):
            models.quantize(model, self.quant or "fp8")
        elif self.quant is not None:
            raise ValueError(f"{self.name} is already quantized, so leave out --quant {self.quant}")
        return model

    def for_stock(self, in_fp8: bool, static: bool) -> Any:
        model = self.as_stored()
        models.dequantize(model)
        probe.keep_own(model, "it is a peer")
        if in_fp8:
            models.quantize_in_plain_pytorch(model, static)
        return model


def copy_bandwidth(device: torch.device) -> float:
    """In bytes a second, read and written."""
    source = torch.zeros(_COPIED_BYTES // 4, device=device)
    return 2 * _COPIED_BYTES / timing.microseconds(torch.neg, [source] * 3) * 1e6


def runs(
    subject: Subject, workload: Workload, fusions: bool, peers: bool, announce: Callable[[str], None]
) -> Iterator[Run]:
    announce(OURS)
    model = subject.quantized()
    static = models.has_static_scales(model)
    yield (whole := _measure(OURS, model, workload, "torchweld"))
    one_batch = workload._replace(batches=workload.batches[:1])
    # The model is reused, and once it has gone back to its own attention, it keeps that.
    for fusion in sorted(whole.fusions, key="attention".__eq__) if fusions else ():
        announce(f"without {fusion}")
        yield _measure(OURS, model, one_batch, "torchweld", fusion)
    del model
    for name in (STOCK_16, STOCK_8) if peers else ():
        announce(name)
        yield _measure(name, subject.for_stock(name == STOCK_8, static), workload, "inductor")


def _measure(name: str, model: Any, workload: Workload, backend: str, without: str | None = None) -> Run:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    longest = max(workload.prompt_tokens + _MANY_TOKENS, workload.prefill_tokens + 1)
    if longest > (context := getattr(model.config.get_text_config(), "max_position_embeddings", None) or longest):
        raise ValueError(f"it takes {longest} positions, and the model has {context}; shorten the prompts")
    started = time.perf_counter()
    llm = LLM._around(model, backend, [without] if without else [], compile_batches=max(workload.batches) > 1)
    compile_seconds = time.perf_counter() - started
    engine = llm._engine
    assert isinstance(engine, Engine)

    def prompts(count: int, length: int) -> list[list[int]]:
        return torch.randint(model.get_input_embeddings().num_embeddings, (count, length)).tolist()

    long_prompt = prompts(1, workload.prefill_tokens)
    prefill = statistics.median(_milliseconds(llm, long_prompt, 1) for _ in range(_PREFILL_REPEATS))
    decodes, launches = [], 0
    for batch in workload.batches:
        given = prompts(batch, workload.prompt_tokens)
        if not engine.runs_together(given, SamplingParams(max_tokens=_MANY_TOKENS)):
            raise ValueError(f"{batch} prompts of this length cannot run as one batch; choose a smaller --batch")
        _milliseconds(llm, given, _FEW_TOKENS)
        cached = batch * engine.cache_bytes(workload.prompt_tokens + (_FEW_TOKENS + _MANY_TOKENS) // 2)
        decodes.append(Decode(batch, _step_milliseconds(llm, given), _weight_bytes(model) + cached))
        launches = launches or _launches(llm, given, 3) - _launches(llm, given, 2)
    peak, fused = torch.cuda.max_memory_allocated(), dict(llm.report.counts)
    return Run(name, without, decodes, prefill, launches, peak, compile_seconds, fused)


def _milliseconds(llm: LLM, prompts: Sequence[Sequence[int]], tokens: int) -> float:
    started = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False)
    return 1000 * (time.perf_counter() - started)


def _step_milliseconds(llm: LLM, prompts: Sequence[Sequence[int]]) -> float:
    """The difference of two lengths leaves out the prefill, and a median leaves out a call that records a graph."""
    few, many = (
        statistics.median(_milliseconds(llm, prompts, tokens) for _ in range(_DECODE_REPEATS))
        for tokens in (_FEW_TOKENS, _MANY_TOKENS)
    )
    return (many - few) / (_MANY_TOKENS - _FEW_TOKENS)


def _launches(llm: LLM, prompts: Sequence[Sequence[int]], tokens: int) -> int:
    _milliseconds(llm, prompts, tokens)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _milliseconds(llm, prompts, tokens)
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def _weight_bytes(model: Any) -> int:
    """That a step reads. Of the embeddings it reads only a few rows, unless the output head shares them."""
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return sum(
        each.nbytes for each in (*model.parameters(), *model.buffers()) if each is not embeddings or each is head
    )
