import collections
import dataclasses
import gc
import weakref
from typing import NamedTuple

import pytest
import torch
from support.checkpoints import LAYOUTS, write
from support.graphs import in_layers
from support.models import byte_tokenizer, save, tiny_decoder
from support.processes import launched_kernels
from torch._dynamo.testing import CompileCounterWithBackend

import torchweld
from torchweld import LLM, SamplingParams
from torchweld._compiler.backend import entry
from torchweld._engine import cuda_graph, engine, limits, runner

GREEDY = SamplingParams(temperature=0, max_tokens=10)
PROMPTS = [[5], [7, 200, 31], list(range(10, 26)), list(range(1, 251)), [9, 9], list(range(60, 49, -1))]


def token_ids(llm, prompts=PROMPTS, params=GREEDY):
    return [result.outputs[0].token_ids for result in llm.generate(prompts, params)]


def from_transformers(folder, device, quant=None):
    model = torchweld.load(folder, quant, device=device)
    model.set_attn_implementation("eager")
    prompts = [torch.tensor([prompt], device=device) for prompt in PROMPTS]
    return [model.generate(p, max_new_tokens=10, do_sample=False)[0, p.shape[1] :].tolist() for p in prompts]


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


def test_no_length_or_batch_size_recompiles(device, tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    save(tmp_path, tiny_decoder("gemma3_text", sliding_window=300, layer_types=kinds, num_hidden_layers=2))
    llm = LLM(tmp_path, "int8", "bfloat16", device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([1], [2, 16], [64, 4, 11], [500, 3], [1020], [3] * 16, [5] * 70):
            answers = token_ids(llm, [[7] * length for length in lengths], dataclasses.replace(GREEDY, max_tokens=3))
            assert list(map(len, answers)) == [3] * len(lengths)


class Rerun(NamedTuple):
    """Stands in for a CUDA graph."""

    replay: object


@pytest.mark.parametrize(
    "config",
    [
        {"kind": "mistral", "sliding_window": 8},
        {"max_position_embeddings": 260, "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}},
    ],
    ids=["sliding", "short context"],
)
def test_rounded_and_replayed_prompts_give_the_same_tokens(config, device, tmp_path, monkeypatch):
    save(tmp_path, tiny_decoder(**config))
    expected, recorded, record = from_transformers(tmp_path, device), [], cuda_graph.record

    def noting(step, *arguments, **keywords):
        recorded.extend(keywords)
        return record(step, *arguments, **keywords) if device == "cuda" else Rerun(step)

    monkeypatch.setattr(cuda_graph, "record", noting)
    monkeypatch.setattr(engine, "_PADDING_DEVICES", (device,))
    llm = LLM(tmp_path, device=device)
    llm._engine._runner._wants_recording = True
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [token_ids(llm) for _ in range(4)] == [expected] * 4
    assert len(recorded) == 3  # of 16 tokens, of 256, and of 16 again in the larger one's memory


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, start = [], runner.Runner.start
    monkeypatch.setattr(runner.Runner, "start", lambda self, *args: sizes.append(len(args[0])) or start(self, *args))
    return sizes


def test_prompts_that_do_not_fit_together_run_in_turns(llama_folder, batch_sizes, monkeypatch):
    together = token_ids(LLM(llama_folder, device="cpu", backend=None))
    monkeypatch.setattr(limits, "_CPU_MEMORY", 1_050_000)
    assert token_ids(LLM(llama_folder, device="cpu", backend=None)) == together
    assert batch_sizes == [6, 3, 2, 1]


def test_what_would_mix_the_rows_of_a_batch_runs_alone(tmp_path, batch_sizes):
    write(tmp_path / "per_tensor", tiny_decoder(num_hidden_layers=1), LAYOUTS["ct_dynamic_tensor"])
    token_ids(LLM(tmp_path / "per_tensor", device="cpu", backend=None), PROMPTS[:2])
    assert batch_sizes == [1, 1]
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    save(tmp_path, tiny_decoder("phi3", rope_parameters=rope, original_max_position_embeddings=64))
    llm = LLM(tmp_path, device="cpu", backend=None)
    assert token_ids(llm) == from_transformers(tmp_path, "cpu")
    assert batch_sizes[2:] == [5, 1]
    model, tokens = torchweld.load(tmp_path, device="cpu"), torch.arange(1, 61)[None]
    for _ in range(10):  # past the 64th position, where the frequencies change
        tokens = torch.cat([tokens, model(tokens, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    assert token_ids(llm, [list(range(1, 61)), [5]])[0] == tokens[0, 60:].tolist()


def test_deleting_an_llm_frees_its_weights_and_its_cache(tmp_path):
    llm = LLM(write(tmp_path, tiny_decoder(), LAYOUTS["ct_static_kv"]), device="cpu")
    token_ids(llm)
    held = llm._engine._runner
    tensors = list(map(weakref.ref, [*held._model.state_dict(keep_vars=True).values(), *held._batch.cache.tensors()]))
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


def test_a_layer_is_traced_once_a_phase_and_every_norm_takes_its_add(llama_folder):
    counter = CompileCounterWithBackend(entry.uncompiled)
    llm = LLM(llama_folder, "fp8", device="cpu", backend=counter)
    report = llm.report
    token_ids(llm)
    assert counter.frame_count == 3  # prefill, and decode for one row and for several
    assert llm.report == report
    norms = ("input_layernorm", "post_attention_layernorm")
    fused_norms = [remark for remark in report.fused if remark.fusion == "norm_quant"]
    assert [remark.module for remark in fused_norms] == [f"model.layers.{i}.{n}" for i in range(3) for n in norms]
    assert all(remark.reason.startswith("add + RMSNorm") for remark in fused_norms)


@pytest.mark.gpu
def test_decode_replays_the_fused_kernels_and_a_cached_start_still_reports(llama_folder):
    replayed, launched = (LLM(llama_folder, "fp8", "bfloat16", cuda_graphs=graphs) for graphs in (True, False))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert token_ids(replayed) == token_ids(launched)
    assert replayed.report == launched.report
    assert replayed.report.counts == in_layers(3, "attention_quant", "rope_cache", "dependent_launch")
    token_ids(replayed, [[1, 2, 3]])  # records the graph for this shape
    kernels = collections.Counter(launched_kernels(lambda: token_ids(replayed, [[1, 2, 3]])))
    # Per-token scales need a kernel of their own after the activation, and at prefill after attention.
    counts = {"add_rms_norm_quant": 60, "matmul": 90, "matmul_act": 30, "attention_quant_merge": 27, "quantize": 33}
    assert {name: kernels[f"torchweld_{name}"] for name in counts} == counts
    with torch.profiler.profile() as profile:
        token_ids(replayed, [[1, 2, 3]])
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 1 + 9


@pytest.mark.gpu
def test_decode_does_not_wait_for_the_host_and_deleting_frees_the_gpu(tmp_path):
    write(tmp_path, tiny_decoder(), LAYOUTS["ct_static_kv"])

    def life_cycle():
        llm = LLM(tmp_path, dtype="bfloat16")
        token_ids(llm)
        waits = []
        for count in (2, 6):  # one capacity, so one recording
            token_ids(llm, PROMPTS[:3], SamplingParams(max_tokens=count, top_p=0.9))
            with torch.profiler.profile() as profile:
                token_ids(llm, PROMPTS[:3], SamplingParams(max_tokens=10 * count, top_p=0.9))
            calls = collections.Counter(event.name for event in profile.events())
            assert calls["cudaGraphLaunch"] == 3 + 10 * count - 1
            waits.append(calls["cudaStreamSynchronize"] + calls["cudaDeviceSynchronize"])
        assert waits[0] == waits[1]
        return torch.cuda.memory_allocated()

    life_cycle()  # cuBLAS keeps a workspace for each stream that it has seen
    gc.collect()
    before = torch.cuda.memory_allocated()
    assert life_cycle() > before
    assert torch.cuda.memory_allocated() == before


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
    assert "20/20" in capsys.readouterr().err
    llm.generate([7], GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")


def test_generation_ends_at_an_end_token_and_needs_no_tokenizer(llm, llama_folder, tmp_path):
    (tokens,) = token_ids(llm, [[7, 200, 31]])
    model = torchweld.load(llama_folder, device="cpu")
    model.generation_config.eos_token_id = [tokens[4], 259]
    bare = LLM(save(tmp_path, model), device="cpu", backend=None)
    (result,) = bare.generate([7, 200, 31], GREEDY)
    assert dataclasses.astuple(result.outputs[0]) == (tokens[: tokens.index(tokens[4]) + 1], "", "stop")
    assert token_ids(bare, [[7, 200, 31]], dataclasses.replace(GREEDY, ignore_eos=True)) == [tokens]
    for call in (lambda: bare.generate("text"), lambda: bare.generate([7], SamplingParams(stop="x"))):
        with pytest.raises(ValueError, match="has no tokenizer"):
            call()


def test_nan_logits_are_an_error_and_not_a_token(tmp_path, device):
    model = tiny_decoder(num_hidden_layers=1).requires_grad_(False)
    model.model.embed_tokens.weight[9] = torch.nan
    llm = LLM(save(tmp_path, model), device=device, backend=None)
    before = token_ids(llm, [[1, 2], [3]])
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        llm.generate([[1, 2], [9]])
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
        ({"disable": ["nothing"]}, "unknown fusion"),
        ({"disable": ["norm_quant"], "backend": "eager"}, "needs backend='torchweld'"),
    ],
)
def test_bad_arguments(arguments, message, llama_folder):
    with pytest.raises(ValueError, match=message):
        LLM(llama_folder, device="cpu", **arguments)


def test_a_model_with_other_state_is_refused(tmp_path):
    save(tmp_path, tiny_decoder("mamba", num_hidden_layers=1))
    with pytest.raises(ValueError, match="LLM cannot run MambaForCausalLM"):
        LLM(tmp_path, device="cpu", max_model_len=64)
