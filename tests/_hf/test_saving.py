"""`save_pretrained` writes compressed-tensors that `load` and transformers read as the model that was saved."""

import copy
import inspect
import io
import json
import logging
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.checkpoints import FP8, LAYOUTS, read_tensors, write
from support.checks import assert_same_bits, relative_error, typical_error
from support.models import byte_tokenizer, save
from support.processes import run_python
from support.saving import (
    TOKENS,
    check_readers,
    check_torchweld_reads,
    contents,
    decoder,
    in_transformers,
    output,
    quantization_config,
)

import torchweld
from torchweld import ops
from torchweld._checkpoint import rounding
from torchweld._ir.formats import Unpacked, WeightFormat
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld.nn import QuantLinear

SAMPLES = os.environ.get("TORCHWELD_SAMPLE_CHECKPOINTS")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 260, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": None}
T5 = {"vocab_size": 260, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
MODELS = {
    "LlamaForSequenceClassification": TEXT,
    "GPTNeoXForCausalLM": {**SIZES, "vocab_size": 260},
    "BertForMaskedLM": {**SIZES, "vocab_size": 260},
    "NomicBertModel": {**SIZES, "vocab_size": 260},  # q, k and v are one tensor on disk
    "T5ForConditionalGeneration": {**T5, "decoder_start_token_id": 0},
    "T5EncoderModel": T5,
    "Mistral3ForConditionalGeneration": {
        "text_config": {**TEXT, "model_type": "mistral"},
        "vision_config": {**SIZES, "model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14},
    },
}
DOWN = "model.layers.0.mlp.down_proj"


def built(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**copy.deepcopy(MODELS[name]))).eval()


def quantized(quant="fp8", **overrides):
    return torchweld.quantize_(decoder(**overrides), quant)


def with_layers(make, model=None, names=(DOWN,)):
    model = decoder() if model is None else model
    for name in names:
        model.set_submodule(name, make(model.get_submodule(name)))
    return model


def in_blocks(block, dtype=FP8, **arguments):
    return lambda linear: QuantLinear(
        *rounding.to_codes(linear.weight.detach(), dtype, block), block_size=block, **arguments
    )


def weight_only(kind, size, scales=torch.float32, zeros=False, global_scale=None, shuffled=False):
    """Random codes, so that each one occurs."""

    def make(linear):
        (count, depth), format = linear.weight.shape, WeightFormat(kind, size)
        top, shape = 16 if "4" in kind else 256, (count, format.groups(depth))
        codes = torch.randn(count, depth).to(FP8) if kind == "fp8" else torch.randint(top, (count, depth)).byte()
        weight = Unpacked(
            format,
            codes,
            ((torch.rand(shape) + 0.5) / (top if "int" in kind else 16)).to(scales),
            torch.randint(top, shape).byte() if zeros else None,
            global_scale and 1 / torch.tensor([global_scale]),
            (torch.randperm(depth) // size).int() if shuffled else None,
        )
        return WeightOnlyLinear(weight, linear.bias)

    return make


def saved(model, folder, **arguments):
    model.save_pretrained(folder, **arguments)
    return folder


@pytest.mark.parametrize("quant", ["fp8", "fp8-block", "fp8-weights", "int8-weights", "int4"])
def test_each_scheme_of_quantize(quant, tmp_path):
    model = quantized(quant)
    check_readers(saved(model, tmp_path), model)


def test_int8_keeps_our_divisor_and_transformers_uses_its_own(tmp_path):
    model = quantized("int8")
    check_torchweld_reads(saved(model, tmp_path), model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantLinear):
            codes, inputs = layer.state_dict()["weight"], ops.Quant(torch.int8, full_range=True)
            model.set_submodule(name, QuantLinear(codes, layer.weight_scale, input_quant=inputs))
    assert typical_error(output(in_transformers(tmp_path, type(model))), output(model)) < 1e-5


def test_an_nvfp4_factor_that_is_no_reciprocal_keeps_its_bits(tmp_path):
    """ModelOpt stores what multiplies, and compressed-tensors what divides."""
    factor = next(each for each in torch.linspace(0.4, 0.5, 99).split(1) if 1 / (1 / each) != each)
    make = weight_only("fp4", 16, FP8)
    model = torchweld.load(save(tmp_path, decoder()), dtype="bfloat16", device="cpu")
    with_layers(lambda linear: WeightOnlyLinear(make(linear).unpacked()._replace(global_scale=factor)), model)
    again = check_torchweld_reads(saved(model, tmp_path), model)
    assert_same_bits(again.get_submodule(DOWN).unpacked().global_scale, factor)
    theirs = in_transformers(tmp_path, type(model)).get_submodule(DOWN).weight
    torch.testing.assert_close(theirs.float(), rounding.dequantized(model.get_submodule(DOWN)), rtol=2**-7, atol=0)


FRESH = {
    "a layer older than transformers": """
layer = torchweld.nn.QuantLinear.from_linear(torch.nn.Linear(256, 128, bias=False))
assert "transformers" not in sys.modules
model = torch.load(sys.argv[1] + "/plain.pt", weights_only=False)
model.model.layers[0].mlp.down_proj = layer
""",
    "a pickle": 'model = torch.load(sys.argv[1] + "/quantized.pt", weights_only=False)',
}


@pytest.mark.sweep(case=["a layer older than transformers"])
@pytest.mark.parametrize("case", FRESH)
def test_a_process_that_never_calls_load_or_quantize(case, tmp_path):
    torch.save(decoder(), tmp_path / "plain.pt")
    torch.save(quantized(), tmp_path / "quantized.pt")
    ending = "model.save_pretrained(sys.argv[1]); torch.save(model, sys.argv[1] + '/model.pt')"
    run_python("-c", f"import sys, torch, torchweld.nn\n{FRESH[case]}\n{ending}", tmp_path)
    check_readers(tmp_path, torch.load(tmp_path / "model.pt", weights_only=False))


@pytest.mark.parametrize("quant", ["fp8", "int4"])
def test_a_model_in_bf16_is_saved_over_its_own_folder(quant, device, tmp_path):
    save(tmp_path, decoder().bfloat16(), byte_tokenizer())
    model, tokenizer = torchweld.load(tmp_path, quant, device=device), (tmp_path / "tokenizer.json").read_bytes()
    again = check_torchweld_reads(saved(model, tmp_path), model)
    assert again.state_dict().keys() == model.state_dict().keys()
    for key, tensor in again.state_dict().items():
        assert_same_bits(tensor, model.state_dict()[key])
    assert (tmp_path / "tokenizer.json").read_bytes() == tokenizer
    first = contents(tmp_path)
    assert contents(saved(again, tmp_path)) == first
    # transformers rounds each scale to bf16, and then each weight.
    theirs = in_transformers(tmp_path, type(model)).get_submodule(DOWN).weight
    torch.testing.assert_close(
        theirs.float(), rounding.dequantized(model.get_submodule(DOWN)).cpu(), rtol=2**-7, atol=0
    )


@pytest.mark.sweep(name=["ct_static_kv", "ct_int8_static", "ct_dynamic_tensor", "quark_token"])
@pytest.mark.parametrize("name", [name for name in LAYOUTS if name not in ("fbgemm", "fp8_block_ue8m0")])
def test_each_tools_checkpoint_becomes_compressed_tensors(name, tmp_path):
    original = decoder(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    for key, bias in original.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(bias)
    model = torchweld.load(write(tmp_path, original, LAYOUTS[name], shards=2), device="cpu")
    check_readers(saved(model, tmp_path), model)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert "lm_head.weight" not in read_tensors(tmp_path)


FOUR_BITS = ["w4a16", "w4a16_asym", "w4a16_actorder", "w8a16", "gptq", "awq", "nvfp4", "nvfp4a16", "mxfp4a16"]


@pytest.mark.skipif(not SAMPLES, reason="needs TORCHWELD_SAMPLE_CHECKPOINTS")
@pytest.mark.sweep(name=["llama_awq", "llama_gptq"])
@pytest.mark.parametrize(
    "name",
    [
        "fp8_block",
        "fp8_dynamic",
        "fp8_static_kv",
        "int8_w8a8",
        "modelopt",
        "quark",
        *(f"llama_{each}" for each in FOUR_BITS),
    ],
)
def test_the_real_writers_samples(name, tmp_path):
    source = Path(SAMPLES).with_name("more-checkpoints") / name if "llama" in name else Path(SAMPLES, name)
    if not source.exists():
        pytest.skip(f"needs {source}")
    model = torchweld.load(source, dtype="bfloat16" if "fp4" in name else "float32", device="cpu")
    again = check_torchweld_reads(saved(model, tmp_path), model)
    assert again.state_dict().keys() == model.state_dict().keys()
    for key, tensor in again.state_dict().items():
        assert_same_bits(tensor.flatten(), model.state_dict()[key].flatten())
    if "actorder" not in name:
        theirs = output(in_transformers(tmp_path, type(model)))
        assert typical_error(theirs, output(model)) < (0.03 if "fp4" in name else 1e-5)  # it has FP4 only in bf16


LAYERS = {
    "fp8 groups": in_blocks((1, 64)),
    "blocks with token scales": in_blocks((48, 32), input_quant=ops.Quant()),
    "int8 blocks with a static scale": in_blocks((128, 128), torch.int8, input_scale=torch.tensor(0.1)),
    "int4 with zero points": weight_only("int4", 32, zeros=True),
    "int4 rows with zero points": weight_only("int4", 0, zeros=True),
    "int4 with a partial group": weight_only("int4", 192, zeros=True),
    "int8 with zero points": weight_only("int8", 64, zeros=True),
    "int8 with FP8 scales": weight_only("int8", 64, FP8),
    "fp8 weights in groups": weight_only("fp8", 128),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer(name, tmp_path):
    model = with_layers(LAYERS[name], decoder(hidden_size=132))  # so that the last word of zero points is partial
    check_readers(saved(model, tmp_path), model)


@pytest.mark.parametrize(
    "make",
    [weight_only("fp4", 16, FP8, global_scale=3.0), weight_only("fp4", 32, torch.float8_e8m0fnu)],
    ids=["NVFP4", "MXFP4"],
)
def test_fp4(make, tmp_path):
    """In bf16, to which compressed-tensors unpacks it."""
    model = with_layers(make, decoder().bfloat16())
    values = rounding.dequantized(model.get_submodule(DOWN))
    again = torchweld.load(saved(model, tmp_path), device="cpu")
    assert_same_bits(rounding.dequantized(again.get_submodule(DOWN)), values)
    theirs = in_transformers(tmp_path, type(model)).get_submodule(DOWN).weight
    torch.testing.assert_close(theirs.float(), values, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("make", "width", "message"),
    [
        (in_blocks((128, 128)), 192, "192 inputs are no whole number of groups of 128"),
        (weight_only("int4", 128), 140, "140 inputs are no whole number of groups of 128"),
        (weight_only("int4", 32, shuffled=True), 128, "activation order"),
    ],
)
def test_what_transformers_cannot_run_is_saved_with_a_warning(make, width, message, tmp_path, caplog):
    model = with_layers(make, decoder(intermediate_size=width))
    with caplog.at_level(logging.WARNING, "torchweld"):
        check_torchweld_reads(saved(model, tmp_path), model)
    assert message in caplog.text
    with pytest.raises((ValueError, RuntimeError), match=r"divis|unflatten|actorder"):
        output(in_transformers(tmp_path, type(model)))


def test_fp8_blocks_with_16_bit_inputs_stay_blocks(tmp_path):
    """A layer has a scale for each group, and vLLM reads FP8 only by blocks."""

    def make(linear):
        codes, scales = rounding.to_codes(linear.weight.detach(), FP8, (128, 128))
        return WeightOnlyLinear(Unpacked(WeightFormat("fp8", 128), codes, scales.repeat_interleave(128, 0)))

    model = with_layers(make, decoder(hidden_size=256))
    check_readers(saved(model, tmp_path), model)
    assert quantization_config(tmp_path)["config_groups"]["group_0"]["weights"]["block_structure"] == [128, 128]


def test_e4m3fnuz_becomes_e4m3fn(tmp_path):
    def make(linear):
        codes, scales = ops.quantize(linear.weight, ops.Quant(torch.float8_e4m3fnuz))
        return QuantLinear(codes, scales, torch.tensor([0.25]))

    model = with_layers(make)
    layer = torchweld.load(saved(model, tmp_path), device="cpu").get_submodule(DOWN)
    assert (layer.weight.dtype, float(layer.input_scale)) == (FP8, 0.125)
    assert_same_bits(rounding.dequantized(layer), rounding.dequantized(model.get_submodule(DOWN)))


def schemes_by_name(folder, model):
    """The format that each module gets by its name alone."""
    return {
        name: group["format"]
        for group in quantization_config(folder)["config_groups"].values()
        for target in group["targets"]
        for name, module in model.named_modules()
        if re.match(target.removeprefix("re:"), name)
    }


def test_mixed_schemes_name_every_layer(tmp_path, caplog):
    """vLLM would give its gate_up_proj the scheme of "Linear", before it looked up gate_proj and up_proj."""
    model = decoder(num_hidden_layers=3, tie_word_embeddings=True)
    torchweld.quantize_(model, "fp8", ignore=["*.mlp", "*.1.self_attn.o_proj"])
    torchweld.quantize_(model, "int4", ignore=["*.0.mlp", "*.o_proj"])
    check_readers(saved(model, tmp_path), model)
    assert "Could not match" not in caplog.text
    formats = {QuantLinear: "float-quantized", WeightOnlyLinear: "pack-quantized"}
    assert schemes_by_name(tmp_path, model) == {
        name: formats[kind] for name, layer in model.named_modules() for kind in formats if isinstance(layer, kind)
    }
    config = quantization_config(tmp_path)
    assert config["format"] == "mixed-precision"
    assert all("Linear" not in group["targets"] for group in config["config_groups"].values())
    assert set(config["ignore"]) >= {"lm_head", "model.layers.1.self_attn.o_proj", "model.layers.0.mlp.up_proj"}
    assert_same_bits(
        output(in_transformers(tmp_path, transformers.AutoModel)), output(in_transformers(tmp_path, type(model)).model)
    )


@pytest.mark.sweep(quant=["int4"])
@pytest.mark.parametrize("quant", ["fp8", "fp8-weights", "int4"])
def test_experts_that_were_ignored_stay_unquantized(quant, tmp_path):
    """In vLLM, "Linear" would cover them."""
    model = torchweld.quantize_(decoder("mixtral", num_local_experts=2), quant, ignore=["*.experts"])
    assert typical_error(output(in_transformers(saved(model, tmp_path), type(model))), output(model)) < 1e-5
    assert sorted(schemes_by_name(tmp_path, model)) == [f"model.layers.0.self_attn.{each}_proj" for each in "koqv"]


def test_a_quantized_head_is_tied_no_longer(tmp_path):
    model = with_layers(QuantLinear.from_linear, decoder(tie_word_embeddings=True), ["lm_head"])
    check_readers(saved(model, tmp_path), model)
    assert list(schemes_by_name(tmp_path, model)) == ["lm_head"]  # "Linear" is no head in vLLM
    assert model.config.tie_word_embeddings


def test_layers_that_share_weights(tmp_path):
    model = decoder(num_hidden_layers=2)
    first, second = model.model.layers
    second.mlp, second.input_layernorm = first.mlp, first.input_layernorm
    second.self_attn.q_proj.weight = first.self_attn.q_proj.weight
    check_readers(saved(torchweld.quantize_(model, "fp8"), tmp_path), model)


def test_kv_cache_scales_without_quantized_layers(tmp_path):
    model = torchweld.load(write(tmp_path, decoder(), LAYOUTS["ct_static_kv"], ("_proj", "lm_head")), device="cpu")
    check_readers(saved(model, tmp_path), model)


@pytest.mark.sweep(name=["BertForMaskedLM", "T5ForConditionalGeneration", "NomicBertModel"], quant=["fp8"])
@pytest.mark.parametrize("quant", ["fp8", "int4"])
@pytest.mark.parametrize("name", MODELS)
def test_other_architectures(name, quant, tmp_path):
    model = torchweld.quantize_(built(name), quant)
    if name.startswith("T5") and quant == "int4":  # transformers reads T5's `weight` before it unpacks any checkpoint
        check_torchweld_reads(saved(model, tmp_path), model)
        return
    check_readers(saved(model, tmp_path), model)
    if model.can_generate():
        theirs, arguments = in_transformers(tmp_path, type(model)), {"input_ids": TOKENS, "max_new_tokens": 2}
        assert torch.equal(theirs.generate(**arguments), model.generate(**arguments))


@pytest.mark.parametrize(
    ("quant", "prefix"), [("int4", "language_model.model.layers"), ("fp8", "model.language_model.layers")]
)
def test_names_on_disk(quant, prefix, tmp_path):
    save(tmp_path / "plain", built("Mistral3ForConditionalGeneration").bfloat16())
    model = torchweld.load(tmp_path / "plain", quant, device="cpu")
    check_torchweld_reads(folder := saved(model, tmp_path / "saved"), model)
    names = read_tensors(folder).keys()
    assert f"{prefix}.0.mlp.up_proj.weight_scale" in names
    assert all("language_model.model.layers" in name for name in read_tensors(tmp_path / "plain").keys() - names)
    assert "multi_modal_projector.linear_1" in quantization_config(folder)["ignore"]
    assert typical_error(output(in_transformers(folder, type(model))), output(model)) < 0.02  # a few steps of bf16
    live = read_tensors(saved(model, folder, save_original_format=False))
    assert "model.multi_modal_projector.linear_1.weight" in live


def test_the_base_of_a_model_is_saved_alone(llama_folder, tmp_path):
    base = torchweld.load(llama_folder, "fp8", device="cpu").model
    check_readers(saved(base, tmp_path), base)


def test_a_model_of_which_only_a_part_was_given_to_quantize(tmp_path):
    model = decoder()
    torchweld.quantize_(model.model.layers[0].mlp, "fp8")
    check_readers(saved(model, tmp_path), model)


def test_a_subclass_that_saves_more(tmp_path):
    class LlamaForCausalLM(transformers.LlamaForCausalLM):
        def save_pretrained(self, folder):
            super().save_pretrained(save_directory=folder)
            (folder / "notes").touch()

    model = torchweld.quantize_(LlamaForCausalLM(decoder().config).eval(), "int4")
    check_torchweld_reads(saved(model, tmp_path), model)
    assert (tmp_path / "notes").exists()


def test_a_model_with_no_codes_is_saved_as_ever(tmp_path):
    quantized()
    model = decoder()
    inspect.unwrap(transformers.PreTrainedModel.save_pretrained)(model, tmp_path / "theirs")
    assert contents(saved(model, tmp_path / "ours")) == contents(tmp_path / "theirs")


def test_shards_replace_one_file_and_the_other_way(tmp_path):
    model = quantized()
    single = contents(saved(model, tmp_path))
    model.save_pretrained(str(tmp_path), True, max_shard_size="100KB", safe_serialization=True)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(shards := {path.name for path in tmp_path.glob("*.safetensors")}) > 2
    assert shards == set(index["weight_map"].values())
    check_readers(tmp_path, model)
    assert contents(saved(model, tmp_path)) == single


@pytest.mark.parametrize("quant", ["fp8", "int4"])
def test_a_given_state_dict_is_saved_in_place_of_the_models(quant, tmp_path):
    model, other = quantized(quant), quantized(quant)
    before, state = output(model), other.state_dict()
    check_torchweld_reads(saved(model, tmp_path, state_dict=state), other)
    assert_same_bits(output(model), before)
    assert state.keys() == other.state_dict().keys()
    with pytest.raises(ValueError, match="q_proj cannot be saved: the state dict does not fit"):
        model.save_pretrained(tmp_path, state_dict=decoder().state_dict())


def test_a_variant_shares_its_folder_with_no_other(tmp_path):
    model = quantized()
    before = contents(saved(model, tmp_path, variant="fp8"))
    assert typical_error(output(in_transformers(tmp_path, type(model), variant="fp8")), output(model)) < 1e-5
    with pytest.raises(ValueError, match=r"holds model\.fp8\.safetensors, another variant"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_only_the_main_process_writes(tmp_path):
    before = contents(saved(quantized(), tmp_path))
    assert contents(saved(quantized("int4"), tmp_path, is_main_process=False)) == before


def test_a_save_that_fails_between_shards_leaves_the_old_model(tmp_path, monkeypatch):
    save(tmp_path, decoder(), byte_tokenizer())
    before, write_shard = contents(tmp_path), transformers.modeling_utils.safe_save_file

    def fail_on_the_second(tensors, file, metadata):
        if "00002-of" in file:
            raise OSError("No space left on device")
        write_shard(tensors, file, metadata)

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fail_on_the_second)
    with pytest.raises(OSError, match="No space"):
        quantized().save_pretrained(tmp_path, max_shard_size="100KB")
    assert contents(tmp_path) == before


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        quantized().save_pretrained(tmp_path / "file")


def bare_codes(**arguments):
    return lambda linear: QuantLinear(*ops.quantize(linear.weight, ops.Quant()), **arguments)


def filled(code, dtype, scale):
    return lambda linear: QuantLinear(torch.full(linear.weight.shape, code).to(dtype), torch.tensor([scale]))


def without_kv_scales_in_one_layer(folder):
    original = decoder(num_hidden_layers=2)
    return torchweld.load(write(folder, original, LAYOUTS["ct_static_kv"], ("lm_head", "layers.0")), device="cpu")


REFUSED = {
    "no upper bound": lambda _: with_layers(bare_codes(input_quant=ops.Quant(scale_ub=torch.ones(1)))),
    "powers of two": lambda _: with_layers(bare_codes(input_quant=ops.Quant(power_of_two=True))),
    "NaN or ±240": lambda _: with_layers(filled(240.0, torch.float8_e4m3fnuz, 1.0)),
    "weight_scale is not positive": lambda _: with_layers(filled(1.0, FP8, 0.0)),
    "only as NVFP4 or MXFP4": lambda _: with_layers(weight_only("fp4", 64)),
    "global scale only for NVFP4": lambda _: with_layers(weight_only("int8", 64, global_scale=3.0)),
    "scales are not finite": lambda _: with_layers(
        lambda _: WeightOnlyLinear(
            Unpacked(WeightFormat("int8"), torch.ones(128, 256).byte(), torch.full((128, 1), torch.inf))
        )
    ),
    "it has a bias": lambda _: with_layers(bare_codes(bias=torch.ones(128))),
    "not Conv1D": lambda _: quantized(kind="gpt2"),
    "part of a split model": lambda _: with_layers(lambda _: QuantLinear.from_linear(torch.nn.Linear(128, 128, False))),
    "always ties": lambda _: with_layers(QuantLinear.from_linear, built("T5ForConditionalGeneration"), ["lm_head"]),
    "vLLM reads both by one": lambda _: torchweld.quantize_(
        torchweld.quantize_(decoder(), "fp8", ignore=["*.k_proj"]), "int8"
    ),
    "all layers or none": without_kv_scales_in_one_layer,
    "meta device": lambda _: quantized().to("meta"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_expressed_is_refused_before_anything_is_written(message, tmp_path):
    model = REFUSED[message](tmp_path)
    with pytest.raises(ValueError, match=f"cannot be saved: .*{message}"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_saving_changes_nothing_on_the_model(tmp_path):
    model = with_layers(QuantLinear.from_linear, quantized(tie_word_embeddings=True), ["lm_head"])
    attributes, config, state = dict(vars(model)), copy.deepcopy(vars(model.config)), copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path)
    assert (vars(model), vars(model.config)) == (attributes, config)
    for key, tensor in model.state_dict().items():
        assert_same_bits(tensor, state[key])


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_saves_its_own_weights(duplicate, tmp_path):
    model = quantized()
    other = duplicate(model)
    other.load_state_dict(quantized().state_dict())
    check_torchweld_reads(saved(other, tmp_path), other)
    check_torchweld_reads(saved(model, tmp_path), model)


@pytest.mark.parametrize("name", ["model_int8.pt", "model_kv.pt"])
def test_a_model_that_the_first_release_pickled(name, tmp_path):
    model = torch.load(Path(__file__).parents[1] / "format1" / name, weights_only=False)["model"]
    check_torchweld_reads(saved(model, tmp_path), model)
    check_torchweld_reads(saved(pickled(model), tmp_path), model)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["fp8", "int4"])
def test_saving_makes_no_second_copy_on_the_gpu(quant, tmp_path):
    model = quantized(quant, num_hidden_layers=64).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.save_pretrained(tmp_path)
    assert torch.cuda.max_memory_allocated() - before < sum(each.nbytes for each in model.buffers()) / 4


def test_an_adapter_is_saved_alone(tmp_path):
    peft = pytest.importorskip("peft")
    model = decoder()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["down_proj"]))
    torchweld.quantize_(model, "fp8", ignore=["*.down_proj"]).save_pretrained(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "generation_config.json",
    ]


@pytest.mark.parametrize("ignore", [[], ["*.down_proj"]])
def test_a_model_inside_a_peft_wrapper_is_saved_once_it_is_merged(ignore, tmp_path):
    peft = pytest.importorskip("peft")
    model = torchweld.quantize_(decoder(), "fp8", ignore=ignore)
    wrapper = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False))
    with pytest.raises(ValueError, match=r"down_proj.* cannot be saved: .* merge"):
        model.save_pretrained(tmp_path)
    check_readers(saved(wrapper.merge_and_unload(), tmp_path), model)


def test_a_sentence_transformer(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tokenizer, texts = byte_tokenizer(None), ["A first sentence", "and another one."]
    tokenizer.pad_token = "<bot>"
    bert = transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=260, initializer_range=0.15))
    model = library.SentenceTransformer(str(save(tmp_path / "plain", bert, tokenizer)), device="cpu")
    plain = model.encode(texts, convert_to_tensor=True)
    expected = torchweld.quantize_(model, "fp8").encode(texts, convert_to_tensor=True)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    pytest.importorskip("compressed_tensors")
    again = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu").encode(texts, convert_to_tensor=True)
    assert relative_error(again, expected) < 1e-5 < 1e-3 < relative_error(plain, expected)


def test_without_compressed_tensors_we_save_and_load_and_transformers_raises(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    monkeypatch.setattr("transformers.utils.quantization_config.is_compressed_tensors_available", lambda: False)
    model = quantized()
    check_torchweld_reads(saved(model, tmp_path), model)
    with pytest.raises(ImportError, match="compressed-tensors"):
        transformers.AutoModel.from_pretrained(tmp_path)
