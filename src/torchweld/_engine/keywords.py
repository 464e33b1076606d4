"""Errors for the keywords that vLLM has and we lack, so that they do not look like typing mistakes."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

Target = TypeVar("Target", bound=Callable[..., Any])


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SAMPLING_KEYWORDS = _names("""
    bad_words best_of early_stopping extra_args flat_logprobs guided_decoding length_penalty logits_processors
    logprob_token_ids output_kind prompt_logprob_start prompt_logprob_token_ids repetition_detection
    routed_experts_prompt_start skip_clone skip_reading_prefix_cache spaces_between_special_tokens stream_interval
    structured_outputs thinking_token_budget truncate_prompt_tokens use_beam_search
""")
LLM_KEYWORDS = _names("""
    additional_config allowed_local_media_path allowed_media_domains async_scheduling attention_backend
    attention_config block_size calculate_kv_scales chat_template code_revision compilation_config config_format
    convert cpu_offload_gb data_parallel_size device disable_cascade_attn disable_custom_all_reduce disable_log_stats
    disable_sliding_window distributed_executor_backend download_dir dtype enable_chunked_prefill
    enable_expert_parallel enable_lora enable_prefix_caching enable_prompt_embeds enable_sleep_mode enforce_eager
    generation_config gpu_memory_utilization guided_decoding_backend hf_config_path hf_overrides hf_token
    ignore_patterns kv_cache_dtype kv_cache_memory_bytes kv_transfer_config limit_mm_per_prompt load_format
    logits_processors logprobs_mode long_prefill_token_threshold max_cpu_loras max_logprobs max_lora_rank max_loras
    max_model_len max_num_batched_tokens max_num_seqs max_seq_len_to_capture mm_processor_cache_gb mm_processor_kwargs
    model model_impl model_loader_extra_config num_gpu_blocks_override override_generation_config
    pipeline_parallel_size pooler_config prefix_caching_hash_algo profiler_config quantization reasoning_parser
    revision rope_scaling rope_theta runner scheduling_policy seed served_model_name skip_tokenizer_init
    speculative_config structured_outputs_config swap_space task tensor_parallel_size tokenizer tokenizer_mode
    tokenizer_revision trust_remote_code worker_cls worker_extension_cls
""")
GENERATE_KEYWORDS = _names("""
    guided_options_request lora_request mm_processor_kwargs priority prompt_adapter_request prompt_token_ids
    tokenization_kwargs use_tqdm
""")
CHAT_KEYWORDS = _names("""
    add_generation_prompt chat_template chat_template_content_format chat_template_kwargs continue_final_message
    lora_request mm_processor_kwargs tokenization_kwargs tools use_tqdm
""")


def naming_vllm_keywords(names: Iterable[str]) -> Callable[[Target], Target]:
    """Makes a function or class raise a TypeError that says so for any of `names` that its signature does not list."""

    def decorate(target: Any) -> Any:
        function = target.__init__ if inspect.isclass(target) else target
        lacking = frozenset(names).difference(inspect.signature(function).parameters)
        title = target.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if not lacking.isdisjoint(kwargs):
                found = ", ".join(f"{name}=" for name in kwargs if name in lacking)
                raise TypeError(f"vLLM's {title}() takes {found}, but torchweld's does not")
            return function(*args, **kwargs)

        if function is target:
            return checked
        target.__init__ = checked
        return target

    return cast(Callable[[Target], Target], decorate)
