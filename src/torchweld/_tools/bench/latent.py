"""Times a decode step of latent attention, with DeepSeek's sizes, against a copy of its cache's bytes."""

from array import array

import torch
import typer

from torchweld._engine import shapes
from torchweld._engine.packing import Batch
from torchweld._engine.scheduler import Chunk
from torchweld._ir.paging import PAGE_SIZE, pages_for
from torchweld._ops import functional
from torchweld._tools.bench import results, timing

_LATENT, _ROTARY, _CACHES = 512, 64, 3


def measure(heads: int, requests: int, tokens: int) -> results.Record:
    """Pages lie in random order. The copy reads half of the bytes, and writes as many."""
    pages = (1 + torch.randperm(requests * pages_for(tokens))).view(requests, -1)
    batch = Batch([Chunk(array("q", [0]), tokens - 1, array("i", own), 1) for own in pages.tolist()], (None,))
    shape = shapes.exact(batch, may_pad=False)
    paging = torch.from_numpy(batch.pack(shape)).to(timing.DEVICE), torch.tensor(shape.work)

    def random(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16, device=timing.DEVICE)

    def attend(cache: list[torch.Tensor]) -> torch.Tensor:
        return functional.paged_attention((queries, *cache, None, None, None, *paging), None, None, None, True)

    queries, slots = random(requests, heads, 1, _LATENT + _ROTARY), requests * tokens
    caches = [[random(1 + pages.numel(), 1, PAGE_SIZE, size) for size in (_ROTARY, _LATENT)] for _ in range(_CACHES)]
    attend(caches[0])
    ours = timing.microseconds(attend, caches)
    copy = timing.microseconds(torch.neg, [random(slots, (_LATENT + _ROTARY) // 2) for _ in range(_CACHES)])
    return {"copy, µs": copy, f"{results.OURS}, µs": ours, "of copy speed": f"{copy / ours:.0%}"}


def main(heads: int = 16, requests: int = 64, tokens: int = 4096) -> None:
    print(results.machine(), results.table([measure(heads, requests, tokens)]), sep="\n\n")


if __name__ == "__main__":
    typer.run(main)
