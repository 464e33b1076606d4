"""What `LLM` returns. Pickles from before a field was added get its default."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Logprob:
    logprob: float  # the model's own, before temperature, penalties and masks
    rank: int  # 1 for the likeliest
    decoded_token: str | None  # None without a tokenizer, or with detokenize=False


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with those that stopped it
    text: str  # without them; empty if the model has no tokenizer
    finish_reason: str | None  # "stop" or "length"; None while a stream is still adding to it
    index: int = 0
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None  # None if it came as token ids
    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    finished: bool = True
    index: int = field(default=0, compare=False)  # of the prompt in its call
