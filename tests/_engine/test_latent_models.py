"""Models with latent attention in `LLM` and `optimize`: pages hold latents, and no cached key is expanded."""

import copy
import statistics
from array import array

import pytest
import torch
from support.architectures import OWN_ATTENTION, PAGED, PROMPTS, answers, engine, greedy_answers, path_of, tiny
from support.checks import relative_error
from support.models import save
from support.processes import torchweld_command
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, DynamicCache, Glm4MoeLiteConfig

import torchweld
from torchweld._checkpoint import rounding
from torchweld._engine import packed
from torchweld._engine.runner import Step
from torchweld._engine.scheduler import Chunk
from torchweld._hf.attention import latent


def deepseek(device="cpu"):
    return tiny("deepseek_v3").to(device)


def score_error(llm, model):
    """Of a typical token of a prompt that takes several chunks."""
    tokens, params = PROMPTS[1], torchweld.SamplingParams(max_tokens=1, prompt_logprobs=0)
    (result,) = llm.generate([tokens], params, use_tqdm=False)
    expected = model(torch.tensor([tokens], device=model.device), use_cache=True).logits[0].log_softmax(-1).cpu()
    scored = zip(result.prompt_logprobs[1:], expected, tokens[1:], strict=False)
    return statistics.median(abs(ours[token].logprob - float(theirs[token])) for ours, theirs, token in scored)


@pytest.mark.sweep(kind=["deepseek_v3"])
@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v2", "glm4_moe_lite", "minicpm3", "youtu", "axk1"])
def test_llm_gives_transformers_tokens_and_expands_no_key(kind, device, monkeypatch):
    expected = greedy_answers(model := tiny(kind).to(device))
    llm, attention = engine(model, backend=None), model.model.layers[0].self_attn
    with monkeypatch.context() as patch:
        patch.delattr(type(attention), "expand_kv")
        assert (path_of(llm), answers(llm)) == ((PAGED, ""), expected)
    layer = llm._engine.executor.cache.layers[0]
    assert (layer.keys.shape[1::2], layer.values.shape[1::2]) == ((1, attention.kv_lora_rank), (1, 8))
    assert greedy_answers(model) == expected


@pytest.mark.full
def test_compiled_layers_share_a_graph_and_see_new_weights(device, tmp_path):
    llm = engine(save(tmp_path, model := deepseek()), device=device, gpu_memory_utilization=0.1)
    assert (path_of(llm), answers(llm)) == ((PAGED, ""), before := greedy_answers(model))
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.weight.neg_()
    llm.update_weights(model.named_parameters())
    assert answers(llm) == greedy_answers(model) != before


@pytest.mark.full
@pytest.mark.parametrize(("quant", "backend"), [("int4", "torchweld"), ("fp8-block", "torchweld"), ("int8", None)])
def test_a_quantized_up_projection_is_absorbed(quant, backend, device):
    """It multiplies by the codes' values. The model's own code would round the latent too, in an 8-bit scheme."""
    model, plain = deepseek(device), deepseek(device)
    names = [name for name, _ in model.named_modules() if name.endswith(("_proj", "mqa", "experts"))]
    torchweld.quantize_(model, quant, ignore=[name for name in names if "kv_b" not in name])
    llm = engine(model, backend=backend)
    assert (path_of(llm)[0], score_error(llm, plain) > 1e-3) == (PAGED, True)
    for ours, theirs in zip(model.model.layers, plain.model.layers, strict=True):
        theirs.self_attn.kv_b_proj.weight.copy_(rounding.dequantized(ours.self_attn.kv_b_proj))
    assert score_error(llm, plain) < 1e-4


def test_an_fp8_cache_holds_codes_of_latents(device, monkeypatch):
    llm = engine(model := deepseek(device), backend=None, kv_cache_dtype="fp8")
    assert (llm._engine.executor.cache.layers[0].keys.itemsize, score_error(llm, model) > 1e-3) == (1, True)

    def rounded(cache, keys, values, *args, update=DynamicCache.update, **kwargs):
        return update(cache, *(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *args, **kwargs)

    monkeypatch.setattr(DynamicCache, "update", rounded)
    assert score_error(llm, model) < 1e-4


def test_a_module_that_expands_otherwise_keeps_its_own_attention(monkeypatch):
    model = deepseek()
    kind = type(model.model.layers[0].self_attn)
    monkeypatch.setattr(kind, "expand_kv", lambda *args, own=kind.expand_kv: [2 * each for each in own(*args)])
    llm = engine(model, backend=None)
    assert path_of(llm) == (OWN_ATTENTION, "its keys and values are not its kv_b_proj's product, head by head")
    assert answers(llm) == greedy_answers(model)


@pytest.mark.full
def test_an_adapter_on_the_up_projection_counts():
    peft = pytest.importorskip("peft")
    llm = engine(model := deepseek(), backend=None)
    before = answers(llm)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False), model).eval()
    assert answers(llm) == greedy_answers(model) != before
    assert "as with an adapter" in path_of(llm)[1]


