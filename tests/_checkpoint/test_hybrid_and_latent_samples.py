"""On the vendors' Qwen3.5 and DeepSeek checkpoints, every token's logits are accounted for, once FP8 ties are.

An input that lies halfway between two codes goes either way with the order of an fp32 sum. That moves its token's
logits by percents, and through attention those of all later tokens.
"""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.architectures import GATED_DELTA, PAGED, engine, path_of

import torchweld
from torchweld._checkpoint import rounding
from torchweld.nn import QuantLinear

SAMPLES = os.environ.get("TORCHWELD_MORE_SAMPLE_CHECKPOINTS")
pytestmark = pytest.mark.skipif(not SAMPLES, reason="TORCHWELD_MORE_SAMPLE_CHECKPOINTS is not set")
QWEN, DEEPSEEK = "qwen3_5_fp8_dynamic", "deepseek_v3_fp8_block"
FP8, LARGEST = torch.float8_e4m3fn, 448
NOISE = 5e-7  # of a token's largest input: four of fp32's last places
FEW_TIES = 8  # among more than 100,000 inputs


def sample(name):
    reference = load_file((folder := Path(SAMPLES, name)) / "reference.safetensors")
    model = torchweld.load(folder, dtype=torch.float32, device="cpu").requires_grad_(False)
    return model, reference["input_ids"], reference["logits_fp32"]


def ties(x):
    """Each of a token's inputs that noise can give another code, and a value that has that code."""
    scale, noise = x.abs().max() / LARGEST, x.abs().max() * NOISE
    for moved in (x + noise, x - noise):
        flips = (moved / scale).to(FP8).float() != (x / scale).to(FP8).float()
        yield from zip(x[flips].tolist(), moved[flips].tolist(), strict=True)


def flips_to_match(model, tokens, expected):
    """The ties that must go the other way for every token's logits to be as `expected`, up to a constant."""
    inputs, flips = {}, {}

    def flip(layer, args):
        inputs[layer] = x = args[0]
        for value, moved in flips.items():  # by value, so that layers with one input get one code
            x = torch.where(x == value, moved, x)
        return x

    def right_tokens():
        """How many come before the first wrong one, row after row."""
        actual, wanted = (each - each.mean(-1, keepdim=True) for each in (model(tokens).logits, expected))
        is_right = (actual - wanted).norm(dim=-1) < 1e-5 * wanted.norm(dim=-1)
        return int(is_right.flatten().cumprod(0).sum())

    for layer in (each for each in model.modules() if isinstance(each, QuantLinear)):
        layer.register_forward_pre_hook(flip)
    while (wrong := right_tokens()) < tokens.numel():
        for value, moved in dict(tie for x in inputs.values() for tie in ties(x.flatten(0, -2)[wrong])).items():
            flips[value] = moved
            if right_tokens() > wrong:
                break
            del flips[value]
        else:
            pytest.fail(f"no tie explains the logits of token {wrong}")
    return flips


def engine_scores(name, tokens, path):
    """All log-probabilities after each token, from steps that cut and mix the prompts."""
    llm = engine(Path(SAMPLES, name), dtype=torch.float32, device="cpu", backend=None, max_num_batched_tokens=17)
    assert path_of(llm)[0] == path
    params = torchweld.SamplingParams(max_tokens=1, prompt_logprobs=-1, logprobs=-1)
    results = llm.generate(tokens.tolist(), params, use_tqdm=False)
    rows = [each.prompt_logprobs[1:] + each.outputs[0].logprobs for each in results]
    return torch.tensor([[[entry[token].logprob for token in sorted(entry)] for entry in row] for row in rows])


def test_load_gives_the_hybrids_reference():
    assert len(flips_to_match(*sample(QWEN))) <= FEW_TIES


def test_llm_runs_the_hybrid_as_load_does():
    model, tokens, _ = sample(QWEN)
    assert len(flips_to_match(model, tokens, engine_scores(QWEN, tokens, GATED_DELTA))) <= FEW_TIES


def test_llm_differs_from_load_only_in_not_rounding_the_latent():
    model, tokens, _ = sample(DEEPSEEK)
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.register_forward_hook(lambda up, args, _: args[0] @ rounding.dequantized(up).T)
    assert len(flips_to_match(model, tokens, engine_scores(DEEPSEEK, tokens, PAGED))) <= FEW_TIES


@pytest.mark.full
def test_ties_do_not_explain_a_small_fault():
    model, tokens, expected = sample(QWEN)
    model.model.layers[0].linear_attn.dt_bias += 1e-3
    with pytest.raises(pytest.fail.Exception, match="no tie explains"):
        flips_to_match(model, tokens, expected)
