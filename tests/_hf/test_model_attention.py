"""`load` and `LLM` run torchweld's attention, with an FP8 cache where the checkpoint has scales for one."""

import pickle
from unittest import mock

import pytest
import torch
import transformers
from support.checkpoints import LAYOUTS, dequantized, edit_tensors, write
from support.checks import relative_error, typical_error
from support.engines import cache_tensors, fill
from support.graphs import OPS
from support.models import save, tiny_decoder
from support.processes import run_python
from torch._dynamo.testing import CompileCounter
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchweld
from torchweld import LLM, SamplingParams
from torchweld._compat.hf import cache_keyword
from torchweld._compiler.backend import lowering
from torchweld._hf.loading import quantized
from torchweld._ir import gpus
from torchweld.passes import FusionPass
from torchweld.testing import TestBackend, find_op_nodes

GREEDY = SamplingParams(temperature=0, max_tokens=10)
PROMPTS = [[5], [7, 200, 31], list(range(10, 26)), list(range(1, 151)), [9, 9], list(range(60, 49, -1)), [3] * 70, [0]]
TOKENS = torch.randint(256, (3, 12), generator=torch.Generator().manual_seed(0))
STATIC_KV = LAYOUTS["ct_static_kv"]
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}


def answers(llm, prompts=PROMPTS):
    return [result.outputs[0].token_ids for result in llm.generate(prompts, GREEDY)]


def test_attention_quant_fuses_every_layer_and_changes_no_token(device, tmp_path):
    write(tmp_path, tiny_decoder(), STATIC_KV)
    backend = TestBackend(FusionPass())
    dtype = "bfloat16" if device == "cuda" else "float32"  # on a CPU, Inductor's 16-bit code can skip a rounding
    fused = LLM(tmp_path, dtype=dtype, device=device, backend=backend)
    for graph, counts in ((backend.graph_pre_pass, [1, 0]), (backend.graph_post_pass, [0, 1])):  # of a decode step
        assert [len(find_op_nodes(op, graph)) for op in (OPS.attention, OPS.attention_quant)] == counts
    backend.check_after_ops([OPS.add_rms_norm_quant])
    assert fused.report.counts == {"norm_quant": 6, "act_quant": 3, "attention_quant": 3}
    modules = [remark.module for remark in fused.report.fused if remark.fusion == "attention_quant"]
    assert modules == [f"model.layers.{index}.self_attn" for index in range(3)]

    unfused = LLM(tmp_path, dtype=dtype, device=device, disable=["attention_quant", "matmul"])
    assert unfused.report.counts["attention_quant"] == 0
    with torch._dynamo.config.patch(error_on_recompile=True):
        expected = answers(unfused)
        assert answers(fused) == expected
    assert len({token for tokens in expected for token in tokens}) > 20


@pytest.mark.gpu
@pytest.mark.hub
def test_attention_quant_changes_no_token_of_a_real_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts = [
        "The capital of France is",
        "Hi",
        "def fibonacci(n):\n    ",
        "12 + 30 = 42, 7 + 8 = 15, 21 + 9 =",
        "Der schnellste Weg nach Berlin führt über",
        "Water boils at 100 degrees Celsius at sea level, but on a high mountain",
        "one, two, three, four, " * 30 + "one,",
        "Dear customer,\n\nwe are sorry to tell you that your order, which you placed on Monday, " * 4,
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(tmp_path)
    text = tokenizer(" ".join(prompts), return_tensors="pt").input_ids
    write(
        tmp_path, transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), STATIC_KV, calibration=text
    )
    fused = LLM(tmp_path, dtype="bfloat16", backend=TestBackend(FusionPass()))
    unfused = LLM(tmp_path, dtype="bfloat16", disable=["attention_quant", "matmul"])
    assert [llm.report.counts["attention_quant"] for llm in (fused, unfused)] == [30, 0]
    results = fused.generate(prompts, GREEDY)
    assert results == unfused.generate(prompts, GREEDY)
    assert results[6].outputs[0].text.startswith(" two, three, four, one")


