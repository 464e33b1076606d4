"""With `batch_invariant=True`, a request's tokens and log-probabilities are the same bits whatever else runs."""

import contextlib
import copy
import dataclasses
import random
from unittest import mock

import pytest
import torch
from support.calls import call
from support.engines import MIXED, around, check_against_transformers, original, random_tokens
from support.interpreter import INTERPRETED, dots_like_tensor_cores, exact_arithmetic, on_this_gpu
from support.live import compiling_nothing, with_adapters
from support.matmul import make_matmul
from support.mixtures import mixture
from support.saving import decoder

import torchweld
from torchweld import LLM, SamplingParams
from torchweld._compiler.backend import entry
from torchweld._compiler.passes.batch_invariant import NAME
from torchweld._compiler.report import collecting
from torchweld._engine.sampler import Draw, Sampler
from torchweld._hf.compiled_ends import CompiledEnds
from torchweld._ir.gpus import Gpu
from torchweld._ir.specs import MatmulOp


def workload(count, longest):
    """Prompts of which half share their start, and every way to sample."""
    rng = random.Random(0)
    shared = random_tokens(rng, longest // 2)
    prompts = [shared * (index % 2) + random_tokens(rng, rng.randint(1, longest // 2)) for index in range(count)]
    ways = [
        {"temperature": 0, "logprobs": 3},
        {"top_p": 0.9, "logprobs": 0, "repetition_penalty": 1.2},
        {"top_k": 20, "logprobs": 2, "prompt_logprobs": 1},
        {"logprobs": 1, "n": 2},
    ]
    most = longest // 2
    return prompts, [
        SamplingParams(seed=index, max_tokens=rng.randint(most // 2, most), **ways[index % 4]) for index in range(count)
    ]


def scores(result):
    """Floats compare exactly, and entries in their order."""

    def listed(entries):
        return [[(token, each.logprob, each.rank) for token, each in (entry or {}).items()] for entry in entries or ()]

    return listed(result.prompt_logprobs), [(each.token_ids, listed(each.logprobs)) for each in result.outputs]


def alone(llm, prompts, params):
    return [
        scores(llm.reset_prefix_cache() and llm.generate([prompt], own, use_tqdm=False)[0])
        for prompt, own in zip(prompts, params, strict=True)
    ]


def mixed(llm, prompts, params, seed):
    order = random.Random(seed).sample(range(len(prompts)), len(prompts))
    results = llm.generate([prompts[each] for each in order], [params[each] for each in order], use_tqdm=False)
    return [scores(results[order.index(each)]) for each in range(len(prompts))]


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe"])
def test_requests_on_a_cpu_are_the_same_in_any_mix_and_right(kind):
    model = mixture() if kind == "qwen3_moe" else original(kind, **MIXED if kind == "gemma2" else {})
    model.set_attn_implementation("eager")
    prompts, params = workload(6, 40)
    llm = around(model, batch_invariant=True)
    expected = alone(llm, prompts, params)
    assert mixed(llm, prompts, params, 0) == expected
    assert llm.stats.cached_tokens
    assert mixed(around(model, batch_invariant=True, max_num_batched_tokens=7), prompts, params, 1) == expected
    (first,) = llm.generate(prompts[:1], params[0], use_tqdm=False)
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=params[0].logprobs)
    (scored,) = llm.generate([prompts[0] + first.outputs[0].token_ids], scoring, use_tqdm=False)
    assert scored.prompt_logprobs[len(prompts[0]) :] == first.outputs[0].logprobs
    plain = [dataclasses.replace(each, repetition_penalty=1.0) for each in params[:3]]
    check_against_transformers(model, llm.generate(prompts[:3], plain, use_tqdm=False), plain)
    assert mixed(around(model), prompts, params, 0) != expected  # so the test can tell


@mock.patch("torchweld._engine.scheduler._LOOKAHEAD_BLOCKS", 1)
def crowded(model, prompts, **options):
    """With too few pages for all the answers, and a scheduler that does not see it coming."""
    params = [SamplingParams(seed=index, max_tokens=60, logprobs=1) for index in range(len(prompts))]
    llm = around(model, pages=2 * len(prompts) + 3, max_model_len=80, batch_invariant=True, **options)
    expected = alone(llm, prompts, params)
    assert mixed(llm, prompts, params, 0) == expected
    assert llm.stats.preemptions


def test_preemption_changes_no_bit():
    crowded(original(num_hidden_layers=1), [[1, 2, 3], [4], [5, 6]])


def sized(kind):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8, "head_dim": 128}
    sizes |= {"vocab_size": 5003, "initializer_range": 0.03, "max_position_embeddings": 2048}
    if kind in ("qwen3_moe", "glm4_moe", "gpt_oss"):
        return mixture(kind, **sizes)
    return decoder(kind, intermediate_size=2048, **sizes).requires_grad_(False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "quant"),
    [
        *[("llama", quant) for quant in (None, "fp8", "int8", "int4")],
        ("qwen3", "fp8-block"),
        ("gemma2", "fp8"),
        ("qwen3_moe", "fp8-block"),
        ("glm4_moe", "fp8"),
        ("gpt_oss", "int4"),
    ],
)
def test_200_requests_are_the_same_alone_and_in_five_mixes(kind, quant):
    model = sized(kind).to("cuda", torch.bfloat16)
    model = torchweld.quantize_(model, quant) if quant else model
    options = {"backend": "torchweld", "batch_invariant": True, "kv_cache_memory_bytes": 1 << 30}
    prompts, params = workload(200, 600)
    params = [dataclasses.replace(each, max_tokens=each.max_tokens // 16) for each in params]
    llm = around(model, **options)
    with compiling_nothing():
        expected = alone(llm, prompts, params)
        for seed in range(2):  # the second finds its prompts in the prefix cache
            assert mixed(llm, prompts, params, seed) == expected
    for seed, others in enumerate(
        [{"max_num_batched_tokens": 77}, {"max_num_seqs": 5, "cuda_graphs": False}, {"enable_prefix_caching": False}]
    ):
        assert mixed(around(model, **options, **others), prompts, params, 2 + seed) == expected


@pytest.mark.gpu
def test_preemption_changes_no_bit_on_a_gpu():
    model = torchweld.quantize_(sized("llama").to("cuda", torch.bfloat16), "fp8")
    crowded(model, [[token] * token for token in range(1, 9)], backend="torchweld")


@pytest.mark.gpu
def test_a_live_model_with_an_adapter_keeps_its_own_numbers_on_a_gpu():
    pytest.importorskip("peft")
    model = with_adapters(original().to("cuda"), names=("one",)).requires_grad_(False)
    prompts, params = workload(20, 80)
    llm = LLM(model, batch_invariant=True, kv_cache_memory_bytes=1 << 26)
    assert mixed(llm, prompts, params, 0) == alone(llm, prompts, params)
    check_against_transformers(model, llm.generate(prompts[:1], params[:1], use_tqdm=False), params[:1])


@contextlib.contextmanager
def as_on_a_gpu(kernel_device):
    with contextlib.ExitStack() as stack:
        if kernel_device == "cpu":
            for each in on_this_gpu(INTERPRETED), exact_arithmetic(), dots_like_tensor_cores():
                stack.enter_context(each)
        yield


SMALL = {"backend": "torchweld", "batch_invariant": True, "max_model_len": 12, "max_num_batched_tokens": 4}


def smallest(kind="llama", **config):
    return original(kind, num_hidden_layers=1, vocab_size=256, intermediate_size=64, num_key_value_heads=1, **config)


def test_the_kernels_path_gives_transformers_numbers_in_any_mix(kernel_device):
    model = smallest(hidden_size=256, num_attention_heads=2).to(kernel_device)
    prompts, params = [[3, 1, 4, 1, 5], [9]], [SamplingParams(temperature=0, max_tokens=2, logprobs=2)] * 2
    with as_on_a_gpu(kernel_device):
        llm = around(model, pages=8, **SMALL)
        with compiling_nothing():
            results = llm.generate(prompts, params, use_tqdm=False)
            assert list(map(scores, results)) == alone(llm, prompts, params)
    check_against_transformers(model, results, params)


def test_logits_that_follow_the_batch_are_found_at_the_start(kernel_device):
    model = smallest().to(kernel_device)
    model.model.embed_tokens.register_forward_hook(lambda _, tokens, states: states + 1e-3 * (len(states) == 4))
    with as_on_a_gpu(kernel_device), pytest.raises(ValueError, match="logits in a step of 4 differ from those in its"):
        around(model, pages=8, **SMALL)


def test_a_call_that_no_kernel_takes_over_is_refused_by_its_place(kernel_device):
    class Mixing(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(-1)

    model = smallest().to(kernel_device)
    model.model.norm = Mixing()
    message = r"LlamaForCausalLM: in model\.norm at test_batch_invariant\.py:\d+, it calls aten\.cumsum"
    with as_on_a_gpu(kernel_device), pytest.raises(ValueError, match=message):
        around(model, pages=8, **SMALL)


def test_an_op_that_this_gpu_has_no_kernel_for_is_refused():
    op = MatmulOp(make_matmul(2, [64], 128), batch_invariant=True)
    with on_this_gpu(Gpu.nvidia(8, 0)), pytest.raises(ValueError, match="needs a kernel for this model's matmul op"):
        call(op)


def test_norms_of_any_rank_and_in_lists_are_compiled_for_every_count_at_once():
    model, graphs = smallest(), []
    model.model.more = torch.nn.ModuleList([norm := torch.nn.RMSNorm(8)])
    ends = CompiledEnds(model, model.model.layers, lambda module, _: graphs.append(module) or module)
    for states in torch.randn(1, 1, 3, 8), torch.randn(5, 1, 3, 8), torch.randn(1, 7, 3, 8):
        expected = norm(states)
        with ends.in_use():
            torch.testing.assert_close(norm(states), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x, w: x @ w, "aten.mm"),
        (lambda x, w: x[None].expand(2, -1, -1) @ torch.stack([w, w]), "aten.bmm"),
        (lambda x, w: w.index_add(0, torch.arange(70) % 32, x), "aten.index_put"),
        (lambda x, w: w.index_put([torch.arange(32)], x[:32]), None),
        (lambda x, w: x.topk(2).indices, "aten.topk"),
        (lambda x, w: torch.nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3), "attention"),
        (lambda x, w: torch.nn.functional.linear(x, w).square().mean(-1), None),
    ],
)
def test_the_pass_names_each_call_whose_order_it_cannot_fix(function, name):
    def backend(module, inputs):
        return entry.for_invariant_engine(module, inputs, (), is_cpu=True)

    x, w = torch.randn(70, 32), torch.randn(32, 32)
    with collecting() as report:
        torch.testing.assert_close(torch.compile(function, backend=backend)(x, w), function(x, w))
    reasons = [each.reason for each in report.missed if each.fusion == NAME]
    assert [name in reason for reason in reasons] == [True] * bool(name)


LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 64, "factor": 16.0, "rope_theta": 1e4}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": None, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}


@pytest.mark.parametrize(
    ("kind", "config", "options", "message"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}, {}, "Lfm2ForCausalLM: it has recurrent state"),
        ("deepseek_v3", {**LATENT, "num_key_value_heads": 4}, {}, "it has latent attention"),
        ("llama", {}, {"disable": ["attention"]}, "keeps its own attention: attention is disabled"),
        ("llama", {"rope_parameters": LONGROPE}, {}, "past 64 tokens; set max_model_len"),
        ("openai-gpt", {}, {}, "it takes the general path"),
    ],
)
def test_what_it_cannot_cover_is_refused_by_name(kind, config, options, message):
    with pytest.raises(ValueError, match=f"batch_invariant=True does not cover .*{message}"):
        around(original(kind, **copy.deepcopy(config)), batch_invariant=True, **options)


