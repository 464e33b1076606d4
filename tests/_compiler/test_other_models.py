"""Diffusion transformers, encoders and decoders that are written by hand: all fuses that can, and `verify` passes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import zoo
from support.checks import relative_error
from torch.utils._pytree import tree_leaves, tree_map_only

import torchweld
from torchweld._compiler.report import collecting

# The fusions of norms, of activations and of RoPE.
FUSED = {
    "flux": (6, 9, 2),
    "wan": (7, 5, 2),
    "dit": (5, 8, 0),
    "bert": (4, 2, 0),
    "modernbert": (4, 2, 2),
    "t5": (4, 0, 0),  # `quantize_` leaves the layer after its activation in 16 bits
    "indexed_decoder": (4, 2, 2),
    "sliced_decoder": (4, 2, 2),
}
# What may feed a quantization that is a kernel of its own. None holds a token's row in one program of ours.
# On a GPU, PyTorch spells out the attention of T5, and so that ends in a bmm.
NO_NEIGHBOURS = ("outside the graph", "attention", "aten.cat", "torchweld.scaled_mm", "aten.bmm")


def quantized(name, batch, device):
    model, inputs = getattr(zoo, name)(batch)
    model = torchweld.quantize_(model.to(device, torch.bfloat16).eval(), "fp8")
    return model, tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)


@pytest.mark.sweep(name=["flux"], batch=[2])
@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("name", FUSED)
def test_nothing_is_missed_and_verify_passes(name, batch, device):
    model, inputs = quantized(name, batch, device)
    with collecting() as report:
        verification = torchweld.verify(model, **inputs)
    assert verification.passed, verification
    assert len(verification.checks) >= sum(FUSED[name]) // 2
    assert report.missed == []
    assert tuple(report.counts[fusion] for fusion in ("norm_quant", "act_quant", "rope_cache")) == FUSED[name]
    alone = [each.reason for each in report.expected if each.fusion == "quant"]
    assert [reason for reason in alone if not any(f"from {source}," in reason for source in NO_NEIGHBOURS)] == []


@pytest.mark.full
@pytest.mark.parametrize("name", FUSED)
@torch.no_grad()
def test_through_inductor(name, device):
    """One moved code changes all that follows, so the model's own distance from fp32 sets the scale."""
    model, inputs = quantized(name, 2, device)
    wide = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, inputs)
    runs = torch.compile(copy.deepcopy(model), backend="torchweld")(**inputs), copy.deepcopy(model).float()(**wide)
    actual, in_fp32, expected = (tree_leaves(each)[0] for each in (*runs, model(**inputs)))
    assert relative_error(actual, expected) <= 1.5 * relative_error(in_fp32, expected) < 0.2


SENTENCES = [
    "The cat sits on the mat.",
    "Quarterly revenue rose by four percent, although margins fell.",
    "How do I reverse a linked list in place?",
    "Rain is expected along the coast tomorrow morning, and should clear by noon.",
    "Yes",
]


@pytest.mark.hub
@pytest.mark.full
def test_minilm_keeps_its_embeddings_after_quantizing_and_saving(device, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device).bfloat16()
    expected = model.encode(SENTENCES, convert_to_tensor=True).float()
    torchweld.quantize_(model, "fp8").save(str(tmp_path))
    reloaded = library.SentenceTransformer(str(tmp_path), model_kwargs={"device_map": device})
    compiled = copy.deepcopy(model)
    compiled.compile(backend="torchweld", dynamic=True)
    with collecting() as report:
        embeddings = [each.encode(SENTENCES, convert_to_tensor=True).float() for each in (model, reloaded, compiled)]
    assert report.counts["norm_quant"] == 12
    for each in embeddings:
        assert 0.99 <= F.cosine_similarity(each, expected).min() < 0.99999
