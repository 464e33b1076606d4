"""All of a model comes from one commit, and a cached one needs no Hub."""

import threading

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils._http import default_client_factory
from support.checkpoints import read_tensors, save_tensors
from support.checks import assert_same_bits
from support.hub import Hub
from support.models import byte_tokenizer, save, tiny_decoder
from support.processes import torchweld_command

import torchweld

NAME, TOKENS = "a/model", torch.tensor([[5, 9, 200]])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def client():
        made = default_client_factory()
        made.event_hooks["request"].append(server.divert)
        return made

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        huggingface_hub.set_client_factory(client)
        yield server
        huggingface_hub.set_client_factory(default_client_factory)
        server.shutdown()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two versions of a model in two shards, each with a chat template that gives its name."""
    made = {}
    for name in ("old", "new"):
        made[name] = save(tmp_path_factory.mktemp(name), tiny_decoder(num_hidden_layers=1), byte_tokenizer(name))
        save_tensors(made[name], read_tensors(made[name]), shards=2)
    return made


def logits(name, quant=None, **options):
    return torchweld.load(name, quant, device="cpu", **options)(TOKENS).logits


def chat(name, **options):
    llm = torchweld.LLM(name, device="cpu", backend=None, **options)
    return llm.chat([{"role": "user", "content": "Hi"}], torchweld.SamplingParams(temperature=0, max_tokens=4))


def test_a_push_during_a_download_mixes_no_commits(hub, folders):
    hub.push(folders["old"])
    hub.after_download = lambda file: file == "model-0.safetensors" and hub.push(folders["new"])
    assert_same_bits(logits(NAME, "int8"), logits(folders["old"], "int8"))
    assert_same_bits(logits(NAME, "int8"), logits(folders["new"], "int8"))


def test_the_tokenizer_is_of_the_weights_commit(hub, folders):
    hub.push(folders["old"])
    hub.after_download = lambda file: file == "model-1.safetensors" and hub.push(folders["new"])
    assert chat(NAME) == chat(folders["old"])


@pytest.mark.parametrize("command", [["generate", "Hi"], ["explain"], ["explain", "--weights"], ["verify"]])
def test_the_commands_name_a_revision_that_is_not_there(command, hub, folders):
    hub.push(folders["old"])
    result = torchweld_command(command[0], NAME, *command[1:], "--revision", "v2")
    assert (result.exit_code, "revision not found" in result.stderr.lower()) == (1, True)


@pytest.mark.full
@pytest.mark.parametrize("command", ["generate", "explain", "verify"])
def test_the_commands_take_a_revision(command, hub, folders):
    hub.push(folders["old"], "v1")  # and there is no main
    flags = ["--quant", "int4", *(["Hi", "--max-tokens", "2"] if command == "generate" else [])]
    by_tag, by_folder = (
        torchweld_command(command, *name, *flags) for name in ([NAME, "--revision=v1"], [folders["old"]])
    )
    assert (by_tag.exit_code, by_tag.stdout) == (0, by_folder.stdout)
    assert "try --quant" not in by_tag.stderr


def test_revision_takes_a_tag_or_a_commit(hub, folders):
    commit, _ = hub.push(folders["old"], "v1"), hub.push(folders["new"])
    assert_same_bits(logits(NAME, revision=commit), logits(folders["old"]))
    assert chat(NAME, revision="v1") == chat(folders["old"])
    with pytest.raises(OSError, match=r"(?i)revision not found"):
        logits(NAME, revision="v2")
    with pytest.raises(ValueError, match="is for a model on the Hub"):
        logits(folders["old"], revision="v1")


@pytest.mark.parametrize("status", [401, 503])
def test_a_cached_model_loads_with_no_retry_when_the_hub_fails(status, hub, folders):
    hub.push(folders["old"])
    for file in folders["old"].iterdir():  # as another tool would, so the cache does not know which files are absent
        huggingface_hub.hf_hub_download(NAME, file.name)
    hub.status, hub.requests = status, []
    assert chat(NAME) == chat(folders["old"])
    assert [path for path in hub.requests if NAME in path] == [f"/{NAME}/resolve/main/config.json"]


def test_a_mirrors_plain_404_means_that_a_file_is_absent(hub, folders):
    hub.push(folders["old"])
    hub.is_mirror = True
    assert chat(NAME) == chat(folders["old"])


def test_a_file_that_cannot_be_fetched_does_not_count_as_absent(hub, folders):
    hub.push(folders["old"])
    hub.after_download = lambda file: setattr(hub, "status", 403)
    with pytest.raises(OSError, match=r"(?s)cannot be fetched: .*403"):
        logits(NAME)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_adapter_on_the_hub_takes_the_revision_of_its_base_that_it_names(is_mirror, hub, folders, tmp_path):
    from support.adapters import adapted

    model = adapted(torchweld.load(folders["old"], "int8", device="cpu"))
    model.peft_config["default"].base_model_name_or_path, model.peft_config["default"].revision = NAME, "v1"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    hub.push(folders["old"], "v1"), hub.push(folders["new"]), hub.push(tmp_path / "adapter", "tuned")
    hub.is_mirror = is_mirror
    for hub.status in (None, 503):  # then from the cache
        assert_same_bits(logits("an/adapter", "int8", revision="tuned"), model(TOKENS).logits.detach())
