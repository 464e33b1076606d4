"""`torchweld bench`."""

import contextlib
import functools
import importlib.util
import math
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from torchweld._ir.specs import MOST_RANKS
from torchweld._tools.cli.common import errors_as_messages, fail_check, messages

_TOKENS, _BATCHES, _MESSAGE_TOKENS = (1, 64, 1024, 16384), (1, 16, 64), (1, 16, 64, 256, 1024, 4096)
_FOLDER = Path("bench-results")
Output = Annotated[Path, typer.Option(help="The folder for the tables, the JSON and any plot.")]
Contenders = Annotated[
    list[str] | None, typer.Option(help="Time only bf16, torchao or torchweld; repeat for more.", show_default="all")
]
Disabled = Annotated[list[str] | None, typer.Option(help="A fusion to leave out; repeat for more.")]

app = typer.Typer(help="Measure torchweld against its peers on this machine's GPUs.", no_args_is_help=True)


def _start(output: Path) -> dict[str, Any]:
    """Checks the GPU and the folder before any time is spent, and returns the first field of the results."""
    from torchweld._tools.bench import results

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        raise ValueError("this benchmark needs a GPU with FP8, and PyTorch sees none")
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return {"machine": results.machine()}


def _repeatable(what: str, default: tuple[int, ...], most: int | None = None) -> Any:
    return typer.Option(min=1, max=most, help=f"{what}; repeat for more.", show_default=str(default))


@app.command()
def kernels(
    output: Output = _FOLDER,
    only: Annotated[str, typer.Option(help="Run the cases whose name holds this text, such as 'norm token'.")] = "",
    tokens: Annotated[list[int] | None, _repeatable("A token count for the row kernels", _TOKENS)] = None,
    peers: Annotated[bool, typer.Option(help="Time eager PyTorch and Inductor too, which takes minutes.")] = True,
    vllm_library: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="vLLM's _C_stable_libtorch.abi3.so.")
    ] = None,
) -> None:
    """Time the row kernels and attention beside a copy of the same bytes, PyTorch, Inductor and vLLM."""
    from torchweld._tools.bench import attention, kernels
    from torchweld._tools.bench.rows import CASES

    with errors_as_messages():
        cases = [case for case in CASES if only in case.name]
        # Attention's cases have sizes of their own, so token counts alone do not ask for them.
        attention_cases = [case for case in attention.CASES if only in case.name and (only or not tokens)]
        if not cases and not attention_cases:
            names = ", ".join(case.name for case in CASES)
            raise ValueError(f"no case matches {only!r}; the cases are: {names}, attention decode, attention prefill")
        measured: dict[str, Any] = _start(output) | {"rows": [], "attention": []}
        if vllm_library:
            torch.ops.load_library(str(vllm_library))
            if not hasattr(torch.ops._C, "rms_norm_per_block_quant"):
                raise ValueError(f"{vllm_library} does not hold the fused kernels of vLLM 0.35")
        try:
            for case in cases:
                messages.print(case.name)
                measured["rows"] += kernels.measure(case, tokens or _TOKENS, peers, vllm_library is not None)
            for each in attention_cases:
                messages.print(each.name)
                measured["attention"].append(attention.measure(each, peers))
        finally:
            if measured["rows"] or measured["attention"]:  # an interrupted run keeps what it measured
                print(kernels.write(measured, output))


@app.command()
def model(
    name: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model's folder or Hub name, or a config file for random weights.")
    ],
    quant: Annotated[
        str | None,
        typer.Option(help="As for generate, or fp8-static, nvfp4, mxfp4, none.", show_default="as stored, or fp8"),
    ] = None,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only the model's config.")] = False,
    layers: Annotated[int | None, typer.Option(min=1, help="With random weights, the number of layers.")] = None,
    batch: Annotated[list[int] | None, _repeatable("A batch size for decode", _BATCHES, 256)] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompts before decode.")] = 1024,
    prefill_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt for prefill.")] = 2048,
    peers: Annotated[bool, typer.Option(help="Time stock torch.compile too, in 16 bits and in FP8.")] = True,
    fusions: Annotated[bool, typer.Option(help="Time the first batch size without each fusion in turn.")] = True,
    output: Output = _FOLDER,
    workload: Annotated[
        list[str] | None, typer.Option(help="Time only this workload, such as mixed, or all; repeat or use commas.")
    ] = None,
    vllm: Annotated[
        str | None, typer.Option(metavar="PYTHON", help="With --workload, time the vLLM of this interpreter too.")
    ] = None,
    kv: Annotated[
        float | None, typer.Option(help="With --workload, each engine's KV cache in GB.", show_default="10")
    ] = None,
) -> None:
    """Time decode and prefill through LLM.generate, beside stock torch.compile, and what each fusion is worth.

    With --workload, time those workloads instead, and with --vllm race vLLM on them.
    """
    from torchweld._tools.bench import model, models, race, workloads

    with errors_as_messages():
        random_weights = random_weights or Path(name).is_file()
        if quant not in (None, *models.QUANTS):
            raise ValueError(f"--quant {quant} is not supported; choose from {', '.join(models.QUANTS)}")
        if layers and not random_weights:
            raise ValueError("--layers needs a config file or --random-weights")
        if not workload and (vllm is not None or kv is not None):
            raise ValueError("--vllm and --kv need --workload")
        if kv is not None and not 0 < kv < math.inf:
            raise ValueError(f"--kv must be above 0 and finite, not {kv}")
        if vllm is not None and not shutil.which(vllm):
            raise ValueError(f"--vllm {vllm} is not a program; give the Python interpreter that has vLLM")
        if names := workloads.choose(workload or ()):
            _start(output)
            setup = race.Setup(name, quant, kv or race.Setup.kv_gb, random_weights, layers)
            with setup.start_vllm(vllm, output) if vllm else contextlib.nullcontext() as peer:
                print(race.run(setup.load(), setup, names, output, peer, report=messages.print))
            return
        title = models.title(name, quant, layers)
        batches = list(dict.fromkeys(batch or _BATCHES))
        sizes = {"batches": batches, "prompt_tokens": prompt_tokens, "prefill_tokens": prefill_tokens}
        measured: dict[str, Any] = _start(output) | {"model": title, "workload": sizes, "runs": []}
        measured["copy_bytes_per_second"] = model.copy_bandwidth()
        try:
            load = functools.partial(models.load, name, random_weights, layers)
            for run in model.runs(
                models.load_quantized(name, quant, random_weights, layers), load, sizes, fusions, peers
            ):
                messages.print("Timed", run["contender"], f"without {run['without']}" if run["without"] else "")
                measured["runs"].append(run)
        finally:
            if measured["runs"]:  # an interrupted run keeps what it measured
                print(model.write(measured, output))


