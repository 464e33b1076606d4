"""`quantize_` on modules in memory."""

import copy
import io

import pytest
import torch
import transformers
from support.checks import assert_same_bits, relative_error
from support.models import save
from support.saving import decoder, output
from torch.nn import Linear, ModuleDict, ReLU, Sequential
from torch.nn.utils import parametrizations, prune

import torchweld
from torchweld._checkpoint import rounding
from torchweld._checkpoint.schemes import ON_LOAD
from torchweld._ops.quantized_layer import QuantizedLayer

SCHEMES = list(ON_LOAD)
BOTH_KINDS = ["fp8", "int4"]  # one for each class of layer


def quantized_names(module):
    return [name for name, layer in module.named_modules(remove_duplicate=False) if isinstance(layer, QuantizedLayer)]


def mlp(**arguments):
    return Sequential(Linear(128, 256, **arguments), ReLU(), Linear(256, 64, **arguments))


def t5():
    sizes = {"d_model": 128, "d_ff": 128, "d_kv": 32, "num_heads": 4, "num_layers": 1, "vocab_size": 256}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()


def gpt2():
    config = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=4, vocab_size=256, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def bert():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=256, **sizes)).eval()


def with_rounded_weights(original, quantized):
    """An ordinary model that has the values of the codes."""
    twin = copy.deepcopy(original)
    for name in quantized_names(quantized):
        twin.get_submodule(name).weight.data = rounding.dequantized(quantized.get_submodule(name))
    return twin


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [decoder, gpt2, t5, bert], ids=lambda make: make.__name__)
@pytest.mark.parametrize("quant", SCHEMES)
def test_the_layers_and_codes_are_those_of_load(quant, make, dtype, device, tmp_path):
    loaded = torchweld.load(save(tmp_path, make().to(dtype)), quant, device=device)
    model = type(loaded).from_pretrained(tmp_path).to(device)
    assert torchweld.quantize_(model, quant) is model
    assert quantized_names(model) == quantized_names(loaded) != []
    state, expected = model.state_dict(), loaded.state_dict()
    assert state.keys() == expected.keys()
    for key in state:
        assert_same_bits(state[key], expected[key])
    # The attention's code differs, and in 16 bits so may its roundings.
    model.set_attn_implementation("eager")
    loaded.set_attn_implementation("eager")
    assert_same_bits(output(model), output(loaded))


@pytest.mark.parametrize("quant", SCHEMES)
def test_a_plain_module_stays_close_and_frees_its_weights(quant, device):
    original, x = mlp(device=device), torch.randn(5, 128, device=device)
    model = torchweld.quantize_(copy.deepcopy(original), quant)
    assert 0 < relative_error(model(x).detach(), original(x).detach()) < (0.15 if quant == "int4" else 0.07)
    assert [name for name, _ in model.named_parameters()] == ["0.bias", "2.bias"]
    assert sum(each.nbytes for each in model.buffers()) < 0.3 * (original[0].weight.nbytes + original[2].weight.nbytes)


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_gradients_pass_through_as_if_the_weights_were_their_values(quant):
    original, x = Sequential(Linear(128, 64)), torch.randn(5, 128, requires_grad=True)
    with torch.inference_mode():  # the codes must still be usable in training
        model = torchweld.quantize_(original, quant)
    grad = torch.randn(5, 64)
    model(x).backward(grad)
    torch.testing.assert_close(x.grad, grad @ rounding.dequantized(model[0]))
    torch.testing.assert_close(model[0].bias.grad, grad.sum(0))


def test_hooks_and_the_training_flag_carry_over():
    model, seen = mlp(), []
    handle = model[0].register_forward_hook(lambda layer, *_: seen.append(layer))
    model[2].eval()
    torchweld.quantize_(model, "fp8")(torch.randn(1, 128))
    handle.remove()
    model(torch.randn(1, 128))
    assert seen == [model[0]]
    assert (model[0].training, model[2].training) == (True, False)


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_copies_pickles_and_state_dicts_give_the_same_outputs(quant):
    model, x, file = torchweld.quantize_(mlp(), quant), torch.randn(3, 128), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    other = torchweld.quantize_(mlp(), quant)
    other.load_state_dict(model.state_dict())
    for each in (copy.deepcopy(model), torch.load(file, weights_only=False), other):
        assert_same_bits(each(x), model(x))
        assert_same_bits(each[0].weight.clone(), model[0].weight.clone())


