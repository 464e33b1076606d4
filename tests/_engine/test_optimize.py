"""`optimize` gives transformers' results, by its fast paths or by transformers' own, and `restore` undoes it."""

import copy
import inspect
import io
import threading

import pytest
import torch
import transformers
from support.engines import MIXED
from support.live import compiling_nothing, graphs_compiled, live, padded, pair, slow_paths, with_adapters
from support.models import byte_tokenizer
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList, TextIteratorStreamer

from torchweld import optimize, quantize_, restore
from torchweld._compat import hf
from torchweld._engine import memory
from torchweld._engine.live import generate, lockstep

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
TOKENIZER = byte_tokenizer()


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests of what surrounds the layers."""
    monkeypatch.setattr("torchweld._engine.runner.choose_backend", lambda *_: None)


def both(models, method, *args, **kwargs):
    results = []
    for model in models:
        torch.manual_seed(3)
        results.append(getattr(model, method)(*args, **kwargs))
    return results


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_same_caches(ours, theirs, mask):
    assert type(ours) is type(theirs)
    assert ours.get_seq_length() == theirs.get_seq_length()
    mask = torch.nn.functional.pad(mask, (0, ours.get_seq_length() - mask.shape[1]), value=1)
    for one, other in zip(ours.layers, theirs.layers, strict=True):
        is_token = mask[:, None, -other.keys.shape[2] :, None]
        torch.testing.assert_close(one.keys * is_token, other.keys * is_token, **CLOSE)
        torch.testing.assert_close(one.values * is_token, other.values * is_token, **CLOSE)


def favour_even_tokens(tokens, scores):
    return scores + (torch.arange(scores.shape[1], device=scores.device) % 2 == tokens.shape[1] % 2) * 3


def ends_in_a_small_token(tokens, scores):
    return tokens[:, -1] < 40


CALLS = [
    {},
    {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "top_k": 20},
    {"do_sample": True, "num_return_sequences": 3},
    {"eos_token_id": list(range(0, 260, 5)), "pad_token_id": 1, "min_new_tokens": 2},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "use_cache": False},
    {"logits_processor": LogitsProcessorList([favour_even_tokens])},
    {"stopping_criteria": StoppingCriteriaList([ends_in_a_small_token])},
    {"stop_strings": list("abcdefghijklmnop"), "tokenizer": TOKENIZER, "suppress_tokens": [258, 259]},
    {"max_new_tokens": 1},
]


def test_generate_gives_transformers_tokens(device, caplog):
    models, before = pair(device=device), graphs_compiled()
    ours, theirs = both(models, "generate", torch.tensor([[5]], device=device), max_new_tokens=20)
    assert torch.equal(ours, theirs)
    assert graphs_compiled() == before + 2
    with compiling_nothing():
        for length, call in enumerate(CALLS, 30):
            ours, theirs = both(models, "generate", **padded([length, 3, 17], device), **{"max_new_tokens": 20} | call)
            assert torch.equal(ours, theirs), call
    assert not slow_paths(caplog)


@pytest.mark.parametrize(("kind", "config"), [("gemma2", MIXED), ("gpt2", {}), ("phi", {})])
@pytest.mark.usefixtures("uncompiled")
def test_generate_returns_its_scores_and_a_cache_that_can_go_on(kind, config, device, caplog):
    models, inputs = pair(kind, device, attn_implementation="eager", **config), padded([37, 5], device)
    asked = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "max_new_tokens": 15}
    ours, theirs = both(models, "generate", **inputs, **asked, repetition_penalty=1.2)
    assert not slow_paths(caplog)
    assert type(ours) is type(theirs)
    for field in ("sequences", "scores", "logits"):
        torch.testing.assert_close(ours[field], theirs[field], **CLOSE)
    assert_same_caches(cache_of(ours), cache_of(theirs), inputs["attention_mask"])
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 15), value=1)
    ours, theirs = (
        model.generate(
            each.sequences, attention_mask=mask, max_new_tokens=5, **{hf.cache_keyword(model): cache_of(each)}
        )
        for model, each in zip(models, (ours, theirs), strict=True)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.usefixtures("uncompiled")
def test_a_batch_may_outgrow_a_step_and_the_cache(monkeypatch, device, caplog):
    monkeypatch.setattr(memory, "_SEQUENCES", {True: 2, False: 2})
    monkeypatch.setattr(memory, "_STEP_TOKENS", {True: 24, False: 24})
    monkeypatch.setattr(lockstep, "_FIRST_ANSWER", 1)
    models, inputs = pair(device=device), padded([50, 3, 24, 17, 33], device)
    caches = [DynamicCache(config=model.config) for model in models]
    ours, theirs = (
        model.generate(**inputs, max_new_tokens=60, **{hf.cache_keyword(model): cache})
        for model, cache in zip(models, caches, strict=True)
    )
    assert torch.equal(ours, theirs)
    assert_same_caches(*caches, inputs["attention_mask"])
    assert not slow_paths(caplog)


@pytest.mark.parametrize("kind", ["llama", "diffllama"])  # the second keeps its own attention
@pytest.mark.usefixtures("uncompiled")
def test_a_step_ahead_leaves_no_trace(kind, monkeypatch, caplog):
    monkeypatch.setattr(generate, "_RUN_AHEAD", ("cpu",))
    monkeypatch.setattr(lockstep, "_FIRST_ANSWER", 1)
    models, inputs = pair(kind, num_hidden_layers=2), padded([15, 3])
    asked = {"return_dict_in_generate": True, "output_logits": True}
    for call in ({"eos_token_id": list(range(0, 260, 5)), "max_new_tokens": 99}, {"max_new_tokens": 35}):
        ours, theirs = both(models, "generate", **inputs, **asked, **call, pad_token_id=1)
        assert len(theirs.logits) < 99
        torch.testing.assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits), **CLOSE)
        assert_same_caches(cache_of(ours), cache_of(theirs), inputs["attention_mask"])
    assert not slow_paths(caplog)


@pytest.mark.usefixtures("uncompiled")
def test_the_callers_own_length_limit_counts(caplog):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    models = pair(rope_parameters=rope | {"original_max_position_embeddings": 16, "factor": 64.0})
    longer = StoppingCriteriaList([transformers.MaxLengthCriteria(24)])
    ours, theirs = both(models, "generate", **padded([12, 3]), max_new_tokens=2, stopping_criteria=longer)
    assert ours.shape == (2, 24)
    assert torch.equal(ours, theirs)
    assert "go past 16 tokens" in slow_paths(caplog)[0]


@pytest.mark.usefixtures("uncompiled")
def test_scores_are_capped_only_if_the_model_caps_them(caplog):
    models = pair("gemma2", **MIXED | {"attn_logit_softcapping": 1.0})
    asked = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 2}
    for attention in dict.fromkeys([hf.attention_name(models[1].config), "eager"]):  # later releases refuse SDPA
        both(models, "set_attn_implementation", attention)
        ours, theirs = both(models, "generate", **padded([9, 4]), **asked)
        torch.testing.assert_close(ours.logits, theirs.logits, **CLOSE)
    assert not slow_paths(caplog)


class Steered(torch.nn.Module):
    """It changes a sequence's last token, and keeps what it saw."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        self.seen = x
        return self.inner(torch.cat([x[:, :-1], -x[:, -1:]], 1))


