import collections

import pytest
import torch
from support.graphs import OPS
from support.models import byte_tokenizer, save, tiny_decoder
from support.processes import launched_kernels
from torch._dynamo.testing import CompileCounterWithBackend

import torchweld
from torchweld import LLM, SamplingParams
from torchweld._backend import entry
from torchweld._models.sampling import sample
from torchweld._models.text import Codec
from torchweld.passes import FusionPass
from torchweld.testing import TestBackend

GREEDY = SamplingParams(temperature=0, max_tokens=10)
PROMPTS = [[5], [7, 200, 31], list(range(10, 26)), list(range(1, 251)), [9, 9]]


def token_ids(llm, prompts=PROMPTS, params=GREEDY):
    return [result.outputs[0].token_ids for result in llm.generate(prompts, params)]


def from_transformers(folder, device, quant=None):
    model = torchweld.load(folder, quant, device=device)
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
        ("gptj", {"rotary_dim": 8}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
    ids=["llama", "qwen3", "sliding", "mixed layers", "layers return tuples", "reads values on the host"],
)
@pytest.mark.filterwarnings("ignore:this model reads GPU values")
def test_greedy_output_equals_transformers(kind, config, device, tmp_path):
    save(tmp_path, tiny_decoder(kind, **config))
    expected = from_transformers(tmp_path, device)
    assert len({token for tokens in expected for token in tokens}) > 10
    assert token_ids(LLM(tmp_path, device=device)) == expected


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
    assert counter.frame_count == 2
    assert llm.report == report
    norms = ("input_layernorm", "post_attention_layernorm")
    fused_norms = [remark for remark in report.fused if remark.fusion == "norm_quant"]
    assert [remark.module for remark in fused_norms] == [f"model.layers.{i}.{n}" for i in range(3) for n in norms]
    assert all(remark.reason.startswith("add + RMSNorm") for remark in fused_norms)


def test_a_test_backend_sees_the_layer(llama_folder, device):
    backend = TestBackend(FusionPass())
    llm = LLM(llama_folder, "fp8", device=device, backend=backend)
    backend.check_before_ops([OPS.quantize], fully_replaced=False)
    backend.check_after_ops([OPS.add_rms_norm_quant])
    assert llm.report.counts == {"norm_quant": 6, "act_quant": 3}
    assert [len(tokens) for tokens in token_ids(llm)] == [10] * len(PROMPTS)


@pytest.mark.gpu
def test_decode_replays_the_fused_kernels_and_a_cached_start_still_reports(llama_folder):
    replayed, launched = (LLM(llama_folder, "fp8", "bfloat16", cuda_graphs=graphs) for graphs in (True, False))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert token_ids(replayed) == token_ids(launched)
    assert replayed.report == launched.report
    assert replayed.report.counts == {"norm_quant": 6, "act_quant": 3}
    kernels = collections.Counter(launched_kernels(lambda: token_ids(replayed, [[1, 2, 3]])))
    assert [kernels[f"torchweld_{name}"] for name in ("add_rms_norm_quant", "act_quant", "quantize")] == [60, 30, 30]
    with torch.profiler.profile() as profile:
        token_ids(replayed, [[1, 2, 3]])
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 9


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
    assert llm.generate(from_text.prompt_token_ids, GREEDY) == [from_text]
    assert llm.generate(torch.tensor([from_text.prompt_token_ids]), GREEDY) == [from_text]
    assert from_text.outputs[0].text == tokenizer.decode(from_text.outputs[0].token_ids, skip_special_tokens=True)
    assert llm.generate([]) == []


def test_generation_ends_at_the_length_limit(llm):
    assert [len(tokens) for tokens in token_ids(llm, [[1] * 17, [1] * 19])] == [3, 1]


def test_generation_ends_at_an_end_token_and_needs_no_tokenizer(llm, llama_folder, tmp_path):
    (tokens,) = token_ids(llm, [[7, 200, 31]])
    model = torchweld.load(llama_folder, device="cpu")
    model.generation_config.eos_token_id = [tokens[4], 259]
    bare = LLM(save(tmp_path, model), device="cpu", backend=None)
    (result,) = bare.generate([7, 200, 31], GREEDY)
    assert (result.outputs[0].token_ids, result.outputs[0].text) == (
        tokens[: tokens.index(tokens[4]) + 1],
        "",
    )
    with pytest.raises(ValueError, match="has no tokenizer"):
        bare.generate("text")


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["fine", ""], "prompt 1: the prompt is empty"),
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
        ({"tensor_parallel_size": 2}, "must be 1"),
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


@pytest.mark.parametrize("field", [{"temperature": -1}, {"temperature": torch.nan}, {"top_p": 0}, {"max_tokens": 0}])
def test_bad_sampling_params(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        SamplingParams(**field)


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        (SamplingParams(), [0.15, 0.5, 0.05, 0.3]),
        (SamplingParams(top_p=0.7), [0, 0.5, 0, 0.3]),
        (SamplingParams(temperature=0.5), [0.15**2, 0.5**2, 0.05**2, 0.3**2]),
        (SamplingParams(temperature=1e-60), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(params, weights):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()
    shares = torch.tensor([sample(logits, params) for _ in range(4000)]).bincount(minlength=4) / 4000
    assert shares.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)


def test_nan_logits_are_an_error_and_not_a_token():
    with pytest.raises(FloatingPointError, match="logits are nan"):
        sample(torch.tensor([1.0, torch.nan, 2.0]), GREEDY)


def test_streamed_text_never_splits_a_character(llama_folder):
    codec = Codec(str(llama_folder))
    text = "naïve 日本語 🙂 end"
    pieces = list(codec.stream(codec.encode("🙂🙂é"), codec.encode(text)))
    assert "".join(pieces) == text
    assert "日" in pieces
