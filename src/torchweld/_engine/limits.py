"""How long a sequence may be, and how many may run together, for a model on its device."""

import torch
from transformers import PreTrainedModel

from torchweld._engine import sampling
from torchweld._engine.batching import SLOT_ALIGNMENT, Limits
from torchweld._engine.prefill import LONGEST_RECORDED
from torchweld._hf.context import context_length
from torchweld._hf.decoder import Decoder
from torchweld._hf.tensor_parallel.group import TensorParallelGroup
from torchweld.nn import QuantLinear

_CPU_MEMORY = 2 << 30  # for a batch; one sequence may take more
_INDEXABLE = 2**31 - 1  # Inductor compiles anew for a larger tensor
# A model's own attention copies keys and values for every query head, once in a CUDA graph's memory and once outside.
_ATTENTION_COPIES = 4


def measure(
    model: PreTrainedModel,
    parts: Decoder,
    is_ragged: bool,
    max_model_len: int | None,
    utilization: float,
    tp: TensorParallelGroup | None,
) -> Limits:
    config = model.config.get_text_config()
    context = context_length(config)
    if max_model_len and context and max_model_len > context:
        raise ValueError(f"max_model_len={max_model_len} is more than the model's {context} positions")
    if not (length := max_model_len or context):
        raise ValueError("the model's config gives no max_position_embeddings, so set max_model_len (--max-model-len)")

    tensors = [tensor for pair in parts.cache_samples for tensor in pair]
    widest = config.num_attention_heads * max(tensor.shape[-1] for tensor in tensors)
    copied_bytes = 0 if is_ragged else _ATTENTION_COPIES * widest * model.dtype.itemsize
    slot_bytes = sum(tensor[0, :, 0].nbytes for tensor in tensors) + copied_bytes
    row_bytes = config.vocab_size * sampling.BYTES_PER_LOGIT
    memory = _CPU_MEMORY
    if model.device.type == "cuda":
        memory = _gpu_memory(model.device, utilization)
        if tp is not None:  # all ranks must form the same turns
            memory = min(tp.all_gather(memory))
        fitting = max(memory - row_bytes, 0) // slot_bytes
        if fitting < (max_model_len or SLOT_ALIGNMENT):
            raise ValueError(
                f"gpu_memory_utilization={utilization} leaves room for a cache of only {fitting} tokens; "
                "raise it, or lower max_model_len"
            )
        length = min(length, fitting)
    rope = getattr(config, "rope_parameters", None) or {}
    rope_switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
    # LongRoPE chooses its frequencies by the longest row of a batch.
    shared_length = 0 if parts.counts_slots or _has_scale_for_whole_batch(model) else rope_switch or length
    slots = _INDEXABLE // widest, min(length, LONGEST_RECORDED) if is_ragged and model.device.type == "cuda" else 0
    return Limits(length, shared_length, rope_switch, memory, slot_bytes, row_bytes, *slots)


def _gpu_memory(device: torch.device, utilization: float) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return int(min(utilization * total, free + torch.cuda.memory_reserved(device))) - torch.cuda.memory_allocated(
        device
    )


def _has_scale_for_whole_batch(model: PreTrainedModel) -> bool:
    return any(isinstance(layer, QuantLinear) and layer._input_quant.per_tensor for layer in model.modules())