def test_per_token_scales_fuse_in_both_graphs_with_a_remark_on_prefill(llama_folder):
    graphs = []
    llm = LLM(
        llama_folder, "fp8", device="cpu", backend=lambda *g: lowering.directly(*g, [FusionPass(), graphs.append])
    )
    counts = [[len(find_op_nodes(op, graph)) for op in (OPS.attention, OPS.attention_quant)] for graph in graphs]
    assert counts == [[0, 1], [0, 1]]
    assert [(miss.fusion, miss.suggestion) for miss in llm.report.missed] == [
        ("attention_quant", "use a static scale")
    ] * 3


@pytest.mark.parametrize(("kind", "config"), [("llama", {}), ("gemma3_text", MIXED)])
def test_an_fp8_cache_takes_half_the_memory_and_gives_the_checkpoints_tokens(kind, config, tmp_path):
    write(tmp_path, tiny_decoder(kind, **config), STATIC_KV)
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.self_attn.k_scale"].div_(4))  # saturates
    oracle = dequantized(tmp_path, STATIC_KV)
    expected = [oracle.generate(torch.tensor([p]), max_new_tokens=10)[0, len(p) :].tolist() for p in PROMPTS[:3]]
    sizes = []
    for disable in ((), ["attention"]):
        llm = LLM(tmp_path, device="cpu", backend=None, disable=disable)
        assert answers(llm, PROMPTS[:3]) == expected
        sizes.append({tensor.itemsize for tensor in cache_tensors(llm)})
    assert sizes == [{1}, {4}]
    assert llm.report.missed[0].reason.endswith("keeps its own attention: attention is disabled")


def test_layers_with_kv_scales_share_their_graphs(tmp_path):
    counter = CompileCounter()
    answers(LLM(write(tmp_path, tiny_decoder(), STATIC_KV), device="cpu", backend=counter))
    assert counter.frame_count == 2


def test_an_earlier_call_leaves_nothing_that_a_later_one_reads(llama_folder, device):
    llm = LLM(llama_folder, device=device, backend=None)
    expected = answers(llm)
    llm.reset_prefix_cache()
    fill(llm, torch.nan)
    assert answers(llm) == expected


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_loaded_model_caches_codes_in_transformers_own_caches(cache, device, tmp_path):
    write(tmp_path, tiny_decoder("gemma3_text", **MIXED), STATIC_KV)
    model, mask = torchweld.load(tmp_path, device=device, fp8_cache=True), torch.ones_like(TOKENS)
    mask[1, :5] = 0
    options = {"max_new_tokens": 6, "num_beams": 2, "return_dict_in_generate": True, "disable_compile": True}

    def generate():
        return model.generate(TOKENS.to(device), attention_mask=mask.to(device), cache_implementation=cache, **options)

    ours = generate()
    model.set_attn_implementation("eager")
    vars(model).pop("_cache", None)
    theirs = generate()
    assert device == "cuda" or torch.equal(ours.sequences, theirs.sequences)
    assert torch.equal(ours.sequences[:, :13], theirs.sequences[:, :13])
    caches = [result[cache_keyword(model)] for result in (ours, theirs)]
    assert [{layer.keys.itemsize for layer in each.layers} for each in caches] == [{1}, {4}]


