"""The arguments and methods that `LLM` and `SamplingParams` share with vLLM mean what they do there."""

import collections
import dataclasses

import pytest
import torch
from support.engines import GREEDY, around, check_against_transformers, logprobs_alone, original, token_ids
from support.models import byte_tokenizer, save

from torchweld import LLM, SamplingParams

PROMPT = [7, 200, 31, 7]


@pytest.fixture(scope="module")
def model():
    return original(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(tmp_path_factory.mktemp("names"), model, byte_tokenizer())


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, device="cpu", backend=None, max_model_len=64)


def answer(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, dataclasses.replace(GREEDY, **params), use_tqdm=False)[0].outputs[0]


def from_transformers(model, **options):
    return model.generate(torch.tensor([PROMPT]), do_sample=False, **options)[0, len(PROMPT) :].tolist()


def test_max_tokens_of_none_runs_to_the_end_of_the_context(llm):
    whole = answer(llm, max_tokens=None)
    assert (len(whole.token_ids), whole.finish_reason) == (60, "length")


@pytest.mark.parametrize("least", [0, 2, 3, 6])
def test_min_tokens_bans_stop_tokens_as_transformers_does(least, llm, model):
    stop = answer(llm).token_ids[2]
    expected = from_transformers(model, max_new_tokens=10, min_new_tokens=least, eos_token_id=stop, pad_token_id=0)
    assert answer(llm, min_tokens=least, stop_token_ids=[stop]).token_ids == expected
    assert (len(expected) == 3) == (least <= 2)


def test_min_tokens_holds_off_a_stop_string(llm):
    (letter,) = llm.get_tokenizer().encode("a")
    texts = [answer(llm, allowed_token_ids=[letter], stop="a", min_tokens=least).text for least in (0, 3)]
    assert texts == ["", "aaa"]


def test_the_repetition_penalty_is_transformers(llm, model):
    expected = from_transformers(model, max_new_tokens=50, repetition_penalty=1.5)
    assert answer(llm, max_tokens=50, repetition_penalty=1.5).token_ids == expected
    assert answer(llm, max_tokens=50).token_ids != expected


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-2, 0.6)])
def test_the_other_penalties_count_only_the_answer_and_leave_logprobs_alone(presence, frequency, llm, model):
    result = answer(llm, max_tokens=50, presence_penalty=presence, frequency_penalty=frequency, logprobs=0)
    tokens = result.token_ids
    for index, row in enumerate(logprobs_alone(model, PROMPT + tokens[:-1])[len(PROMPT) - 1 :]):
        assert abs(result.logprobs[index][tokens[index]].logprob - row[tokens[index]]) < 1e-4
        for token, count in collections.Counter(tokens[:index]).items():
            row[token] -= presence + frequency * count
        assert tokens[index] == row.argmax()
    assert tokens != answer(llm, max_tokens=50).token_ids


def test_biases_masks_and_min_p_choose_among_tokens(llm, model):
    greedy, row = answer(llm).token_ids, logprobs_alone(model, PROMPT)[-1]
    assert answer(llm, logit_bias={9: 100}).token_ids == [9] * 10
    assert answer(llm, logit_bias={greedy[0]: -100}).token_ids[0] == row.topk(2).indices[1]
    assert answer(llm, allowed_token_ids=range(20, 30)).token_ids[0] == 20 + row[20:30].argmax()
    assert answer(llm, temperature=1, min_p=1).token_ids == greedy != answer(llm, temperature=1).token_ids


def test_logprobs_have_ranks_text_and_a_sum(llm, model):
    params = SamplingParams(temperature=2, seed=0, max_tokens=5, logprobs=3, prompt_logprobs=1)
    check_against_transformers(model, results := llm.generate(PROMPT, params), params)
    result = results[0].outputs[0]
    own = [entry[token] for entry, token in zip(result.logprobs, result.token_ids, strict=True)]
    assert result.cumulative_logprob == sum(each.logprob for each in own)
    assert [each.decoded_token for each in own] == [llm.get_tokenizer().decode([each]) for each in result.token_ids]
    assert len(answer(llm, logprobs=-1).logprobs[0]) == 260
    assert (answer(llm).logprobs, answer(llm).cumulative_logprob) == (None, None)


