"""`LLM` on each kind of model, its arguments, and what it does with prompts."""

import dataclasses
import gc
import weakref

import pytest
import torch
from support.checkpoints import LAYOUTS, write
from support.engines import GREEDY, PROMPTS, cache_tensors, held_pages, token_ids
from support.models import byte_tokenizer, save, tiny_decoder
from support.processes import run_python
from torch._dynamo.testing import CompileCounterWithBackend

import torchweld
from torchweld import LLM, SamplingParams
from torchweld._compiler.backend import entry
from torchweld._engine import runner


def from_transformers(folder, device, quant=None):
    model = torchweld.load(folder, quant, device=device)
    model.set_attn_implementation("eager")
    prompts = [torch.tensor([prompt], device=device) for prompt in PROMPTS]
    return [model.generate(p, max_new_tokens=10, do_sample=False)[0, p.shape[1] :].tolist() for p in prompts]


@pytest.mark.sweep(kind=["gemma3_text", "gptj", "llama4_text"])  # test_random_workloads.py has plainer ones
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 8}),
        (
            "gemma3_text",
            {
                "sliding_window": 8,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "num_hidden_layers": 4,
            },
        ),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9}),
        ("gptj", {"rotary_dim": 8}),
        ("gpt2", {}),
        ("llama4_text", {"moe_layers": [], "floor_scale": 4, "attn_scale": 1.0, "no_rope_layers": [1, 0, 1]}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
    ids=[
        "llama",
        "qwen3",
        "sliding",
        "mixed layers",
        "soft cap",
        "layers return tuples",
        "gpt2",
        "counts slots",
        "reads values on the host",
    ],
)
@pytest.mark.filterwarnings("ignore:this model reads GPU values")
def test_greedy_output_is_the_same_alone_in_a_batch_and_from_transformers(kind, config, device, tmp_path):
    save(tmp_path, tiny_decoder(kind, **config))
    expected = from_transformers(tmp_path, device)
    assert len({token for tokens in expected for token in tokens}) > 10
    llm = LLM(tmp_path, device=device)
    assert token_ids(llm) == expected
    assert [token_ids(llm, [prompt])[0] for prompt in PROMPTS] == expected


