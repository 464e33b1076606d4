"""A state dict gives the numbers of the model that it came from, or an error that changes nothing."""

import copy

import pytest
import torch
from support.checkpoints import FP8, LAYOUTS, edit_tensors, write
from support.checks import assert_same_bits
from support.models import tiny_decoder

import torchweld
from torchweld.nn import QuantLinear

TOKENS = torch.tensor([[5, 9, 200, 31, 7]])
ATTENTION, DOWN = "model.layers.0.self_attn", "model.layers.0.mlp.down_proj"


def static(folder, device, edit=lambda tensors: None):
    edit_tensors(write(folder, tiny_decoder(num_hidden_layers=1), LAYOUTS["ct_static_kv"]), edit)
    return torchweld.load(folder, device=device)


def assert_refused(module, state, message, **options):
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state, **options)
    for key, tensor in module.state_dict().items():
        assert_same_bits(tensor, before[key])


@pytest.mark.parametrize(
    ("given", "own", "options"),
    [
        ("fp8", "int8", {}),
        ("int8", "fp8", {"assign": True}),
        (None, "fp8", {"strict": False}),
        ("fp8", None, {"strict": False}),
    ],
)
def test_codes_are_never_cast(given, own, options, llama_folder, device):
    state = torchweld.load(llama_folder, given, device=device).state_dict()
    state["model.embed_tokens.weight"] += 1
    assert_refused(torchweld.load(llama_folder, own, device=device), state, "q_proj.weight is torch", **options)


def test_a_load_that_raises_changes_nothing(tmp_path, device):
    model, other = (static(tmp_path / name, device) for name in "ab")
    ones, k_scale = torch.ones(1, device=device), f"{ATTENTION}.kv_rounding.k_scale"
    for key, value, strict, message in [
        ("lm_head.weight", None, True, 'Missing key "lm_head.weight"'),
        ("extra", ones, True, 'Unexpected key "extra"'),
        ("model.norm.weight", ones, False, "size mismatch for model.norm.weight"),
        ("model.norm.weight", [1.0], False, "is a list"),
        ("model.norm.weight", torch.ones(64, device="meta"), False, "has no values"),
        (f"{DOWN}.weight_scale", None, False, "comes without .*weight_scale"),
        (f"{DOWN}.input_scale", None, False, "comes without .*input_scale"),
        (f"{DOWN}.weight_scale_inv", ones, False, "Unexpected key .*weight_scale_inv"),
        (f"{DOWN}.input_scale", ones * torch.nan, True, "input_scale must hold positive"),
        (k_scale, ones * 0, True, "k_scale must hold positive"),
    ]:
        state = {name: each for name, each in (other.state_dict() | {key: value}).items() if each is not None}
        assert_refused(model, state, message, strict=strict)
    assert_refused(torch.compile(model), {f"_orig_mod.{k_scale}": ones}, "Missing key")


def test_layers_in_a_module_of_ones_own_are_checked_together(device):
    def layers(**options):
        return torch.nn.Sequential(*(QuantLinear.from_linear(torch.nn.Linear(32, 32), **options) for _ in "ab"))

    model, state = layers().to(device), layers().state_dict()
    assert_refused(model, state | {"1.weight": state["1.weight"].view(torch.int8)}, f"int8, but needs {FP8}")
    assert_refused(model, layers(input_scale=torch.ones(1)).state_dict(), "input_scale", strict=False)
    assert_refused(model[0], {"weight": state["0.weight"], "weight_scale": state["0.weight_scale"]}, "Missing.*bias")


@pytest.mark.parametrize("layer_by_layer", [False, True])
def test_tied_input_scales_each_get_their_own_value(layer_by_layer, tmp_path, device):
    model = static(tmp_path / "tied", device)
    other = static(tmp_path / "apart", device, lambda tensors: tensors[f"{ATTENTION}.v_proj.input_scale"].mul_(3))
    state = other.state_dict()
    if layer_by_layer:
        for name, layer in other.named_modules():
            if isinstance(layer, QuantLinear):
                model.get_submodule(name).load_state_dict(layer.state_dict())
        state = {key: tensor for key, tensor in state.items() if "_proj" not in key}
    model.load_state_dict(state, strict=not layer_by_layer)
    assert_same_bits(model(TOKENS.to(device)).logits, other(TOKENS.to(device)).logits)
    attention = model.get_submodule(ATTENTION)
    assert layer_by_layer or attention.q_proj.input_scale is attention.k_proj.input_scale


def test_a_state_dict_that_fits_is_written_in_place(tmp_path, device):
    model, other = (static(tmp_path / name, device) for name in "ab")
    model = copy.deepcopy(model)
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    model.load_state_dict(other.state_dict())
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    assert_same_bits(model(TOKENS.to(device)).logits, other(TOKENS.to(device)).logits)


def test_tied_embeddings_take_no_head_that_differs(tmp_path, llama_folder):
    tiny_decoder(tie_word_embeddings=True).save_pretrained(tmp_path)
    state = torchweld.load(llama_folder, device="cpu").state_dict()
    assert_refused(torchweld.load(tmp_path, device="cpu"), state, "lm_head.weight differ, but they are tied")
