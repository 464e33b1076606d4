"""transformers' own continuous batching runs our models."""

import pytest
from support.live import greedy
from transformers import ContinuousBatchingConfig, GenerationConfig

from torchweld import load, optimize
from torchweld._compat import hf

PROMPTS = [list(range(1, 40)), [7, 200, 31]]


@pytest.mark.parametrize("prepare", [lambda model: model, optimize], ids=["loaded", "optimized"])
def test_it_gives_the_tokens_of_generate(prepare, llama_folder, device):
    model = load(llama_folder, quant="int8-weights", device=device)
    expected, attention = greedy(model, PROMPTS, 6), hf.attention_name(model.config)
    outputs = prepare(model).generate_batch(
        PROMPTS,
        GenerationConfig(max_new_tokens=6, do_sample=False),
        ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64),
        progress_bar=False,
    )
    assert [each.generated_tokens for each in outputs.values()] == expected
    assert hf.attention_name(model.config) == attention == "torchweld"
