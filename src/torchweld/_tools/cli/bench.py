"""`torchweld bench`."""

import importlib.metadata
from pathlib import Path
from typing import Annotated

import torch
import typer

from torchweld._ir.specs import MOST_RANKS
from torchweld._tools.bench.cases import CASES, TOKENS
from torchweld._tools.cli.common import errors_as_messages, messages

_BATCHES = (1, 16, 64)
_MESSAGE_TOKENS = (1, 16, 64, 256, 1024, 4096)

app = typer.Typer(help="Measure torchweld against its peers on this machine's GPUs.", no_args_is_help=True)


def _machine() -> str:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        raise ValueError("this benchmark needs a GPU with FP8, and PyTorch sees none")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {importlib.metadata.version('triton')}"


@app.command()
def kernels(
    output: Annotated[Path, typer.Option(help="The folder for kernels.md, .json and .png.")] = Path("bench-results"),
    only: Annotated[str, typer.Option(help="Run the cases whose name holds this text, such as 'norm token'.")] = "",
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A token count for the row kernels; repeat for more.", show_default=str(TOKENS)),
    ] = None,
    peers: Annotated[bool, typer.Option(help="Time eager PyTorch and Inductor too, which takes minutes.")] = True,
    vllm_library: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="vLLM's _C_stable_libtorch.abi3.so.")
    ] = None,
) -> None:
    """Time the row kernels and attention beside a copy of the same bytes, PyTorch, Inductor and vLLM."""
    from torchweld._tools.bench import attention, contenders, results
    from torchweld._tools.bench.kernels import measure

    with errors_as_messages():
        cases = [case for case in CASES if only in case.name]
        # Attention's cases have sizes of their own, so token counts alone do not ask for them.
        attention_cases = [case for case in attention.CASES if only in case.name and (only or not tokens)]
        if not (count := len(cases) + len(attention_cases)):
            names = ", ".join(case.name for case in CASES)
            raise ValueError(f"no case matches {only!r}; the cases are: {names}, attention decode, attention prefill")
        machine = _machine()
        chosen = [contenders.EAGER, contenders.INDUCTOR, contenders.TUNED] if peers else []
        if vllm_library:
            torch.ops.load_library(str(vllm_library))
            if not hasattr(torch.ops._C, "rms_norm_per_block_quant"):
                raise ValueError(f"{vllm_library} does not hold the fused kernels of vLLM 0.35")
            chosen.append(contenders.VLLM)
        output.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        rows: list[results.Row] = []
        attention_rows: list[attention.AttentionRow] = []
        try:
            for number, case in enumerate(cases, 1):
                messages.print(f"[{number}/{count}] {case.name}", style="dim")
                rows.extend(measure(case, tokens or TOKENS, chosen))
            for number, each in enumerate(attention_cases, len(cases) + 1):
                messages.print(f"[{number}/{count}] {each.name}", style="dim")
                attention_rows.append(attention.measure(each, peers))
        finally:
            if rows or attention_rows:  # an interrupted run keeps what it measured
                print(results.write(rows, attention_rows, machine, output))
                messages.print(f"Wrote the results to {output}")


@app.command()
def model(
    name: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model's folder or Hub name, or a config file for random weights.")
    ],
    quant: Annotated[
        str | None, typer.Option(help="fp8, fp8-static, fp8-block or int8.", show_default="the checkpoint's, or fp8")
    ] = None,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only the model's config.")] = False,
    layers: Annotated[int | None, typer.Option(min=1, help="With random weights, the number of layers.")] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, max=256, help="A batch size for decode; repeat for more.", show_default=str(_BATCHES)),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompts before decode.")] = 1024,
    prefill_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt for prefill.")] = 2048,
    peers: Annotated[bool, typer.Option(help="Time stock torch.compile too, in 16 bits and in FP8.")] = True,
    fusions: Annotated[bool, typer.Option(help="Time the first batch size without each fusion in turn.")] = True,
    output: Annotated[Path, typer.Option(help="The folder for model.md, .json and .png.")] = Path("bench-results"),
) -> None:
    """Time decode and prefill through LLM.generate, beside stock torch.compile, and what each fusion is worth."""
    from torchweld._tools.bench import model_results
    from torchweld._tools.bench.model import Subject, copy_bandwidth, runs

    with errors_as_messages():
        subject = Subject(name, quant, random_weights or Path(name).is_file(), layers, torch.device("cuda"))
        workload = model_results.Workload(list(dict.fromkeys(batch or _BATCHES)), prompt_tokens, prefill_tokens)
        results = model_results.Results(subject.title, _machine(), copy_bandwidth(subject.device), workload, [])
        output.mkdir(parents=True, exist_ok=True)
        try:
            for run in runs(subject, workload, fusions, peers, lambda what: messages.print(what, style="dim")):
                results.runs.append(run)
        finally:
            if results.runs:  # an interrupted run keeps what it measured
                print(model_results.write(results, output))
                messages.print(f"Wrote the results to {output}")


@app.command("all-reduce")
def all_reduce(
    ranks: Annotated[int | None, typer.Option(min=2, help="The GPUs to use.", show_default="all, up to 8")] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="A token count; repeat for more.", show_default=str(_MESSAGE_TOKENS))
    ] = None,
    width: Annotated[int, typer.Option(min=1, help="The length of a row.")] = 4096,
    output: Annotated[Path, typer.Option(help="The folder for all-reduce.md and .json.")] = Path("bench-results"),
) -> None:
    """Time the fused all-reduce, add, norm and quantization beside NCCL and a separate norm. Needs several GPUs."""
    from torchweld._tools.bench import all_reduce

    with errors_as_messages():
        count = torch.cuda.device_count()
        if count < (ranks := ranks or max(min(count, MOST_RANKS), 2)):
            raise ValueError(f"this benchmark needs {ranks} GPUs, and PyTorch sees {count}")
        machine = _machine()
        output.mkdir(parents=True, exist_ok=True)
        print(all_reduce.write(all_reduce.on_gpus(ranks, tokens or _MESSAGE_TOKENS, width), machine, output))
        messages.print(f"Wrote the results to {output}")