# Sharing


def addresses(layer):
    return [each.data_ptr() for each in layer.buffers()]


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_shared_layers_and_weights_stay_shared(quant, device):
    one, twin, other = (Linear(128, 128) for _ in range(3))
    twin.weight = one.weight
    model = torchweld.quantize_(Sequential(one, one, twin, other), quant)
    for each in (copy.deepcopy(model), model.to(device, torch.bfloat16)):
        assert each[0] is each[1]
        assert addresses(each[0]) == addresses(each[2]) != addresses(each[3])
        assert not torch.equal(each[0].bias, each[2].bias)
    assert model[2].bias is twin.bias


def test_a_weight_that_anything_else_holds_is_left_alone():
    model = ModuleDict({name: Linear(128, 128) for name in ("out", "first", "second", "free")})
    model["embed"] = torch.nn.Embedding(128, 128)
    model["out"].weight, model["second"].weight = model["embed"].weight, model["first"].weight
    assert quantized_names(torchweld.quantize_(model, "fp8", ignore=["second"])) == ["free"]


# What is left alone


def test_heads_and_routers_are_left_alone_but_not_an_mlps_gate():
    moe = ModuleDict({"gate": Linear(128, 2), "experts": Sequential(Linear(128, 128))})
    parts = {"moe": moe, "mlp": ModuleDict({"gate": Linear(128, 128)})}
    model = ModuleDict(parts | {name: Linear(128, 4) for name in ("router", "lm_head", "classifier")})
    assert quantized_names(torchweld.quantize_(model, "int8")) == ["moe.experts.0", "mlp.gate"]


def test_a_subclass_that_does_more_than_multiply_is_left_alone():
    class Doubling(Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(Linear):
        pass

    assert quantized_names(torchweld.quantize_(Sequential(Doubling(128, 128), Renamed(128, 8)), "fp8")) == ["1"]


def test_ignore_takes_whole_modules_and_a_second_call_takes_the_rest():
    model = torchweld.quantize_(decoder(), "fp8", ignore=iter(["*.mlp", "*.[kv]_proj"]))
    assert [name.rpartition(".")[2] for name in quantized_names(model)] == ["q_proj", "o_proj"]
    first = model.model.layers[0].self_attn.q_proj
    assert len(quantized_names(torchweld.quantize_(model, "int4"))) == 7
    assert model.model.layers[0].self_attn.q_proj is first


# Code that reads a layer's weight


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_the_weight_reads_as_values_in_the_modules_dtype(quant):
    model = torchweld.quantize_(mlp(dtype=torch.bfloat16), quant)
    for dtype in (torch.bfloat16, torch.float32):
        weight, expected = model.to(dtype)[0].weight, rounding.dequantized(model[0]).to(dtype)
        assert (weight.dtype, weight.shape, weight.device) == (dtype, (256, 128), expected.device)
        assert_same_bits(weight.t()[3:5] * 1, expected.t()[3:5])
        assert weight.tolist() == expected.tolist()


def test_a_layer_of_load_still_shows_its_codes(llama_folder):
    layer = torchweld.load(llama_folder, "fp8", device="cpu").model.layers[0].mlp.up_proj
    assert (type(layer), layer.weight.dtype) == (torchweld.nn.QuantLinear, torch.float8_e4m3fn)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data[0].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: torch.nn.init.normal_(layer.weight),
        lambda layer: torch.zeros(256, 128, out=layer.weight),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: setattr(layer.weight, "data", torch.zeros(256, 128)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.zeros(256, 128))),
    ],
)
@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_a_write_to_the_weight_raises_since_it_would_be_lost(quant, write):
    with pytest.raises(RuntimeError, match="read-only"):
        write(torchweld.quantize_(mlp(), quant)[0])


@pytest.mark.parametrize("quant", ["fp8", "int8-weights"])
def test_t5_casts_its_input_to_the_dtype_of_a_quantized_weight(quant):
    """Outside its model, nothing says that `wo` is to stay as it is."""
    original, x = t5().encoder.block[0].layer[1].DenseReluDense, 4 * torch.randn(2, 5, 128)
    block = torchweld.quantize_(copy.deepcopy(original), quant)
    assert quantized_names(block) == ["wi", "wo"]
    expected = block.wo(block.wi(x).relu())
    assert_same_bits(block(x), expected)
    assert relative_error(expected, original(x).detach()) < 0.07
    assert_same_bits(torch.compile(block, backend="aot_eager", fullgraph=True)(x), expected)


