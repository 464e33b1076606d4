"""That the all-reduce benchmark checks and reports what it runs. No test asserts a time."""

import json

import pytest
import torch
import torch.distributed as dist
from support.interpreter import planning_anew
from support.processes import torchweld_command
from support.ranks import Ranks

from torchweld._ops.all_reduce import ALL_REDUCE, collective
from torchweld._tools.bench import all_reduce, timing
from torchweld._tools.bench.all_reduce import AUTO, INDUCTOR, KERNEL, SEPARATE


def _with_doubled_scales(op, device, plan=collective.plan):
    right, names = plan(op, device), ALL_REDUCE.output_names(op)
    return lambda *tensors: [x * 2 if name == "scales" else x for name, x in zip(names, right(*tensors), strict=True)]


def _on_measuring():
    def measure():
        return all_reduce.measure([3], 256, torch.device("cpu"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "microseconds", lambda step, inputs: 10.0 + dist.get_rank())
        patch.setitem(all_reduce._SETTINGS, INDUCTOR, {"backend": "aot_eager"})  # spares a C++ build
        results = measure()
        patch.setattr(collective, "plan", _with_doubled_scales)
        with planning_anew(), pytest.raises(ValueError, match="auto is wrong on 3 tokens"):
            measure()
    return results


def test_it_checks_each_contender_and_reports_the_slowest_rank(tmp_path):
    with Ranks(2) as ranks:
        results, _ = ranks.run(_on_measuring)
    table = all_reduce.write({"machine": "a machine", **results}, tmp_path)
    (row,) = json.loads((tmp_path / "all-reduce.json").read_text())["rows"]
    assert row == {"tokens": 3, "bytes": 3 * 256 * 2, "microseconds": dict.fromkeys((INDUCTOR, SEPARATE, AUTO), 11.0)}
    assert table == (tmp_path / "all-reduce.md").read_text()
    assert all(text in table for text in (KERNEL, "2 x a machine", "needs NVIDIA GPUs"))


def test_the_command_needs_several_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    result = torchweld_command("bench", "all-reduce")
    assert (result.exit_code, "needs 2 GPUs, and PyTorch sees 1" in result.stderr) == (1, True)
