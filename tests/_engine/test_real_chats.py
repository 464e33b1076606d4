"""A small real model answers a batch of chats that differ in length, prefix and sampling."""

import itertools

import pytest
import transformers
from support.processes import torchweld_command

from torchweld import LLM, SamplingParams

pytestmark = [pytest.mark.hub, pytest.mark.full]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FEWEST_TOKENS = 16
_COUNTRIES = "France Germany Italy Spain Japan Russia Greece Portugal Austria Ireland"
_CITIES = "Paris Berlin Rome Madrid Tokyo Moscow Athens Lisbon Vienna Dublin"
_QUESTIONS = ["What is the capital of {}?", "Which city is the capital of {}?", "Name the capital city of {}."]
_QUESTIONS += ["I am going to {} next month for work. What is its capital?"]
_RULES = "You help travellers with facts about the world. Answer in one short sentence, and stay polite. "
_GREETING = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hello! How can I help?"}]
_OPENINGS = [[], _GREETING, *([{"role": "system", "content": _RULES * times}] for times in (1, 4, 16))]


def transformers_answers(chats, device):
    """Greedy, and not quantized."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(device)
    for first in range(0, len(chats), 40):
        batch = tokenizer.apply_chat_template(
            chats[first : first + 40], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(device)
        tokens = model.generate(**batch, do_sample=False, max_new_tokens=_FEWEST_TOKENS)
        yield from tokenizer.batch_decode(tokens[:, batch.input_ids.shape[1] :])


def test_200_mixed_chats_are_answered_about_as_well_as_by_transformers(device):
    """The model knows most of these. FP8 and sampling tip some that it is unsure of."""
    capitals = zip(_COUNTRIES.split(), _CITIES.split(), strict=True)
    cases = list(itertools.product(_OPENINGS, capitals, _QUESTIONS))
    chats = [[*opening, {"role": "user", "content": text.format(country)}] for opening, (country, _), text in cases]
    params = [
        SamplingParams(temperature=0.3 * (index % 3 == 0), seed=index, max_tokens=_FEWEST_TOKENS + index % 17)
        for index in range(len(chats))
    ]
    llm = LLM(MODEL, quant="fp8", device=device, max_model_len=512, max_num_batched_tokens=1024)
    answers = [each.outputs[0].text for each in llm.chat(chats, params)]
    ours, theirs = (
        sum(city in answer for answer, (_, (_, city), _) in zip(texts, cases, strict=True))
        for texts in (answers, transformers_answers(chats, device))
    )
    print(f"Of {len(chats)}, {ours} are right, and {theirs} of transformers'.", answers[::23], llm.stats)
    assert ours >= 0.9 * theirs > len(chats) / 2
    assert llm.stats.cached_tokens > llm.stats.prompt_tokens / 2


def test_verify_passes(device):
    result = torchweld_command("verify", MODEL, "--quant", "fp8", "--device", device)
    print(result.stdout)
    assert result.exit_code == 0, result.output
    assert "attention" in result.stdout
