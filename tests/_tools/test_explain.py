import json

import pytest
import torch
from support.graphs import in_layers
from support.models import ThreeNorms, quant_linear
from torch._dynamo.testing import CompileCounter

import torchweld
from torchweld import nn


def test_a_transformers_llama_is_explained_layer_by_layer(llama_folder):
    model = torchweld.load(llama_folder, quant="fp8", device="cpu")
    report = torchweld.explain(model, input_ids=torch.tensor([[1, 2, 3]]))
    assert report.counts == in_layers(3, "rope_cache")
    fused_norms = [remark for remark in report.fused if remark.fusion == "norm_quant"]
    norms = ("input_layernorm", "post_attention_layernorm")
    assert [remark.module for remark in fused_norms] == [f"model.layers.{i}.{n}" for i in range(3) for n in norms]
    assert [remark.reason.startswith("add") for remark in fused_norms] == [False] + [True] * 5
    assert all("modeling_llama.py:" in remark.source for remark in fused_norms + report.expected)
    assert ({remark.module.rpartition(".")[2] for remark in report.expected}, report.missed) == (
        {"self_attn", "norm"},
        [],
    )
    assert "model.layers.*.post_attention_layernorm" in str(report)


def test_json_holds_every_remark():
    report = torchweld.explain(ThreeNorms(64, 1e-5, torch.float16, "cpu"), torch.randn(7, 64).half())
    fields = json.loads(report.to_json())
    assert fields["counts"] == {"norm_quant": 2, "matmul": 2}
    modules = [remark["module"] for remark in fields["fused"] + fields["missed"] + fields["expected"]]
    assert modules == ["norms.0", "norms.1", "", "", "norms.2"]
    assert set(fields["expected"][0]) == {"fusion", "module", "source", "reason", "suggestion"}
    assert "models.py:" in fields["expected"][0]["source"]


def test_needs_no_cpp_compiler():
    with torch._inductor.config.patch({"cpp.cxx": ("/absent/compiler",), "force_disable_caches": True}):
        report = torchweld.explain(ThreeNorms(64, 1e-5, torch.float32, "cpu"), torch.randn(7, 64))
    assert report.counts == {"norm_quant": 2, "matmul": 2}


class Broken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.RMSNorm(32), quant_linear(32, 32)

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.linear(self.norm(x))


def test_graph_breaks_and_repeated_calls_count_every_layer():
    model = torch.nn.Sequential(Broken(), Broken(), Broken())
    for tokens in range(1, 11):
        assert torchweld.explain(model, torch.randn(tokens, 32)).counts == {"norm_quant": 3, "matmul": 3}
    counter = CompileCounter()
    torch.compile(model, backend=counter)(torch.randn(4, 32))
    assert counter.frame_count > 0


def test_a_compiled_model_is_explained_and_keeps_its_graph():
    counter = CompileCounter()
    compiled, x = (
        torch.compile(ThreeNorms(64, 1e-5, torch.float32, "cpu"), backend=counter),
        torch.randn(7, 64),
    )
    compiled(x)
    assert torchweld.explain(compiled, x).counts == {"norm_quant": 2, "matmul": 2}
    compiled(x)
    assert counter.frame_count == 1


def test_a_compiled_function_is_explained():
    norm, linear = nn.RMSNorm(32), quant_linear(32, 32)
    compiled = torch.compile(lambda x: linear(norm(x)), backend="torchweld")
    assert torchweld.explain(compiled, torch.randn(4, 32)).counts == {"norm_quant": 1, "matmul": 1}


def test_an_argument_that_requires_a_gradient_gets_a_remark():
    model = torch.nn.Sequential(torch.nn.RMSNorm(32), quant_linear(32, 32))
    assert torchweld.explain(model, torch.randn(4, 32)).counts == {"norm_quant": 1, "matmul": 1}
    report = torchweld.explain(model, torch.randn(4, 32, requires_grad=True))
    assert not report.fused
    assert "needs gradients" in report.missed[0].reason


def test_a_name_in_place_of_a_model_is_an_error():
    with pytest.raises(TypeError, match="needs a module or a function"):
        torchweld.explain("some/model")
