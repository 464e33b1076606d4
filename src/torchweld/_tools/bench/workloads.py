"""The workloads of the race. Each makes its calls to an engine, and turns their times into one figure."""

import random
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

MAX_MODEL_LEN = 16400  # the longest prompt with its answer, rounded up
FEW_TOKENS, MANY_TOKENS = 8, 136
PROMPT_TOKENS = 1024  # before a decode workload
_MOST_TOKEN_IDS = 100_000

# Takes prompts, the new tokens for each, and keywords for SamplingParams. Gives seconds and the answers' lengths.
Generate = Callable[[list[list[int]], list[int], dict[str, float]], tuple[float, list[int]]]


@dataclass
class Client:
    """Of one engine. Every client draws the same prompts, and none twice, so no call finds another's in a cache."""

    name: str
    generate: Generate
    vocabulary: int
    _tokens: random.Random = field(default_factory=partial(random.Random, 0))

    def prompt(self, length: int) -> list[int]:
        return self._tokens.choices(range(min(self.vocabulary, _MOST_TOKEN_IDS)), k=length)

    def seconds(self, prompts: list[list[int]], counts: list[int], sampled: bool = False) -> float:
        sampling = {"temperature": 0.8, "top_p": 0.95} if sampled else {"temperature": 0.0}
        seconds, lengths = self.generate(prompts, counts, sampling)
        if lengths != counts:
            raise ValueError(f"{self.name} gave answers of other lengths; the model's context may be too short")
        return seconds


def _decode(client: Client, batch: int, length: int, sampled: bool) -> float:
    """The difference of two lengths leaves out the prefill."""

    def seconds(count: int) -> float:
        return client.seconds([client.prompt(length) for _ in range(batch)], [count] * batch, sampled)

    seconds(FEW_TOKENS)
    many, few = (statistics.median(seconds(count) for _ in range(3)) for count in (MANY_TOKENS, FEW_TOKENS))
    return 1000 * (many - few) / (MANY_TOKENS - FEW_TOKENS)


def _prefill(client: Client, length: int) -> float:
    times = [client.seconds([client.prompt(length)], [1]) for _ in range(9)]
    return 1000 * statistics.median(times[2:])  # the first two warm up


def _mixed(client: Client, requests: int = 1000) -> float:
    """Chat: about 230 tokens in and 230 out, with long tails."""
    lengths = random.Random(1)

    def draw(median: int, sigma: float, least: int, most: int) -> list[int]:
        return [min(max(int(median * lengths.lognormvariate(0, sigma)), least), most) for _ in range(requests)]

    prompts, counts = [client.prompt(length) for length in draw(128, 1.1, 8, 2048)], draw(160, 0.9, 4, 1024)
    return sum(counts) / client.seconds(prompts, counts)


def _short(client: Client, requests: int = 2000) -> float:
    """Labelling."""
    lengths = random.Random(2)
    return requests / client.seconds([client.prompt(lengths.randint(32, 96)) for _ in range(requests)], [4] * requests)


def _shared_prefix(client: Client, requests: int = 300) -> float:
    prefix = client.prompt(2000)
    return requests / client.seconds([prefix + client.prompt(50) for _ in range(requests)], [32] * requests)


class Step(NamedTuple):
    sequences: int
    tokens: int  # of each
    past: int  # tokens of each in the cache, on average
    sampled: bool = False


@dataclass(frozen=True)
class Workload:
    measure: Callable[[Client], float]
    unit: str
    batch: int = 0  # of greedy decode steps after `PROMPT_TOKENS`, whose experts are counted
    step: Step | None = None  # the one that is timed, if the figure is a step's time

    def speedup(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.unit.endswith("/s") else theirs / ours


def _decoding(batch: int, length: int = PROMPT_TOKENS, sampled: bool = False) -> Workload:
    counted = batch if length == PROMPT_TOKENS and not sampled else 0
    step = Step(batch, 1, length + (FEW_TOKENS + MANY_TOKENS) // 2, sampled)
    return Workload(partial(_decode, batch=batch, length=length, sampled=sampled), "ms a step", counted, step)


def _prefilling(length: int) -> Workload:
    return Workload(partial(_prefill, length=length), "ms", step=Step(1, length, 0))


WORKLOADS = {
    "decode_1": _decoding(1),
    "decode_16": _decoding(16),
    "decode_64": _decoding(64),
    "decode_256": _decoding(256, length=128),
    "sampled_64": _decoding(64, sampled=True),
    "prefill_2k": _prefilling(2048),
    "prefill_16k": _prefilling(16384),
    "mixed": Workload(_mixed, "new tokens/s"),
    "short": Workload(_short, "requests/s"),
    "shared_prefix": Workload(_shared_prefix, "requests/s"),
}


def choose(choices: Iterable[str]) -> list[str]:
    """The names that `choices` ask for, once each. A choice is `all`, a name, or several with commas between."""
    parts = [part.strip() for choice in choices for part in choice.split(",")]
    names = [name for part in parts for name in (WORKLOADS if part == "all" else [part])]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise ValueError(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}, or all")
    return list(dict.fromkeys(names))