@pytest.mark.sweep(disable=[[]])
@pytest.mark.parametrize("disable", [[], ["attention"]], ids=["packed", "own attention"])
def test_no_mix_of_lengths_recompiles(disable, device, tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    save(tmp_path, tiny_decoder("gemma3_text", sliding_window=300, layer_types=kinds, num_hidden_layers=2))
    llm = LLM(tmp_path, "int8", "bfloat16", device, disable=disable, max_num_batched_tokens=600)
    params = dataclasses.replace(GREEDY, max_tokens=3)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([1], [2, 16], [17], [64, 4, 11], [500, 3], [1020], [3] * 16, [5] * 70):
            assert list(map(len, token_ids(llm, [[7] * length for length in lengths], params))) == [3] * len(lengths)
        (scored,) = llm.generate([7] * 40, dataclasses.replace(params, prompt_logprobs=0))
    assert len(scored.prompt_logprobs) == 40


@pytest.mark.parametrize(
    "config",
    [
        {"kind": "mistral", "sliding_window": 8},
        {"max_position_embeddings": 260, "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}},
    ],
    ids=["sliding", "short context"],
)
def test_steps_that_are_padded_for_cuda_graphs_give_the_same_tokens(config, device, tmp_path):
    save(tmp_path, tiny_decoder(**config))
    expected = from_transformers(tmp_path, device)
    llm = LLM(tmp_path, device=device, backend="torchweld" if device == "cuda" else None)
    llm._engine.executor._steps._pads = True
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [token_ids(llm, [prompt])[0] for prompt in PROMPTS] == expected
        assert [token_ids(llm) for _ in range(3)] == [expected] * 3


@pytest.fixture
def batch_sizes(monkeypatch):
    """Of each step, in sequences."""
    sizes, launch = [], runner.Runner.launch
    monkeypatch.setattr(
        runner.Runner, "launch", lambda self, step: sizes.append(len(step.chunks)) or launch(self, step)
    )
    return sizes


def test_max_num_seqs_limits_the_batch_and_changes_no_token(llama_folder, batch_sizes):
    together = token_ids(LLM(llama_folder, device="cpu", backend=None))
    assert token_ids(LLM(llama_folder, device="cpu", backend=None, max_num_seqs=4)) == together
    assert (batch_sizes[:10], max(batch_sizes[10:])) == ([6] * 10, 4)


def test_what_would_mix_the_rows_of_a_batch_runs_alone(tmp_path, batch_sizes):
    write(tmp_path / "per_tensor", tiny_decoder(num_hidden_layers=1), LAYOUTS["ct_dynamic_tensor"])
    token_ids(LLM(tmp_path / "per_tensor", device="cpu", backend=None), PROMPTS[:2])
    assert batch_sizes == [1] * 20
    with pytest.raises(ValueError, match="one scale covers all the tokens"):
        LLM(tmp_path / "per_tensor", device="cpu", backend=None, enable_prefix_caching=True)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    save(tmp_path, tiny_decoder("phi3", rope_parameters=rope, original_max_position_embeddings=64))
    llm = LLM(tmp_path, device="cpu", backend=None)
    assert token_ids(llm) == from_transformers(tmp_path, "cpu")
    assert batch_sizes[20:] == [3] * 10 + [1] * 10 + [2] * 10
    model, tokens = torchweld.load(tmp_path, device="cpu"), torch.arange(1, 61)[None]
    for _ in range(10):  # past the 64th position, where the frequencies change
        tokens = torch.cat([tokens, model(tokens, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    assert token_ids(llm, [list(range(1, 61)), [5]])[0] == tokens[0, 60:].tolist()


def test_deleting_an_llm_frees_its_weights_and_its_cache(tmp_path):
    llm = LLM(write(tmp_path, tiny_decoder(), LAYOUTS["ct_static_kv"]), device="cpu")
    token_ids(llm)
    held = llm._engine.executor.model
    tensors = list(map(weakref.ref, [*held.state_dict(keep_vars=True).values(), *cache_tensors(llm)]))
    del llm, held
    gc.collect()
    assert [tensor() for tensor in tensors] == [None] * len(tensors)


def test_inference_mode_may_come_and_go(llama_folder):
    llm = LLM(llama_folder, device="cpu", backend=None)
    with torch.inference_mode():
        inside = token_ids(llm)
    assert token_ids(llm) == inside


def test_fusing_changes_no_token(llama_folder):
    fused, unfused, eager = (
        LLM(llama_folder, "fp8", device="cpu", **settings)
        for settings in ({}, {"disable": ["norm_quant"]}, {"backend": None})
    )
    assert token_ids(fused) == token_ids(unfused) == token_ids(eager)
    assert [llm.report.counts["norm_quant"] for llm in (fused, unfused, eager)] == [6, 0, 0]


def test_a_layer_is_traced_twice_and_every_norm_takes_its_add(llama_folder):
    counter = CompileCounterWithBackend(entry.uncompiled)
    llm = LLM(llama_folder, "fp8", device="cpu", backend=counter)
    report = llm.report
    token_ids(llm)
    assert counter.frame_count == 2  # for one token, and for several
    assert llm.report == report
    norms = ("input_layernorm", "post_attention_layernorm")
    fused_norms = [remark for remark in report.fused if remark.fusion == "norm_quant"]
    assert [remark.module for remark in fused_norms] == [f"model.layers.{i}.{n}" for i in range(3) for n in norms]
    assert all(remark.reason.startswith("add + RMSNorm") for remark in fused_norms)


@pytest.mark.gpu
def test_a_cache_that_cannot_fit_is_an_error(llama_folder):
    with pytest.raises(ValueError, match="leaves room for a cache of only"):
        LLM(llama_folder, backend=None, gpu_memory_utilization=1e-9)


@pytest.fixture(scope="module")
def llm(llama_folder):
    return LLM(llama_folder, device="cpu", backend=None, max_model_len=20)


def test_text_and_token_prompts_agree(llm):
    tokenizer = byte_tokenizer()
    (from_text,) = llm.generate("héllo", GREEDY)
    assert from_text.prompt_token_ids == tokenizer.encode("héllo")
    assert from_text.prompt == "héllo"
    for tokens in (from_text.prompt_token_ids, torch.tensor([from_text.prompt_token_ids])):
        assert llm.generate(tokens, GREEDY) == [dataclasses.replace(from_text, prompt=None)]
    assert from_text.outputs[0].text == tokenizer.decode(from_text.outputs[0].token_ids, skip_special_tokens=True)
    assert llm.generate([]) == []


def test_generation_ends_at_the_length_limit(llm):
    answers = [result.outputs[0] for result in llm.generate([[1] * 17, [1] * 19, [1]], GREEDY)]
    assert [(len(answer.token_ids), answer.finish_reason) for answer in answers] == [(n, "length") for n in (3, 1, 10)]


def test_each_prompt_has_its_own_params_and_a_seed_holds_in_any_batch(llm):
    seeded = SamplingParams(seed=1, max_tokens=8)
    params = [GREEDY, seeded, SamplingParams(seed=2, max_tokens=8), SamplingParams(max_tokens=3, top_k=1)]
    greedy, one, two, top = token_ids(llm, [[7, 200]] * 4, params)
    assert (greedy, top) == (*token_ids(llm, [[7, 200]]), greedy[:3])
    assert [one] == token_ids(llm, [[7, 200]], seeded) != [two]
    with pytest.raises(ValueError, match="1 prompts, but 4 sampling_params"):
        llm.generate("x", params)


def test_chat_applies_the_template(llm):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Bye")]
    expected = llm.generate(["<user>Hi<bot>", "<user>Bye<bot>"], GREEDY)
    assert llm.chat(chats, GREEDY) == expected
    assert llm.chat(chats[0], GREEDY) == expected[:1]
    with pytest.raises(ValueError, match="prompt 0: a chat is a list of"):
        llm.chat("Hi")


def test_the_progress_bar_fills_and_can_be_turned_off(llm, capsys):
    (tokens,) = token_ids(llm, [[7]])
    llm.generate([[7], [8]], dataclasses.replace(GREEDY, stop_token_ids=tokens[:1]))
    assert "2/2" in capsys.readouterr().err
    llm.generate([7], GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")


def test_generation_ends_at_an_end_token_and_needs_no_tokenizer(llm, llama_folder, tmp_path):
    (tokens,) = token_ids(llm, [[7, 200, 31]])
    model = torchweld.load(llama_folder, device="cpu")
    model.generation_config.eos_token_id = [tokens[4], 259]
    bare = LLM(save(tmp_path, model), device="cpu", backend=None)
    (result,) = bare.generate([7, 200, 31], GREEDY)
    assert dataclasses.astuple(result.outputs[0])[:3] == (tokens[: tokens.index(tokens[4]) + 1], "", "stop")
    assert token_ids(bare, [[7, 200, 31]], dataclasses.replace(GREEDY, ignore_eos=True)) == [tokens]
    for call in (lambda: bare.generate("text"), lambda: bare.generate([7], SamplingParams(stop="x"))):
        with pytest.raises(ValueError, match="has no tokenizer"):
            call()


def test_nan_logits_are_an_error_and_not_a_token(tmp_path, device):
    model = tiny_decoder(num_hidden_layers=1).requires_grad_(False)
    model.model.embed_tokens.weight[9] = torch.nan
    llm = LLM(save(tmp_path, model), device=device, backend=None)
    before = token_ids(llm, [[1, 2], [3]])
    with pytest.raises(FloatingPointError, match=r"prompt 1: .*logits are not finite"):
        llm.generate([[1, 2], [9]])
    assert held_pages(llm) == 0
    assert token_ids(llm, [[1, 2], [3]]) == before


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["fine", ""], "prompt 1: the prompt is empty; it needs 1 to 19 tokens"),
        ([[1] * 20], "20 tokens, but the limit is 20"),
        ([[1, 260]], "token id 260 is outside"),
        ([[1, -1]], "token id -1 is outside"),
        ([[1.5]], "a string or a list of token ids"),
        ([None], "a string or a list of token ids"),
    ],
)
def test_bad_prompts(prompts, message, llm):
    with pytest.raises((ValueError, TypeError), match=message):
        llm.generate(prompts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_parallel_size": 0}, "whole number of 1 or more"),
        ({"gpu_memory_utilization": 1.5}, "at most 1"),
        ({"max_model_len": 0}, "2 or more"),
        ({"max_model_len": 5000}, "more than the model's 1024 positions"),
        ({"max_num_seqs": 0}, "max_num_seqs must be a whole number of 1 or more"),
        ({"max_num_batched_tokens": 1.5}, "max_num_batched_tokens must be a whole number"),
        ({"kv_cache_memory_bytes": 100}, "kv_cache_memory_bytes=100 leaves room for a cache of only 0 tokens"),
        ({"kv_cache_dtype": "int8"}, "must be 'auto' or 'fp8'"),
        ({"kv_cache_dtype": "fp8", "disable": ["attention"]}, "needs torchweld's FP8 attention"),
        ({"enable_prefix_caching": "yes"}, "must be True, False or None"),
        ({"seed": -1}, "seed must be a whole number of 0 or more"),
        ({"disable": ["nothing"]}, "unknown fusion"),
        ({"disable": ["norm_quant"], "backend": "eager"}, "needs backend='torchweld'"),
    ],
)
def test_bad_arguments(arguments, message, llama_folder):
    with pytest.raises(ValueError, match=message):
        LLM(llama_folder, device="cpu", **arguments)


def test_an_llm_that_outlives_its_module_exits_quietly(llama_folder):
    program = f"""
import os, sys
from torchweld._engine import llm
sys.kept, llm.kept = llm, llm.LLM({str(llama_folder)!r}, device="cpu", backend=None)
os.dup2(1, 2)
"""
    assert run_python("-c", program) == ""