@pytest.mark.usefixtures("uncompiled")
@torch.no_grad()
def test_the_users_own_modules_run_on_the_model_itself(monkeypatch, caplog):
    monkeypatch.setattr("torchweld._engine.live.forward.choose_backend", lambda *_: "eager")
    models, inputs = pair(num_hidden_layers=1), padded([9, 9])
    for model in models:
        model.model.layers[0].input_layernorm = Steered(model.model.layers[0].input_layernorm)
    assert torch.equal(*both(models, "generate", **inputs, max_new_tokens=4))
    torch.testing.assert_close(*(each.logits for each in both(models, "__call__", **inputs)), **CLOSE)
    torch.testing.assert_close(*(model.model.layers[0].input_layernorm.seen for model in models))
    assert ["input_layernorm has a forward from outside" in each for each in slow_paths(caplog)] == [True]


@pytest.mark.usefixtures("uncompiled")
def test_any_failure_of_a_trial_leaves_transformers_path(caplog):
    repeated = pair(num_hidden_layers=2)
    for model in repeated:
        model.model.layers[1] = model.model.layers[0]
    for models in (repeated, [model.double() for model in pair()]):
        assert torch.equal(*both(models, "generate", **padded([9, 4]), max_new_tokens=3, use_cache=False))
    assert len(slow_paths(caplog)) == 2


@pytest.mark.usefixtures("uncompiled")
def test_streamers_and_pipelines(caplog):
    texts = []
    for model in pair():
        streamer = TextIteratorStreamer(TOKENIZER, skip_prompt=True, timeout=120)
        arguments = {"inputs": torch.tensor([[5, 6]]), "max_new_tokens": 12, "streamer": streamer}
        (thread := threading.Thread(target=model.generate, kwargs=arguments)).start()
        streamed = list(streamer)
        thread.join()
        pipeline = transformers.pipeline("text-generation", model, tokenizer=TOKENIZER, device="cpu")
        texts.append((streamed, pipeline("Hello", max_new_tokens=8, do_sample=False)))
    assert texts[0] == texts[1]
    assert not slow_paths(caplog)