def test_one_scale_for_a_whole_batch_is_refused():
    model = torchweld.quantize_(original(), "fp8")
    projection = model.model.layers[0].mlp.down_proj
    projection._input_quant = dataclasses.replace(projection._input_quant, per_tensor=True)
    with pytest.raises(ValueError, match="one scale covers all the tokens"):
        around(model, batch_invariant=True)


def test_bad_arguments_are_named(llama_folder, kernel_device):
    with pytest.raises(ValueError, match="does not cover tensor_parallel_size"):
        LLM(llama_folder, batch_invariant=True, tensor_parallel_size=2)
    with pytest.raises(ValueError, match="batch_invariant must be True or False, not 'yes'"):
        LLM(llama_folder, batch_invariant="yes")
    with as_on_a_gpu(kernel_device):
        for options, name in ({"backend": "inductor"}, "backend='inductor'"), ({"disable": ["matmul"]}, "disable="):
            with pytest.raises(ValueError, match=f"needs torchweld's matmuls, which {name}"):
                LLM(llama_folder, batch_invariant=True, **options)


def test_tied_logprobs_are_listed_by_token_in_any_batch(device):
    logits = torch.randn(300, 5003, device=device).round()
    sampler, draw = (
        Sampler(5003, 300, torch.device(device), batch_invariant=True),
        Draw(SamplingParams(logprobs=9), 0.5),
    )
    together = sampler(logits, [draw] * 300)().logprobs
    for row in range(0, 300, 37):
        assert sampler(logits[row : row + 1].clone(), [draw])().logprobs[0] == together[row]
        values = logits[row].tolist()
        assert [token for token, _, _ in together[row][1:]] == sorted(range(5003), key=lambda at: -values[at])[:9]
