import json
import re
from dataclasses import replace

import pytest
from support.models import byte_tokenizer, save, tiny_decoder
from support.processes import torchweld_command

from torchweld import LLM, SamplingParams
from torchweld._engine.parallel import start
from torchweld._tools.cli.generate import generate as generate_command


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests of the command's input and output alone."""
    executor = start.executor
    monkeypatch.setattr(start, "executor", lambda settings, ranks: executor(replace(settings, backend=None), ranks))


def test_generate_prints_only_the_text_on_standard_output(llama_folder):
    result = torchweld_command("generate", llama_folder, "Hi [b]", "--quant", "fp8", "--device", "cpu")
    llm = LLM(llama_folder, "fp8", device="cpu", backend=None)
    (expected,) = llm.generate("<user>Hi [b]<bot>", SamplingParams(temperature=0, max_tokens=128))
    assert result.exit_code == 0
    assert result.stdout_bytes.decode() == expected.outputs[0].text + "\n"
    fused = "Fused 6 norm_quant, 3 act_quant, 3 attention_quant, 3 rope_cache, 21 matmul, 6 matmul_group, 3 matmul_act"
    assert re.search(rf"Loading .*Compiling .*{fused}\n128 tokens, [\d.]+ tokens/s", result.stderr, re.S)


@pytest.mark.usefixtures("uncompiled")
def test_a_raw_prompt_skips_the_chat_template(llama_folder):
    result = torchweld_command("generate", llama_folder, "Hi [b]", "--raw", "--max-tokens", 16, "--device", "cpu")
    llm, greedy = LLM(llama_folder, device="cpu", backend=None), SamplingParams(temperature=0, max_tokens=16)
    raw, templated = (each.outputs[0].text for each in llm.generate(["Hi [b]", "<user>Hi [b]<bot>"], greedy))
    assert result.stdout_bytes.decode() == raw + "\n" != templated + "\n"


@pytest.mark.usefixtures("uncompiled")
def test_generate_answers_a_file_in_order_as_json(llama_folder, tmp_path):
    records = [{"prompt": "A longer one"}, {"messages": [{"role": "user", "content": "é"}]}, {"prompt": [5, 6]}]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--json", "--max-tokens", 6, "--temperature", 0.8, "--top-k", 5, "--seed", 3, "--device", "cpu"]
    result = torchweld_command("generate", llama_folder, "--file", tmp_path / "prompts.jsonl", *flags)
    expected = LLM(llama_folder, device="cpu", backend=None).generate(
        ["<user>A longer one<bot>", "<user>é<bot>", [5, 6]],
        SamplingParams(temperature=0.8, top_k=5, seed=3, max_tokens=6),
    )
    assert list(map(json.loads, result.stdout.splitlines())) == [
        {
            "index": index,
            **record,
            **{key: vars(each.outputs[0])[key] for key in ("text", "token_ids", "finish_reason")},
        }
        for index, (record, each) in enumerate(zip(records, expected, strict=True))
    ]


@pytest.mark.usefixtures("uncompiled")
def test_generate_reads_standard_input_and_names_a_bad_line(llama_folder):
    arguments = ("generate", llama_folder, "--max-tokens", 1, "--device", "cpu")
    result = torchweld_command(*arguments, stdin="one\n\ntwo\n")
    assert re.findall(r"\[standard input, line (\d)\]", result.stdout) == ["1", "3"]
    result = torchweld_command(*arguments, stdin="one\n" + "x" * 2000)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "error: standard input, line 2: the prompt is too long" in result.stderr


def test_generate_says_when_there_is_no_chat_template(tmp_path):
    save(tmp_path, tiny_decoder(num_hidden_layers=1), byte_tokenizer(chat_template=None))
    result = torchweld_command("generate", tmp_path, "Hi", "--max-tokens", 1, "--device", "cpu")
    assert result.exit_code == 0
    assert re.search("no chat template.*Fused 1 rope_cache .try --quant fp8.*1 token,", result.stderr, re.S)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--quant", "fp4"], "choose from fp8"),
        (["Hi", "--max-tokens", "0"], "max_tokens must be"),
        ([""], "the prompt is empty; it needs 1 to 1023 tokens"),
        ([], "standard input is empty"),
        (["Hi", "--file", "prompts.txt"], "not both"),
        (["--file", "no-such-file"], "no-such-file"),
        (["x" * 2000, "--device", "cpu"], "the limit is 1024"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(arguments, message, llama_folder):
    result = torchweld_command("generate", llama_folder, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(f"error: .*{message}", result.stderr)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(("is_terminal", "stdin"), [(True, "a"), (True, "a\nb"), (False, "a")])
def test_control_characters_reach_a_pipe_but_no_terminal(is_terminal, stdin, tmp_path, monkeypatch, capsys):
    model, tokenizer = tiny_decoder(num_hidden_layers=1).requires_grad_(False), byte_tokenizer()
    model.model.embed_tokens.weight[:, 0] = 100
    model.lm_head.weight[tokenizer.encode("\x1b"), 0] = 100
    folder, file = save(tmp_path / "model\x1b[2J", model, tokenizer), tmp_path / "prompts\x1b[2J\x9b"
    file.write_text(stdin, "utf-8")
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    generate_command(str(folder), file=file, max_tokens=2, device="cpu")
    out, err = capsys.readouterr()
    assert out.count(r"\x1b\x1b" if is_terminal else "\x1b\x1b") == len(stdin.split())
    assert not re.search(r"\x1b\[2J|\x9b", out + err)


def test_an_error_spells_out_the_control_characters_of_a_file_name(tmp_path):
    (file := tmp_path / "a\x1b[2J").write_text("")
    assert r"a\x1b[2J is empty" in torchweld_command("generate", tmp_path, "--file", file).stderr


@pytest.mark.full
@pytest.mark.hub
def test_a_real_model_answers_with_every_norm_fused(device):
    model, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    result = torchweld_command("generate", model, question, "--quant", "fp8", "--max-tokens", 8, "--device", device)
    assert result.stdout.startswith("The capital of France is Paris")
    assert "Fused 60 norm_quant" in result.stderr
