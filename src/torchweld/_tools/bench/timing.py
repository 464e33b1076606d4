"""Timers: of the GPU alone, and of the wall clock."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
synchronize = torch.get_device_module(DEVICE).synchronize

_ROTATION_BYTES = 256 << 20  # five times the L2 cache of an H100
_FEWEST_CALLS, _MOST_CALLS, _REPLAYS = 3, 128, 15
_SETTLING_SECONDS = 0.05  # capturing frees cached memory, and for some ms after that the GPU's memory is slower


def calls_per_replay(input_bytes: int) -> int:
    """Enough inputs that none is still cached when its turn comes again, unless they are tiny."""
    return min(max(_ROTATION_BYTES // input_bytes, _FEWEST_CALLS), _MOST_CALLS)


def microseconds(step: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """A call's share of the median replay of a CUDA graph that runs `step` on each input in turn."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [step(each) for each in inputs]  # all kept, so that writes rotate too
    time.sleep(_SETTLING_SECONDS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 3)]
    for event in events:
        graph.replay()
        event.record()
    synchronize()
    timed = itertools.pairwise(events[2:])  # the first replays keep the GPU busy while the others are submitted
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in timed) / len(outputs)


def wall_milliseconds(call: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """The time of one call, from an idle GPU to an idle GPU."""
    synchronize()
    started = time.perf_counter()
    call(*args, **kwargs)
    synchronize()
    return 1000 * (time.perf_counter() - started)
