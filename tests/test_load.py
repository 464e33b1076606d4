import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checks import relative_error
from support.models import save, tiny_decoder

import torchweld
from torchweld.nn import QuantLinear

SAMPLES = os.environ.get("TORCHWELD_SAMPLE_CHECKPOINTS")
TOKENS = torch.tensor([[5, 9, 200, 31, 7]])


def test_fp8_quantizes_every_linear_but_the_head(llama_folder, device):
    plain, quantized = (torchweld.load(llama_folder, quant, device=device) for quant in (None, "fp8"))
    assert isinstance(quantized, transformers.LlamaForCausalLM)
    assert (quantized.dtype, quantized.device.type) == (torch.float32, device)
    assert sum(isinstance(module, QuantLinear) for module in quantized.modules()) == 3 * 7
    assert type(quantized.lm_head) is torch.nn.Linear
    tokens = TOKENS.to(device)
    assert 0.001 < relative_error(quantized(tokens).logits, plain(tokens).logits) < 0.25
    assert quantized.generate(tokens, max_new_tokens=3, do_sample=False).shape == (1, 8)


def test_tied_embeddings_stay_tied_and_dtype_is_chosen(tmp_path, device):
    save(tmp_path, tiny_decoder(tie_word_embeddings=True))
    model = torchweld.load(tmp_path, "fp8", dtype="bfloat16", device=device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.dtype == torch.bfloat16


def test_the_whole_model_compiles_in_one_graph(tmp_path, device):
    model = torchweld.load(save(tmp_path, tiny_decoder(num_hidden_layers=2)), "fp8", device=device)
    tokens = torch.randint(256, (1, 40), device=device)
    with torchweld._report.collecting() as report:
        logits = torch.compile(model, backend="torchweld", fullgraph=True)(tokens, use_cache=False).logits[0]
    assert report.counts == {"norm_quant": 4, "act_quant": 2}
    # One flipped code spoils the tokens after it, so the typical token is compared.
    errors = sorted(map(relative_error, logits, model(tokens, use_cache=False).logits[0]))
    assert errors[len(errors) // 4] < 1e-3


def test_a_quantized_model_refuses_to_be_saved_as_garbage(llama_folder, tmp_path):
    with pytest.raises(NotImplementedError, match="cannot be saved"):
        torchweld.load(llama_folder, "fp8", device="cpu").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


def declare_quantized(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": {"quant_method": "fp8"}}))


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
        (declare_quantized, "already quantized"),
        (lambda folder: os.truncate(folder / "model.safetensors", 20000), "damaged or cut short"),
        (keep_only_a_pickle, "model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_bad_checkpoint_is_an_error_that_names_the_cause(damage, message, llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    damage(folder)
    with pytest.raises((ValueError, OSError), match=message):
        torchweld.load(folder, device="cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quant": "int4"}, "choose from fp8"),
        ({"dtype": torch.float64}, "choose from float16, bfloat16, float32"),
        ({"device": "gpu"}, "is not a device"),
        ({"device": "cuda:99"}, "is not available"),
    ],
)
def test_bad_arguments(arguments, message, llama_folder):
    with pytest.raises(ValueError, match=message):
        torchweld.load(llama_folder, **arguments)


def test_experts_are_not_quantized(tmp_path):
    save(tmp_path, tiny_decoder("mixtral", num_local_experts=2, num_hidden_layers=1))
    with pytest.raises(ValueError, match="only dense decoders"):
        torchweld.load(tmp_path, "fp8", device="cpu")


@pytest.mark.skipif(not SAMPLES, reason="TORCHWELD_SAMPLE_CHECKPOINTS is not set")
def test_vendor_checkpoints_load_right_or_are_refused():
    for folder in (config.parent for config in Path(SAMPLES).glob("*/config.json")):
        if folder.name == "bf16":
            reference = load_file(folder / "reference.safetensors")
            logits = torchweld.load(folder, dtype=torch.float32, device="cpu")(reference["input_ids"]).logits
            assert relative_error(logits, reference["logits_fp32"]) < 1e-4
        else:
            with pytest.raises(ValueError, match="already quantized"):
                torchweld.load(folder, device="cpu")
