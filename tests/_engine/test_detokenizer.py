import random

import pytest
import transformers
from support import vocabularies

from torchweld._checkpoint import files
from torchweld._engine.detokenizer import Detokenizer
from torchweld._engine.text import Tokenizer

KINDS = {
    "byte level": vocabularies.byte_level,
    "byte fallback": vocabularies.byte_fallback,
    "word piece": vocabularies.word_piece,
    "no backend": lambda: transformers.ByT5Tokenizer(extra_ids=0),
}
WORDS = [*" ".join(vocabularies.CORPUS).split(), " ", " ", "  ", "\n", "</s>", "門" * 50]
PAST_THE_VOCABULARY = 5000


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp("tokenizer") for kind in KINDS}
    for kind, folder in folders.items():
        KINDS[kind]().save_pretrained(folder)
    return {kind: Tokenizer(files.resolve_tokenizer(folder, False)) for kind, folder in folders.items()}


def whole(tokenizer, tokens, skip=True):
    known = [token for token in tokens if token != PAST_THE_VOCABULARY]
    return tokenizer.hf_tokenizer.decode(known, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def streamed(tokenizer, prompt, answer, **options):
    """The final text, and the index of the token that stopped it."""
    detokenizer, texts, stopped_at = Detokenizer(tokenizer, prompt, **options), [], None
    for index, token in enumerate(answer):
        if detokenizer.append(token):
            stopped_at = index
            break
        texts.append(detokenizer.text)
    final = detokenizer.finish()
    assert all(later.startswith(text) for text, later in zip(texts, [*texts[1:], final], strict=False))
    return final, stopped_at


@pytest.mark.parametrize("kind", KINDS)
def test_streaming_equals_whole_decoding(kind, tokenizers):
    tokenizer, rng = tokenizers[kind], random.Random(0)
    for _ in range(80):
        prompt, answer = (tokenizer.encode("".join(rng.choices(WORDS, k=k)), False) for k in (rng.randint(1, 3), 5))
        for tokens in (prompt, answer):
            tokens.insert(rng.randint(0, len(tokens)), PAST_THE_VOCABULARY)
        skip, include = rng.random() < 0.7, rng.random() < 0.5
        before = whole(tokenizer, prompt, skip)
        text = whole(tokenizer, prompt + answer, skip).removeprefix(before)
        assert streamed(tokenizer, prompt, answer, skip_special_tokens=skip) == (text, None)
        if not text:
            continue
        start = rng.randrange(len(text))
        stop = text[start : start + rng.randint(1, 4)]
        options = {"stop": [stop, "absent"], "skip_special_tokens": skip, "include_stop_str_in_output": include}
        final, index = streamed(tokenizer, prompt, answer, **options)
        assert final == text[: text.index(stop)] + stop * include
        so_far = [whole(tokenizer, prompt + answer[:count], skip)[len(before) :] for count in (index, index + 1)]
        assert [stop in each for each in so_far] == [False, True]


def test_random_bytes_equal_whole_decoding(tokenizers):
    tokenizer, rng = tokenizers["byte level"], random.Random(0)
    prompt, pieces = tokenizer.encode("the 門"), tokenizer.encode("門門門🙂\N{REPLACEMENT CHARACTER} 門")
    for _ in range(100):
        answer = [token for _ in range(8) for token in rng.choices(pieces, k=2) * rng.choice([1, 1, 1, 20])]
        assert "the 門" + streamed(tokenizer, prompt, answer)[0] == whole(tokenizer, prompt + answer)


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ("你好吗".encode(), "門前".encode(), "門前"),
        ("你好吗".encode(), "門前".encode()[:4], "門\ufffd"),
        (b"x", "門".encode() + b"\xff", "門\ufffd"),
        ("你門".encode()[:4], "門前".encode()[1:], "門前"),
        ("你門".encode()[:5], "門前".encode()[2:], "門前"),
        ("你\ufffd".encode(), "門".encode(), "門"),
        (b"x", b"\xff" * 100, "\ufffd" * 100),
    ],
    ids=["whole", "cut short", "stray byte", "one byte begun", "two begun", "U+FFFD in the prompt", "only stray bytes"],
)
def test_byte_fallback_keeps_every_whole_character(prompt, answer, text, tokenizers):
    tokenizer = tokenizers["byte fallback"]
    assert streamed(tokenizer, list(prompt), list(answer)) == (text, None)
    assert streamed(tokenizer, list(prompt), [*answer, *tokenizer.encode("the a")]) == (text + " the a", None)


def test_a_stop_string_counts_only_when_it_may(tokenizers):
    tokenizer = tokenizers["byte fallback"]
    detokenizer = Detokenizer(tokenizer, list(b"x"), ["ab"])
    assert not any(detokenizer.append(token, may_stop=False) for token in b"ab")
    assert [(detokenizer.append(token), detokenizer.text) for token in b"caab"] == [
        (False, "abc"),
        (False, "abc"),
        (False, "abca"),
        (True, "abca"),
    ]
    assert (detokenizer.finish(), detokenizer.stop_string) == ("abca", "ab")


@pytest.mark.parametrize("kind", ["byte level", "byte fallback", "no backend"])
def test_no_step_decodes_more_as_the_answer_grows(kind, tokenizers, monkeypatch):
    tokenizer, lengths = tokenizers[kind], []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda tokens, skip: lengths.append(len(tokens)) or decode(tokens, skip))
    tokens = tokenizer.encode("門" * 200 + "\ufffd" * 200 + "</s>" * 200, False)
    streamed(tokenizer, tokens, tokens)
    assert max(lengths) < 50


def test_without_a_tokenizer_the_text_is_empty():
    assert streamed(Tokenizer(None), [1], [2, 3]) == ("", None)
    assert Tokenizer(None).decode_token(2) is None


def test_a_token_decodes_with_its_space(tokenizers):
    tokenizer = tokenizers["byte fallback"]
    tokens = [*tokenizer.encode("the</s>"), 0xE9, PAST_THE_VOCABULARY]
    assert list(map(tokenizer.decode_token, tokens)) == [" the", "</s>", "\ufffd", None]
