"""The all-reduce kernel and its set-up, between real processes.

They share one GPU. Without a GPU they share a file's pages, and run the kernel in Triton's interpreter.
Functions that start with `_on` run on each rank.
"""

import contextlib
import ctypes
import dataclasses
import functools
import time
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton.language as tl
from support import calls
from support.cases import DTYPES, EPILOGUES, make_op
from support.checks import Contract, assert_same_bits, bits
from support.interpreter import INTERPRETED, DividingLikeAGpu, exact_arithmetic
from support.processes import launched_kernels
from support.ranks import Ranks, group_with_timeout, own_part, part_of
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.runtime import interpreter

from torchweld import _reference, ops
from torchweld._compat.distributed import group_by_name
from torchweld._ir.specs import AllReduce, AllReduceOp
from torchweld._kernels.all_reduce import kernel, plan
from torchweld._ops.all_reduce import choice, collective, links, trials, workspace
from torchweld.distributed import all_reduce

_SMALL_GPU = INTERPRETED._replace(multiprocessors=3)


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


@contextlib.contextmanager
def running_the_kernel(device, folder):
    """On a CPU, stands in for all that asks the GPU: its kind, its memory, its clock and its assertions."""
    if device == "cuda":
        yield
        return

    def allocate(device):
        def share(name):
            paths = (f"{folder}/{name}-{rank}" for rank in range(group_by_name(name).size()))
            return [torch.from_file(path, True, plan.BUFFER_BYTES, dtype=torch.uint8) for path in paths]

        return share

    builder = interpreter.interpreter_builder
    with (
        mock.patch.multiple(
            choice,
            _is_nvidia=lambda device: True,
            _rank_info=lambda device: choice._RankInfo("node", "model", "gpu"),
            _reachable_gpus=lambda device: {"gpu"},
            gpu_for=lambda *_: _SMALL_GPU,
        ),
        mock.patch.multiple(workspace, allocate=allocate),
        mock.patch.object(trials, "_CHECKED_ROWS", (1, 4)),
        mock.patch.multiple(kernel, globaltimer=lambda: tl.full([], time.monotonic_ns(), tl.int64)),
        mock.patch.object(
            builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
        ),
        exact_arithmetic(),
        DividingLikeAGpu(),
    ):
        yield


def call(row_op, group, path="kernel", store_reduced=True):
    return calls.call(AllReduceOp(row_op, AllReduce(group.group_name, path, None, store_reduced)))


def with_x(op, x):
    return dataclasses.replace(op, producer=dataclasses.replace(op.producer, x=x))


def check(contract, outputs, op, group, seed):
    """Against the sum in fp32 in rank order, rounded once. Returns a digest of the bits."""
    x = op.producer.x
    parts = (part_of(rank, *x.shape, dtype=x.dtype, device=x.device, seed=seed) for rank in range(group.size()))
    total = functools.reduce(torch.add, (part.float() for part in parts)).to(x.dtype)
    if "reduced" in outputs:
        assert_same_bits(outputs["reduced"], total)
    finished = {name: output for name, output in outputs.items() if name != "reduced"}
    contract.check(finished, _reference.run(with_x(op, total)), x.dtype)
    return hash(tuple(bits(output).flatten()[::7].long().cumsum(0).sum().item() for output in outputs.values()))


def make(group, producer, epilogue, shape, dtype, device, seed):
    return make_op(
        producer, epilogue, part_of(group.rank(), *shape, dtype=dtype, device=device, seed=seed), seed % 2 == 0
    )


@contextlib.contextmanager
def only_the_kernel(group, device):
    """After the set-up, which compares the two paths."""
    call(make(group, "norm", "none", (1, 64), torch.bfloat16, device, 0), group)
    with mock.patch.object(collective, "summed", side_effect=AssertionError("the group's own all-reduce ran")):
        yield


def _on_every_epilogue(device, folder):
    group, digests = dist.new_group(), []
    producers, widths = ("add_norm", "norm", "scaled_rounded_add_norm", "one_plus_weight"), (2880, 64, 1027, 4096, 1)
    with running_the_kernel(device, folder), only_the_kernel(group, device), Contract() as contract:
        for seed, epilogue in enumerate(EPILOGUES):
            width = widths[seed % len(widths)]
            shape = (5, 1 + 2 * (width > 512) + 7 * (width <= 512), width)
            op = make(group, producers[seed % 4], epilogue, shape, DTYPES[seed % 3], device, seed)
            digests.append(check(contract, call(op, group, store_reduced=seed % 3 > 0), op, group, seed))
    return digests


def test_every_epilogue_meets_the_contract_with_the_same_bits_on_each_rank(two, kernel_device, tmp_path):
    first, second = two.run(_on_every_epilogue, kernel_device, tmp_path)
    assert first == second


