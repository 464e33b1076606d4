"""Quantizing models that rearrange their weights on load, rewrite them as they run, or flatten their experts."""

import pytest
import torch
from support.architectures import answers, engine, greedy_answers, tiny
from support.checkpoints import FP8, LAYOUTS, edit_config, edit_tensors
from support.checks import assert_same_bits, relative_error
from support.models import save, tiny_decoder
from support.saving import output
from transformers import LlamaForCausalLM

from torchweld import load, quantize_
from torchweld._ops.quantized_layer import QuantizedLayer


def quantized_names(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, QuantizedLayer)}


def store_as_codes(folder, key):
    edit_tensors(folder, lambda each: each.update({key: each[key].to(FP8), f"{key}_scale": torch.ones(1)}))
    edit_config(folder, lambda config: config.update(quantization_config=LAYOUTS["fp8_dynamic"].config))


@pytest.mark.sweep(kind=["hrm_text"], quant=["int4"])
@pytest.mark.parametrize("quant", ["fp8", "int4"])
@pytest.mark.parametrize("kind", ["hrm_text", "longcat_flash"])
def test_weights_that_transformers_cuts_up_or_joins_on_load(kind, quant, tmp_path):
    loaded = load(save(tmp_path, model := tiny(kind)), quant, device="cpu")
    assert quantized_names(loaded) == quantized_names(quantize_(model, quant)) != set()
    assert_same_bits(output(loaded), output(model))


@pytest.mark.full
def test_codes_that_transformers_would_cut_up_are_refused(tmp_path):
    store_as_codes(save(tmp_path, tiny("hrm_text")), "model.L_module.layers.0.attn.gqkv_proj.weight")
    with pytest.raises(ValueError, match=r"rearranges or casts model\.L_module\.layers\.0\.self_attn"):
        load(tmp_path, device="cpu")


def rwkv(rescale_every):
    return tiny_decoder("rwkv", attention_hidden_size=64, num_hidden_layers=2, rescale_every=rescale_every)


def test_layers_that_a_model_rewrites_as_it_runs_stay_unquantized(tmp_path):
    """Its first forward halves two weights of the second block."""
    loaded, live = load(save(tmp_path, rwkv(1)), "int8-weights", device="cpu"), load(tmp_path, device="cpu")
    left = quantized_names(quantize_(rwkv(0), "int8-weights")) - quantized_names(loaded)
    assert left == {f"rwkv.blocks.{n}.{name}" for n in (0, 1) for name in ("attention.output", "feed_forward.value")}
    assert_same_bits(output(loaded), output(quantize_(live, "int8-weights")))
    assert 0 < relative_error(output(loaded), output(load(tmp_path, device="cpu"))) < 0.02


def test_a_rewrite_by_an_operator_in_a_subclass_is_found():
    class Halving(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            self.model.layers[0].mlp.down_proj.weight /= 2
            return super().forward(*args, **kwargs)

    plain = tiny_decoder("llama")
    halving = quantize_(Halving(plain.config), "int8-weights")
    left = quantized_names(quantize_(plain, "int8-weights")) - quantized_names(halving)
    assert left == {"model.layers.0.mlp.down_proj"}


@pytest.mark.full
def test_llm_runs_a_quantized_model_that_rewrites_weights(tmp_path):
    expected = greedy_answers(quantize_(load(save(tmp_path, tiny("rwkv")), device="cpu"), "fp8"))
    assert answers(engine(tmp_path, quant="fp8", device="cpu")) == expected


def test_codes_that_a_model_would_rewrite_are_refused(tmp_path):
    store_as_codes(save(tmp_path, rwkv(1)), key := "rwkv.blocks.1.attention.output.weight")
    with pytest.raises(ValueError, match=f"{key} holds 8-bit codes, but RwkvForCausalLM rewrites that weight"):
        load(tmp_path, device="cpu")


def test_experts_in_one_matrix_get_a_warning_and_a_remark(tmp_path, caplog):
    llm = engine(save(tmp_path, tiny("dbrx")), quant="fp8", device="cpu")
    remarks = [each.module for each in llm.report.missed if "never quantized" in each.reason]
    assert remarks == [f"transformer.blocks.{n}.ffn.experts.mlp" for n in range(4)]
    assert caplog.text.count("DbrxExpertGLU runs as transformers wrote it") == 1