def test_a_cache_keeps_its_dtype_when_the_attention_changes(tmp_path):
    model = torchweld.load(write(tmp_path, tiny_decoder(), STATIC_KV), device="cpu", fp8_cache=True)
    expected = model(TOKENS, use_cache=False).logits[:, 8:]
    for first, then in (("torchweld", "sdpa"), ("sdpa", "torchweld")):
        cache = {cache_keyword(model): transformers.DynamicCache()}
        model.set_attn_implementation(first)
        model(TOKENS[:, :8], **cache)
        model.set_attn_implementation(then)
        assert typical_error(model(TOKENS[:, 8:], **cache).logits, expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "config"),
    [("llama", {}), ("gemma2", {**MIXED, "attn_logit_softcapping": 1.5}), ("gpt2", {}), ("mixtral", {})],
)
def test_a_loaded_model_gives_eager_attentions_numbers_and_gradients(kind, config, device, tmp_path):
    model = torchweld.load(save(tmp_path, tiny_decoder(kind, **config)), device=device)
    assert model.config._attn_implementation == ("torchweld" if model._supports_sdpa else "eager")
    model.set_attn_implementation("torchweld")
    mask = torch.ones_like(TOKENS, device=device)
    mask[1, :5] = 0

    def results():
        embedded = model.get_input_embeddings()(TOKENS.to(device)).requires_grad_()
        model(inputs_embeds=embedded, attention_mask=mask).logits[:, -1].square().sum().backward()
        padded = model(TOKENS.to(device), attention_mask=mask).logits[:, 5:]
        return padded, model(TOKENS.to(device), output_attentions=kind == "gemma2").logits, embedded.grad

    ours = results()
    model.set_attn_implementation("eager")
    for actual, expected in zip(ours, results(), strict=True):
        assert relative_error(actual, expected) < 1e-4


def capped(**config):
    """Gemma 2 with a soft cap that matters, and with the only attention of transformers' that applies it."""
    model = tiny_decoder("gemma2", **MIXED, attn_logit_softcapping=0.1, query_pre_attn_scalar=1, **config)
    model.set_attn_implementation("eager")
    return model.requires_grad_(False)


def test_the_soft_cap_stays_with_attention_disabled(tmp_path):
    original = capped()
    expected = [original.generate(torch.tensor([p]), max_new_tokens=10)[0, len(p) :].tolist() for p in PROMPTS[1:3]]
    llm = LLM(save(tmp_path, original), device="cpu", backend=None, disable=["attention"])
    assert answers(llm, PROMPTS[1:3]) == expected


@pytest.mark.parametrize(("head_size", "dtype"), [(20, torch.float32), (16, torch.float64)])
def test_the_soft_cap_stays_where_the_op_cannot_run(head_size, dtype, tmp_path):
    original = capped(head_dim=head_size)
    model, mask = torchweld.load(save(tmp_path, original), device="cpu").to(dtype), torch.ones_like(TOKENS)
    assert relative_error(model(TOKENS).logits, original(TOKENS).logits) < 1e-5
    mask[1, :5] = 0
    ours, theirs = (each(TOKENS, attention_mask=mask).logits[:, 5:] for each in (model, original))
    assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_a_gpu_without_fp8_gets_no_fp8_keys_or_values_in_its_graph(fp8_cache, device, tmp_path):
    write(tmp_path, tiny_decoder(num_hidden_layers=1), STATIC_KV, ignore=("_proj", "lm_head"))
    model, tokens, dtypes = torchweld.load(tmp_path, device=device, fp8_cache=fp8_cache), TOKENS.to(device), set()

    def step(tokens):
        cache = {cache_keyword(model): transformers.DynamicCache()}
        return model(tokens[:, :-1], **cache).logits, model(tokens[:, -1:], **cache).logits

    def note(graph):
        dtypes.update(getattr(node.meta.get("val"), "dtype", None) for node in graph.nodes)

    with mock.patch.object(gpus, "installed", return_value=gpus.named("a100")):
        actual = torch.compile(step, backend=lambda *graph: lowering.directly(*graph, [note]), fullgraph=True)(tokens)
    assert dtypes & {torch.uint8, torch.float8_e4m3fn} == {torch.uint8}
    assert max(map(typical_error, actual, step(tokens))) < 1e-5


def test_llm_caches_rounded_values_on_a_gpu_without_fp8(tmp_path):
    write(tmp_path, tiny_decoder(num_hidden_layers=1), STATIC_KV)
    with quantized.as_if_on(gpus.named("a100")):  # the same weight-only layers, but a cache of codes
        expected = answers(coded := LLM(tmp_path, device="cpu", backend=None), PROMPTS[:3])
    assert {tensor.dtype for tensor in cache_tensors(coded)} == {torch.uint8}
    with mock.patch.object(gpus, "installed", return_value=gpus.named("a100")):
        llm = LLM(tmp_path, device="cpu", backend=None)
        assert answers(llm, PROMPTS[:3]) == expected
    assert {tensor.dtype for tensor in cache_tensors(llm)} == {torch.float32}