def _on_many_calls(device, folder, in_pairs):
    """Nothing waits between the calls, and each rank falls behind in turn."""
    group = dist.new_subgroups(2)[0] if in_pairs else dist.new_group()
    count, most_rows = (1000, 300) if device == "cuda" else (16, 8)
    first_seed = (dist.get_rank() - group.rank()) * count  # groups differ in their data
    sizes = torch.randint(1, most_rows, (count,), generator=torch.Generator().manual_seed(0)).tolist()
    digests = []
    with running_the_kernel(device, folder), only_the_kernel(group, device), Contract(10_000) as contract:
        for start in range(0, count, 50):
            cases = {
                first_seed + at: make(
                    group, "add_norm", "token", (sizes[at], 1024 << at % 3), DTYPES[at % 2], device, first_seed + at
                )
                for at in range(start, min(start + 50, count))
            }
            results = {}
            for seed, op in cases.items():
                time.sleep(0.01 * (seed % 5 == group.rank()))
                results[seed] = call(op, group)
            digests += [check(contract, results[seed], op, group, seed) for seed, op in cases.items()]
    return digests


def test_calls_follow_each_other_with_changing_data_and_sizes(two, kernel_device, tmp_path):
    first, second = two.run(_on_many_calls, kernel_device, tmp_path, False)
    assert first == second


def _on_one_row(device, folder):
    """The sum is rounded before the add. With no residual, nothing is read from memory that held NaN."""
    group = dist.new_group()
    with running_the_kernel(device, folder), only_the_kernel(group, device), Contract() as contract:
        for producer in ("add_norm", "norm"):
            op = make(group, producer, "none", (1, 4096), torch.bfloat16, device, 1)
            spoiled = [torch.full_like(op.producer.x, torch.nan) for _ in range(8)]
            del spoiled
            check(contract, outputs := call(op, group), op, group, 1)
            if op.add is not None:
                unrounded = sum(part_of(rank, 1, 4096, device=device, seed=1).float() for rank in range(group.size()))
                assert not torch.equal(outputs["residual"], (unrounded + op.add.residual).bfloat16())


@pytest.mark.full
def test_four_ranks_as_one_group_and_as_two(kernel_device, tmp_path_factory):
    with Ranks(4) as four:
        four.run(_on_one_row, kernel_device, tmp_path_factory.mktemp("row"))
        whole = four.run(_on_many_calls, kernel_device, tmp_path_factory.mktemp("whole"), False)
        pairs = four.run(_on_many_calls, kernel_device, tmp_path_factory.mktemp("pairs"), True)
    assert whole[0] == whole[1] == whole[2] == whole[3]
    assert pairs[0] == pairs[1] != pairs[2] == pairs[3]


def _on_a_cuda_graph():
    group, shapes = dist.new_group(), [(1, 4096), (200, 4096), (64, 1024)]  # an odd count, so that the slots alternate
    cases = [make(group, "add_norm", "token", shape, torch.bfloat16, "cuda", 0) for shape in shapes]
    with only_the_kernel(group, "cuda"), Contract() as contract:
        names = launched_kernels(lambda: [call(op, group) for op in cases])
        assert names == ["torchweld_all_reduce_add_rms_norm_quant"] * 3
        graph, kept = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            results = [call(op, group) for op in cases]
        inputs = [[own_part(*shape, device="cuda", seed=seed) for shape in shapes] for seed in range(40)]
        for parts in inputs:
            torch._foreach_copy_([op.producer.x for op in cases], parts)
            graph.replay()
            kept.append([{name: output.clone() for name, output in each.items()} for each in results])
        return [
            check(contract, *pair, group, seed) for seed in range(40) for pair in zip(kept[seed], cases, strict=True)
        ]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_a_cuda_graph_replays_it_back_to_back(size):
    with Ranks(size) as ranks:
        first, *others = ranks.run(_on_a_cuda_graph)
    assert others == [first] * (size - 1)


def _on_a_compiled_layer(device, folder, mode):
    group, weight = dist.new_group(), 1 + 0.2 * part_of(0, 4096, device=device)

    def layer(x, residual):
        codes, scales, total = ops.rms_norm_quant(all_reduce(x, group), weight, 1e-6, ops.Quant(), residual=residual)
        return {"codes": codes, "scales": scales, "residual": total}

    def native(x, residual):
        y, total = ops.rms_norm(all_reduce(x, group), weight, 1e-6, residual=residual)
        return dict(zip(("codes", "scales"), ops.quantize(y, ops.Quant()), strict=True), residual=total)

    options = {"triton.cudagraphs": mode == "cudagraphs"}
    options |= {} if mode == "by default" else {"torchweld.all_reduce": "kernel"}
    kernel_wins = mock.patch.object(trials, "times", return_value=[(1.0, 2.0)] * len(trials.TIMED_BYTES))
    compiled = torch.compile(native, backend="torchweld", options=options)
    inputs = [(own_part(4, 4096, device=device, seed=n), part_of(7, 4, 4096, device=device, seed=n)) for n in range(8)]
    expected = [layer(*each) for each in inputs]
    with running_the_kernel(device, folder), kernel_wins, Contract() as contract:
        contract.check(compiled(*inputs[0]), expected[0], torch.bfloat16)  # sets the workspace up
        with mock.patch.object(collective, "summed", side_effect=AssertionError("the group's own all-reduce ran")):
            for each, wanted in zip(inputs[1:], expected[1:], strict=True):
                contract.check(compiled(*each), wanted, torch.bfloat16)


