"""Times a step on the GPU, without the host's share."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_ROTATION_BYTES = 256 << 20  # five times the L2 cache of an H100
_MOST_CALLS = 128
_FEWEST_CALLS = 3
_REPLAYS = 15
_SETTLING_SECONDS = 0.05  # capturing frees cached memory, and for some ms after that the GPU's memory is slower


def calls_per_replay(input_bytes: int) -> int:
    """Enough inputs that none is still cached when its turn comes again, unless they are tiny."""
    return min(max(_ROTATION_BYTES // input_bytes, _FEWEST_CALLS), _MOST_CALLS)


def microseconds(step: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """A call's share of the median replay of a CUDA graph that runs `step` on each input in turn."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [step(each) for each in inputs]  # all kept, so that writes rotate too
    time.sleep(_SETTLING_SECONDS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for _ in range(3):  # keeps the GPU busy while the timed replays are submitted
        graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return 1000 * milliseconds / len(outputs)
