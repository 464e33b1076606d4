"""`load` builds the class that the config names, and `LLM` takes only those that continue text."""

import pytest
import torch
import transformers
from support.checkpoints import FP8, LAYOUTS, edit_config, edit_tensors
from support.checks import assert_same_bits, relative_error
from support.models import save, tiny_decoder

import torchweld
from torchweld import LLM, SamplingParams
from torchweld.nn import QuantLinear

TOKENS = torch.tensor([[5, 9, 200, 31, 7]])
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 260, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": None}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
T5 = {"vocab_size": 260, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 32}
# The arguments of each one's config, and how many of its layers `quant` takes.
MODELS = {
    "LlamaForSequenceClassification": ({**TEXT, "tie_word_embeddings": True}, 7),
    "LlamaModel": (TEXT, 7),
    "BertForSequenceClassification": ({**SIZES, "vocab_size": 260}, 6),
    "BertForMaskedLM": ({**SIZES, "vocab_size": 260}, 6),
    "T5ForConditionalGeneration": (T5, 14),
    "T5EncoderModel": (T5, 5),
    "Mistral3ForConditionalGeneration": (
        {
            "text_config": {**TEXT, "model_type": "mistral"},
            "vision_config": {**SIZES, "model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14},
        },
        7,
    ),
    "Qwen3VLForConditionalGeneration": (
        {
            "text_config": {**TEXT, "rope_parameters": MROPE},
            "vision_config": {**QWEN_VISION, "num_position_embeddings": 4, "deepstack_visual_indexes": []},
        },
        7,
    ),
}
WRAPPERS = list(MODELS)[-2:]


def built(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name][0])).eval().requires_grad_(False)


def output(model):
    more = {"decoder_input_ids": TOKENS[:, :3]} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **more)[0]


def as_checkpoint(folder, quantized, config):
    """Puts the codes and scales of a model that `quant="fp8"` made in place of the weights in its folder."""
    layers = {name: layer for name, layer in quantized.named_modules() if isinstance(layer, QuantLinear)}

    def swap(tensors):
        for name, layer in layers.items():
            values = layer.weight.float() * layer.weight_scale
            (key,) = [k for k, t in tensors.items() if t.shape == values.shape and relative_error(values, t) < 0.1]
            tensors[key], tensors[f"{key}_scale"] = layer.weight, layer.weight_scale
            assert key.endswith(f"{name.rpartition('.')[2]}.weight")

    edit_tensors(folder, swap)
    edit_config(folder, lambda fields: fields.update(quantization_config=config))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_the_class_that_the_config_names(name, tmp_path):
    original = built(name)
    plain, quantized = (torchweld.load(save(tmp_path, original), quant, device="cpu") for quant in (None, "fp8"))
    assert type(plain) is type(quantized) is type(original)
    assert relative_error(output(plain), output(original)) < 1e-6
    assert sum(isinstance(module, QuantLinear) for module in quantized.modules()) == MODELS[name][1]
    assert 0 < relative_error(output(quantized), output(original)) < 0.1
    stored = torchweld.load(as_checkpoint(tmp_path, quantized, LAYOUTS["fp8_dynamic"].config), device="cpu")
    assert_same_bits(output(stored), output(quantized))


@pytest.mark.parametrize("name", ["LlamaForSequenceClassification", "BertForMaskedLM", "T5ForConditionalGeneration"])
def test_llm_refuses_a_model_that_is_not_causal(name, tmp_path):
    with pytest.raises(ValueError, match=f"causal language models, and this {name} is not one"):
        LLM(save(tmp_path, built(name)), device="cpu", backend=None)


@pytest.mark.parametrize("name", WRAPPERS)
def test_llm_runs_the_text_side_of_a_wrapper(name, tmp_path):
    original, prompts = built(name), [[5, 9, 200], [31]]
    llm = LLM(save(tmp_path, original), device="cpu", backend=None)
    for prompt, result in zip(prompts, llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4)), strict=True):
        tokens = torch.tensor([prompt + result.outputs[0].token_ids])
        assert original(input_ids=tokens).logits[0, -5:-1].argmax(-1).tolist() == result.outputs[0].token_ids


@pytest.mark.parametrize("prefix", ["model.language_model.layers", "language_model.model.layers"])
@pytest.mark.parametrize("tool", ["ct_token", "quark_token"])
def test_a_pattern_may_use_the_name_on_disk_or_in_the_live_model(tool, prefix, tmp_path):
    quantized = torchweld.load(save(tmp_path, built(WRAPPERS[0])), "fp8", device="cpu")
    config = dict(LAYOUTS[tool].config)
    if tool == "ct_token":
        config["config_groups"] = {"group_0": {**config["config_groups"]["group_0"], "targets": [f"re:{prefix}"]}}
    else:
        config.update(layer_quant_config={f"{prefix}.*": config["global_quant_config"]}, global_quant_config={})
    assert_same_bits(
        output(torchweld.load(as_checkpoint(tmp_path, quantized, config), device="cpu")), output(quantized)
    )


def test_a_layer_that_t5_keeps_in_fp32_is_not_quantized(tmp_path):
    model = torchweld.load(save(tmp_path, built("T5EncoderModel")), "fp8", "float16", "cpu")
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert output(model).isfinite().all()
    key = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    edit_tensors(tmp_path, lambda t: t.update({key: t[key].to(FP8), f"{key}_scale": torch.ones(1)}))
    edit_config(tmp_path, lambda config: config.update(quantization_config=LAYOUTS["fp8_dynamic"].config))
    with pytest.raises(ValueError, match=f"{key} holds FP8 codes"):
        torchweld.load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("names", "message"),
    [(["LlamaForRewardModel"], "names no class"), (None, "score.weight is unused"), (["BertModel"], "names no class")],
)
def test_a_head_is_not_dropped_for_want_of_a_known_class(names, message, tmp_path):
    edit_config(save(tmp_path, built("LlamaForSequenceClassification")), lambda c: c.update(architectures=names))
    with pytest.raises(ValueError, match=message):
        torchweld.load(tmp_path, device="cpu")


@pytest.mark.parametrize("names", [None, ["LLaMAForCausalLM"], ["MistralForCausalLM"]])
def test_a_causal_model_goes_by_its_type_if_its_name_does_not_fit(names, tmp_path):
    edit_config(save(tmp_path, tiny_decoder(num_hidden_layers=1)), lambda config: config.update(architectures=names))
    assert type(torchweld.load(tmp_path, device="cpu")) is transformers.LlamaForCausalLM