@pytest.mark.parametrize(
    "mode",
    [pytest.param("plain", marks=pytest.mark.full), "by default", pytest.param("cudagraphs", marks=pytest.mark.gpu)],
)
def test_a_compiled_graph_runs_the_kernel(two, mode, kernel_device, tmp_path):
    two.run(_on_a_compiled_layer, kernel_device, tmp_path, mode)


def _on_a_failing_kernel(device, folder, fault):
    """Gives the error, and on a CPU the time that it came at, by a clock that starts alike on both ranks."""
    group, now = group_with_timeout(20 if (device, fault) == ("cuda", "absent") else 300), 0

    def clock():
        nonlocal now
        now += 10**9 if fault == "absent" else 10**7
        return tl.full([], now, tl.int64)

    op = make(group, "norm", "none", (2, 64), torch.bfloat16, device, 0)
    with running_the_kernel(device, folder):
        for rows in (2, 1):  # so that no build comes between the ranks later
            call(with_x(op, op.producer.x[:rows]), group)["value"].cpu()
        if fault == "absent" and group.rank():
            return None
        with (
            mock.patch.object(kernel, "globaltimer", clock) if device == "cpu" else contextlib.nullcontext(),
            pytest.raises(Exception, match=r"all-reduce|assert") as error,
        ):
            call(with_x(op, op.producer.x[group.rank() :]), group)["value"].cpu()
    return repr(error.value), now // 10**9


@pytest.mark.parametrize(
    ("fault", "message"),
    [("absent", "a rank has not reached the all-reduce"), ("shapes", "different shapes or dtypes")],
)
def test_the_kernel_stops_rather_than_return_wrong_numbers(two, fault, message, kernel_device, tmp_path, capfd):
    # An assertion leaves a GPU process unusable, and its text goes to that process's standard error.
    with Ranks(2) if kernel_device == "cuda" else contextlib.nullcontext(two) as ranks:
        (error, second), other = ranks.run(_on_a_failing_kernel, kernel_device, tmp_path, fault)
    assert (other is None) == (fault == "absent")
    assert message in error + capfd.readouterr().err
    if (fault, kernel_device) == ("shapes", "cpu"):  # both see it at once; on one GPU, failing together would hang one
        assert (second % 4, other[1] % 4) == (0, 2)


def _paths(group, device, row_counts):
    """Which one "auto" takes for each size."""
    taken = []
    for rows in row_counts:
        op = make(group, "add_norm", "none", (rows, 7168), torch.bfloat16, device, rows)
        call(op, group, "auto")
        with mock.patch.object(collective, "summed", wraps=collective.summed) as spy, Contract() as contract:
            check(contract, call(op, group, "auto"), op, group, rows)
        taken.append("collective" if spy.called else "kernel")
    return taken


def _on_a_threshold(device, folder):
    """Rank 0 alone would keep the kernel for all sizes. Rank 1 finds it slow at one, and fast again later."""
    group = dist.new_group()
    times = [(9.0 if (group.rank(), at) == (1, 2) else 1.0, 2.0) for at in range(len(trials.TIMED_BYTES))]
    with running_the_kernel(device, folder), mock.patch.object(trials, "times", return_value=times) as timed:
        return _paths(group, device, (1, 2, 3, 16)), timed.call_count


def test_ranks_agree_on_one_threshold(two, kernel_device, tmp_path):
    assert two.run(_on_a_threshold, kernel_device, tmp_path) == [(["kernel"] * 2 + ["collective"] * 2, 1)] * 2


def _on_real_timings():
    return _paths(dist.new_group(), "cuda", (1, 64, 4096))


@pytest.mark.gpu
def test_ranks_agree_whatever_they_measure(two):
    first, second = two.run(_on_real_timings)
    assert first == second
    assert first[-1] == "collective"


def _spoiled(plan_of):
    return lambda *op: lambda *tensors: [output + 1 for output in plan_of(*op)(*tensors)]


def _claiming(**changes):
    rank_info = choice._rank_info
    return mock.patch.object(choice, "_rank_info", lambda device: rank_info(device)._replace(**changes))


