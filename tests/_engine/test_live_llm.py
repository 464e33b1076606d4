"""`LLM(model)` on a model that its owner keeps training and changing."""

import copy
import threading

import pytest
import torch
from support.engines import GREEDY, MIXED, token_ids
from support.live import compiling_nothing, greedy, live, with_adapters
from support.models import byte_tokenizer
from transformers import AutoModelForCausalLM
from transformers.debug_utils import DebugUnderflowOverflow

from torchweld import LLM, SamplingParams, load, quantize_

PROMPTS = [list(range(1, 70)), [7, 200, 31]]


def step(model, learning_rate=0.05):
    tokens = torch.tensor([PROMPTS[0]], device=model.device)
    model.train()(tokens, labels=tokens).loss.backward()
    gradients = [each.grad.clone() for each in model.parameters()]
    torch.optim.SGD(model.parameters(), learning_rate, fused=True).step()
    model.eval().zero_grad()
    return gradients


def test_it_shares_the_weights_and_leaves_the_model_as_it_was(device):
    model, untouched = live(device=device), live(device=device)
    attributes = [dict(vars(each)) for each in model.modules()]
    llm = LLM(model, max_model_len=256)
    assert token_ids(llm, PROMPTS) == greedy(untouched, PROMPTS)
    assert {each.data_ptr() for each in llm._engine.executor.model.parameters()} == {
        each.data_ptr() for each in model.parameters()
    }
    assert [vars(each) for each in model.modules()] == attributes
    assert not any(each._forward_pre_hooks or each._forward_hooks for each in model.modules())
    assert vars(model.config) == vars(untouched.config)

    for _ in range(2):
        before = token_ids(llm, PROMPTS)
        for ours, theirs in zip(step(model), step(untouched), strict=True):
            torch.testing.assert_close(ours, theirs)
        with compiling_nothing():
            assert token_ids(llm, PROMPTS) == greedy(untouched, PROMPTS) != before


CHANGES = {
    "in place": lambda model: model.model.layers[0].self_attn.v_proj.weight.neg_(),
    "through data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data.neg_(),
    "new data": lambda model: setattr(w := model.model.layers[0].self_attn.v_proj.weight, "data", -w.data),
    "new parameters": lambda model: model.load_state_dict(
        {name: each.flip(0) for name, each in model.state_dict().items()}, assign=True
    ),
    "a buffer": lambda model: setattr(rope := model.model.rotary_emb, "inv_freq", rope.inv_freq * 3),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "a layer": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the config": lambda model: setattr(model.config, "sliding_window", 8),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_prefix_outlives_a_change(change, device):
    llm = LLM(model := live("mistral", device), max_model_len=256, backend=None)
    before = token_ids(llm, PROMPTS)
    assert token_ids(llm, PROMPTS) == before
    assert llm.stats.cached_tokens == 64
    with torch.no_grad():
        CHANGES[change](model)
    assert token_ids(llm, PROMPTS) == greedy(model, PROMPTS) != before
    assert llm.stats.cached_tokens == 64


def test_a_model_that_is_quantized_later_runs_quantized(llama_folder):
    llm = LLM(model := AutoModelForCausalLM.from_pretrained(llama_folder), backend=None)
    quantize_(model, "fp8")
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0)
    loaded = LLM(llama_folder, quant="fp8", device="cpu", backend=None)
    ours, expected = (each.generate("Hello", params, use_tqdm=False)[0].outputs[0] for each in (llm, loaded))
    assert ours.token_ids == expected.token_ids
    assert ours.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)


def test_a_stream_goes_on_with_the_new_weights():
    llm = LLM(model := live("gemma2", **MIXED), backend=None)
    model.set_attn_implementation("eager")
    stream = llm.stream(PROMPTS[:1], GREEDY)
    first = next(stream).outputs[0].token_ids
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight.neg_()
    *_, last = stream
    assert last.outputs[0].token_ids == first + greedy(model, [PROMPTS[0] + first], 9)[0]


def test_layers_cannot_change_under_a_stream():
    llm = LLM(model := live(), backend=None)
    started, waiting = llm.stream(PROMPTS, GREEDY), llm.stream(PROMPTS, GREEDY)
    next(started)
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    with pytest.raises(RuntimeError, match="cannot change while a call or a stream is under way"):
        list(started)
    with pytest.raises(RuntimeError, match="have changed since this call was made"):
        next(waiting)
    assert token_ids(llm, PROMPTS) == greedy(model, PROMPTS)


def test_threads_share_it():
    llm, results = LLM(model := live(), backend=None), {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: token_ids(llm, [PROMPTS[0][n:]])})) for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: greedy(model, [PROMPTS[0][n:]]) for n in range(4)}


