import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import edit_config, edit_tensors
from support.checks import assert_same_bits, relative_error, typical_error
from support.graphs import in_layers, rewrites
from support.models import save, tiny_decoder

import torchweld
from torchweld._checkpoint import shards
from torchweld._hf.loading import linears
from torchweld.nn import QuantLinear

TOKENS = torch.tensor([[5, 9, 200, 31, 7]])


@pytest.mark.parametrize("quant", ["fp8", "fp8-block", "int8"])
def test_every_linear_but_the_head_is_quantized(quant, llama_folder, device):
    plain, quantized = (torchweld.load(llama_folder, each, device=device) for each in (None, quant))
    assert isinstance(quantized, transformers.LlamaForCausalLM)
    assert (quantized.dtype, quantized.device.type) == (torch.float32, device)
    assert sum(isinstance(module, QuantLinear) for module in quantized.modules()) == 3 * 7
    assert type(quantized.lm_head) is torch.nn.Linear
    tokens = TOKENS.to(device)
    assert 0.001 < relative_error(quantized(tokens).logits, plain(tokens).logits) < 0.25
    assert quantized.generate(tokens, max_new_tokens=3, do_sample=False).shape == (1, 8)


@pytest.mark.parametrize(("quant", "block"), [("fp8", (1, 160)), ("int8", (1, 160)), ("fp8-block", (128, 128))])
def test_weights_read_in_pieces_get_the_scale_of_their_own_block(quant, block, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SMALLEST_PIECE", 5000)
    original = tiny_decoder(hidden_size=160, intermediate_size=300, num_hidden_layers=1).requires_grad_(False)
    original.generation_config.max_new_tokens = 7
    model = torchweld.load(save(tmp_path, original), quant, device="cpu")
    assert (model.generation_config.max_new_tokens, model.name_or_path) == (7, str(tmp_path))
    assert_same_bits(model.lm_head.weight, original.lm_head.weight)
    layer, weight = (each.model.layers[0].mlp.up_proj for each in (model, original))
    largest = 127 if quant == "int8" else 448
    scale = torch.nn.functional.max_pool2d(weight.weight.abs()[None], block, ceil_mode=True)[0] / largest
    assert_same_bits(layer.weight_scale, scale)
    scaled = (weight.weight / torch.kron(scale, torch.ones(block))[:300, :160]).clamp(-largest, largest)
    assert_same_bits(layer.weight, (scaled.round() if quant == "int8" else scaled).to(layer.weight.dtype))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embeddings_are_right_and_outlive_their_file(is_tied, dtype, tmp_path, device):
    original = tiny_decoder(num_hidden_layers=1, tie_word_embeddings=is_tied).requires_grad_(False)
    model = torchweld.load(save(tmp_path, original), "int8", dtype=dtype, device=device)
    with (file := tmp_path / "model.safetensors").open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert_same_bits(model.get_parameter(name), original.get_parameter(name).to(device, dtype))


@pytest.mark.parametrize("kind", ["falcon", "gpt2"])
def test_layers_that_only_act_as_a_linear_are_quantized_too(kind, tmp_path):
    sizes = {"vocab_size": 260, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    original = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    model = torchweld.load(save(tmp_path, original), "int8", device="cpu")
    assert sum(isinstance(module, QuantLinear) for module in model.modules()) == 4
    assert relative_error(model(TOKENS).logits, original(TOKENS).logits.detach()) < 0.03


def test_a_subclass_of_linear_that_does_more_is_left_alone():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert not linears.is_linear(Scaled(4, 4))


def test_tied_embeddings_stay_tied_and_dtype_is_chosen(tmp_path, device):
    save(tmp_path, tiny_decoder(tie_word_embeddings=True))
    model = torchweld.load(tmp_path, "fp8", dtype="bfloat16", device=device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.dtype == torch.bfloat16


def test_the_whole_model_compiles_in_one_graph(tmp_path, device):
    model = torchweld.load(save(tmp_path, tiny_decoder(num_hidden_layers=2)), "fp8", device=device)
    tokens = torch.randint(256, (1, 40), device=device)
    with torchweld._compiler.report.collecting() as report:
        logits = torch.compile(model, backend="torchweld", fullgraph=True)(tokens, use_cache=False).logits[0]
    assert rewrites(report) == in_layers(2, "rope_cache")
    assert typical_error(logits, model(tokens, use_cache=False).logits) < 1e-3


def keep_only_a_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_tensors(folder, lambda t: t.pop(UP)), f"lacks 1 .*{UP}"),
        (lambda folder: edit_tensors(folder, lambda t: t.update({UP: t[UP][:5]})), f"{UP} has shape"),
        (
            lambda folder: edit_tensors(folder, lambda t: t.update({f"{UP}_scale": torch.ones(1)})),
            f"{UP}_scale",
        ),
        (lambda folder: os.truncate(folder / "model.safetensors", 20000), "damaged or cut short"),
        (keep_only_a_pickle, "model.safetensors"),
        (lambda folder: edit_config(folder, lambda c: c.update(transformers_weights="a.bin")), "transformers_weights"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "merge the adapter"),
        (lambda folder: edit_config(folder, lambda c: c.update(vocab_size="260")), "not valid.*vocab_size"),
        (lambda folder: edit_config(folder, lambda c: c.update(hidden_act="SILU")), "names 'SILU'"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_bad_checkpoint_is_an_error_that_names_the_cause(damage, message, llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    damage(folder)
    with pytest.raises((ValueError, OSError), match=message):
        torchweld.load(folder, device="cpu")


@pytest.mark.parametrize("quant", [None, "fp8"])
def test_a_scale_that_no_format_defines_is_not_dropped(quant, llama_folder, tmp_path):
    folder, key = shutil.copytree(llama_folder, tmp_path / "model"), "model.layers.0.mlp.up_proj.pre_quant_scale"
    edit_tensors(folder, lambda tensors: tensors.update({key: torch.ones(64)}))
    with pytest.raises(ValueError, match=f"{key} is unused"):
        torchweld.load(folder, quant, device="cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quant": "int3"}, "choose from fp8"),
        ({"dtype": torch.float64}, "choose from float16, bfloat16, float32"),
        ({"device": "gpu"}, "is not a device"),
        ({"device": "mps"}, "is not supported"),
        ({"device": "cuda:99"}, "is not available"),
    ],
)
def test_bad_arguments(arguments, message, llama_folder):
    with pytest.raises(ValueError, match=message):
        torchweld.load(llama_folder, **arguments)


REMOTE_CODE = """
import transformers

class Config(transformers.LlamaConfig):
    model_type = "remote"

class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


@pytest.mark.parametrize("quant", [None, "int8"])
def test_a_checkpoints_own_code_runs_only_when_asked(quant, llama_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(llama_folder, tmp_path / f"remote_{quant}")
    (folder / "own.py").write_text(REMOTE_CODE.replace("remote", folder.name))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, lambda config: config.update(model_type=folder.name, auto_map=classes))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        torchweld.load(folder, quant, device="cpu")
    assert not list(tmp_path.glob("modules/**/own.py"))
    assert type(torchweld.load(folder, quant, device="cpu", trust_remote_code=True)).__name__ == "Model"


def test_no_kernel_gets_the_address_of_a_meta_tensor(llama_folder, monkeypatch):
    """A Triton kernel of another package, such as flash-linear-attention, would run on it."""
    addresses, mlp = [], transformers.models.llama.modeling_llama.LlamaMLP

    def forward(self, x, own=mlp.forward):
        addresses.append(x.data_ptr())
        return own(self, x)

    monkeypatch.setattr(mlp, "forward", forward)
    model = torchweld.load(llama_folder, "fp8", device="cpu")
    assert model.config._attn_implementation == "torchweld"
    assert addresses
    assert all(addresses)
