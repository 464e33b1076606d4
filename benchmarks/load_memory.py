"""Peak memory while `torchweld.load` runs, beside the size of the loaded model. For Linux.

python benchmarks/load_memory.py MODEL [--quant fp8]
python benchmarks/load_memory.py FOLDER --write-8b    # first writes 9 GB of random FP8 weights in Llama-3.1-8B's shape
"""

import argparse
import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import torchweld


def write_8b(folder: Path) -> None:
    config = transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
    )
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in transformers.LlamaForCausalLM(config).named_parameters()}
    config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    folder.mkdir(parents=True)
    config.save_pretrained(folder)
    device, places = "cuda" if torch.cuda.is_available() else "cpu", {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, dtype=torch.bfloat16, device=device)
        if "proj" in name:
            tensors = {name: (64 * noise).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.02 / 64)}
        else:
            tensors = {name: 0.02 * noise + ("norm" in name)}
        save_file({key: tensor.cpu() for key, tensor in tensors.items()}, folder / f"{name}.safetensors")
        places |= dict.fromkeys(tensors, f"{name}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def resident_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def measure_on_gpu(name: str, quant: str | None) -> dict[str, int]:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = torchweld.load(name, quant)
    return {
        "model": size_of(model),
        "peak allocated": torch.cuda.max_memory_allocated(),
        "reserved afterwards": torch.cuda.memory_reserved(),
    }


def measure_on_cpu(name: str, quant: str | None) -> dict[str, int]:
    load = torchweld.load  # imports come first, so that they do not count
    with torch.device("meta"):
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    model = load(name, quant)
    return {"model": size_of(model), "peak resident": resident_bytes("VmHWM") - before}


def size_of(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quant")
    parser.add_argument("--write-8b", action="store_true")
    arguments = parser.parse_args()
    if arguments.write_8b:
        write_8b(Path(arguments.model))
    figures = (measure_on_gpu if torch.cuda.is_available() else measure_on_cpu)(arguments.model, arguments.quant)
    for name, count in figures.items():
        print(f"{name}: {count / 1e9:.3f} GB, {count / figures['model']:.3f} times the model")


if __name__ == "__main__":
    main()