@pytest.mark.usefixtures("uncompiled")
def test_other_calls_take_transformers_path_and_say_so_once(caplog):
    models, inputs = pair(), padded([9, 4])
    embeddings = models[1].get_input_embeddings()(inputs["input_ids"]).detach()
    calls = {
        "with beams": inputs | {"num_beams": 2},
        "output_hidden_states is set": inputs | {"output_hidden_states": True},
        "not padding on the left": {name: each.flip(1) for name, each in inputs.items()},
        "position_ids do not count from 0": inputs | {"position_ids": torch.arange(9).repeat(2, 1) * 3},
        "inputs_embeds is given": {"inputs_embeds": embeddings, "attention_mask": inputs["attention_mask"]},
        "is_causal is given": inputs | {"is_causal": False},
        "pad_token_id is outside": inputs | {"pad_token_id": -1},
        "its cache is a StaticCache": inputs | {"cache_implementation": "static"},
        "go past 1024 tokens": {"inputs": torch.ones(1, 1023, dtype=torch.long)},
    }
    for reason, call in calls.items():
        caplog.clear()
        for _ in range(2):
            assert torch.equal(*both(models, "generate", **call, max_new_tokens=3))
        assert [reason in each for each in slow_paths(caplog)] == [True]
    with pytest.raises(IndexError):
        models[0].generate(torch.tensor([[260]]), max_new_tokens=2)

    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert torch.equal(*both(models, "generate", **inputs, max_new_tokens=3))
    assert "a forward hook on all modules" in slow_paths(caplog)[-1]
    for model in models:
        model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
    assert torch.equal(*both(models, "generate", **inputs, max_new_tokens=3))
    assert "model.norm has a forward hook" in slow_paths(caplog)[-1]


@pytest.mark.parametrize(("kind", "config"), [("llama", {}), ("gemma2", MIXED | {"attn_implementation": "eager"})])
@torch.no_grad()
def test_forward_gives_transformers_outputs(kind, config, device, caplog):
    models, before = pair(kind, device, **config), graphs_compiled()

    def check(lengths):
        inputs = padded(lengths, device)
        is_token = inputs["attention_mask"].bool()
        labels = inputs["input_ids"].masked_fill(is_token.cumsum(1) < 2, -100)
        ours, theirs = both(models, "__call__", **inputs, labels=labels)
        assert (type(ours), ours.keys()) == (type(theirs), theirs.keys())
        torch.testing.assert_close((ours.loss, ours.logits[is_token]), (theirs.loss, theirs.logits[is_token]), **CLOSE)
        assert_same_caches(cache_of(ours), cache_of(theirs), inputs["attention_mask"])

    check([64, 5])  # as many as the hidden size
    assert graphs_compiled() > before
    with compiling_nothing():
        check([41, 30, 7])
        with torch.inference_mode():
            check([16, 2])
    ours, theirs = both(models, "__call__", padded([11], device)["input_ids"], use_cache=False, return_dict=False)
    torch.testing.assert_close(ours, theirs, **CLOSE)
    assert not slow_paths(caplog)


@pytest.mark.usefixtures("uncompiled")
def test_training_is_transformers_own(caplog):
    models, inputs = pair(attention_dropout=0.5), padded([9, 9])
    for model in models:
        torch.manual_seed(0)
        model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    assert torch.equal(*both(models, "generate", **inputs, max_new_tokens=3))
    assert ["needs gradients" in each for each in slow_paths(caplog)] == [True, False]
    assert "training mode" in slow_paths(caplog)[1]
    for _ in range(2):
        for model in models:
            torch.optim.SGD(model.eval().parameters(), 0.1).step()
        assert torch.equal(*both(models, "generate", **inputs, max_new_tokens=8))
    assert len(slow_paths(caplog)) == 2


@torch.no_grad()
def test_quant_fuses_in_both_paths(device, caplog):
    models = optimize(live(device=device), quant="int8"), quantize_(live(device=device), "int8")
    inputs = padded([12, 12], device)
    ours, theirs = (each.logits for each in both(models, "__call__", **inputs))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()  # a code may round the other way
    first = models[0].generate(**inputs, max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits[0]
    assert (first - theirs[:, -1]).norm() < 0.05 * first.norm()
    paths = models[0]._torchweld_optimized
    for report in (paths._forward.layers.report(), paths._runner.report):
        assert (report.counts["norm_quant"], report.counts["act_quant"]) == (6, 3)
    assert not slow_paths(caplog)


@torch.no_grad()
def test_an_encoder_compiles_as_a_whole(caplog):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=260, **sizes)).eval()
    models, before = (optimize(copy.deepcopy(model)), model), graphs_compiled()
    torch.testing.assert_close(*map(dict, both(models, "__call__", **padded([9, 4]))), **CLOSE)
    assert graphs_compiled() > before
    with compiling_nothing():
        torch.testing.assert_close(*map(dict, both(models, "__call__", **padded([13, 4, 6]))), **CLOSE)
    assert not slow_paths(caplog)


