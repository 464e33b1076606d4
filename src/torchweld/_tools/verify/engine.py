"""Verifies what `LLM` runs: a prefill and then decode steps, along a given text."""

import functools
import gc
import itertools
from array import array
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchweld._engine.limits import Limits
from torchweld._engine.runner import Runner, Step
from torchweld._engine.scheduler import Chunk
from torchweld._engine.settings import Settings
from torchweld._engine.text import Tokenizer
from torchweld._ir.paging import pages_for
from torchweld._ops.registry import Oracles
from torchweld._tools.verify import language
from torchweld._tools.verify.checker import Checker
from torchweld._tools.verify.results import Verification

_ROWS = 4
_CHECKED_STEPS = 4  # of decode; each runs the layer's code four times
_RANDOM_TOKENS = 256
_FEWEST_TOKENS = 4 * _ROWS

_SAMPLE = """\
The harbour town woke late in winter. Fishing boats came in before dawn, and by the time the sun had cleared the \
hills their catch was packed in ice and on the road to the city. A baker on the main street kept a list of who had \
paid and who had not, though she never showed it to anyone. In 1987 a storm took the old pier, and the council \
spent eleven years arguing about a new one.

Water boils at a lower temperature on a mountain, because the air above it presses down less. That is why rice \
takes longer to cook at 3,000 metres than it does by the sea, and why a pressure cooker, which does the opposite, \
saves time.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

"Could you tell me when the next train leaves?" he asked. The clerk looked at the clock, then at the timetable, and \
said that it had left five minutes ago, but that there would be another at half past four. He thanked her, bought a \
coffee and a newspaper, and sat down on the platform to wait.
"""


def verify(settings: Settings, text: str | None, most_tokens: int, progress: Callable[[str], None]) -> Verification:
    """The text is cut into rows. The first half of each is its prompt, and the second is scored."""
    if most_tokens < _FEWEST_TOKENS:
        raise ValueError(f"--tokens must be {_FEWEST_TOKENS} or more, but is {most_tokens}")
    progress("Checking each fused op")
    ungraphed = replace(settings, options=replace(settings.options, cuda_graphs=False))
    runner = replace(ungraphed, backend=(checker := Checker())).runner()
    if runner.limits.has_own_caches:
        raise ValueError(f"verify does not cover this model: {runner.why_own_caches}")
    for name, layer in runner.layers.items():
        layer.register_forward_pre_hook(functools.partial(_enter, checker, name))
    checker.checks_writes = runner.device.type != "cpu"  # on a CPU, `LLM` runs no code of Inductor's
    checker.is_on = False  # tracing runs on zeros
    limits, device, dtype = runner.start().limits, runner.device, runner.model.dtype
    rows = _rows(Tokenizer(settings.source), limits, text, most_tokens, progress)
    prompt_length = rows.shape[1] // 2
    checker.is_on = True
    for batch in (rows[:1], rows):  # one token has a graph of its own
        follow(runner, limits, batch[:, : prompt_length + 1 + _CHECKED_STEPS], prompt_length)
    checker.is_on = False

    def logits_of(own: Settings) -> Tensor:
        gc.collect()  # one model at a time
        runner = own.runner()
        return follow(runner, runner.start().limits, rows, prompt_length)

    progress("Running the fused model")
    # A CPU runs the rewritten graph op by op in any case. A GPU's goes through Inductor and a CUDA graph.
    fused = follow(runner, limits, rows, prompt_length) if device.type == "cpu" else None
    del runner, layer
    fused = logits_of(settings) if fused is None else fused
    eager = replace(ungraphed, backend=None)
    other = "bfloat16" if dtype == torch.float32 else "float32"
    with Oracles():
        progress("Running the unfused model")
        unfused = logits_of(eager)
        progress(f"Running the unfused model in {other}")
        try:
            noisy = logits_of(replace(eager, dtype=other))
        except (torch.OutOfMemoryError, ValueError) as error:
            progress(f"The model does not run in {other}: {error}")
            noisy = None
    targets = rows[:, prompt_length:].t().flatten().to(device)
    return Verification(checker.checks, language.compare(unfused, fused, noisy, targets))


def follow(runner: Runner, limits: Limits, rows: Tensor, prompt_length: int) -> Tensor:
    """The logits for each token after the prompts, given the tokens of `rows` before it, position by position."""
    (count, length), groups = rows.shape, len(limits.windows)
    each = pages_for(length) * groups
    tables = [array("i", range(1 + row * each, 1 + (row + 1) * each)) for row in range(count)]
    logits = []
    for start, end in itertools.pairwise([0, *range(prompt_length, length)]):
        chunks = [
            Chunk(array("q", row[start:end]), start, table, 1) for row, table in zip(rows.tolist(), tables, strict=True)
        ]
        steps = [chunks] if limits.shared_length else [[chunk] for chunk in chunks]
        logits += [runner.logits(Step(step, [], count * each)) for step in steps]
    return torch.cat(logits)


def _enter(checker: Checker, name: str, *_: object) -> None:
    checker.prefix = name


def _rows(
    tokenizer: Tokenizer, limits: Limits, text: str | None, most_tokens: int, progress: Callable[[str], None]
) -> Tensor:
    if text is None and not tokenizer.has_tokenizer:
        progress("The model has no tokenizer, so it gets random tokens")
        generator = torch.Generator().manual_seed(0)
        start, tokens = [], torch.randint(limits.vocabulary, (_RANDOM_TOKENS,), generator=generator).tolist()
    else:
        start, tokens = (
            tokenizer.encode(""),
            tokenizer.encode(_SAMPLE if text is None else text, add_special_tokens=False),
        )
    if len(tokens) < _FEWEST_TOKENS:
        raise ValueError(f"the text has {len(tokens)} tokens, but it needs {_FEWEST_TOKENS} or more")
    start = (
        start[:1] if start[:1] != [tokenizer.end_token] else []
    )  # a model that has a first token needs it in each row
    longest = min(limits.length, limits.shared_length or limits.length)  # past that, RoPE's frequencies may change
    length = min(min(len(tokens), most_tokens) // _ROWS, longest - len(start))
    return torch.tensor([start + tokens[row * length : (row + 1) * length] for row in range(_ROWS)])
