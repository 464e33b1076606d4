"""What users stored with an earlier release still opens. `format1/write.py` wrote the files, with commit 29aaa22."""

import copy
import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
from support.processes import run_python

import torchweld
from torchweld._hf import pickles

FILES = Path(__file__).with_name("format1")


def read(name):
    return torch.load(FILES / name, weights_only=False)


def with_other_values(module):
    other = copy.deepcopy(module)
    for tensor in other.state_dict().values():
        tensor.copy_(torch.ones_like(tensor, dtype=torch.float32))
    return other


def test_layers_and_their_state_dicts():
    stored = read("layers.pt")
    refilled = with_other_values(stored["layers"])
    refilled.load_state_dict(stored["state"])
    for layers in (stored["layers"], refilled):
        torch.testing.assert_close([layer(stored["x"]) for layer in layers], stored["y"])


@pytest.mark.parametrize("name", ["model_int8.pt", "model_kv.pt"])
def test_a_loaded_model_and_its_state_dict(name):
    stored = read(name)
    refilled = with_other_values(stored["model"])
    refilled.load_state_dict(stored["state"])
    for model in (stored["model"], refilled):
        torch.testing.assert_close(model(stored["tokens"]).logits, stored["logits"])
    assert torchweld.explain(stored["model"], stored["tokens"]).counts["norm_quant"] == 2


def test_a_model_from_another_transformers_gains_what_its_constructors_now_set(llama_folder, monkeypatch):
    model, tokens = torchweld.load(llama_folder, "int8"), torch.tensor([[5, 9]])
    expected = model(tokens).logits
    del model.model.layers[1].self_attn.scaling
    model.model.layers[1].self_attn.mine = "kept"
    same = pickle.dumps(model)
    with monkeypatch.context() as patch:
        patch.setattr(pickles.transformers, "__version__", "5.0.0")
        older = pickle.dumps(model)
    before = torch.get_rng_state()
    opened = pickle.loads(older)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(opened(tokens).logits, expected)
    assert opened.model.layers[1].self_attn.mine == "kept"
    assert not hasattr(pickle.loads(same).model.layers[1].self_attn, "scaling")
    monkeypatch.setattr(type(model), "__init__", None)
    with pytest.warns(UserWarning, match="LlamaForCausalLM was pickled with another transformers"):
        assert pickle.loads(older).state_dict().keys() == model.state_dict().keys()


def test_sampling_params_and_results():
    stored = pickle.loads((FILES / "results.pickle").read_bytes())
    same = torchweld.SamplingParams(
        temperature=0.7, top_p=0.9, top_k=5, seed=3, max_tokens=4, stop="x", stop_token_ids=[7]
    )
    assert stored["params"] == same
    assert dataclasses.replace(stored["params"], seed=4) == dataclasses.replace(same, seed=4)
    for output, plain in zip(stored["outputs"], stored["plain"], strict=True):
        (answer,) = output.outputs
        assert (output.prompt, output.prompt_token_ids, answer.token_ids, answer.text, answer.finish_reason) == plain
        assert dataclasses.asdict(output)["outputs"][0]["text"] == answer.text
    assert stored["report"].counts == {"norm_quant": 1}
    assert "rms_norm_quant" in str(stored["verification"])
    assert stored["verification"].passed


def test_a_pickle_imports_torchweld_by_itself():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['params'].top_k)"
    assert run_python("-c", script, FILES / "results.pickle").strip() == "5"