@app.command("compile")
def default_mode(output: Output = _FOLDER) -> None:
    """Time a plain Llama under torch.compile with no CUDA graphs, beside stock Inductor, and an eager op's call."""
    from torchweld._tools.bench import compile

    with errors_as_messages():
        measured = _start(output) | compile.measure()
        print(compile.write(measured, output))
    fail_check(compile.failures(measured))


def _time_step(
    stem: Path, workload: Any, contenders: list[str] | None, disabled: list[str] | None, *packages: str
) -> None:
    from torchweld._compiler.report import fusion_names
    from torchweld._tools.bench import step

    with errors_as_messages():
        chosen, names = list(dict.fromkeys(contenders or step.CONTENDERS)), sorted(fusion_names(disabled or ()))
        if unknown := [name for name in chosen if name not in step.CONTENDERS]:
            raise ValueError(f"--contender {unknown[0]} is not known; choose from {', '.join(step.CONTENDERS)}")
        for package in [*packages, *["torchao"] * (step.TORCHAO in chosen)]:
            if importlib.util.find_spec(package) is None:
                raise ValueError(f"this benchmark needs {package}: pip install {package}")
        measured = _start(stem.parent) | step.measure(workload, chosen, names)
        print(step.write(measured, stem))
    fail_check(step.failures(measured))


@app.command()
def diffusion(
    layers: Annotated[int, typer.Option(min=1, help="The number of blocks; a third are double-stream.")] = 57,
    batch: Annotated[int, typer.Option(min=1, help="The number of images.")] = 1,
    contender: Contenders = None,
    disable: Disabled = None,
    output: Output = _FOLDER,
) -> None:
    """Time a Flux step at 1024 x 1024 in FP8, beside stock torch.compile in bf16 and with torchao. Needs diffusers."""
    from torchweld._tools.bench.step_models import Flux

    _time_step(output / "diffusion", Flux(layers, batch), contender, disable, "diffusers")


@app.command()
def encoder(
    layers: Annotated[int, typer.Option(min=1, help="The number of layers.")] = 28,
    batch: Annotated[int, typer.Option(min=1, help="The number of sequences, of 512 tokens each.")] = 32,
    contender: Contenders = None,
    disable: Disabled = None,
    output: Output = _FOLDER,
) -> None:
    """Time a batch through ModernBERT-large in FP8, beside stock torch.compile in bf16 and with torchao."""
    from torchweld._tools.bench.step_models import ModernBert

    _time_step(output / "encoder", ModernBert(layers, batch), contender, disable)


@app.command("all-reduce")
def all_reduce(
    ranks: Annotated[int | None, typer.Option(min=2, help="The GPUs to use.", show_default="all, up to 8")] = None,
    tokens: Annotated[list[int] | None, _repeatable("A token count", _MESSAGE_TOKENS)] = None,
    width: Annotated[int, typer.Option(min=1, help="The length of a row.")] = 4096,
    output: Output = _FOLDER,
) -> None:
    """Time the fused all-reduce, add, norm and quantization beside NCCL and a separate norm. Needs several GPUs."""
    from torchweld._tools.bench import all_reduce

    with errors_as_messages(), tempfile.TemporaryDirectory() as store:
        count = torch.cuda.device_count()
        if count < (ranks := ranks or max(min(count, MOST_RANKS), 2)):
            raise ValueError(f"this benchmark needs {ranks} GPUs, and PyTorch sees {count}")
        arguments = ranks, store, tokens or _MESSAGE_TOKENS, width, _start(output)["machine"], output
        torch.multiprocessing.spawn(all_reduce.run_rank, arguments, ranks)
