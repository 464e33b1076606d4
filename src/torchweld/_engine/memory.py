"""The memory plan: what is left for the KV cache beside a model's weights and its largest step."""

import bisect
import dataclasses
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from torchweld._engine import sampler
from torchweld._engine.limits import Limits, Options
from torchweld._engine.shapes import decode_size
from torchweld._hf.cache import PagedCache
from torchweld._hf.context import context_length
from torchweld._hf.decoder import Decoder
from torchweld._hf.slots import PackedSlotCache, SlotCache
from torchweld._hf.tensor_parallel.group import TensorParallelGroup
from torchweld._ir.paging import PAGE_SIZE, pages_for
from torchweld.nn import QuantLinear

_CPU_MEMORY = 2 << 30  # for the cache; one sequence may take more
_AMPLE_MEMORY = 24 << 30
_SEQUENCES, _STEP_TOKENS = {True: 512, False: 256}, {True: 16384, False: 2048}  # by whether memory is ample
_FEWEST_ROWS = 256  # of logits, or prompts that ask for log-probabilities would crawl
_GRAPH_TOKENS = 2048  # the largest step that CUDA graphs hold memory for
_FRAGMENTATION = 1.25
_SLOTS_SHARE = 4  # recurrent states take at most one part in so many
_ENDLESS = 1 << 17  # tokens, for a model with no positions


def before_profiling(
    model: PreTrainedModel, parts: Decoder, cache: PagedCache, options: Options, tp: TensorParallelGroup | None
) -> Limits:
    """All but the size of the cache."""
    config, length = model.config.get_text_config(), _length(model, options, _ENDLESS if parts.states else None)
    rope = getattr(config, "rope_parameters", None) or {}
    # LongRoPE chooses its frequencies by the last position in a batch.
    shared_length = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else length
    if reason := why_alone(model, parts):
        if options.enable_prefix_caching:
            raise ValueError(f"enable_prefix_caching=True would change this model's results, since {reason}")
        shared_length = 0
    is_ample = model.device.type == "cuda" and _room(model.device, options, tp) >= _AMPLE_MEMORY
    tokens = options.max_num_batched_tokens or max(_STEP_TOKENS[is_ample], options.max_num_seqs or 0)
    sequences = min(options.max_num_seqs or _SEQUENCES[is_ample], tokens) if shared_length else 1
    vocabulary, rows = len(model.get_input_embeddings().weight), min(max(sequences, _FEWEST_ROWS), tokens)
    return Limits(vocabulary, length, shared_length, sequences, tokens, rows, cache.windows)


