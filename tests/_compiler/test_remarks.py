"""A miss names its cause, and following its suggestion makes the fusion appear."""

import inspect
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import zoo
from support.cases import activations
from support.models import tiny_decoder

import torchweld


class Block(torch.nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.norm, self.between, self.layer = torch.nn.RMSNorm(64), between, torch.nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(self.between(self.norm(x)))


def explained(model):
    report = torchweld.explain(model.bfloat16(), activations(2, 40, 64))
    return report.counts["norm_quant"], [each for each in report.missed if each.fusion == "norm_quant"]


def test_a_layer_that_is_not_quantized():
    count, (miss,) = explained(model := Block())
    assert (count, "is not quantized" in miss.reason, miss.suggestion.startswith("quantize that")) == (0, True, True)
    assert explained(torchweld.quantize_(model, "fp8")) == (1, [])


def test_a_graph_break_and_its_line():
    class Broken(Block):
        def forward(self, x):
            x = self.norm(x)
            if self.between:
                torch._dynamo.graph_break()
            return self.layer(x)

    count, (miss,) = explained(model := torchweld.quantize_(Broken(), "fp8"))
    line = inspect.getsourcelines(Broken.forward)[1] + 3
    assert (count, miss.reason.endswith(f"the graph breaks first, at test_remarks.py:{line}")) == (0, True)
    model.between = None
    assert explained(model) == (1, [])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: torch.nn.RMSNorm(64), "it is a result of the graph"),
        (lambda: torchweld.quantize_(Block(torch.tanh), "fp8"), "it goes to aten.tanh"),
        (lambda: torchweld.quantize_(torch.nn.Sequential(Block(), Block()), "fp8", ignore=["1"]), "is not quantized"),
    ],
)
def test_what_no_change_would_help_is_expected_and_not_counted(model, cause):
    report = torchweld.explain(model().bfloat16(), activations(2, 40, 64))
    (miss,) = (each for each in report.expected if each.fusion == "norm_quant")
    assert (miss.reason.endswith(cause), miss.suggestion, report.missed) == (True, "", [])
    assert str(report).endswith("missed 0")
    assert json.loads(report.to_json())["expected"][0]["reason"] == report.expected[0].reason


def test_a_layout():
    model = torchweld.quantize_(Block(lambda x: x.transpose(0, 1)).bfloat16(), "fp8")
    report = torchweld.explain(model, x := activations(2, 40, 64))
    assert (report.counts["norm_quant"], [each.suggestion for each in report.missed]) == (
        0,
        ["take that view before the norm"],
    )
    followed = torchweld.explain(lambda x: model.layer(model.norm(model.between(x))), x)
    assert (followed.counts["norm_quant"], followed.missed) == (1, [])


def test_attention_that_is_written_by_hand():
    model, inputs = zoo.sliced_decoder(1)
    (layer,) = model.layers = torchweld.quantize_(model.bfloat16(), "fp8").layers[:1]
    layer.by_hand = True
    report = torchweld.explain(model, **inputs)
    assert [(each.fusion, each.suggestion) for each in report.missed if "by hand" in each.reason] == [
        ("attention", "call F.scaled_dot_product_attention")
    ]
    layer.by_hand = False
    followed = torchweld.explain(model, **inputs)
    assert (report.counts["attention"], followed.counts["attention"], followed.missed) == (0, 1, [])


@pytest.mark.gpu
def test_attention_that_pytorch_spells_out_for_a_broadcast_mask():
    heads = activations(3, 2, 4, 32, 64, device="cuda")
    mask = torch.ones(2, 1, 32, 1, dtype=torch.bool, device="cuda").expand(-1, -1, -1, 32)
    report, followed = (
        torchweld.explain(lambda heads, mask: F.scaled_dot_product_attention(*heads, mask), heads, each)
        for each in (mask, mask.contiguous())
    )
    assert [each.suggestion.split(";")[0] for each in report.expected if each.suggestion] == [
        "make the mask contiguous"
    ]
    assert (report.counts["attention"], followed.counts["attention"], followed.missed) == (0, 1, [])


def test_a_scale_for_each_token_after_attention():
    def explained(quant):
        def attend(heads):
            rows = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            return torchweld.ops.quantize(rows, quant)

        return torchweld.explain(attend, activations(3, 2, 5, 4, 16).transpose(2, 3))

    report, static = explained(torchweld.ops.Quant()), torchweld.ops.Quant(scale=torch.tensor([0.03]))
    assert ([each.suggestion for each in report.expected if each.suggestion], report.fused) == (
        ["use a static scale"],
        [],
    )
    assert explained(static).counts["attention_quant"] == 1


def test_only_a_model_with_a_cache_is_told_to_use_a_static_one():
    model, tokens = tiny_decoder(num_hidden_layers=1), torch.randint(256, (1, 5))

    def explained(**keywords):
        report = torchweld.explain(model, tokens, **keywords)
        return report.counts["rope_cache"], [each.suggestion for each in report.missed if each.fusion == "rope_cache"]

    with torch.no_grad():
        cache = model(tokens, use_cache=True).past_key_values
    assert (explained(use_cache=False), explained(past_key_values=cache)) == ((1, []), (0, ["use a static cache"]))
    static = transformers.StaticCache(model.config, max_cache_len=8)
    static.early_initialization(1, 2, 16, model.dtype, model.device)
    assert explained(past_key_values=static) == (1, [])
