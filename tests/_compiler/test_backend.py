import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from support.cases import activations, norm_weight
from support.checks import Contract, assert_same_bits
from support.graphs import OPS, rewrites
from support.models import quant_linear
from support.processes import run_python
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import torchweld
from torchweld import nn, ops
from torchweld._compiler import report as _report
from torchweld.testing import find_op_nodes


def small_model():
    return torch.nn.Sequential(nn.RMSNorm(64), quant_linear(64, 32))


def compile_and_run(function, *args, **settings):
    with _report.collecting() as report:
        result = torch.compile(function, backend="torchweld", fullgraph=True, **settings)(*args)
    return result, report


@pytest.mark.parametrize("dynamic", [False, True])
def test_llama_norm_meets_the_contract_through_inductor(dynamic, device):
    norm = LlamaRMSNorm(4096, 3e-4)
    norm.weight = torch.nn.Parameter(norm_weight(4096, device=device))

    def function(x, residual):
        total = x + residual
        codes, scales = ops.quantize(norm(total), ops.Quant())
        return {"codes": codes, "scales": scales, "residual": total}

    inputs = [activations(2, 33, 4096, device=device) for _ in range(2)]
    with torch.inference_mode(), Contract() as contract:
        outputs, report = compile_and_run(function, *inputs, dynamic=dynamic)
        contract.check(outputs, function(*inputs), torch.bfloat16)
    assert rewrites(report) == {"norm_quant": 1}


def rounds_on_the_way(x, y):
    return (x * 1.1).bfloat16().float() * 3, (y * y * y).float(), ((y * 0.22 + 0.1) / 1.7).float()


@pytest.mark.parametrize("emulate", [None, False])
def test_casts_reach_code_generation_unless_the_user_says_no(emulate):
    seen = []

    def spy(graph):
        casts = find_op_nodes(torch.ops.prims.convert_element_type, graph)
        seen.append((config.emulate_precision_casts, any(cast.args[1] == torch.bfloat16 for cast in casts)))

    options = {
        "post_grad_custom_post_pass": spy,
        **({} if emulate is None else {"emulate_precision_casts": emulate}),
    }
    compile_and_run(rounds_on_the_way, torch.randn(64), torch.randn(64).bfloat16(), options=options)
    ((emulates, keeps_round_trip),) = seen
    assert emulates == (emulate is None)
    assert keeps_round_trip or not emulates


@pytest.mark.gpu
def test_unfused_code_keeps_its_roundings():
    inputs = torch.randn(1000, device="cuda"), torch.randn(1000, device="cuda").bfloat16()
    outputs, _ = compile_and_run(rounds_on_the_way, *inputs)
    assert list(map(torch.equal, outputs, rounds_on_the_way(*inputs))) == [True] * 3


def test_a_symbolic_size_is_not_rounded_to_16_bits(device):
    x = torch.randn(1001, device=device).bfloat16()
    outputs, _ = compile_and_run(lambda x: x / x.shape[0], x, dynamic=True)
    assert_same_bits(outputs, x / 1001)


def test_disable_option():
    model, x = small_model(), torch.randn(4, 64)
    for disable, fused in ([], 1), (["norm_pad"], 1), (["norm_quant"], 0):
        y, report = compile_and_run(model, x, options={"torchweld.disable": disable})
        assert report.counts["norm_quant"] == fused
        assert_same_bits(y, model(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"options": {"torchweld.disabel": []}},
            r"unknown option 'torchweld.disabel'.*options are: torchweld.disable",
        ),
        (
            {"options": {"max_autotun": True}},
            r"did you mean 'max_autotune'.*torchweld.disable.*triton.cudagraphs",
        ),
        ({"options": {"max_autotune": "yes"}}, "'max_autotune' must be a bool"),
        ({"options": {"torchweld.disable": ["everything"]}}, "the known ones are norm_quant"),
        ({"options": {"torchweld.disable": True}}, "expected a list of fusion names"),
        ({"mode": "fastest"}, "reduce-overhead"),
    ],
)
def test_unknown_settings_list_the_known_ones(settings, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        compile_and_run(small_model(), torch.randn(4, 64), **settings)


@pytest.mark.parametrize("globally", [False, True])
def test_the_users_passes_and_options_apply(globally):
    seen = {}

    def spy(hook):
        return lambda graph: seen.update(
            {hook: (len(find_op_nodes(OPS.rms_norm_quant, graph)), config.unroll_reductions_threshold)}
        )

    hooks = ["joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_post_pass"]
    settings = {"unroll_reductions_threshold": 3, **{hook: spy(hook) for hook in hooks}}
    with config.patch(settings if globally else {}):
        compile_and_run(small_model(), torch.randn(4, 64), options=None if globally else settings)
    assert [seen[hook] for hook in hooks] == [(0, 3), (1, 3), (1, 3)]
    assert config.joint_custom_pre_pass is None
    assert not config.emulate_precision_casts


def test_a_users_pass_keeps_the_cache_and_takes_part_in_its_key(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    ran = []

    class Versioned(CustomGraphPass):
        def __init__(self, version):
            self.version = version

        def __call__(self, graph):
            ran.append(self.version)

        def uuid(self):
            return self.version

    for version in ("one", "one", "two"):
        torch.compiler.reset()
        _, report = compile_and_run(
            small_model(), torch.randn(4, 64), options={"joint_custom_pre_pass": Versioned(version)}
        )
        assert report.counts == {"norm_quant": 1, "matmul": 1}
    assert ran == ["one", "two"]


def test_a_graph_that_needs_gradients_compiles_as_stock_with_a_remark(caplog):
    norm = LlamaRMSNorm(64)
    model, x = torch.nn.Sequential(norm, quant_linear(64, 32)), torch.randn(4, 64)
    compiled = torch.compile(model, backend="torchweld", fullgraph=True)
    with caplog.at_level(logging.WARNING, "torchweld"):
        y = compiled(x)
    assert "needs gradients" in caplog.text
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), norm.weight) for output in (y, model(x))))
    with torch.no_grad(), _report.collecting() as report:
        compiled(x)
    assert report.counts == {"norm_quant": 1, "matmul": 1}


def test_the_log_shows_what_fused(caplog):
    with caplog.at_level(logging.INFO, "torchweld"):
        torch.compile(small_model(), backend="torchweld")(torch.randn(4, 64))
    assert "fused 1 norm_quant" in caplog.text


CACHED_RUN = """
import json, torch, torchweld
from torch._dynamo.utils import counters
from torchweld import nn
from torchweld._compiler import report as _report

model = torch.nn.Sequential(nn.RMSNorm(64), nn.QuantLinear.from_linear(torch.nn.Linear(64, 32)))
x = torch.randn(4, 64)
with _report.collecting() as report:
    equal = torch.equal(torch.compile(model, backend="torchweld")(x), model(x))
hit = bool(counters["aot_autograd"]["autograd_cache_hit"])
print(json.dumps({"hit": hit, "equal": equal, "fused": [remark.module for remark in report.fused]}))
"""


def test_a_second_process_hits_the_cache_and_changed_source_misses_it(tmp_path):
    package = shutil.copytree(Path(torchweld.__file__).parent, tmp_path / "lib" / "torchweld")
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(package.parent)}
    runs = [json.loads(run_python("-c", CACHED_RUN, **environment)) for _ in range(2)]
    with (package / "_kernels" / "rows" / "kernel.py").open("a") as kernel:
        kernel.write("# changed\n")
    runs.append(json.loads(run_python("-c", CACHED_RUN, **environment)))
    assert runs == [{"hit": hit, "equal": True, "fused": ["0", "1"]} for hit in (False, True, False)]