def test_a_cache_holds_values_unless_codes_are_asked_for(llama_folder, tmp_path):
    write(tmp_path, tiny_decoder(), STATIC_KV)
    plain, coded = (torchweld.load(tmp_path, device="cpu", fp8_cache=asked) for asked in (False, True))
    values, codes = (model(TOKENS)[cache_keyword(model)] for model in (plain, coded))
    scale = plain.model.layers[0].self_attn.kv_rounding.k_scale
    assert torch.equal(values.layers[0].keys, codes.layers[0].keys.view(torch.float8_e4m3fn).float() * scale)
    embedded = plain.get_input_embeddings()(TOKENS).requires_grad_()
    with pytest.raises(ValueError, match="carry no gradient"):
        coded(inputs_embeds=embedded, **{cache_keyword(coded): codes})
    with pytest.raises(ValueError, match="needs KV-cache scales"):
        torchweld.load(llama_folder, fp8_cache=True)


def test_autocast_float64_and_function_transforms_work(llama_folder):
    model = torchweld.load(llama_folder, device="cpu")
    embedded, expected = model.get_input_embeddings()(TOKENS), model(TOKENS).logits
    with torch.autocast("cpu"):
        assert relative_error(model(TOKENS).logits, expected) < 0.1

    def logits(inputs):
        return model(inputs_embeds=inputs, use_cache=False).logits

    with sdpa_kernel(SDPBackend.MATH):
        assert relative_error(torch.vmap(logits)(embedded[:, None])[:, 0], expected) < 1e-5
        tangent = torch.func.jvp(logits, (embedded,), (embedded.flip(0),))[1]
        model.double()  # which the op leaves to PyTorch
        exact = torch.func.jvp(logits, (embedded.double(),), (embedded.flip(0).double(),))[1]
    assert relative_error(tangent, exact) < 1e-4


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("llama4_text", {"moe_layers": [], "attention_chunk_size": 8}, "neither causal nor a sliding window"),
        ("diffllama", {}, "does more with its cached keys"),
        ("llama", {"head_dim": 20}, "multiple of 8"),
    ],
)
def test_a_model_that_needs_more_keeps_its_own_attention_with_a_remark(kind, config, reason, tmp_path):
    original = tiny_decoder(kind, **config, num_hidden_layers=1)
    model = torchweld.load(save(tmp_path, original), device="cpu")
    assert model.config._attn_implementation == original.config._attn_implementation
    assert torch.equal(model(TOKENS).logits, original(TOKENS).logits)
    (remark,) = LLM(tmp_path, device="cpu", backend=None).report.missed
    assert (remark.fusion, reason in remark.reason) == ("attention", True)
    with pytest.raises(ValueError, match=reason):
        torchweld.load(tmp_path, device="cpu", fp8_cache=True)
    if kind == "llama":
        assert remark in torchweld.explain(model, TOKENS).missed


def test_a_pickled_model_runs_in_another_process(llama_folder, tmp_path):
    model = torchweld.load(llama_folder, device="cpu")
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    program = (
        "import pickle, sys, torch; print(pickle.load(open(sys.argv[1], 'rb'))(torch.tensor([[1, 2]])).logits.sum())"
    )
    assert run_python("-c", program, tmp_path / "model").strip() == str(model(torch.tensor([[1, 2]])).logits.sum())


@pytest.mark.gpu
def test_a_step_copies_no_cache(tmp_path):
    write(tmp_path, tiny_decoder(max_position_embeddings=2**17, num_hidden_layers=1), STATIC_KV)
    llm = LLM(tmp_path, dtype="bfloat16", cuda_graphs=False, kv_cache_memory_bytes=1 << 28)
    answers(llm)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    answers(llm)
    assert torch.cuda.max_memory_allocated() - before < cache_tensors(llm)[0].nbytes / 4
