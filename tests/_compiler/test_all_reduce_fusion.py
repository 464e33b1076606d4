"""The all_reduce_norm fusion, on real gloo processes. Functions that start with `_on` run on each rank."""

import itertools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from support.calls import passes_opcheck
from support.cases import make_op, norm_weight
from support.checks import Contract, assert_same_bits, saturated_share
from support.graphs import OPS, assert_like_eager, rewrite, rewrites
from support.ranks import Ranks, group_with_timeout, own_part, part_of
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

import torchweld
from torchweld import nn, ops
from torchweld._compiler import report as _report
from torchweld._compiler.graph import walk
from torchweld._compiler.graph.calls import read as read_call
from torchweld._compiler.recognize import collective
from torchweld._ir.specs import AllReduce, AllReduceOp
from torchweld._ops import all_reduce as fused_ops
from torchweld._ops import registry
from torchweld.distributed import all_reduce
from torchweld.passes import CleanupPass, FusionPass, NoOpEliminationPass
from torchweld.testing import TestBackend

ALL_REDUCE, WAIT = torch.ops._c10d_functional.all_reduce, torch.ops._c10d_functional.wait_tensor
WIDTH = 128
COLUMN_MAJOR = ops.Quant(group_size=32, column_major=True)
WEIGHT = 1 + 0.2 * part_of(0, WIDTH, seed=9)
TARGETS = {getattr(torch.ops.torchweld, name).default for name in fused_ops.ALL_REDUCE.op_names}


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four():
    with Ranks(4) as ranks:
        yield ranks


