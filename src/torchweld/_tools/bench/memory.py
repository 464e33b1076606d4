"""Memory: the peak while a model loads, and what an `LLM` leaves behind. For Linux."""

import gc
import json
import re
from collections.abc import Callable
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file

import torchweld
from torchweld._checkpoint import files
from torchweld._hf.loading import configs, quantized, skeleton
from torchweld._tools.bench import models, vllm_peer

_STEPS_PER_ANSWER = 500
app = typer.Typer()


@app.command()
def write_8b(folder: Path) -> None:
    """Write 9 GB of random FP8 weights in Llama-3.1-8B's shape to a new folder."""
    folder.mkdir(parents=True)
    models.quantize_in_plain_pytorch(model := models.plain_llama(), static=True)  # for one scale a weight
    model.config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    model.save_pretrained(folder, state_dict={k: v for k, v in model.state_dict().items() if "input_scale" not in k})


@app.command()
def write_int4(config: str, folder: Path) -> None:
    """Write random INT4 weights in a config's shape to a new folder. It holds one layer at a time, so any size fits."""
    source = files.resolve(config, may_be_config=True)
    model = skeleton.empty_model(source, models.for_random_weights(configs.read_config(source), None))
    folder.mkdir(parents=True)
    packed = {f"{name}.weight" for name in quantized.linears_to_quantize(model)}
    places: dict[str, str] = {}
    for name, weight in model.named_parameters():
        tensors = _random_int4(name, *weight.shape) if name in packed else {name: torch.randn(weight.shape).bfloat16()}
        save_file(tensors, folder / (file := f"model-{len(places)}.safetensors"))
        places |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    model.config.quantization_config = vllm_peer.QUANTIZATION_CONFIGS["int4"]
    model.config.save_pretrained(folder)


def _random_int4(name: str, count: int, depth: int) -> dict[str, torch.Tensor]:
    return {
        f"{name}_packed": torch.empty(count, -(-depth // 8), dtype=torch.int32).random_(-(1 << 31), 1 << 31),
        f"{name}_scale": torch.full((count, -(-depth // 128)), 0.2 * depth**-0.5, dtype=torch.bfloat16),
        f"{name}_shape": torch.tensor([count, depth]),
    }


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