def test_unit_scales_stay_off_the_owners_model(device):
    LLM(model := live(device=device), kv_cache_dtype="fp8", backend=None, max_model_len=64)
    assert not any("kv_rounding" in name for name in model.state_dict())


def test_the_tokenizer_is_given_or_found(llama_folder):
    with pytest.raises(ValueError, match="has no tokenizer"):
        LLM(live(), backend=None).generate("Hi")
    given = LLM(model=live(), tokenizer=(tokenizer := byte_tokenizer()), backend=None, dtype="float32", device="cpu")
    assert given.get_tokenizer() is tokenizer
    found = LLM(load(llama_folder, device="cpu"), backend=None)
    assert given.generate("Hi", GREEDY, use_tqdm=False) == found.generate("Hi", GREEDY, use_tqdm=False)


@pytest.mark.parametrize(
    "arguments", [{"quant": "fp8"}, {"dtype": "bfloat16"}, {"tensor_parallel_size": 2}, {"revision": "main"}], ids=str
)
def test_arguments_for_loading_are_refused(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))}= is for a model that LLM loads"):
        LLM(live(), **arguments)


def test_what_a_twin_would_leave_out_is_refused():
    with pytest.raises(TypeError, match="takes a transformers model or a PEFT model, but got a Linear"):
        LLM(torch.nn.Linear(2, 2))
    llm = LLM(model := live(), backend=None)
    with model.model.layers[1].register_forward_hook(lambda *_: None):  # noqa: SIM117
        with pytest.raises(ValueError, match=r"model\.layers\.1 has a forward hook"):
            token_ids(llm, PROMPTS)
    model.enable_input_require_grads()
    model(torch.tensor(PROMPTS[:1]), output_hidden_states=True)  # each leaves hooks of transformers' own
    assert token_ids(llm, PROMPTS) == greedy(model, PROMPTS)
    model.model.norm.forward = lambda x: x
    with pytest.raises(ValueError, match=r"model\.norm has had its forward replaced"):
        token_ids(llm, PROMPTS)
    del model.model.norm.forward
    model.model.norm = type("Own", (torch.nn.Module,), {"forward": lambda self, x: x})()
    with pytest.raises(ValueError, match=r"LLM cannot run this .* model\.norm has a forward from outside"):
        token_ids(llm, PROMPTS)
    with pytest.raises(ValueError, match="its tensors are on meta"):
        LLM(live().to("meta"))


def test_a_hook_of_transformers_that_does_something_is_refused():
    DebugUnderflowOverflow(model := live())
    with pytest.raises(ValueError, match="has a forward hook"):
        LLM(model, backend=None)


def test_experts_that_are_set_up_for_training_compile():
    model = live("mixtral", num_hidden_layers=1, num_local_experts=4, output_router_logits=True)
    ours = token_ids(LLM(model, max_model_len=256), PROMPTS)
    assert model.config.output_router_logits
    model.config.output_router_logits = False
    assert ours == greedy(model, PROMPTS)


def test_switching_adapters_compiles_nothing(device):
    llm = LLM(model := with_adapters(live(device=device), use_rslora=True), max_model_len=256)
    answers = [token_ids(llm, PROMPTS)]
    assert answers[0] == greedy(model, PROMPTS)
    with compiling_nothing():
        model.set_adapter("two")
        answers.append(token_ids(llm, PROMPTS))
        assert answers[1] == greedy(model, PROMPTS) != answers[0]

        model.set_adapter("one")
        model.delete_adapter("two")
        with_adapters(model, ["two"]).set_adapter("two")  # another of the same name
        assert token_ids(llm, PROMPTS) == greedy(model, PROMPTS) not in answers
    with model.disable_adapter():
        assert token_ids(llm, PROMPTS) == greedy(live(device=device), PROMPTS)
    expected = greedy(model, PROMPTS)
    with compiling_nothing():
        model.merge_adapter()
        assert token_ids(llm, PROMPTS) == expected


def test_other_adapters_run_or_are_refused():
    import peft

    llm = LLM(model := with_adapters(live(), use_dora=True), backend=None)
    for name in ("one", "two"):
        model.set_adapter(name)
        assert token_ids(llm, PROMPTS) == greedy(model, PROMPTS)
    prompted = peft.get_peft_model(live(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="is of type PROMPT_TUNING, not LoRA"):
        LLM(prompted)


def test_a_copy_of_the_model_is_not_tied_to_the_llm():
    llm = LLM(model := live(), backend=None)
    before = token_ids(llm, PROMPTS)
    step(copy.deepcopy(model))
    assert token_ids(llm, PROMPTS) == before