def for_slots(model: PreTrainedModel, parts: Decoder, cache: SlotCache, options: Options) -> Limits:
    """No more sequences run at once than fit their states in a share of the memory."""
    if options.enable_prefix_caching:
        raise ValueError("enable_prefix_caching=True needs torchweld's pages alone, but this model has recurrent state")
    limits = before_profiling(model, parts, cache, options, None)
    room = _room(model.device, options, None) if model.device.type == "cuda" else _CPU_MEMORY
    counts, share = range(1, limits.sequences + 1), _SLOTS_SHARE if options.max_num_seqs is None else 2
    sequences = max(bisect.bisect_right(counts, room // share // max(cache.slot_bytes, 1), key=decode_size), 1)
    rows = limits.step_rows
    if not isinstance(cache, PackedSlotCache):  # each chunk with logits starts its prompt anew
        rows = min(max(sequences, _STEP_TOKENS[False]), limits.step_tokens)
    return dataclasses.replace(limits, sequences=sequences, step_rows=rows, has_own_caches=True)


def for_own_caches(model: PreTrainedModel, options: Options, reason: str) -> Limits:
    """Sequences take turns, so more of them would take more memory and be no faster."""
    if options.enable_prefix_caching:
        raise ValueError(f"enable_prefix_caching=True needs torchweld's cache, which this model cannot use: {reason}")
    length, sequences = _length(model, options, _ENDLESS), options.max_num_seqs or 1
    tokens = options.max_num_batched_tokens or max(length, sequences)
    vocabulary, pages = len(model.get_input_embeddings().weight), _empty_pages(length, sequences)
    rows = min(max(sequences, _STEP_TOKENS[False]), tokens)
    return Limits(vocabulary, length, length, min(sequences, tokens), tokens, rows, (None,), 1, pages, True)


def _empty_pages(length: int, sequences: int) -> int:
    """For pages that hold nothing: so many that the scheduler never waits for one."""
    return (pages_for(length) + 2) * sequences


def _length(model: PreTrainedModel, options: Options, default: int | None = None) -> int:
    context, asked = context_length(model.config), options.max_model_len
    if asked and context and asked > context:
        raise ValueError(f"max_model_len={asked} is more than the model's {context} positions")
    if not (length := asked or context or default):
        raise ValueError("the model's config gives no max_position_embeddings, so set max_model_len (--max-model-len)")
    return length


def most_rows(limits: Limits) -> int:
    """Of logits in a step. A sequence that runs alone is never cut into chunks."""
    return max(limits.step_rows, limits.length if limits.shared_length < limits.length else 0)


def plan(
    limits: Limits,
    run_largest_step: Callable[[], None],
    cache: PagedCache,
    options: Options,
    device: torch.device,
    tp: TensorParallelGroup | None,
) -> Limits:
    """`limits` with the size of the cache."""
    if isinstance(cache, SlotCache) and not cache.has_keys:  # its pages only tell sequences apart
        return dataclasses.replace(limits, first_pages=1, pages=_empty_pages(limits.length, limits.sequences))
    if device.type != "cuda":
        pages = max(_CPU_MEMORY // cache.page_bytes, limits.pages_to_hold(limits.length))
    else:
        torch.cuda.empty_cache()
        room, before = _room(device, options, tp), torch.cuda.memory_reserved(device)
        run_largest_step()
        step = torch.cuda.memory_reserved(device) - before
        logits = limits.step_rows * limits.vocabulary * (sampler.BYTES_PER_LOGIT + torch.float32.itemsize)
        room -= int(step * (_FRAGMENTATION + min(_GRAPH_TOKENS / limits.step_tokens, 1))) + logits
        if limits.has_own_caches and not isinstance(cache, PackedSlotCache):  # a prompt runs whole
            room //= 2
        page_bytes = cache.page_bytes + cache.page_bytes // cache.tensor_count  # as it grows, a tensor exists twice
        if limits.shared_length < limits.length:  # a prompt that runs alone is one step, however long
            token_bytes = int(step * _FRAGMENTATION) // limits.step_tokens
            fitting = (room + token_bytes * limits.step_tokens) // (
                token_bytes + len(limits.windows) * page_bytes // PAGE_SIZE
            )
            limits = dataclasses.replace(limits, length=min(limits.length, max(fitting, limits.step_tokens)))
            room -= token_bytes * max(limits.length - limits.step_tokens, 0)
        pages = max(room, 0) // page_bytes
    if options.kv_cache_memory_bytes is not None:
        pages = options.kv_cache_memory_bytes // cache.page_bytes
    if limits.has_own_caches and pages < limits.pages_to_hold(limits.length):
        return limits  # with no pages, since the model's own cache has no such limit
    if tp is not None:
        pages, length = map(min, zip(*tp.all_gather((pages, limits.length)), strict=True))
        limits = dataclasses.replace(limits, length=length)
    return limits.with_pages(pages, options)


def _room(device: torch.device, options: Options, tp: TensorParallelGroup | None) -> int:
    """The least of any rank, since all must make the same plan."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(options.gpu_memory_utilization * total, free + torch.cuda.memory_reserved(device))
    room = int(allowed) - torch.cuda.memory_allocated(device)
    return room if tp is None else min(tp.all_gather(room))


def why_alone(model: PreTrainedModel, parts: Decoder) -> str | None:
    if parts.counts_slots:
        return "it takes positions from the length of its cache"
    if any(isinstance(layer, QuantLinear) and layer._input_quant.per_tensor for layer in model.modules()):
        return "one scale covers all the tokens of a batch"
    return None
