"""Tensor parallelism from one command: in processes that `LLM` starts, and under torchrun."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import edit_tensors
from support.models import byte_tokenizer, save, tiny_decoder
from support.processes import torchweld_command

from torchweld import LLM, SamplingParams

PROMPTS = ["One", "And a longer one", [7, 8, 9]]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=9),
    SamplingParams(seed=3, max_tokens=30, stop=["a", "e", "i", "o", "u"]),
    SamplingParams(temperature=0.5, seed=4, max_tokens=4),
]
POISON = 259


def processes_of(llm):
    return [worker.process for worker in llm._engine.executor._workers]


def test_an_llm_runs_its_own_ranks_until_one_dies(tmp_path):
    save(tmp_path, tiny_decoder(num_hidden_layers=2), byte_tokenizer())
    edit_tensors(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][POISON].fill_(torch.nan))
    expected = LLM(tmp_path, device="cpu", backend=None).generate(PROMPTS, PARAMS)
    llm = LLM(tmp_path, device="cpu", tensor_parallel_size=2)
    assert llm.generate(PROMPTS, PARAMS) == expected
    assert llm.report.counts["all_reduce_norm"] == 4
    assert not dist.is_initialized()

    def sample(seed):
        torch.manual_seed(seed)
        return llm.generate("One", SamplingParams(max_tokens=6))

    assert sample(1) == sample(1) != sample(2)

    # Bad input costs nothing.
    with pytest.raises(ValueError, match="outside the model's vocabulary"):
        llm.generate([1000])
    with pytest.raises(FloatingPointError):
        llm.generate([POISON])
    assert llm.generate(PROMPTS, PARAMS) == expected

    request = llm._engine.processor.request([1], SamplingParams(temperature=0, max_tokens=1000))
    steps = llm._engine.run([request])
    next(steps)
    processes_of(llm)[1].kill()
    with pytest.raises(ChildProcessError, match=r"rank 1 of 2 died \(Killed\)"):
        list(steps)
    assert not request.finished
    assert None not in [process.poll() for process in processes_of(llm)]
    with pytest.raises(RuntimeError, match=r"ended by an earlier error .*rank 1 of 2 died.*make a new LLM"):
        llm.generate("One")


def test_deleting_it_ends_its_processes(llama_folder):
    llm = LLM(llama_folder, device="cpu", tensor_parallel_size=2, backend=None)
    processes = processes_of(llm)
    assert [process.poll() for process in processes] == [None, None]
    del llm
    assert None not in [process.poll() for process in processes]


def in_a_script(module, inputs):
    return module


def test_a_ranks_error_is_the_callers(llama_folder, monkeypatch):
    monkeypatch.setattr(in_a_script, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "in_a_script", in_a_script, raising=False)
    with pytest.raises(ValueError, match="quant='fp4' is not supported"):
        LLM(llama_folder, "fp4", device="cpu", tensor_parallel_size=2)
    for backend in (in_a_script, lambda module, inputs: module):
        with pytest.raises(ValueError, match="its name or an importable function"):
            LLM(llama_folder, device="cpu", tensor_parallel_size=2, backend=backend)


def test_too_few_gpus_are_an_error(llama_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match="needs GPUs 1 to 2, but PyTorch sees 2"):
        LLM(llama_folder, device="cuda:1", tensor_parallel_size=2)


@pytest.mark.full
def test_torchrun_on_two_nodes_prints_one_answer(llama_folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    generate = ["generate", str(llama_folder), "--json", "--max-tokens", "8", "--device", "cpu"]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    nodes = [
        subprocess.Popen(
            [*launch, f"--node-rank={node}", "-m", "torchweld", *generate, "--tp", "2"],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:  # only the first node has the prompt
        (answer, progress), (silence, others) = (
            node.communicate(text, 600) for node, text in zip(nodes, ["Hi", ""], strict=True)
        )
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], progress + others
    assert json.loads(answer) == json.loads(torchweld_command(*generate, stdin="Hi").stdout)
    assert "6 all_reduce_norm" in progress
    assert (silence, "Fused" in others) == ("", False)


@pytest.mark.full
@pytest.mark.hub
def test_a_real_model_answers_from_three_ranks():
    asked = "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", "--device", "cpu"
    result = torchweld_command(*asked, "--max-tokens", 8, "--tp", 3)
    assert result.stdout.startswith("The capital of France is Paris")
    assert "60 all_reduce_norm" in result.stderr
    result = torchweld_command(*asked, "--tp", 2)
    assert result.exit_code == 1
    assert "does not divide the model's 9 attention heads; choose from 1, 3, 9" in result.stderr
