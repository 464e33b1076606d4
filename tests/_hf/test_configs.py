"""A model's JSON files, as people edit them."""

import codecs
import json
import shutil

import pytest
import torch
from support.checkpoints import LAYOUTS, edit_config, write
from support.models import byte_tokenizer, save, tiny_decoder
from support.processes import torchweld_command

import torchweld
from torchweld import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=4)


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


def answer(folder, prompt="Hi", **options):
    return LLM(folder, device="cpu", backend=None, **options).generate([prompt], GREEDY)[0].outputs[0]


@pytest.mark.parametrize("spelling", [str, float, lambda token: [str(token)]], ids=["string", "float", "list"])
def test_an_end_token_may_be_written_as_a_string(spelling, folder):
    first = answer(folder).token_ids[0]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": spelling(first)}))
    assert answer(folder).token_ids == [first]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{\n"eos_token_id": 7,\n}', "line 3"), ('{"eos_token_id": "</s>"}', "must be a token id"), (None, "No such")],
)
def test_an_unreadable_generation_config_is_not_skipped(text, message, folder):
    (file := folder / "generation_config.json").unlink()
    if text is None:
        file.symlink_to("gone")
    else:
        file.write_text(text)
    with pytest.raises((ValueError, OSError), match=message) as error:
        torchweld.load(folder, device="cpu")
    assert "generation_config.json" in str(error.value)


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_a_syntax_error_names_its_file_and_line(file, folder):
    (folder / file).write_text('{\n"a": 1\n"b": 2}')
    with pytest.raises(ValueError, match=f"^{file} of .* line 3"):
        answer(folder)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_json_files_may_have_a_byte_order_mark(is_quantized, tmp_path):
    model = tiny_decoder(num_hidden_layers=1)
    if is_quantized:
        write(tmp_path, model, LAYOUTS["modelopt_own_file"])
    else:
        model.save_pretrained(tmp_path, max_shard_size="100KB")
    byte_tokenizer().save_pretrained(tmp_path)
    expected = answer(tmp_path)
    for file in tmp_path.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert answer(tmp_path) == expected


def test_yarn_lengthens_the_context(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
    model = tiny_decoder(num_hidden_layers=1, max_position_embeddings=20, rope_parameters=rope)
    tokens = torch.randint(256, (1, 60))
    expected = model.generate(tokens, max_new_tokens=4, do_sample=False)[0, 60:].tolist()
    assert answer(save(tmp_path, model), tokens[0].tolist()).token_ids == expected
    with pytest.raises(ValueError, match="more than the model's 64 positions"):
        answer(tmp_path, max_model_len=65)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000 .* limit is 1024"),
        ({"text_config": {"n_layer": 1025}}, "text_config.n_layer is 1025 .* limit is 1024"),
        ({"vocab_size": 10**9}, "vocab_size is 1000000000 .* limit is 16777216"),
        ({"intermediate_size": 10**9}, "intermediate_size .* limit"),
        ({"num_labels": 10**9}, "num_labels .* limit"),
        ({"vocab_size": 2**24, "hidden_size": 2**16}, "embed_tokens.weight .* but the checkpoint holds"),
        ({"notes": json.loads("[" * 100 + "]" * 100)}, "deeper than the limit of 64"),
    ],
    ids=["layers", "inner layers", "vocabulary", "width", "labels", "product", "depth"],
)
def test_a_config_past_the_limits(fields, message, folder):
    edit_config(folder, lambda config: config.update(fields))
    with pytest.raises(ValueError, match=message):
        torchweld.load(folder, device="cpu")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "hf_quant_config.json"])
def test_json_past_the_limits_gives_a_message_and_no_traceback(file, folder):
    (folder / file).write_text("[" * 2000)
    result = torchweld_command("generate", folder, "Hi", "--device", "cpu")
    assert (result.exit_code, f"error: {file} of {folder} nests" in result.stderr) == (1, True)
    with (folder / file).open("wb") as opened:
        opened.truncate(65 << 20)
    with pytest.raises(ValueError, match="limit is 64 MiB"):
        torchweld.load(folder, device="cpu")
