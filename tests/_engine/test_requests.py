"""A request's answer as its tokens arrive, with no model."""

import pytest

from torchweld import SamplingParams
from torchweld._checkpoint import files
from torchweld._engine.inputs import Input
from torchweld._engine.requests import Request
from torchweld._engine.text import Tokenizer


@pytest.mark.parametrize("is_repaired", [False, True], ids=["whole", "repaired after each token"])
@pytest.mark.parametrize(
    ("stop", "text", "tokens", "reason"),
    [
        (None, "naïve 日本語 🙂 end", 26, "length"),
        ("語 🙂", "naïve 日本", 22, "stop"),
        (["end", "本語", "日本語"], "naïve ", 17, "stop"),
        ("na", "", 2, "stop"),
        ("e 日", "naïv", 11, "stop"),
        ("<bot>", "naïve", 7, "stop"),
        ("én", "naïve 日本語 🙂 end", 26, "length"),
    ],
    ids=["none", "over tokens", "earliest", "first", "around a special token", "special token", "begun in the prompt"],
)
def test_streamed_text_splits_no_character_and_shows_nothing_of_a_stop_string(
    stop, text, tokens, reason, is_repaired, llama_folder
):
    tokenizer = Tokenizer(files.resolve(llama_folder))
    prompt, answer = tokenizer.encode_batch(["🙂🙂é", "naïve<bot> 日本語 🙂 end"], False)
    request = Request(Input(None, prompt), SamplingParams(stop=stop), len(answer), set(), tokenizer)
    while not request.finished:
        (so_far,) = request.output().outputs
        assert text.startswith(so_far.text)
        request.answers[0].accept(answer[len(so_far.token_ids)])
        if is_repaired:
            request.repair()
    (whole,) = request.output().outputs
    assert (whole.text, len(whole.token_ids), whole.finish_reason) == (text, tokens, reason)
