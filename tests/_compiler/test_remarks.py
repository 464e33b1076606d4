"""A miss names its cause, and following its suggestion makes the fusion appear."""

import inspect

import pytest
import torch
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
        (lambda: torchweld.quantize_(Block(lambda x: x.transpose(0, 1)), "fp8"), "cuts or reorders its rows first"),
    ],
)
def test_what_no_change_would_help_has_no_suggestion(model, cause):
    _, (miss,) = explained(model())
    assert (miss.reason.endswith(cause), miss.suggestion) == (True, "")


def test_only_a_model_with_a_cache_is_told_to_use_a_static_one():
    model, tokens = tiny_decoder(num_hidden_layers=1), torch.randint(256, (1, 5))

    def suggestions(**keywords):
        return [
            each.suggestion
            for each in torchweld.explain(model, tokens, **keywords).missed
            if each.fusion == "rope_cache"
        ]

    with torch.no_grad():
        cache = model(tokens, use_cache=True).past_key_values
    assert (suggestions(use_cache=False), suggestions(past_key_values=cache)) == ([""], ["use a static cache"])