def test_a_model_that_the_engine_cannot_run_still_generates(caplog):
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=260, hidden_size=16, num_hidden_layers=1))
    models = optimize(copy.deepcopy(model.eval())), model
    for _ in range(2):
        assert torch.equal(*both(models, "generate", torch.tensor([[5, 6]]), max_new_tokens=4))
    assert len(slow_paths(caplog)) == 1


def test_adapters_switch_and_prompts_are_learned(caplog):
    import peft

    plain, inputs = with_adapters(live()), padded([9, 4])
    models = optimize(copy.deepcopy(plain)), plain
    assert torch.equal(*both(models, "generate", **inputs, max_new_tokens=8))
    both(models, "set_adapter", "two")
    with compiling_nothing():
        assert torch.equal(*both(models, "generate", **inputs, max_new_tokens=8))
    assert not slow_paths(caplog)
    assert torch.equal(*both(models, "generate", **inputs, max_new_tokens=8, adapter_names=["one", "__base__"]))
    assert "has a forward hook" in slow_paths(caplog)[-1]

    plain = peft.get_peft_model(live(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).eval()
    assert torch.equal(*both((optimize(copy.deepcopy(plain)), plain), "generate", **inputs, max_new_tokens=4))
    assert "PROMPT_TUNING" in slow_paths(caplog)[-1]


@pytest.mark.usefixtures("uncompiled")
@torch.no_grad()
def test_restore_leaves_no_trace():
    model, inputs = live(), padded([9, 4])
    logits, config = model(**inputs).logits, copy.deepcopy(vars(model.config))
    attributes, signature = [dict(vars(each)) for each in model.modules()], inspect.signature(model.forward)
    assert optimize(optimize(model)) is model
    assert inspect.signature(model.forward) == signature
    model(**inputs), model.generate(**inputs, max_new_tokens=2)
    assert restore(restore(model)) is model
    assert [vars(each) for each in model.modules()] == attributes
    assert not any(each._forward_pre_hooks or each._forward_hooks for each in model.modules())
    assert vars(model.config) == config
    assert torch.equal(model(**inputs).logits, logits)


@pytest.mark.usefixtures("uncompiled")
def test_it_outlasts_accelerates_mixed_precision(caplog):
    utils = pytest.importorskip("accelerate.utils")
    (model, plain), inputs = pair(), padded([9, 4])
    model._original_forward = model.forward  # as `prepare` does, which would set state for the whole process
    model.forward = utils.convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    utils.extract_model_from_parallel(model, keep_fp32_wrapper=False)
    assert torch.equal(*both((model, plain), "generate", **inputs, max_new_tokens=4))
    assert not slow_paths(caplog)
    optimize(model)(**inputs)
    assert "needs gradients" in slow_paths(caplog)[0]


@pytest.mark.usefixtures("uncompiled")
def test_copies_run_on_their_own_weights():
    (model, plain), inputs = pair(), padded([9, 4])
    model.generate(**inputs, max_new_tokens=2)
    torch.save(model, file := io.BytesIO())
    assert b"torchweld." not in file.getvalue()
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (*copies, plain):
        each.lm_head.weight.data.neg_()
    for each in copies:
        assert torch.equal(*both((each, plain), "generate", **inputs, max_new_tokens=4))
    assert [each._torchweld_optimized is None for each in copies] == [False, True]
    assert optimize(copies[1]).generate.__func__ is not type(plain).generate
    assert vars(restore(copies[1])).keys() == vars(plain).keys()


@torch.no_grad()
def test_the_users_own_compile_sees_through_it():
    (model, plain), inputs = pair(), padded([9, 9])
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**inputs).logits, plain(**inputs).logits, **CLOSE)


def test_bad_arguments_change_nothing():
    with pytest.raises(TypeError, match="optimize takes a transformers model or a PEFT model, but got a Linear"):
        optimize(torch.nn.Linear(2, 2))
    names = vars(model := live()).keys() - set()
    with pytest.raises(ValueError, match="quant='fp7' is not supported"):
        optimize(model, quant="fp7")
    assert vars(model).keys() == names
    model.forward = lambda **_: None
    with pytest.raises(ValueError, match="has had its forward replaced"):
        optimize(model, quant="fp8")
    assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear
