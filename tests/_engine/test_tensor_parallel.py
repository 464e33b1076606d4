"""A model that is split among ranks which are running already. Functions that start with `_on` run on each rank."""

import copy
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import architectures, checkpoints, mixtures, packed
from support.checks import relative_error, typical_error
from support.graphs import in_layers, rewrites
from support.mixtures import EXPERTS, looped, mixture
from support.models import byte_tokenizer, save, tiny_decoder
from support.packed import PACKINGS
from support.ranks import Ranks, own_part
from support.saving import output
from torch._dynamo.utils import counters

import torchweld
from torchweld import LLM, SamplingParams
from torchweld._checkpoint import files, rounding
from torchweld._checkpoint.shards import Shards
from torchweld._engine.parallel import groups
from torchweld._hf.experts import parts as expert_parts
from torchweld._hf.live.weights import Weights
from torchweld._hf.loading import loader, quantized
from torchweld._hf.tensor_parallel import experts, sums
from torchweld._ir import gpus
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld.distributed import all_reduce

CPU = torch.device("cpu")
PROMPTS = [[5], list(range(20, 57)), list(range(100, 109))]
GREEDY = SamplingParams(temperature=0, max_tokens=12)
TOKENS = torch.arange(256).view(4, 64)
# Half of the MLP is one and a half blocks, and half of the keys is half a block.
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 2, "initializer_range": 0.04}
BY_WIDTH, WHOLE = [(4, 64)] * 2, [(2, 128)] * 2  # each rank's experts and columns, of 4 by 128
SAMPLES = os.environ.get("TORCHWELD_MORE_SAMPLE_CHECKPOINTS")


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


def answers(llm, params=GREEDY):
    return [each.outputs[0].token_ids for each in llm.generate(PROMPTS, params, use_tqdm=False)]


def with_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def _on_generating(folder, size, device, quant=None, backend="torchweld"):
    counters.clear()
    # On a GPU the ranks share it.
    llm = LLM(folder, quant, "float32", device, 256, size, 0.1, backend)
    return answers(llm), rewrites(llm.report), counters["stats"]["unique_graphs"]


def test_two_ranks_give_one_ranks_tokens_from_as_many_graphs(two, llama_folder, device):
    device = "cuda:0" if device == "cuda" else device
    tokens, counts, graphs = _on_generating(llama_folder, 1, device)
    assert two.run(_on_generating, llama_folder, 2, device) == [(tokens, counts | {"all_reduce_norm": 6}, graphs)] * 2
    assert len({token for answer in tokens for token in answer}) > 12


def test_each_all_reduce_of_a_quantized_model_fuses_with_its_norm_and_quantizer(two, llama_folder):
    for _, counts, _ in two.run(_on_generating, llama_folder, 2, "cpu", "fp8"):
        assert counts == in_layers(3, "attention_quant", "rope_cache") | {"all_reduce_norm": 6}


FAMILIES = {
    "one key head for both ranks": ("qwen3", {"num_key_value_heads": 1, "tie_word_embeddings": True}, None),
    "biases, and a whole head": ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 259}, None),
    "a norm over all heads": ("olmo2", {}, None),
    "a norm before the add": ("gemma3_text", {"sliding_window": 8}, "torchweld"),
    "fused projections": ("phi3", {}, "torchweld"),
}


@pytest.mark.sweep(family=["one key head for both ranks", "biases, and a whole head"])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_give_one_ranks_tokens(two, family, tmp_path):
    kind, overrides, backend = FAMILIES[family]
    save(tmp_path, with_biases(tiny_decoder(kind, num_hidden_layers=2, **overrides)))
    expected = _on_generating(tmp_path, 1, "cpu", None, None)[0]
    for tokens, counts, _ in two.run(_on_generating, tmp_path, 2, "cpu", None, backend):
        assert (tokens, counts.get("all_reduce_norm")) == (expected, backend and 4)


def _on_loading(folder, quant):
    """The logits, the share of the layers' weights that was read, and each linear layer's weight as it counts."""
    read, pieces = [], Shards.pieces

    def counting(shards, key, *arguments):
        for start, piece in pieces(shards, key, *arguments):
            read.append(piece.numel() * ("_proj.weight" in key and "scale" not in key))
            yield start, piece

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shards, "pieces", counting)
        model = loader.read(files.resolve(folder), quant, "float32", CPU, groups.join(2, CPU))
    return model(TOKENS).logits.numpy(), sum(read), {name: each.numpy() for name, each in weights(model).items()}


def weights(model):
    def dequantized(layer):
        scale = layer.weight_scale
        if layer.block_size is not None:
            scale = torch.kron(scale, torch.ones(layer.block_size))[: layer.out_features, : layer.in_features]
        return layer.weight.float() * (scale if layer.block_size else scale.reshape(-1, 1))

    return {name: dequantized(each) for name, each in model.named_modules() if type(each) is torchweld.nn.QuantLinear}


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    return tiny_decoder(**WIDE).bfloat16().float().requires_grad_(False)


def check_against_one_rank(results, whole, original):
    (logits, read, _), (others, _, _) = results
    expected = original(TOKENS).logits
    assert (logits == others).all()
    assert relative_error(torch.from_numpy(logits), expected) < 1.1 * relative_error(whole(TOKENS).logits, expected)
    assert 2 * read == sum(each.numel() for name, each in original.named_parameters() if "_proj.weight" in name)


@pytest.mark.parametrize("layout", checkpoints.LAYOUTS)
def test_each_rank_reads_its_half_of_the_codes_and_their_scales(two, layout, original, tmp_path):
    checkpoints.write(tmp_path, copy.deepcopy(original), checkpoints.LAYOUTS[layout], shards=2)
    results, whole = two.run(_on_loading, tmp_path, None), torchweld.load(tmp_path, dtype="float32", device="cpu")
    check_against_one_rank(results, whole, original)
    assert len(weights(whole)) == 14
    for name, weight in weights(whole).items():
        axis = int(name.endswith(("o_proj", "down_proj")))
        assert torch.equal(torch.cat([torch.from_numpy(parts[name]) for _, _, parts in results], axis), weight)
    if checkpoints.LAYOUTS[layout].inputs == "static":  # the same codes, so only the sums' order differs
        assert typical_error(torch.from_numpy(results[0][0]), whole(TOKENS).logits) < 1e-5


@pytest.mark.parametrize("quant", ["fp8", "fp8-block", "int8"])
def test_quantizing_on_load_is_as_close_as_on_one_rank(two, quant, original, tmp_path):
    results = two.run(_on_loading, save(tmp_path, original), quant)
    check_against_one_rank(results, torchweld.load(tmp_path, quant, "float32", "cpu"), original)


def _on_loading_weights_only(folder, quant=None, gpu=None):
    with quantized.as_if_on(gpu):
        model = loader.read(files.resolve(folder), quant, "float32", CPU, groups.join(2, CPU))
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, WeightOnlyLinear)}
    return model(TOKENS).logits.numpy(), {name: rounding.dequantized(each).numpy() for name, each in layers.items()}


def check_parts(results, expected):
    assert len(results[0][1]) == 7
    for name in results[0][1]:
        axis, layer = int(name.endswith(("o_proj", "down_proj"))), expected.get_submodule(name)
        whole = rounding.dequantized(layer) if isinstance(layer, WeightOnlyLinear) else layer.weight
        assert torch.equal(torch.cat([torch.from_numpy(parts[name]) for _, parts in results], axis), whole), name
    for logits, _ in results:
        assert relative_error(torch.from_numpy(logits), expected(TOKENS).logits) < 1e-5


@pytest.mark.parametrize("name", ["ct_int4_zeros", "awq", "modelopt_nvfp4"])
def test_the_ranks_parts_make_up_a_packed_checkpoints_weights(two, name, tmp_path):
    expected = packed.write(tmp_path, tiny_decoder(num_hidden_layers=1, intermediate_size=136), PACKINGS[name])
    check_parts(two.run(_on_loading_weights_only, tmp_path), expected)


@pytest.mark.parametrize("tool", ["ct", "gptq"])
def test_activation_order_across_ranks(two, tool, tmp_path):
    packing, down = packed.Integers(tool, group=64, shuffled=True), "model.layers.0.mlp.down_proj"
    expected = packed.write(tmp_path, tiny_decoder(num_hidden_layers=1, intermediate_size=256), packing)
    codes, g_idx, scales = torch.randint(16, (64, 256)), torch.randperm(256) // 64, torch.tensor([1.0, 2, 4, 8])
    packed.put(tmp_path, down, packing.pack(codes, scales.half().expand(64, 4), torch.full((64, 4), 8), g_idx))
    expected.get_submodule(down).weight.data = (codes - 8) * scales[g_idx]
    check_parts(two.run(_on_loading_weights_only, tmp_path), expected)


def test_fp8_blocks_on_a_gpu_without_fp8_units(two, tmp_path):
    config = PACKINGS["fp8_blocks"].config | {"activation_scheme": "dynamic"}
    expected = packed.write(tmp_path, tiny_decoder(num_hidden_layers=1), PACKINGS["fp8_blocks"], config)
    check_parts(two.run(_on_loading_weights_only, tmp_path, None, gpus.named("a100")), expected)


def test_int4_on_load_gives_one_ranks_weights_if_no_group_is_cut(two, tmp_path):
    save(tmp_path, tiny_decoder(num_hidden_layers=1, intermediate_size=256, head_dim=64))
    check_parts(two.run(_on_loading_weights_only, tmp_path, "int4"), torchweld.load(tmp_path, "int4", device="cpu"))


@pytest.mark.parametrize("quant", ["int4", "int8-weights", "fp8-weights"])
def test_weights_alone_are_quantized_as_closely_as_on_one_rank(two, quant, tmp_path):
    original = tiny_decoder(num_hidden_layers=1, initializer_range=0.04).requires_grad_(False)
    (logits, parts), _ = two.run(_on_loading_weights_only, save(tmp_path, original), quant)
    expected, whole = original(TOKENS).logits, torchweld.load(tmp_path, quant, device="cpu")(TOKENS).logits
    assert len(parts) == 7
    assert 0 < relative_error(torch.from_numpy(logits), expected) < 1.1 * relative_error(whole, expected)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gptq_shuffled", "awq", "ct_nvfp4"])
def test_a_packed_checkpoint_gives_one_ranks_tokens(two, name, tmp_path):
    expected = packed.write(tmp_path, tiny_decoder(num_hidden_layers=2, intermediate_size=256), PACKINGS[name])
    plain = _on_generating(save(tmp_path / "plain", expected), 1, "cpu", None, None)[0]
    for tokens, counts, _ in two.run(_on_generating, tmp_path, 2, "cpu"):
        assert (tokens, counts["all_reduce_norm"]) == (plain, 4)


def held(model):
    part = expert_parts.of(next(filter(expert_parts.is_split, model.modules())))
    return len(part.experts), len(part.columns)


def _on_loading_experts(folder, quant=None, update=None):
    model = loader.read(files.resolve(folder), quant, "float32", CPU, tp := groups.join(2, CPU))
    if update is not None:
        weights = Weights(model, tp)
        for name, value in torchweld.load(update, device="cpu").named_parameters():
            assert weights.specs()[name].shape == value.shape
            weights.write(name, value)
    return output(model).numpy(), held(model)


def check_experts(results, expected, split, error=relative_error):
    (logits, _), (others, _) = results
    assert (logits == others).all()
    assert error(torch.from_numpy(logits), output(expected)) < 1e-5
    assert [each for _, each in results] == split


