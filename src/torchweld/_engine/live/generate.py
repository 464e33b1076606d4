"""Greedy and sampled decoding for transformers' `generate`, with its processors, criteria and random numbers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from torchweld._compat import generation
from torchweld._engine.live import sampling
from torchweld._engine.live.lockstep import Lockstep
from torchweld._engine.runner import Runner
from torchweld._hf.live import adapters, twin
from torchweld._hf.live.twin import Unsupported

_KNOWN_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *generation.CACHE_NAMES}
_RUN_AHEAD = ("cuda",)  # the devices that work while the host does


def check(model: PreTrainedModel, config: GenerationConfig, inputs: dict[str, Any]) -> None:
    """Raises if the call needs more than tokens in and logits out."""
    for name in ("output_attentions", "output_hidden_states", "is_assistant"):
        if getattr(config, name, None):
            raise Unsupported(f"{name} is set")
    twin.check_inputs(inputs, _KNOWN_INPUTS)
    cache = _cache_in(inputs)
    if cache is not None and (type(cache) is not DynamicCache or cache.offloading):
        raise Unsupported(f"its cache is a {type(cache).__name__}, or offloaded")
    if cache is not None and cache.get_seq_length():
        raise Unsupported("its cache holds tokens already")
    for name in generation.DECODING_METHODS:
        method = getattr(model, name)
        if adapters.is_wrapper(owner := getattr(method, "__self__", None)):
            if problem := adapters.problem_with(owner):
                raise Unsupported(problem)
            method = getattr(type(model), name)
        if not (getattr(method, "__module__", None) or "").startswith("transformers."):
            raise Unsupported(f"the model has a {name} of its own")


def prompts_of(
    runner: Runner, input_ids: Tensor, max_length: int, config: GenerationConfig, inputs: dict[str, Any]
) -> list[list[int]]:
    """Each row's tokens, without its padding. Raises unless `runner` would give them transformers' logits."""
    limits, tokens = runner.limits, input_ids.cpu()
    if not limits.shared_length:
        raise Unsupported("a row's results depend on the rest of its batch, or on its padding")
    if max_length > (limit := min(limits.length, limits.shared_length)):
        raise Unsupported(f"it may go past {limit} tokens, where the model's positions end or change")
    if _wanted_cache(config, inputs) is not None and not runner.cache.layers[0].keys.is_floating_point():
        raise Unsupported("its cache is asked for, but would hold FP8 codes")
    if input_ids.device != runner.device or input_ids.dim() != 2 or not input_ids.numel():
        raise Unsupported("its input_ids are not a batch of tokens on the model's device")
    if tokens.is_floating_point() or tokens.min() < 0 or tokens.max() >= limits.vocabulary:
        raise Unsupported("a token is outside the vocabulary")
    pad = generation.pad_token(config)  # a step ahead would embed it even where transformers stops in time
    if len(tokens) > 1 and pad is not None and not 0 <= int(pad) < limits.vocabulary:
        raise Unsupported("its pad_token_id is outside the vocabulary")
    mask = torch.ones_like(tokens) if inputs.get("attention_mask") is None else inputs["attention_mask"].cpu().long()
    positions = torch.arange(-tokens.shape[1], 0, device="cpu") + mask.sum(-1, keepdim=True)
    if not (torch.equal(mask, (positions >= 0).long()) and mask[:, -1].all()):
        raise Unsupported("its attention_mask is not padding on the left")
    given = positions if inputs.get("position_ids") is None else inputs["position_ids"].cpu()
    if given.shape not in (mask.shape, mask[:1].shape) or ((given - positions) * mask).any():
        raise Unsupported("its position_ids do not count from 0")
    return [row[first:] for row, first in zip(tokens.tolist(), (-positions[:, 0]).tolist(), strict=True)]


def decode(
    batch: Lockstep,
    input_ids: Tensor,
    processors: Iterable[Any],
    criteria: Any,
    config: GenerationConfig,
    streamer: Any,
    inputs: dict[str, Any],
) -> Any:
    keeps = config.return_dict_in_generate
    all_scores: Any = () if keeps and config.output_scores else None
    all_logits: Any = () if keeps and config.output_logits else None
    pad = generation.pad_token(config) if any(hasattr(each, "eos_token_id") for each in criteria) else None
    pad = None if pad is None else pad.to(input_ids.device)
    is_open = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    process: Any = sampling.quickened(processors) if input_ids.is_cuda else processors
    width, logits = input_ids.shape[1], batch.prefill()
    while True:
        scores = process(input_ids, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        tokens, *is_drawn = sampling.draw(scores) if config.do_sample else [scores.argmax(-1)]
        tokens = tokens if pad is None else tokens.where(is_open, pad)
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        is_open = is_open & ~criteria(input_ids, all_scores)
        wait = _to_host(torch.stack([tokens, is_open, *is_drawn]))
        # The device starts on the next step while the host learns whether that was needed.
        is_ahead = input_ids.device.type in _RUN_AHEAD and input_ids.shape[1] < criteria.max_length
        logits = batch.decode(tokens) if is_ahead else logits
        chosen, open_rows, *drawn_rows = wait()
        if not all(each.all() for each in drawn_rows):
            raise RuntimeError("a row's scores hold NaN or inf, or allow no token, so there is nothing to sample from")
        if streamer is not None:
            streamer.put(chosen)
        if not open_rows.any():
            break
        logits = logits if is_ahead else batch.decode(tokens)
    if streamer is not None:
        streamer.end()
    if (cache := _wanted_cache(config, inputs)) is not None:
        for layer, pair in enumerate(batch.keys_and_values(input_ids.shape[1] - width - 1)):
            keys, values = (F.pad(each, (0, 0, input_ids.shape[1] - 1 - each.shape[2], 0)) for each in pair)
            cache.update(keys, values, layer)
    return generation.output(cache, sequences=input_ids, scores=all_scores, logits=all_logits) if keeps else input_ids


def _cache_in(inputs: dict[str, Any]) -> Any:
    return next((inputs[name] for name in generation.CACHE_NAMES if inputs.get(name) is not None), None)


def _wanted_cache(config: GenerationConfig, inputs: dict[str, Any]) -> Any:
    cache = _cache_in(inputs)
    return cache if config.return_dict_in_generate or generation.is_given_by_caller(cache) else None


def _to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy, and returns a function that waits for it, but for no later work."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait
