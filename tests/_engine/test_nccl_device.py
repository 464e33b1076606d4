"""NCCL groups are told their GPU, which need not have their rank's number."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from torchweld._engine.parallel import groups
from torchweld._tools.bench import all_reduce


@pytest.mark.parametrize("shares_a_gpu", [False, True])
def test_a_models_group(shares_a_gpu, monkeypatch):
    device, made = torch.device("cuda", 5), []

    def new_group(ranks, timeout, backend, device_id=None, real=dist.new_group):
        made.append((ranks, "nccl" in backend, device_id))
        return real(ranks, backend="fake")

    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(groups, "_any_share_a_gpu", lambda device: shares_a_gpu)
    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=4)
    try:
        assert dist.get_process_group_ranks(groups.join(2, device).group) == [2, 3]
    finally:
        dist.destroy_process_group()
    assert made == [(ranks, not shares_a_gpu, None if shares_a_gpu else device) for ranks in ([0, 1], [2, 3])]


def test_the_benchmarks_group(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(all_reduce, "measure", lambda *_: {})
    monkeypatch.setattr(all_reduce, "dist", stand_in := mock.Mock())
    all_reduce.run_rank(1, 2, str(tmp_path), [1], 64, "", tmp_path)
    assert stand_in.init_process_group.call_args.kwargs["device_id"] == torch.device("cuda", 1)
