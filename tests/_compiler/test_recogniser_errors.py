"""A bug in a recogniser costs one place its fusion, and nothing else."""

import pytest
import torch
import transformers
from support.graphs import in_layers
from support.models import tiny_decoder

import torchweld
from torchweld._compiler.backend import entry
from torchweld._compiler.recognize import matmul, norm, residual, rope
from torchweld._tools.bench import models

TOKENS = torch.tensor([[3, 1, 4, 1, 5]])
FUSED = in_layers(1, "rope_cache")


@pytest.fixture
def step():
    model = tiny_decoder(num_hidden_layers=1)
    models.quantize(model, "fp8")

    def logits():
        return model(TOKENS, past_key_values=cache).logits

    cache = transformers.StaticCache(model.config, max_cache_len=len(TOKENS[0]))
    cache.early_initialization(1, 2, 16, model.dtype, model.device)
    return logits, cache.reset


def fail_once(monkeypatch, module, name):
    """At one place, however many passes read it."""
    working, calls = getattr(module, name), []

    def broken(*arguments):
        calls.append(arguments)
        return {}["planted"] if arguments == calls[0] else working(*arguments)

    monkeypatch.setattr(module, name, broken)


@pytest.mark.parametrize(
    ("module", "name", "lost"),
    [
        (norm, "_with_root", {"norm_quant": 1}),
        (residual, "with_add", {"norm_quant": 1}),
        (rope, "_rotation", {"rope_cache": 1}),
        (matmul, "Product", {"matmul": 1}),
    ],
)
@torch.no_grad()
def test_the_rest_of_the_graph_fuses_with_a_warning(module, name, lost, step, monkeypatch):
    logits, reset = step
    expected = logits()
    reset()
    fail_once(monkeypatch, module, name)
    warning = r"torchweld failed to read the code at .*modeling_llama.py:\d+, and left it: KeyError\('planted'\)"
    with pytest.warns(RuntimeWarning, match=warning), torchweld._compiler.report.collecting() as report:
        actual = torch.compile(logits, backend=entry.uncompiled, fullgraph=True)()
    torch.testing.assert_close(actual, expected)
    assert {fusion: report.counts[fusion] for fusion in FUSED} == {f: n - lost.get(f, 0) for f, n in FUSED.items()}
    assert ["bug" in miss.suggestion for miss in report.missed if "planted" in miss.reason] == [True]


def test_in_these_tests_it_is_fatal(step, monkeypatch):
    fail_once(monkeypatch, norm, "_stages")
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="torchweld failed to read"):
        torchweld.explain(step[0])
