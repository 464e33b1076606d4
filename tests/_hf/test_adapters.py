"""`load` and `LLM` on an adapter's folder."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.adapters import adapted, peft
from support.checks import assert_same_bits, relative_error
from support.engines import GREEDY, PROMPTS, check_against_transformers
from support.models import byte_tokenizer, save
from support.saving import decoder, output

import torchweld
from torchweld._checkpoint import files
from torchweld._hf.loading import loader

WEIGHTS = "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    return save(tmp_path_factory.mktemp("base"), decoder(attention_bias=True), byte_tokenizer("base"))


def write_adapter(folder, base, **options):
    """Returns PEFT's own model. All that the adapter would train is changed."""
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(base), **options).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    write_adapter(folder := tmp_path_factory.mktemp("adapter"), base)
    return folder


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def set_fields(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def set_tensor(folder, key, tensor):
    tensors = load_file(folder / WEIGHTS) | {key: tensor}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, folder / WEIGHTS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("quant", [None, "int8-weights"])
@pytest.mark.parametrize(
    "options",
    [
        {"r": 16, "lora_alpha": 16, "use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 32}},
        {"use_dora": True},
        {"lora_dropout": 0.5, "lora_bias": True},
        {"bias": "all", "target_modules": ["q_proj"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": list(range(100))},
    ],
    ids=" ".join,
)
def test_the_logits_are_those_of_peft(options, quant, base, tmp_path):
    model = write_adapter(tmp_path, base, **options)
    expected = output(torchweld.quantize_(model, quant) if quant else model)
    loaded = torchweld.load(tmp_path, quant, device="cpu")
    assert relative_error(output(loaded), expected) < 1e-5
    assert relative_error(output(torchweld.load(base, quant, device="cpu")), expected) > 0.1
    assert not any(each.requires_grad for each in loaded.parameters())


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {"trainable_token_indices": [*range(100)]}],
    ids=" ".join,
)
def test_tied_embeddings_stay_tied(options, tmp_path):
    model = write_adapter(tmp_path / "adapter", save(tmp_path / "base", decoder(tie_word_embeddings=True)), **options)
    assert relative_error(output(torchweld.load(tmp_path / "adapter", device="cpu")), output(model)) < 1e-5


def test_the_base_may_be_a_quantized_checkpoint(adapter, base, device, tmp_path):
    expected = output(torchweld.load(adapter, "fp8", device=device))
    set_fields(adapter, base_model_name_or_path=str(save(tmp_path / "fp8", torchweld.load(base, "fp8", device=device))))
    assert_same_bits(output(torchweld.load(adapter, device=device)), expected)


def test_a_loaded_adapter_saves_as_one(adapter, tmp_path):
    model = torchweld.load(adapter, "fp8", torch.bfloat16, "cpu")
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert_same_bits(
        output(torchweld.load(save(tmp_path / "again", model), "fp8", torch.bfloat16, "cpu")), output(model)
    )


@pytest.mark.parametrize("backend", [None, pytest.param("torchweld", marks=pytest.mark.full)])
@pytest.mark.parametrize("quant", [None, "int4"])
def test_llm_generates_with_the_adapter(quant, backend, adapter, base, device):
    llm = torchweld.LLM(adapter, quant, device=device, backend=backend, max_model_len=64)
    expected = peft.PeftModel.from_pretrained(torchweld.load(base, quant, device=device), adapter)
    check_against_transformers(expected, llm.generate(PROMPTS[:3], GREEDY, use_tqdm=False), GREEDY)


def test_an_adapters_own_tokenizer_comes_before_its_bases(adapter):
    def template():
        return torchweld.LLM(adapter, device="cpu", backend=None).get_tokenizer().chat_template

    assert template() == "base"
    byte_tokenizer("own").save_pretrained(adapter)
    assert template() == "own"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"use_something_new": True}, "sets use_something_new, which this PEFT does not know"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens, which is not supported"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "sets layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_dora": True}, "use_dora is not supported"),
        ({"init_lora_weights": "pissa"}, "'pissa' rewrites the weight"),
        ({"r": 5}, r"(?s)does not fit: .*q_proj.lora_A.weight.*4, 128"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
        ({"target_modules": "("}, "adapter_config.json of .* is not valid"),
        ({"r": "4"}, "adapter_config.json of .* is not valid"),
        ({"target_modules": ["q_proj"]}, "down_proj.lora_A.weight of .* is unused"),
        ({"base_model_name_or_path": None}, "needs a base_model_name_or_path"),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_named(fields, message, adapter):
    set_fields(adapter, **fields)
    with pytest.raises(ValueError, match=message):
        torchweld.load(adapter, "fp8", device="cpu")


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("lora_B.weight", None, r"lacks .*q_proj\.lora_B\.weight"),
        ("lora_B.weight", torch.full((128, 4), torch.nan), "must hold finite floats"),
        ("lora_magnitude_vector", torch.ones(128), "lora_magnitude_vector.* is unused"),
        ("base_layer.weight", torch.ones(128, 128), "would replace a weight that is quantized"),
    ],
    ids=["missing", "NaN", "unused", "base"],
)
def test_a_tensor_that_does_not_fit_is_named(key, tensor, message, adapter):
    set_tensor(adapter, f"{LAYER}.{key}", tensor)
    with pytest.raises(ValueError, match=message):
        torchweld.load(adapter, "int8", device="cpu")


def test_damaged_and_pickled_weights_are_refused(adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged or cut short"):
        torchweld.load(adapter, device="cpu")
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights are never read"):
        torchweld.load(adapter, device="cpu")


def test_a_base_that_is_missing_or_an_adapter_is_named(adapter, tmp_path):
    set_fields(adapter, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(FileNotFoundError, match=r"the base model of the adapter .* cannot be found: .*gone"):
        torchweld.load(adapter, device="cpu")
    set_fields(adapter, base_model_name_or_path=str(adapter))
    with pytest.raises(ValueError, match="which is an adapter too"):
        torchweld.load(adapter, device="cpu")


def test_a_caller_that_reads_no_weights_refuses_an_adapter(adapter):
    with pytest.raises(ValueError, match="is an adapter, which this command does not take"):
        files.resolve(adapter, may_be_config=True)


def test_without_peft_the_error_says_what_to_install(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match=r"torchweld\[lora\]"):
        torchweld.load(adapter, device="cpu")


def test_tensor_parallelism_refuses_an_adapter(adapter):
    with pytest.raises(ValueError, match="is an adapter, which tensor parallelism does not split"):
        loader.read(files.resolve(adapter), None, None, "cpu", tp=object())