def test_pytorchs_transformer_layer_multiplies_by_weights_itself():
    original = torch.nn.TransformerEncoderLayer(128, 4, 128, batch_first=True).eval()
    model, x = torchweld.quantize_(copy.deepcopy(original), "int4"), torch.randn(2, 5, 128)
    assert quantized_names(model) == ["self_attn.out_proj", "linear1", "linear2"]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(model(x), with_rounded_weights(original, model)(x))


def test_mamba_multiplies_by_a_weight_itself():
    config = transformers.MambaConfig(hidden_size=32, state_size=4, num_hidden_layers=1, vocab_size=256)
    original = transformers.MambaForCausalLM(config).eval()
    model = torchweld.quantize_(copy.deepcopy(original), "int8-weights")
    assert "backbone.layers.0.mixer.dt_proj" in quantized_names(model)
    torch.testing.assert_close(output(model), output(with_rounded_weights(original, model)))


def test_a_quantized_module_fuses():
    model, x = torchweld.quantize_(Sequential(torch.nn.RMSNorm(128), Linear(128, 64)), "fp8"), torch.randn(4, 128)
    with torch.no_grad():
        assert torchweld.explain(model, x).counts["norm_quant"] == 1
        assert relative_error(torch.compile(model, backend="torchweld", fullgraph=True)(x), model(x)) < 1e-5


# Errors


def snapshot(module):
    tables = [(name, each, type(each), sorted(vars(each))) for name, each in module.named_modules()]
    return tables, len(module._load_state_dict_pre_hooks)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: layer.weight.data[3].fill_(torch.nan), r"2\.weight holds NaN"),
        (lambda layer: layer.double(), "2 has a weight of dtype torch.float64"),
        (lambda layer: layer.to("meta"), "2 has its weight on the meta device"),
        (parametrizations.weight_norm, "2 has a parametrized or pruned weight"),
        (lambda layer: prune.identity(layer, "weight"), "2 has a parametrized or pruned weight"),
        (lambda layer: layer.register_buffer("mask", torch.ones(1)), "2 has state"),
        (lambda layer: setattr(layer, "forward", lambda x: x), "2 has had its forward replaced"),
    ],
)
def test_a_layer_that_cannot_be_quantized_is_named_and_nothing_changes(spoil, message):
    spoil((model := mlp())[2])
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        torchweld.quantize_(model, "fp8")
    assert snapshot(model) == before
    assert quantized_names(torchweld.quantize_(model, "fp8", ignore=["2"])) == ["0"]


def test_an_interrupt_after_the_layers_are_swapped_changes_nothing(monkeypatch):
    def interrupt(model):
        assert quantized_names(model)
        raise KeyboardInterrupt

    monkeypatch.setattr("torchweld._ops.fixed_buffers.check_first", interrupt)
    before, logits = snapshot(model := decoder()), output(model)
    with pytest.raises(KeyboardInterrupt):
        torchweld.quantize_(model, "fp8")
    assert snapshot(model) == before
    assert_same_bits(output(model), logits)


@pytest.mark.parametrize(
    ("make", "quant", "ignore", "error", "message"),
    [
        (dict, "fp8", (), TypeError, "takes a torch.nn.Module"),
        (mlp, "fp4", (), ValueError, "choose from fp8, "),
        (mlp, None, (), ValueError, "quant=None is not supported"),
        (mlp, "fp8", "0", TypeError, r"write ignore=\['0'\]"),
        (mlp, "fp8", [0], TypeError, "patterns of module names"),
        (decoder, "fp8", ["q_proj"], ValueError, "'q_proj' matches no module"),
        (mlp, "fp8", ["*"], ValueError, "has no linear layers to quantize"),
        (lambda: Linear(4, 4), "fp8", (), ValueError, "wrap it in a torch.nn.Sequential"),
    ],
)
def test_bad_arguments(make, quant, ignore, error, message):
    with pytest.raises(error, match=message):
        torchweld.quantize_(make(), quant, ignore=ignore)