def norm(x, weight=WEIGHT):
    v = x.float()
    return weight * (v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def per_token(y):
    scale = (y.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1e-12)
    return (y.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _named(*tensors):
    return dict(zip(("codes", "scales"), tensors, strict=False))


EPILOGUES = {
    "": lambda y, scale: {"value": y},
    "static": lambda y, scale: _named(ops.scaled_fp8_quant(y, scale)[0]),
    "token": lambda y, scale: _named(*per_token(y)),
    "group": lambda y, scale: _named(*ops.quantize(y, ops.Quant(group_size=128))),
    "pad": lambda y, scale: {"padded": F.pad(y, (0, 256))},
}


def _on_each_form(dtype, epilogue, device, in_pairs=False):
    """One graph has both forms: without a residual, and with one."""
    group = dist.new_subgroups(2)[0] if in_pairs else None
    first, second = (nn.RMSNorm(4096, 1e-6, dtype=dtype, device=device) for _ in range(2))
    for layer in (first, second):
        layer.weight.copy_(norm_weight(4096, dtype))
    scale = torch.tensor([0.03], device=device)

    def model(x, other, residual):
        plain = first(all_reduce(x.reshape(-1, 4096), group))
        added, total = second(all_reduce(other.reshape(-1, 4096), group), residual)
        return EPILOGUES[epilogue](plain, scale), EPILOGUES[epilogue](added, scale) | {"residual": total}

    inputs = [own_part(8, 8, 4096, dtype=dtype, device=device, seed=seed) for seed in (1, 2)]
    inputs.append(part_of(0, 64, 4096, dtype=dtype, device=device))
    backend = TestBackend(NoOpEliminationPass(), fusion := FusionPass(), CleanupPass())
    actual, expected = torch.compile(model, backend=backend, fullgraph=True)(*inputs), model(*inputs)
    suffix = {"": "", "pad": "_pad"}.get(epilogue, "_quant")
    backend.check_before_ops([ALL_REDUCE, WAIT])
    backend.check_after_ops([getattr(OPS, f"all_reduce_{add}rms_norm{suffix}") for add in ("", "add_")])
    assert fusion.matched_count == 2
    with Contract() as contract:
        for outputs, wanted in zip(actual, expected, strict=True):
            contract.check(outputs, wanted, dtype)
            assert "codes" not in wanted or saturated_share(wanted["codes"]) < 0.02
    peers = dist.get_process_group_ranks(group)
    total = sum(part_of(rank, 8, 8, 4096, dtype=dtype, device=device, seed=2) for rank in peers)
    assert_same_bits(actual[1]["residual"], total.view(64, 4096) + inputs[2])


@pytest.mark.sweep
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_form_fuses_and_gives_eagers_numbers(two, dtype, epilogue, device):
    two.run(_on_each_form, dtype, epilogue, device)


@pytest.mark.sweep(epilogue=["token"])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_two_groups_of_two_each_get_their_own_sum(four, epilogue):
    four.run(_on_each_form, torch.bfloat16, epilogue, "cpu", True)


def _in_place(x, residual):
    y = x * 2
    dist.all_reduce(y)
    return norm(y + residual)


def _in_place_on_an_input(x, residual):
    dist.all_reduce(x.view(-1))
    return norm(residual + x)


def _through_dtensor(mesh):
    def model(x, residual):
        return norm(DTensor.from_local(x, mesh, [Partial()]).redistribute(placements=[Replicate()]).to_local())

    return model


def _as_the_residual(x, residual):
    total = all_reduce(x)
    return total, *per_token(norm(total))


def _with_a_router_and_a_pad(x, residual):
    total = residual + all_reduce(x)
    y = norm(total)
    return total, y @ y.new_ones(WIDTH, 8), F.pad(y, (0, 128))


def _read_first_by_other_code(x, residual):
    total = all_reduce(x).view(-1, WIDTH)
    return total.sum(0), total[None], norm(total)


def _read_by_two_norms(x, residual):
    total = all_reduce(x)
    return per_token(norm(total)), per_token(norm(total, WEIGHT * 2))


def _with_its_statistic_returned(x, residual):
    v = all_reduce(x).float()
    variance = v.pow(2).mean(-1, keepdim=True)
    return variance, v * torch.rsqrt(variance + 1e-6)


def _read_early_for_another_fusion(x, residual):
    total, y = all_reduce(x), norm(residual)
    return y.sum(), ops.scaled_fp8_quant(y, total[0, 0, :1].float().abs())[0], norm(total)


def _with_the_residual_updated_in_place(x, residual):
    return ops.rms_norm_dynamic_per_token_quant(all_reduce(x), WEIGHT, 1e-6, torch.int8, residual=residual)


def _twice_in_a_chain(x, residual):
    residual = residual + all_reduce(x)
    residual = residual + all_reduce(norm(residual) * x)
    return residual, per_token(norm(residual))


def _side_by_side(x, residual):
    one, other = all_reduce(x), all_reduce(x * 3)
    return norm(other), norm(one + residual)


def _between_other_collectives(x, residual):
    largest = functional.all_reduce(residual, "max", dist.group.WORLD) + 1
    return largest, functional.all_gather_tensor(norm(all_reduce(x)), 0, dist.group.WORLD) + 1


# With the fusions that each must have beside one all_reduce_norm, and the all-reduces that stay.
FUSING = {
    "functional": (lambda x, r: norm(functional.all_reduce(x, "sum", dist.group.WORLD) + r), {}, 0),
    "in place": (_in_place, {}, 0),
    "in place on an input": (_in_place_on_an_input, {}, 0),
    "dtensor": (_through_dtensor, {}, 0),
    "flat": (lambda x, r: norm(all_reduce(x.flatten()).view(x.shape)), {}, 0),
    "flat, with a residual": (lambda x, r: norm(all_reduce(x.flatten()).view(x.shape) + r), {}, 0),
    "transposed": (lambda x, r: norm(all_reduce(x.transpose(0, 1)).view(x.shape) + r), {}, 0),
    "scaled": (lambda x, r: norm(r + all_reduce(x) * 0.22), {}, 0),
    "widened": (lambda x, r: norm(all_reduce(x).float() + r.float()), {}, 0),
    "per tensor": (lambda x, r: ops.scaled_fp8_quant(norm(all_reduce(x))), {"norm_quant": 1}, 0),
    "as the residual": (_as_the_residual, {"norm_quant": 1}, 0),
    "with a router and a pad": (_with_a_router_and_a_pad, {"norm_pad": 1}, 0),
    "read first by other code": (_read_first_by_other_code, {}, 0),
    "read by two norms": (_read_by_two_norms, {"norm_quant": 2}, 0),
    "with its statistic returned": (_with_its_statistic_returned, {}, 0),
    "read early for another fusion": (_read_early_for_another_fusion, {"norm_quant": 1}, 0),
    "own op": (lambda x, r: ops.rms_norm_quant(all_reduce(x), WEIGHT, 1e-6, COLUMN_MAJOR), {}, 0),
    "own op in place": (_with_the_residual_updated_in_place, {}, 0),
    "two sums added": (lambda x, r: norm(all_reduce(x) + all_reduce(x * x)), {}, 1),
    "twice in a chain": (_twice_in_a_chain, {"all_reduce_norm": 2, "norm_quant": 1}, 0),
    "side by side": (_side_by_side, {"all_reduce_norm": 2}, 0),
    "between other collectives": (_between_other_collectives, {}, 1),
}


@torch.no_grad()
def _like_eager_on_copies(compiled, eager, *inputs):
    """Some write to their input."""
    assert_like_eager(*(lambda *xs, f=f: (f(*(xs := [x.clone() for x in xs])), xs) for f in (compiled, eager)), *inputs)


def _assert_tied_in_order(graph):
    """Wherever one of two neighbouring collectives is ours, the second reads the first."""
    position, calls = walk.positions(graph), list(filter(collective.may_communicate, graph.nodes))
    for earlier, later in itertools.pairwise(calls):
        assert TARGETS.isdisjoint({earlier.target, later.target}) or collective.needs([later], earlier, position)


def _on_a_spelling(name, dynamic):
    model, others, left = FUSING[name]
    model = model(init_device_mesh("cpu", (2,))) if name == "dtensor" else model
    inputs = own_part(3, 5, WIDTH), part_of(7, 3, 5, WIDTH)
    result = rewrite(model, *inputs, dynamic=dynamic, check=_like_eager_on_copies)
    assert rewrites(result.report) == {"all_reduce_norm": 1} | others, result.report
    assert result.count(ALL_REDUCE) == left
    _assert_tied_in_order(result.graphs[-1])
    if dynamic:
        _like_eager_on_copies(result.function, model, own_part(4, 9, WIDTH), part_of(7, 4, 9, WIDTH))
        assert len(result.graphs) == 1


@pytest.mark.parametrize("name", FUSING)
def test_every_spelling_fuses(two, name):
    two.run(_on_a_spelling, name, False)


@pytest.mark.sweep(name=["flat, with a residual"])
@pytest.mark.parametrize("name", ["in place", "flat, with a residual", "twice in a chain"])
def test_one_graph_serves_every_token_count(two, name):
    two.run(_on_a_spelling, name, True)


def _on_storing():
    def stores(model):
        (call,) = (n for n in rewrite(model, own_part(4, WIDTH)).graphs[-1].nodes if n.target in TARGETS)
        return read_call(call).op.all_reduce.store_reduced

    return stores(lambda x: norm(all_reduce(x))), stores(lambda x: _as_the_residual(x, None))


def test_the_sum_is_stored_only_for_other_readers(two):
    assert two.run(_on_storing) == [(False, True)] * 2


def _with_itself(x, residual):
    total = all_reduce(x)
    return norm(total + total)


DECLINED = {
    "not a sum, but max": lambda x, r: norm(functional.all_reduce(x, "max", dist.group.WORLD)),
    "the all-reduce is of torch.float64": lambda x, r: norm(all_reduce(x.double())),
    "no norm reads the sum": lambda x, r: norm(all_reduce(x.float()).bfloat16() + r),
    "not a LayerNorm": lambda x, r: F.layer_norm(all_reduce(x).float(), [WIDTH]).sign(),
    "added to a scaled term": lambda x, r: norm(all_reduce(x) + r * 0.5),
    "computed from the sum": _with_itself,
    "the next collective does not read": lambda x, r: (norm(all_reduce(x)), all_reduce(r)),
    "or after the next collective": lambda x, r: (lambda s: (s.sum(0), norm(s + r.flip(0))))(all_reduce(x)),
}


def _on_a_near_miss(reason):
    result = rewrite(DECLINED[reason], own_part(3, 5, WIDTH), own_part(3, 5, WIDTH, seed=1))
    assert reason in result.missed
    assert not any(node.target in TARGETS for node in result.graphs[-1].nodes)


@pytest.mark.parametrize("reason", DECLINED)
def test_near_misses_stay_and_say_why(two, reason):
    two.run(_on_a_near_miss, reason)


def _on_a_collective_in_flight():
    def model(x, other):
        early = ALL_REDUCE(other, "max", dist.group.WORLD.group_name)
        return norm(all_reduce(x)), WAIT(early)

    result = rewrite(model, own_part(4, WIDTH), own_part(4, WIDTH, seed=1))
    return result.missed, result.count(ALL_REDUCE)


def test_it_does_not_pass_a_collective_in_flight(two):
    for missed, left in two.run(_on_a_collective_in_flight):
        assert "an earlier collective may still be running" in missed
        assert left == 2


def _on_disabling(name):
    passes = [FusionPass(disable=[name]), CleanupPass()]
    return rewrites(rewrite(_as_the_residual, own_part(4, WIDTH), None, passes=passes).report)


def test_each_half_can_be_disabled(two):
    assert two.run(_on_disabling, "all_reduce_norm") == [{"norm_quant": 1}] * 2
    assert two.run(_on_disabling, "norm_quant") == [{"all_reduce_norm": 1}] * 2


def _on_order_under_inductor():
    """Inductor would run each op just before its reader, and these are read in the opposite order."""
    sizes, run = [], fused_ops.collective.summed

    def model(x, y, z):
        a, b, c = (ops.rms_norm(all_reduce(each), WEIGHT, 1e-6) for each in (x, y, z))
        return c, b, a

    inputs = [own_part(rows, WIDTH) for rows in (200, 30, 4)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_ops.collective, "summed", lambda x, group: sizes.append(len(x)) or run(x, group))
        assert_like_eager(torch.compile(model, backend="torchweld"), model, *inputs)
    return sizes


def test_inductor_keeps_the_order(two):
    assert two.run(_on_order_under_inductor) == [[200, 30, 4]] * 2


def _own_layer(x, residual, group=None):
    return ops.rms_norm(all_reduce(x, group), WEIGHT, 1e-6, residual=residual)


def _on_a_start():
    inputs = own_part(4, WIDTH), part_of(7, 4, WIDTH)
    with _report.collecting() as report:
        assert_like_eager(torch.compile(_own_layer, backend="torchweld"), _own_layer, *inputs)
    return dict(report.counts), counters["inductor"]["fxgraph_cache_hit"]


def test_a_second_start_runs_from_the_compile_cache(tmp_path):
    hits = []
    for how in ({}, {"start_method": "spawn"}):  # forks of one process would share its hash seed
        with Ranks(2, **how, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) as ranks:
            counts, started = zip(*ranks.run(_on_a_start), strict=True)
        assert counts == ({"all_reduce_norm": 1},) * 2
        hits.append(started)
    assert (min(hits[0]), hits[1]) == (0, (1, 1))


def _on_losing_a_rank(dies):
    inputs = own_part(4, WIDTH), part_of(7, 4, WIDTH), group_with_timeout(600 if dies else 4)
    compiled = torch.compile(_own_layer, backend="torchweld")
    # A CPU's first compilation can outlast the short timeout, and so the ranks meet after it.
    with pytest.MonkeyPatch.context() as patch:
        run = fused_ops.collective.summed
        patch.setattr(fused_ops.collective, "summed", lambda *sum_of: dist.barrier() or run(*sum_of))
        compiled(*inputs)
    if dist.get_rank() == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if dies else time.sleep(6)
    with pytest.raises(dist.DistError) as error:
        compiled(*inputs)
    return str(error.value)


@pytest.mark.parametrize(("dies", "seconds"), [(False, 4), (True, 600)])
def test_a_rank_that_dies_or_stays_away_is_an_error(two, dies, seconds):
    message, _ = two.run(_on_losing_a_rank, dies, may_die=[1] * dies)
    assert message == (
        "rank 0 of 2 could not finish the all-reduce: another rank has died, "
        f"or has not come within the group's timeout of {seconds} s"
    )


def _on_options():
    inputs = own_part(4, WIDTH), part_of(7, 4, WIDTH)
    for path in ("auto", "collective"):
        compiled = torch.compile(_own_layer, backend="torchweld", options={"torchweld.all_reduce": path})
        assert_like_eager(compiled, _own_layer, *inputs)
    with pytest.raises(ValueError, match="asks for the kernel, but that needs NVIDIA GPUs, and the input is on cpu"):
        torch.compile(_own_layer, backend="torchweld", options={"torchweld.all_reduce": "kernel"})(*inputs)
    with pytest.raises(Exception, match="must be one of auto, kernel, collective, but is 'nccl'"):
        torch.compile(_own_layer, backend="torchweld", options={"torchweld.all_reduce": "nccl"})(*inputs)


def test_the_option_chooses_a_path(two):
    two.run(_on_options)


def _on_opcheck():
    checked = set()
    for cell in itertools.product(("norm", "add_norm"), ("none", "token", "pad")):
        op = AllReduceOp(make_op(*cell, own_part(3, 5, 192)), AllReduce(dist.group.WORLD.group_name))
        assert passes_opcheck(op)
        checked.add(registry.encode(op)[0])
    assert checked == TARGETS


def test_every_op_passes_opcheck(two):
    two.run(_on_opcheck)


def _on_plain_calls():
    x, first_only = own_part(3, 4, dtype=torch.float32), dist.new_group([0])
    assert torch.equal(all_reduce(x.t()), sum(part_of(rank, 3, 4, dtype=torch.float32) for rank in (0, 1)).t())
    assert torch.equal(x, own_part(3, 4, dtype=torch.float32))
    if dist.get_rank() == 0:
        assert torch.equal(all_reduce(x, first_only), x)
    else:
        with pytest.raises(ValueError, match="this rank is not in"):
            all_reduce(x, first_only)


def test_all_reduce_returns_a_new_tensor(two):
    two.run(_on_plain_calls)
    with pytest.raises(ValueError, match="needs a process group"):
        torchweld.distributed.all_reduce(torch.ones(1))
