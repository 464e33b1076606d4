"""The manual's examples run, and its links lead somewhere. A small model stands in for the one on the Hub."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from support.models import byte_tokenizer, save, tiny_decoder
from support.processes import torchweld_command
from typer.main import get_command

from torchweld._tools.cli import app

ROOT = Path(__file__).parent.parent
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.S | re.M)


COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for page in PAGES
    for block in blocks(page, "sh")
    for line in block.splitlines()
    if line.startswith("torchweld ")
]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    torch.manual_seed(0)
    model = tiny_decoder(num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=3, hidden_size=96)
    return str(save(tmp_path_factory.mktemp("manual"), model, byte_tokenizer()))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and not blocks(page, "diff")])
def test_python_examples(page, small_model):
    """A page that edits the source first has a test of its own."""
    variables = {}
    for block in blocks(page, "python"):
        exec(compile(block.replace(HUB_MODEL, small_model), page, "exec"), variables)
    assert {"torch", "torchweld"} & variables.keys()


@pytest.mark.sweep(arguments=COMMANDS[:1])
@pytest.mark.parametrize("arguments", [each for each in COMMANDS if each[0] != "bench"], ids=" ".join)
def test_commands(arguments, small_model, monkeypatch):
    monkeypatch.chdir(ROOT)
    on_cpu = ["--device", "cpu"] if "--tp" in arguments else []
    result = torchweld_command(*(small_model if each == HUB_MODEL else each for each in arguments), *on_cpu)
    assert result.exit_code == 0, result.stderr
    assert result.stdout


@pytest.mark.parametrize("arguments", COMMANDS, ids=" ".join)
def test_commands_have_their_flags(arguments):
    command = get_command(app).commands[arguments[0]]
    command = command.commands[arguments[1]] if arguments[0] == "bench" else command
    flags = {flag for each in command.params for flag in each.opts}
    assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= flags


def anchors(text):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.+)", text, re.M)}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            broken.append(f"{file}#{anchor}")
    assert not broken
