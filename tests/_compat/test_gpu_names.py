"""Private names that only a GPU uses are still as we call them. This needs no GPU, so `make test-newest` can tell."""

import datetime
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
from torch._inductor import cudagraph_trees
from triton.backends.nvidia import driver
from triton.compiler.compiler import CompiledKernel

from torchweld import _compat
from torchweld._compat import compiler, distributed
from torchweld._compat.triton import direct_launch

needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="PyTorch is not built for CUDA")


@pytest.mark.skipif(bool(torch.version.hip), reason="Triton launches on AMD")
def test_a_direct_launch_makes_tritons_own_call_less_its_hooks(monkeypatch):
    monkeypatch.setattr(_compat, "current_device", lambda: 1)
    monkeypatch.setattr(_compat, "current_stream", lambda device: f"stream of {device}")
    monkeypatch.setattr("triton.knobs.runtime", mock.Mock(launch_enter_hook=None, launch_exit_hook=None))
    binary = mock.Mock(**{"launch_metadata.return_value": None})
    CompiledKernel.__getitem__(binary, (2, 3, 1))(4096, (5, 6), stream="stream of 1")
    run, stream_of, device, settings = direct_launch(binary)
    run(2, 3, 1, stream_of(device), *settings, 4096, (5, 6))
    tritons, ours = binary.run.call_args_list
    assert ours == tritons

    binary.run.global_scratch_size = binary.run.profile_scratch_size = 0
    run, stream_of, device, settings = direct_launch(binary)
    if run is not binary.run:  # the C function itself
        driver.CudaLauncher.__call__(binary.run, *tritons.args)
        run(2, 3, 1, stream_of(device), *settings, 4096, (5, 6))
        tritons, ours = binary.run.launch.call_args_list
        assert ours == tritons


def described(matrix):
    return SimpleNamespace(base=matrix, shape=matrix.shape, strides=matrix.stride(), padding="zero")


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="only this release gets descriptors")
def test_a_direct_launch_encodes_a_tensor_map_once_and_as_triton_does(monkeypatch):
    encode, launch = mock.Mock(side_effect=lambda *arguments: arguments), mock.Mock()
    monkeypatch.setattr("triton.runtime.driver", mock.Mock(**{"active.utils.fill_tma_descriptor": encode}))
    monkeypatch.setattr(_compat, "current_device", lambda: 0)
    monkeypatch.setattr("torchweld._compat.triton.bind_context", lambda: None)
    layouts = [
        {"swizzle": size, "elem_size": size, "elem_type": 9, "block_size": [64, 32], "fp4_padded": False}
        for size in (1, 2)
    ]
    wrapper = driver.wrap_handle_tensordesc(launch, dict(enumerate(["tensordesc<>", "i32", "tensordesc<>"])), layouts)
    binary = mock.Mock(run=mock.Mock(launch=wrapper, global_scratch_size=0, profile_scratch_size=0))
    run, _, _, settings = direct_launch(binary, has_descriptors=True)
    x, y = torch.empty(2, 8, 16)
    for first, second, new_maps in [(x, y, 2), (x, y, 0), (x[:5], y, 1), (y, x, 2), (x, y, 0)]:
        wrapper(2, 1, 1, "stream", *settings, described(first), 7, described(second))
        encode.reset_mock()
        run(2, 1, 1, "stream", *settings, (first.data_ptr(), *first.shape), 7, (second.data_ptr(), *second.shape))
        tritons, ours = launch.call_args_list[-2:]
        assert (ours, encode.call_count) == (tritons, new_maps)

    binary.run.profile_scratch_size = 128  # as under Triton's profiler
    assert direct_launch(binary, has_descriptors=True) is None


@needs_cuda_build
def test_the_current_device_and_stream_can_be_asked_for():
    assert callable(_compat.current_device)
    assert callable(_compat.current_stream)


@needs_cuda_build
def test_symmetric_memory_has_what_the_workspace_uses():
    assert {"empty_strided_p2p", "rendezvous", "get_buffer", "rank", "world_size"} <= {
        *dir(distributed.symmetric_memory())
    }


def test_a_groups_name_leads_to_its_store_and_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = dist.FileStore(str(tmp_path / "store"), 1), datetime.timedelta(seconds=77)
    dist.init_process_group("gloo", timeout=timeout, world_size=1, rank=0, store=store)
    try:
        group = distributed.group_by_name(dist.group.WORLD.group_name)
        assert group is dist.group.WORLD
        distributed.store_of(group).set("key", "value")
        assert distributed.store_of(group).get("key") == b"value"
        assert distributed.timeout_of(group, torch.device("cpu")) == timeout
    finally:
        dist.destroy_process_group()


def test_recorded_cuda_graphs_can_be_freed():
    with mock.patch.object(cudagraph_trees, "reset_cudagraph_trees", autospec=True) as reset:
        compiler.reset_cuda_graphs()
    reset.assert_called_once_with()
