"""Writes docs/models.md: how `LLM` runs a tiny model of each causal architecture in transformers."""

import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from support import architectures
from support.architectures import GATED_DELTA, GENERAL, OWN_ATTENTION, PAGED, SLOTS

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
HEADING = "## Architectures\n"
REFUSED, WRONG, UNTESTED = "Refused", "Wrong", "Not tested"


def outcome(kind):
    torch.compiler.reset()
    try:
        expected = architectures.greedy_answers(model := architectures.tiny(kind))
    except Exception:
        return UNTESTED, "transformers does not generate from our tiny config"
    try:
        llm = architectures.engine(model)
        answers = architectures.answers(llm)
    except ValueError as error:
        return REFUSED, str(error).partition(": ")[2]
    except Exception as error:
        return WRONG, f"{error!r:.300}"
    return architectures.path_of(llm) if answers == expected else (WRONG, "other tokens")


def table(outcomes):
    groups = {}
    for kind, key in outcomes.items():
        groups.setdefault(key, []).append(f"`{kind}`")
    order = [PAGED, GATED_DELTA, SLOTS, OWN_ATTENTION, GENERAL, REFUSED, WRONG, UNTESTED]
    rows = sorted(groups.items(), key=lambda row: (order.index(row[0][0]), -len(row[1]), row[0][1]))
    counts = Counter(path for path, _ in outcomes.values())
    right, tested = sum(counts[path] for path in order[:5]), len(outcomes) - counts[UNTESTED]
    summary = (
        f"With transformers {transformers.__version__}, {right} of the {tested} that it generates from give its tokens."
    )
    lines = [f"| {path} | {reason} | {', '.join(kinds)} |" for (path, reason), kinds in rows]
    return "\n".join([HEADING, summary, "", "| Path | Why | Model types |", "| --- | --- | --- |", *lines, ""])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes = {}
    for kind in sys.argv[1:] or architectures.KINDS:
        outcomes[kind] = outcome(kind)
        print(kind, *outcomes[kind], sep="\t", flush=True)
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + table(outcomes))
    sys.exit(any(path == WRONG for path, _ in outcomes.values()))