@pytest.mark.sweep(kind=["glm4_moe", "gpt_oss"])
@pytest.mark.parametrize(("quant", "split"), [(None, BY_WIDTH), ("int4", WHOLE)], ids=["by width", "whole"])
@pytest.mark.parametrize("kind", mixtures.CONFIGS)
def test_split_experts_give_one_ranks_logits_also_after_an_update(two, kind, quant, split, tmp_path):
    shared = {"n_shared_experts": 2} if kind == "glm4_moe" else {}
    old, new = (save(tmp_path / name, mixture(kind, head_dim=64, **shared)) for name in ("old", "new"))
    check_experts(two.run(_on_loading_experts, old, quant), torchweld.load(old, quant, device="cpu"), split)
    check_experts(two.run(_on_loading_experts, old, quant, new), torchweld.load(new, quant, device="cpu"), split)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_unquantized_experts_of_an_odd_width_and_number(two, kind, tmp_path):
    sizes = {"intermediate_size": 40, "moe_intermediate_size": 40, "num_experts": 3, "num_local_experts": 3}
    check_experts(
        two.run(_on_loading_experts, save(tmp_path, model := mixture(kind, **sizes))), model, [(1, 40), (2, 40)]
    )


@pytest.mark.sweep(name=["fp8_block"], width=[128])
@pytest.mark.parametrize("width", [128, 256])
@pytest.mark.parametrize("name", ["fp8_block", "ct_block", "ct_int8_static"])
def test_8_bit_experts(two, name, width, tmp_path):
    """No input scale depends on the split, so only the order of the sums differs."""
    expected = mixtures.write(tmp_path, mixture(head_dim=64, moe_intermediate_size=width), checkpoints.LAYOUTS[name])
    split = WHOLE if "block" in name and width == 128 else [(4, width // 2)] * 2
    check_experts(two.run(_on_loading_experts, tmp_path), expected, split, typical_error)


@pytest.mark.sweep(name=["awq"])
@pytest.mark.parametrize(
    ("name", "split"),
    [("awq", BY_WIDTH), ("gptq", WHOLE), ("gptq_rows", BY_WIDTH), ("modelopt_nvfp4", BY_WIDTH), ("ct_mxfp4", BY_WIDTH)],
)
def test_packed_experts(two, name, split, tmp_path):
    expected = packed.write(tmp_path, looped(mixture()), PACKINGS[name])
    check_experts(two.run(_on_loading_experts, tmp_path), expected, split, typical_error)


@pytest.mark.full
@pytest.mark.parametrize("quant", ["fp8", "int8", "fp8-weights"])
def test_experts_with_scales_from_a_ranks_own_columns_are_as_close_as_one_ranks(two, quant, tmp_path):
    original = mixture("mixtral", initializer_range=0.04)
    (logits, split), _ = two.run(_on_loading_experts, save(tmp_path, original), quant)
    expected, whole = output(original), output(torchweld.load(tmp_path, quant, device="cpu"))
    assert split == BY_WIDTH[0]
    assert 0 < typical_error(torch.from_numpy(logits), expected) < 1.1 * typical_error(whole, expected)


@pytest.mark.full
@pytest.mark.skipif(not SAMPLES, reason="TORCHWELD_MORE_SAMPLE_CHECKPOINTS is not set")
@pytest.mark.parametrize(("name", "split"), [("gpt_oss_mxfp4", BY_WIDTH), ("qwen3_moe_w4a16", [(3, 128)] * 2)])
def test_experts_that_the_vendors_tools_wrote(two, name, split):
    expected = torchweld.load(folder := Path(SAMPLES, name), dtype="float32", device="cpu")
    check_experts(two.run(_on_loading_experts, folder), expected, split)


def _on_generating_with_experts(folder, quant, size, device):
    # On a GPU the ranks share it.
    options = {
        "tensor_parallel_size": size,
        "gpu_memory_utilization": 0.1,
        "backend": "torchweld" if size > 1 else None,
    }
    llm = architectures.engine(folder, quant=quant, device=device, **options)
    unfused = [str(each) for each in llm.report.missed if each.fusion == "all_reduce_norm"]
    return architectures.answers(llm), llm.report.counts.get("all_reduce_norm"), unfused


@pytest.mark.full
@pytest.mark.parametrize(("kind", "width", "fused"), [("glm4_moe", 128, 4), ("gpt_oss", 256, 2)])
def test_split_experts_give_one_ranks_tokens_and_every_sum_fuses(two, kind, width, fused, device, tmp_path):
    """The first has whole experts beside shared ones. The second is split by width, and has no plan for attention."""
    sizes = {"intermediate_size": width, "num_hidden_layers": 2, "n_shared_experts": 2, "initializer_range": 0.1}
    folder, device = save(tmp_path, mixture(kind, head_dim=64, **sizes)), "cuda:0" if device == "cuda" else device
    tokens, _, _ = _on_generating_with_experts(folder, "int4", 1, device)
    assert two.run(_on_generating_with_experts, folder, "int4", 2, device) == [(tokens, fused, [])] * 2
    assert len({token for answer in tokens for token in answer}) > 12


SUMS = {
    "after a view": (lambda a, b: all_reduce(a.t()).view(2, 8) + all_reduce(b.view(2, 8)), 1),
    "read twice": (lambda a, b: ((total := all_reduce(a)) + all_reduce(b)) * total, 2),
    "of two dtypes": (lambda a, b: all_reduce(a.bfloat16()) + all_reduce(b), 2),
    "plus what every rank has": (lambda a, b: all_reduce(a) + b, 1),
}


def _on_postponing_sums(name):
    counts, terms = [], [own_part(4, 4, dtype=torch.float32, seed=seed) for seed in (0, 1)]

    def backend(module, inputs):
        sums.postpone(module, dist.group.WORLD.group_name)
        counts.append(sum("all_reduce" in str(node.target) for node in module.graph.nodes))
        return module.forward

    function = SUMS[name][0]
    torch.testing.assert_close(torch.compile(function, backend=backend, fullgraph=True)(*terms), function(*terms))
    return counts


@pytest.mark.sweep(name=["after a view", "read twice"])
@pytest.mark.parametrize("name", SUMS)
def test_all_reduces_merge_only_where_the_result_stays_the_same(two, name):
    assert two.run(_on_postponing_sums, name) == [[SUMS[name][1]]] * 2


def _on_counting_sums(folder):
    counts = []

    def backend(module, inputs):
        counts.append(sum("all_reduce" in str(node.target) for node in module.graph.nodes))
        return module.forward

    llm = architectures.engine(folder, device="cpu", tensor_parallel_size=2, backend=backend)
    return architectures.answers(llm), set(counts)


@pytest.mark.full
def test_routed_and_shared_experts_share_one_all_reduce(two, tmp_path):
    """A layer's graph so has two: that of the layer before it, and the attention's."""
    expected = architectures.greedy_answers(model := mixture("glm4_moe", num_hidden_layers=2))
    assert two.run(_on_counting_sums, save(tmp_path, model)) == [(expected, {2})] * 2


def _on_running(folder):
    return architectures.answers(architectures.engine(folder, device="cpu", tensor_parallel_size=2, backend=None))


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["granite_swa", "granitemoe_swa", "qwen2_moe", "olmoe", "phimoe", "deepseek_v3", "glm4_moe_lite", "youtu"]
)
def test_other_plans_for_experts_and_attention(two, kind, tmp_path):
    """They split sinks, leave the experts out, gather heads, are missing, or have latent attention."""
    expected = architectures.greedy_answers(model := architectures.tiny(kind))
    assert two.run(_on_running, save(tmp_path, model)) == [expected] * 2


def test_experts_whose_activation_mixes_columns_are_not_split_by_width(monkeypatch):
    layer = mixture().get_submodule(EXPERTS)
    assert experts.choose_part(EXPERTS, layer, None, 1, 2).columns == range(64, 128)
    monkeypatch.setattr(type(layer), "_apply_gate", lambda _, both: both.chunk(2, -1)[0].softmax(-1))
    assert experts.choose_part(EXPERTS, layer, None, 1, 2) == expert_parts.Part(range(2, 4), range(128), 4, 128)


def test_experts_that_can_be_split_neither_way_are_an_error():
    model = mixture(moe_intermediate_size=48)
    with pytest.raises(ValueError, match=f"=8 cannot split {EXPERTS}: it has only 4 experts, and their width of 48"):
        experts.choose_part(EXPERTS, model.get_submodule(EXPERTS), None, 0, 8)


def _on_a_refusal(folder, quant, size=2):
    with pytest.raises(ValueError, match=r".") as error:
        LLM(folder, quant, device="cpu", tensor_parallel_size=size, backend=None)
    return str(error.value)


def test_sizes_that_the_layers_do_not_allow_are_errors(two, llama_folder, original, tmp_path):
    assert "a multiple of 32 of its columns, but gets 48" in two.run(_on_a_refusal, llama_folder, "fp8-block")[1]
    assert "does not divide the 2 processes" in two.run(_on_a_refusal, llama_folder, None, 4)[1]
    odd = save(tmp_path / "odd", tiny_decoder(intermediate_size=97))
    assert "does not divide the 97 features of model.layers.0.mlp.gate_proj" in two.run(_on_a_refusal, odd, None)[1]
    bad = checkpoints.write(tmp_path / "bad", copy.deepcopy(original), checkpoints.LAYOUTS["ct_token"])
    key = "model.layers.0.mlp.up_proj.weight_scale"
    checkpoints.edit_tensors(bad, lambda tensors: tensors.update({key: tensors[key].repeat(2, 1)}))
    assert f"{key} does not fit its weight" in two.run(_on_a_refusal, bad, None)[1]


@pytest.mark.parametrize(
    ("kind", "overrides", "size", "message"),
    [
        ("llama", {}, 3, "does not divide the model's 4 attention heads; choose from 1, 2, 4"),
        ("llama", {"num_attention_heads": 12, "num_key_value_heads": 4, "hidden_size": 96}, 3, "4 key-value heads"),
        ("llama4_text", {}, 2, "plain linear layers and experts, but .* has .*experts.gate_up_proj"),
        ("cohere", {"use_qk_norm": True}, 2, "its plan leaves out model.layers.0.self_attn.q_norm.weight"),
        ("gpt2", {}, 2, "GPT2LMHeadModel has none"),
        ("llama", {}, 1.5, "a whole number"),
    ],
)
def test_a_size_that_the_config_rules_out_is_an_error_before_any_process_starts(
    kind, overrides, size, message, tmp_path
):
    tiny_decoder(kind, num_hidden_layers=1, **overrides).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, tensor_parallel_size=size)


def _on_sampling(folder):
    llm = LLM(folder, device="cpu", tensor_parallel_size=2, backend=None)
    with pytest.raises(ValueError, match="must all be given the same prompts"):
        llm.generate([dist.get_rank()])
    torch.manual_seed(dist.get_rank())
    return answers(llm, SamplingParams(max_tokens=12, stop="e"))


def test_ranks_follow_the_first_ones_random_numbers_and_refuse_different_prompts(two, tmp_path):
    folder = save(tmp_path, tiny_decoder(), byte_tokenizer())
    alone = LLM(folder, device="cpu", backend=None)
    torch.manual_seed(0)
    assert two.run(_on_sampling, folder) == [answers(alone, SamplingParams(max_tokens=12, stop="e"))] * 2


def _on_a_death(folder):
    llm = LLM(folder, device="cpu", tensor_parallel_size=2, backend=None)
    answers(llm)
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistError) as error:
        answers(llm)
    return str(error.value)


def test_a_dead_rank_is_a_clear_error(two, llama_folder):
    assert "another rank has died" in two.run(_on_a_death, llama_folder, may_die=[1])[0]
