"""Memory: the peak while a model loads, and what an `LLM` leaves behind. For Linux."""

import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch
import typer

import torchweld
from torchweld._tools.bench import models

_STEPS_PER_ANSWER = 500
app = typer.Typer()


@app.command()
def write_8b(folder: Path) -> None:
    """Write 9 GB of random FP8 weights in Llama-3.1-8B's shape to a new folder."""
    folder.mkdir(parents=True)
    models.quantize_in_plain_pytorch(model := models.plain_llama(), static=True)  # for one scale a weight
    model.config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    model.save_pretrained(folder, state_dict={k: v for k, v in model.state_dict().items() if "input_scale" not in k})


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


@app.command()
def load(model: str, quant: str | None = None) -> None:
    """Print the peak while the model loads, beside its size."""
    models.plain_llama(torch.device("meta"))  # so that transformers' lazy imports do not count
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, loaded = _peak_bytes(), torchweld.load(model, quant)
    size = sum(tensor.nbytes for tensor in (*loaded.parameters(), *loaded.buffers()))
    print(f"{size / 1e9:.3f} GB loaded, with a peak of {(_peak_bytes() - before) / size:.3f} times that")


def _print_growth(what: str, work: Callable[[], object], count: int) -> None:
    readings = []
    for repeats in (2, count):  # cuBLAS's workspaces and a prompt's recording come once, in the first two
        for _ in range(repeats):
            work()
        gc.collect()
        readings.append((torch.cuda.memory_allocated(), -torch.cuda.mem_get_info()[0]))
    allocated, on_device = (after - before for before, after in zip(*readings, strict=True))
    print(f"{what}: {allocated:+} bytes allocated, {on_device:+} bytes on the device", flush=True)


@app.command()
def leaks(model: str, quant: str | None = None, steps: int = 10_000, cycles: int = 20) -> None:
    """Print the GPU memory that life cycles and decode steps leave behind. No other process should use the GPU."""

    def answer(llm: torchweld.LLM, count: int) -> None:
        params = torchweld.SamplingParams(top_p=0.9, max_tokens=count + 1, ignore_eos=True)
        llm.generate([[1, 2, 3], [4, 5]], params, use_tqdm=False)

    _print_growth(f"{cycles} life cycles", lambda: answer(torchweld.LLM(model, quant), 8), cycles)
    llm, answers = torchweld.LLM(model, quant), -(-steps // _STEPS_PER_ANSWER)
    _print_growth(f"{answers * _STEPS_PER_ANSWER} decode steps", lambda: answer(llm, _STEPS_PER_ANSWER), answers)


if __name__ == "__main__":
    app()
