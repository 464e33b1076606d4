"""Launches that go through Triton."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from torchweld._kernels.common.launcher import Launcher, Pointer


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="other releases share one launcher")
def test_first_launches_of_two_threads_take_turns():
    """Triton 3.6 can give a kernel the launcher of one that loads beside it."""
    meeting, met = threading.Barrier(2), []

    def load(tensor):
        try:
            meeting.wait(timeout=1)
            met.append(True)
        except threading.BrokenBarrierError:
            met.append(False)

    launchers = [Launcher({(1, 1): load}, (Pointer(0),), {}) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda launch: launch((1, 1), [torch.zeros(1)]), launchers))
    assert met == [False, False]
