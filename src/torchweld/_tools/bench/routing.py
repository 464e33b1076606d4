"""How many experts a decode step touches, and so how many bytes it reads."""

import contextlib
import functools
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import LLM, SamplingParams
from torchweld._compat import hf
from torchweld._hf.experts.layer import QuantExperts
from torchweld._tools.bench.workloads import FEW_TOKENS, MANY_TOKENS

Choices = list[list[list[int]]]  # for each layer's step, each sequence's experts


def _layers(model: Any) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, QuantExperts) or hf.has_experts_interface(each)]


def choices(llm: Any, prompts: list[list[int]]) -> Choices:
    """Of the timed steps, if `prompts` decode together.

    Hooks see nothing of a CUDA graph, so a small eager engine runs each prompt again with its answer.
    """
    runner, length, seen = llm._engine.executor, len(prompts[0]) + MANY_TOKENS, list[Tensor]()
    if not (layers := _layers(runner.model)):
        return []
    greedy = functools.partial(SamplingParams, temperature=0, ignore_eos=True)
    answers = llm.generate(prompts, greedy(max_tokens=MANY_TOKENS), use_tqdm=False)
    sizes = {"max_model_len": length, "max_num_batched_tokens": length, "max_num_seqs": 1}
    sizes["kv_cache_memory_bytes"] = 2 * length * runner.cache_bytes(1)
    eager = LLM._around(runner.model, None, [], cuda_graphs=False, enable_prefix_caching=False, **sizes)

    def note(layer: Any, args: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        chosen = next(each for each in (*args, *keywords.values()) if not each.is_floating_point())
        seen.append(chosen[length - MANY_TOKENS + FEW_TOKENS - 1 : length - 1])

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        for prompt, answer in zip(prompts, answers, strict=True):
            eager.generate([[*prompt, *answer.outputs[0].token_ids[:-1]]], greedy(max_tokens=1), use_tqdm=False)
    return torch.cat(seen).unflatten(0, (len(prompts), -1)).transpose(0, 1).tolist()


def touched(steps: Iterable[Sequence[Sequence[int]]], batch: int) -> float:
    """The mean number of a layer's experts that the first `batch` sequences choose in a step."""
    return statistics.fmean(len({expert for own in step[:batch] for expert in own}) for step in steps)


def step_bytes(llm: Any, batch: int, prompt_tokens: int, experts: float | None) -> int:
    """The weights and cache that a timed decode step reads, if it touches that many `experts` of a layer.

    Of the embeddings it reads only a few rows, unless the output head shares them.
    """
    model, length = llm._engine.executor.model, prompt_tokens + (FEW_TOKENS + MANY_TOKENS) // 2
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    total: float = sum(each.nbytes for each in _tensors(model) if each is not embeddings or each is head)
    if experts is not None:
        stacked = [each for layer in _layers(model) for each in _tensors(layer) if each.dim() > 1]
        total -= sum(each.nbytes * (1 - experts / len(each)) for each in stacked)
    return round(total) + batch * llm._engine.executor.cache_bytes(length)


def _tensors(module: Any) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