@pytest.mark.full
def test_an_optimized_generate_returns_transformers_cache(device):
    model, prompt = deepseek(device), torch.tensor(PROMPTS[1:2], device=device)
    options = {"max_new_tokens": 5, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    actual = torchweld.optimize(model).generate(prompt, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    for ours, theirs in zip(actual.past_key_values.layers, expected.past_key_values.layers, strict=True):
        assert max(relative_error(ours.keys, theirs.keys), relative_error(ours.values, theirs.values)) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("command", ["explain", "verify"])
def test_the_commands(command, tmp_path):
    result = torchweld_command(command, save(tmp_path, deepseek()), "--quant", "fp8")
    assert (result.exit_code, "DeepseekV3ForCausalLM keeps" in result.output) == (0, False), result.output


@pytest.mark.sweep(backend=[None])
@pytest.mark.parametrize(("value_size", "options"), [(8, {}), (16, {"kv_cache_dtype": "fp8"})], ids=["narrow", "fp8"])
@pytest.mark.parametrize("backend", [None, "torchweld"])
def test_a_long_prompt_alone_in_its_step_expands_its_latents(backend, value_size, options, device, monkeypatch):
    options = options | {"backend": backend, "max_num_batched_tokens": 64, "enable_prefix_caching": False}
    params, config = torchweld.SamplingParams(temperature=0, max_tokens=4, logprobs=0), deepseek().config
    config.v_head_dim = value_size
    model = AutoModelForCausalLM.from_config(config).to(device).eval().requires_grad_(False)
    (expected,) = engine(model, **options | {"backend": None}).generate([PROMPTS[1]], params, use_tqdm=False)
    monkeypatch.setitem(packed._MOST_ABSORBED, device, 40)
    llm, graphs, seen = engine(model, **options), counters["stats"]["unique_graphs"], []

    def run(steps, batch, shape, recurs, own=packed.PackedSteps._run):
        seen.append(shape.expands)
        return own(steps, batch, shape, recurs)

    monkeypatch.setattr(packed.PackedSteps, "_run", run)
    if backend is None:
        with monkeypatch.context() as patch:
            patch.delattr(latent, "absorbed")
            llm.generate([PROMPTS[1]], torchweld.SamplingParams(max_tokens=1), use_tqdm=False)
    for _ in range(3):  # so that a GPU records the step, and replays it
        seen.clear()
        actual = llm.generate([PROMPTS[1]], params, use_tqdm=False)[0].outputs[0]
        assert (actual.token_ids, seen) == (expected.outputs[0].token_ids, [True, False, False, False])
        assert "kv_cache_dtype" in options or actual.cumulative_logprob == pytest.approx(
            expected.outputs[0].cumulative_logprob, abs=1e-3
        )
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.gpu
def test_recorded_prompts_with_the_heads_of_glm():
    """In bf16 they are as near to fp32 as transformers is. One length suits PyTorch's attention, and one does not."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512, "initializer_range": 0.05}
    config = Glm4MoeLiteConfig(**sizes, num_hidden_layers=2, mlp_layer_types=["dense"] * 2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to("cuda").eval().requires_grad_(False)
    exact, options = copy.deepcopy(model).float(), {"max_model_len": 2049, "max_num_batched_tokens": 2048}
    runner = engine(model, backend=None, kv_cache_memory_bytes=1 << 24, **options)._engine.executor
    for length in (2048, 1100) * 3:
        tokens = torch.randint(512, (1, length), device="cuda")
        chunk = Chunk(array("q", tokens[0].tolist()), 0, array("i", range(1, 129)), 1)
        ours, expected = runner.logits(Step([chunk], [], 128)), exact(tokens).logits[0, -1:]
        assert relative_error(ours, expected) < 2 * relative_error(model(tokens).logits[0, -1:], expected)
    assert [shape.expands for shape in runner._staging.graphs._graphs] == [True, True]


@pytest.mark.sweep(quant=["int8"])
@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_a_dequantized_up_projection_follows_updates_awake_and_asleep(quant, device, tmp_path, monkeypatch):
    def loaded(name):
        return engine(
            save(tmp_path / name, model), quant=quant, device=device, backend=None, gpu_memory_utilization=0.1
        )

    model = deepseek()
    before = answers(llm := loaded("first"))
    with monkeypatch.context() as patch:
        patch.delattr(latent, "_values")
        assert answers(llm) == before
    for weight in (weights := {name: each for name, each in model.named_parameters() if "kv_b" in name}).values():
        weight.neg_()
    llm.update_weights(weights.items())
    assert answers(llm) == answers(loaded("second")) != before
    llm.sleep()
    llm.update_weights((name, -each) for name, each in weights.items())
    llm.wake_up()
    assert answers(llm) == before
