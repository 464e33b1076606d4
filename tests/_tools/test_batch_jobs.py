"""`generate` on files of prompts, from the command line to the answers."""

import importlib.util
import json
import re
import signal
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.checkpoints import edit_tensors
from support.models import CHAT_TEMPLATE, byte_tokenizer, save, tiny_decoder
from support.processes import run_python, torchweld_command

from torchweld import LLM, SamplingParams
from torchweld._engine.parallel import start
from torchweld._tools.cli import answers
from torchweld._tools.cli.common import messages
from torchweld._tools.cli.openai_batch import CHAT, COMPLETIONS

POISON = 259
TOOLS = [{"type": "function", "function": {"name": "rain"}}]
# Each ends some steps after the one before.
STAGGERED = [{"prompt": [5 + at], "sampling_params": {"max_tokens": 1 + 3 * at, "ignore_eos": True}} for at in range(6)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    tokenizer = byte_tokenizer("{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + CHAT_TEMPLATE)
    folder = save(tmp_path_factory.mktemp("jobs"), tiny_decoder(num_hidden_layers=1), tokenizer)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][POISON].fill_(torch.nan))
    return folder


@pytest.fixture(scope="module")
def expect(folder):
    llm = LLM(folder, device="cpu", backend=None)
    return lambda prompt, **params: llm.generate([prompt], SamplingParams(**{"temperature": 0} | params))[0]


@pytest.fixture
def generate(folder, tmp_path, monkeypatch):
    executor = start.executor
    monkeypatch.setattr(start, "executor", lambda settings, ranks: executor(replace(settings, backend=None), ranks))
    monkeypatch.setattr(messages, "quiet", False)
    monkeypatch.chdir(tmp_path)

    def command(records, *flags):
        Path("in.jsonl").write_text("".join(f"{each if each == '{' else json.dumps(each)}\n" for each in records))
        return torchweld_command("generate", folder, "--file", "in.jsonl", "--device", "cpu", *flags)

    return command


def lines(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda line: line["index"])


def written(name="out"):
    return lines(Path(name).read_text())


def test_bad_lines_are_reported_while_the_rest_run_and_can_be_corrected(generate, expect):
    bad = ["{", {"prompt": "x" * 2000}, {"prompt": "a", "sampling_params": {"heat": 1}}, {"prompt": [POISON]}]
    result = generate(["Hi", *bad, {"prompt": [7], "custom_id": "last"}], "--output", "out", "--max-tokens", 3)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "error: 4 of 6 prompts failed, and out says why" in result.stderr
    first, *failed, last = written()
    for line, message in zip(failed, ["2 is not JSON", "3: .*too long", "4: .*heat", "5: .*not finite"], strict=True):
        assert re.match(f"in.jsonl, line {message}", line["error"]["message"])
    assert first["token_ids"] == list(expect("<user>Hi<bot>", max_tokens=3).outputs[0].token_ids)
    assert (last["custom_id"], last["text"]) == ("last", expect([7], max_tokens=3).outputs[0].text)

    corrected = ["Hi", *"abcd", {"prompt": [7], "custom_id": "last"}]
    for left in (4, 0):
        result = generate(corrected, "--output", "out", "--max-tokens", 3)
        assert (result.exit_code, f"{left} to go" in result.stderr, "Loading" in result.stderr) == (0, True, left > 0)
        assert [line["prompt"] for line in written()] == ["Hi", *"abcd", [7]]
    for flags, message in [(["out", "--max-tokens", 4], "has changed since out"), (["in.jsonl"], "is the input file")]:
        result = generate(corrected, "--output", *flags)
        assert (result.exit_code, message in result.stderr) == (1, True)


def test_without_an_output_file_non_finite_logits_cost_one_answer(generate):
    result = generate([{"prompt": [POISON]}, "Hi"], "--json", "--max-tokens", 2)
    assert (result.exit_code, [line["index"] for line in lines(result.stdout)]) == (1, [1])
    assert re.search("line 1: .*not finite", result.stderr)


@pytest.mark.parametrize("flags", [["--json"], ["--output", "out"]])
def test_sigterm_keeps_the_finished_answers(flags, generate, monkeypatch):
    success, on_disk = answers.success, []

    def until_the_fourth(task, *arguments):
        if task.number == 3:
            on_disk.extend(written() if "out" in flags else [])
            signal.raise_signal(signal.SIGTERM)
        return success(task, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(answers, "success", until_the_fourth)
        result = generate(STAGGERED, *flags)
    assert (result.exit_code, signal.getsignal(signal.SIGTERM)) == (143, signal.SIG_DFL)
    assert [line["index"] for line in on_disk or lines(result.stdout)] == [0, 1, 2]
    if on_disk:
        assert generate(STAGGERED, *flags).exit_code == generate(STAGGERED, "--output", "whole").exit_code == 0
        assert written() == written("whole")


def test_a_line_has_its_own_parameters_and_other_keys_are_ignored(generate, expect):
    own = {"temperature": 1, "n": 2, "seed": 1, "logprobs": 1, "prompt_logprobs": 0}
    records = [
        {"prompt": [5, 6], "sampling_params": own | {"top_p": None}},
        {"prompt": "Hi", "tools": ["search"], "max_tokens": 1},
        {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "temperature": 2},
    ]
    result = generate(records, "--json", "--max-tokens", 4)
    sampled, *with_tools = lines(result.stdout)
    expected = expect([5, 6], max_tokens=4, **own)
    assert [each["token_ids"] for each in sampled["outputs"]] == [list(each.token_ids) for each in expected.outputs]
    assert sampled["cumulative_logprob"] == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-4)
    assert sampled["prompt_logprobs"][1]["6"]["rank"] == expected.prompt_logprobs[1][6].rank
    tokens = list(expect("<user>Hi<bot>", max_tokens=4).outputs[0].token_ids)
    assert [line["token_ids"] for line in with_tools] == [tokens, tokens]
    assert re.findall('warning: in.jsonl, line (.): a top-level "(.*?)"', result.stderr) == [("2", "max_tokens")]
    assert 'a top-level "tools" is ignored' in generate([{"prompt": [5], "tools": TOOLS}], "--max-tokens", 1).stderr
    body = {"messages": records[2]["messages"], "tools": json.dumps(TOOLS), "max_tokens": 1}
    (answer,) = lines(generate([{"custom_id": "a", "url": CHAT, "body": body}]).stdout)
    assert answer["response"]["body"]["usage"]["prompt_tokens"] == len(expect("[rain]<user>Hi<bot>").prompt_token_ids)
    assert re.findall(r"\[in.jsonl, line 1, sample (.)\]", generate(records[:1], "--max-tokens", 1).stdout) == [
        "0",
        "1",
    ]


def test_openai_requests_get_openai_responses(generate, expect):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    bodies = [(CHAT, chat), (COMPLETIONS, {"prompt": "Hi", "n": 2, "logprobs": 1}), (CHAT, chat | {"audio": {}})]
    requests = [{"custom_id": f"r{at}", "url": url, "body": body} for at, (url, body) in enumerate(bodies)]
    assert generate(requests, "--output", "out", "--seed", 1, "--ignore-eos").exit_code == 1
    assert [(each["custom_id"], bool(each["response"]), bool(each["error"])) for each in written()] == [
        ("r0", True, False),
        ("r1", True, False),
        ("r2", False, True),
    ]
    chatted, completed = (each["response"]["body"] for each in written()[:2])
    defaults = {"temperature": 1, "seed": 1, "ignore_eos": True}  # OpenAI's, and the flags

    (sample,) = expect("<user>Hi<bot>", max_tokens=3, logprobs=2, **defaults).outputs
    (choice,) = chatted["choices"]
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": sample.text}, "length")
    for entry, token, position in zip(choice["logprobs"]["content"], sample.token_ids, sample.logprobs, strict=True):
        likeliest = sorted((each.logprob for each in position.values()), reverse=True)[:2]
        found = [each["logprob"] for each in (entry, *entry["top_logprobs"])]
        assert found == pytest.approx([position[token].logprob, *likeliest], abs=1e-4)

    expected = expect("Hi", max_tokens=16, n=2, **defaults)
    assert [each["text"] for each in completed["choices"]] == [each.text for each in expected.outputs]
    assert {len(each) for each in completed["choices"][0]["logprobs"].values()} == {16}
    asked = len(expected.prompt_token_ids)
    assert completed["usage"] == {"prompt_tokens": asked, "completion_tokens": 32, "total_tokens": asked + 32}
    assert json.loads(generate(requests[:1]).stdout)["response"]["body"]["object"] == "chat.completion"


def test_dp_needs_a_launcher(generate):
    result = generate(["Hi"], "--dp", 2, "--tp", 2)
    assert (result.exit_code, "torchrun --nproc-per-node 4" in result.stderr) == (1, True)


# Stands in for torchrun, whose ranks would each take seconds to import and compile. Only rank 0 has the files.
LAUNCH = """
    import dataclasses, multiprocessing, os, socket, sys
    import transformers.models.llama.modeling_llama
    from torchweld._engine.parallel import start
    from torchweld._tools.cli import answers, app

    def main(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        if rank:
            os.mkdir(str(rank))
            os.chdir(str(rank))
        line, executor = answers._line, start.executor
        answers._line = lambda task, fields: line(task, fields | {"rank": rank})
        start.executor = lambda settings, ranks: executor(dataclasses.replace(settings, backend=None), ranks)
        app(sys.argv[1:])

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[rank], daemon=True) for rank in range(4)]
    for each in ranks:
        each.start()
    print(*(each.join(300) or each.exitcode for each in ranks))
"""


@pytest.mark.full
def test_split_replicas_resume_a_job_of_one_process(generate, folder):
    records = [*STAGGERED, "{"]
    generate(records[:1], "--output", "out")
    generate(records, "--output", "whole")
    arguments = ["generate", folder, "--file", "in.jsonl", "--output", "out", "--device", "cpu", "--dp", 2, "--tp", 2]
    statuses = run_python("-c", textwrap.dedent(LAUNCH), *arguments, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert statuses.split() == ["1", "0", "0", "0"]
    found = written()
    assert [line.pop("rank", None) for line in found] == [None, 0, 2, 0, 2, 0, 2]
    assert found == written("whole")
    assert not list(Path().glob("*/out"))


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")
def test_the_ray_example_of_the_manual(folder, expect, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/batch-jobs.md").read_text()
    (example,) = re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)
    example = example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', f"'{folder}', device='cpu', backend=None")
    example = example.replace("batch_size=2048, num_gpus=1", "batch_size=2, num_cpus=1")
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in "abcde"))
    # Without this file in HOME, Ray asks the clouds' metadata servers where it runs, even with usage statistics off.
    Path("ray_bootstrap_config.yaml").write_text("{}")
    start_ray = (
        "import ray; ray.init('local', num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=10**8)"
    )
    run_python(
        "-c",
        f"{start_ray}\n{example}",
        HOME=str(tmp_path),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this holds Ray to loopback
    )
    rows = [json.loads(line) for file in Path("answers").iterdir() for line in file.read_text().splitlines()]
    expected = [(text, expect(f"<user>{text}<bot>", max_tokens=16).outputs[0].text) for text in "abcde"]
    assert sorted((row["prompt"], row["answer"]) for row in rows) == expected