def test_text_options(llm):
    letter, special = llm.get_tokenizer().encode("a<bot>")
    letters = {"allowed_token_ids": [letter], "max_tokens": 3}
    assert answer(llm, allowed_token_ids=[special], max_tokens=2).text == ""
    assert answer(llm, allowed_token_ids=[special], max_tokens=2, skip_special_tokens=False).text == "<bot><bot>"
    for stop, text in (({"stop": "aa"}, "aa"), ({"stop_token_ids": [letter]}, "a")):
        texts = [answer(llm, **letters, **stop, include_stop_str_in_output=shows).text for shows in (False, True)]
        assert texts == ["", text]
    bare = answer(llm, **letters, detokenize=False, logprobs=0)
    assert (bare.token_ids, bare.text, bare.logprobs[0][letter].decoded_token) == ([letter] * 3, "", None)


def test_sample_i_of_n_has_the_seed_plus_i_and_each_ends_in_its_own_time(llm):
    alone = [answer(llm, temperature=1, seed=5 + index).token_ids for index in range(4)]
    stop = next(token for token in alone[0] if all(token not in other for other in alone[1:]))
    (result,) = llm.generate(PROMPT, SamplingParams(n=4, seed=5, max_tokens=10, stop_token_ids=[stop]))
    assert [each.token_ids for each in result.outputs] == [alone[0][: alone[0].index(stop) + 1], *alone[1:]]
    assert [each.finish_reason for each in result.outputs] == ["stop", "length", "length", "length"]
    assert len(result.outputs[0].token_ids) < 10
    assert answer(llm, temperature=1, seed=5 + 2**32).token_ids != alone[0]


def test_an_llms_seed_fixes_its_samples_whatever_pytorchs_is(model):
    def samples(seed, torch_seed):
        llm = around(model, seed=seed)
        torch.manual_seed(torch_seed)
        return token_ids(llm, [PROMPT] * 2, SamplingParams(max_tokens=5))

    first, second = samples(1, 0)
    assert first != second
    assert samples(1, 9) == [first, second] != samples(2, 0)


def test_vllms_spellings_of_the_model_and_its_quantization(folder):
    ours, theirs = LLM(folder, "fp8", device="cpu", backend=None), {"model": folder, "quantization": "fp8"}
    scored = dataclasses.replace(GREEDY, logprobs=0)
    assert LLM(**theirs, device="cpu", backend=None).generate("Hi", scored) == ours.generate("Hi", scored)
    with pytest.raises(TypeError, match="give folder_or_hub_id or model, not both"):
        LLM(folder, model=folder)
    with pytest.raises(TypeError, match="give quant or quantization, not both"):
        LLM(folder, "fp8", quantization="fp8")
    with pytest.raises(TypeError, match="LLM needs a model"):
        LLM()


def test_the_tokenizer_may_come_from_another_folder(llm, model, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "words")
    other = LLM(save(tmp_path / "bare", model), tokenizer=tmp_path / "words", device="cpu", backend=None)
    assert other.generate("Hi", GREEDY) == llm.generate("Hi", GREEDY)


def test_default_sampling_params_come_from_the_generation_config(llm):
    model = original(num_hidden_layers=1)
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20, max_new_tokens=7, repetition_penalty=1.1)
    expected = SamplingParams(temperature=0.6, top_k=20, max_tokens=7, repetition_penalty=1.1)
    assert around(model).get_default_sampling_params() == expected
    assert llm.get_default_sampling_params() == SamplingParams()


def test_a_keyword_that_only_vllm_has_is_named_as_such(llm, folder):
    for call, keyword in ((LLM, "enforce_eager"), (llm.generate, "lora_request"), (llm.stream, "priority")):
        with pytest.raises(TypeError, match=f"vLLM's .* takes {keyword}=, but torchweld's does not"):
            call(folder, **{keyword: 1})
    with pytest.raises(TypeError, match=r"vLLM's LLM.chat\(\) takes chat_template="):
        llm.chat([], chat_template="")
    with pytest.raises(TypeError, match="unexpected keyword argument 'nonsense'"):
        LLM(folder, nonsense=1)