def _dropping_writes(*arguments, bind=plan._peer_buffers):
    """For rank 1, whose flags then never reach rank 0."""
    peers = bind(*arguments)
    return peers._replace(flags=(torch.zeros_like(peers.own_flags), peers.own_flags))


OBSTACLES = {
    "on rank 0, the writes of rank 1 .* do not arrive": lambda: mock.patch.object(
        plan, "_peer_buffers", _dropping_writes
    ),
    "on rank 0, not all ranks are on this node": lambda: _claiming(node="another"),
    "GPUs are of different models": lambda: _claiming(model="another"),
    "unequal numbers of other groups": lambda: _claiming(earlier_groups=-1),
    "on rank 1, the GPU has no access": lambda: mock.patch.object(choice, "_reachable_gpus", return_value=set()),
    "on rank 1, its set-up failed with MemoryError": lambda: mock.patch.object(
        workspace, "allocate", side_effect=MemoryError
    ),
    "on rank 1, the kernel's results differ": lambda: mock.patch.object(
        workspace.Workspace, "plan", _spoiled(workspace.Workspace.plan)
    ),
}


def _on_an_obstacle(device, folder, reason):
    group = dist.new_group()
    with running_the_kernel(device, folder), OBSTACLES[reason]() if group.rank() else contextlib.nullcontext():
        assert _paths(group, device, [2]) == ["collective"]
        with pytest.raises(ValueError, match=f"asks for the kernel, but .*{reason}"):
            call(make(group, "norm", "none", (1, 64), torch.bfloat16, device, 0), group)


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_on_one_rank_sends_all_to_the_collective(two, reason, kernel_device, tmp_path):
    two.run(_on_an_obstacle, kernel_device, tmp_path, reason)


def test_peer_access_without_native_atomics_is_no_reach(monkeypatch):
    """GPU 1 is on NVLink, GPU 2 on PCIe, and GPU 3 out of reach."""

    def answering(function):
        return lambda answer, *arguments: setattr(answer._obj, "value", function(*arguments))

    driver = types.SimpleNamespace(
        cuDeviceGet=answering(lambda index: 10 + index),
        cuDeviceGetP2PAttribute=answering(lambda *question: question in [(3, 10, 11), (3, 10, 13)]),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda device, peer: peer.index < 3)
    monkeypatch.setattr(choice, "_rank_info", lambda device: choice._RankInfo("node", "model", str(device)))
    assert choice._reachable_gpus(torch.device("cuda", 0)) == {"cuda:0", "cuda:1"}


@pytest.mark.gpu
def test_the_driver_answers():
    torch.cuda.init()
    assert links._ask("cuDeviceGetCount") == torch.cuda.device_count()
    with pytest.raises(RuntimeError, match="cuDeviceGetP2PAttribute gave the CUDA error"):
        links._ask("cuDeviceGetP2PAttribute", 3, links._ask("cuDeviceGet", 0), 999)


def test_a_fake_group_takes_its_own_all_reduce(kernel_device, tmp_path):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        op = make(dist.group.WORLD, "norm", "none", (1, 64), torch.bfloat16, kernel_device, 0)
        with running_the_kernel(kernel_device, tmp_path):
            assert call(op, dist.group.WORLD, "auto")["value"].shape == (1, 64)
            with pytest.raises(ValueError, match="asks for the kernel, but the process group is a fake one"):
                call(op, dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def _on_a_lone_set_up(device, folder):
    group = group_with_timeout(2)
    if group.rank() == 0:
        with running_the_kernel(device, folder), pytest.raises(dist.DistError, match=r"every rank must compile.* 2 s"):
            call(make(group, "norm", "none", (1, 64), torch.bfloat16, device, 0), group)


def test_a_set_up_that_others_never_join_is_an_error(two, kernel_device, tmp_path):
    two.run(_on_a_lone_set_up, kernel_device, tmp_path)


def _on_edge_sizes(device, folder):
    group = dist.new_group()
    with running_the_kernel(device, folder), only_the_kernel(group, device), Contract(0) as contract:
        assert call(make(group, "add_norm", "token", (0, 64), torch.bfloat16, device, 0), group)["codes"].shape == (
            0,
            64,
        )
        for width, dtype in ((32768, torch.bfloat16), (16384, torch.float32)):
            op = make(group, "norm", "none", (4, width), dtype, device, 1)
            strided = op.producer.x.repeat(1, 2)[:, :width]
            check(contract, call(with_x(op, strided), group), op, group, 1)
            with pytest.raises(ValueError, match=f"rows of up to {width} values"):
                call(make(group, "norm", "none", (1, width + 1), dtype, device, 1), group)


def test_no_rows_and_the_widest_rows(two, kernel_device, tmp_path):
    two.run(_on_edge_sizes, kernel_device, tmp_path)
