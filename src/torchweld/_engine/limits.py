"""How long a sequence may be, and how much a step and the KV cache may hold, for a model on its device."""

import bisect
import dataclasses
import numbers
from dataclasses import dataclass

from torchweld._ir.paging import pages_for

_FIRST_TOKENS = 1024  # of each sequence, that the cache has room for before it has to grow
_FIRST_SHARE = 3  # and it starts with at most one part in so many of its memory, which leaves room for other models


@dataclass(frozen=True)
class Options:
    """The arguments of `LLM` that shape its engine."""

    max_model_len: int | None = None
    gpu_memory_utilization: float = 0.9
    cuda_graphs: bool = True
    kv_cache_dtype: str = "auto"
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool | None = None
    seed: int | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}")
        if self.kv_cache_dtype not in ("auto", "fp8", "fp8_e4m3"):
            raise ValueError(f"kv_cache_dtype must be 'auto' or 'fp8', but is {self.kv_cache_dtype!r}")
        if self.enable_prefix_caching not in (None, True, False):
            raise ValueError(f"enable_prefix_caching must be True, False or None, not {self.enable_prefix_caching!r}")
        if self.batch_invariant not in (True, False):
            raise ValueError(f"batch_invariant must be True or False, not {self.batch_invariant!r}")
        counts = dict.fromkeys(["max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes"], 1)
        for name, least in (counts | {"max_model_len": 2, "seed": 0}).items():
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, numbers.Integral) or int(value) < least:
                    raise ValueError(f"{name} must be a whole number of {least} or more, but is {value!r}")
                object.__setattr__(self, name, int(value))


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    length: int  # of a prompt with its answer
    shared_length: int  # a longer sequence's numbers would depend on its batch, so it runs alone and in one piece
    sequences: int  # that run at once
    step_tokens: int
    step_rows: int  # of logits
    windows: tuple[int | None, ...]  # of each group of layers
    first_pages: int = 0
    pages: int = 0
    has_own_caches: bool = False  # each sequence has the model's own cache or recurrent state, so none shares pages

    def pages_to_hold(self, length: int) -> int:
        """For a sequence that has got to `length` tokens."""
        blocks, is_whole = pages_for(length), length > self.shared_length
        return sum(blocks if is_whole or not window else min(blocks, pages_for(window) + 1) for window in self.windows)

    def with_pages(self, pages: int, options: Options) -> "Limits":
        """Shortens `length` to what fits, unless the user chose it."""
        fitting = bisect.bisect_right(range(1, self.length + 1), pages, key=self.pages_to_hold)
        is_fixed = options.kv_cache_memory_bytes is not None
        if fitting < (options.max_model_len or 2):
            name = "kv_cache_memory_bytes" if is_fixed else "gpu_memory_utilization"
            raise ValueError(
                f"{name}={getattr(options, name)} leaves room for a cache of only {fitting} tokens; "
                "raise it, or lower max_model_len"
            )
        first = min(self.sequences * self.pages_to_hold(min(fitting, _FIRST_TOKENS)), -(-pages // _FIRST_SHARE))
        return dataclasses.replace(self, length=fitting, first_pages=pages if is_fixed else first, pages=pages)
