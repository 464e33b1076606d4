"""`load`: a transformers model, optionally with its linear layers quantized."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from torchweld._specs import ACTIVATION_DTYPES
from torchweld.nn import QuantLinear

SCHEMES: dict[str, Callable[[torch.nn.Linear], torch.nn.Module]] = {"fp8": QuantLinear.from_linear}


def load(
    folder_or_hub_id: str | os.PathLike[str],
    quant: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
) -> PreTrainedModel:
    """Loads an unquantized causal language model from safetensors, ready for inference.

    `quant="fp8"` gives every linear layer but the output head FP8 weights with a scale for each channel,
    and FP8 activations with a scale for each token. `dtype` defaults to the checkpoint's, and `device`
    to the GPU if there is one.
    """
    if quant is not None and quant not in SCHEMES:
        raise ValueError(f"quant={quant!r} is not supported; choose from {', '.join(SCHEMES)}, or None")
    dtype, device = _resolve_dtype(dtype), _resolve_device(device)
    model = _read(os.fspath(folder_or_hub_id), dtype).eval().requires_grad_(False)
    if quant is not None:
        _quantize(model, SCHEMES[quant], device)
    return model.to(device)


def _resolve_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    by_name = {str(known).removeprefix("torch."): known for known in ACTIVATION_DTYPES}
    if dtype is None or dtype == "auto":
        return None
    if (name := str(dtype).removeprefix("torch.")) not in by_name:
        raise ValueError(f"dtype={dtype!r} is not supported; choose from {', '.join(by_name)}")
    return by_name[name]


def _resolve_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a device; use cpu, cuda or cuda:N") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={str(device)!r} is not available: PyTorch sees {torch.cuda.device_count()} GPUs")
    return device


def _read(name: str, dtype: torch.dtype | None) -> PreTrainedModel:
    _check_folder(name)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is already quantized (it has a quantization_config); load the original model")
    try:
        model, info = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
        )
    except SafetensorError as error:
        raise ValueError(f"a weights file of {name} is damaged or cut short: {error}") from error
    # transformers would carry on with random weights, or with codes that have lost their scales.
    if scales := sorted(key for key in info["unexpected_keys"] if "scale" in key.rpartition(".")[2]):
        raise ValueError(f"{name} is already quantized (it holds {scales[0]}); load the original model")
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"{name} lacks {len(missing)} of the model's tensors, among them {missing[0]}")
    for key, stored, expected in sorted(info["mismatched_keys"]):
        raise ValueError(f"in {name}, {key} has shape {list(stored)}, but the config needs {list(expected)}")
    return model


def _check_folder(name: str) -> None:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise FileNotFoundError(f"{name} has no config.json, so it is not a model folder")
    elif os.path.isabs(name) or name.startswith(".") or os.path.exists(name):
        raise FileNotFoundError(f"{name} is not a folder; give a model's folder or its name on the Hub")


def _quantize(
    model: PreTrainedModel, convert: Callable[[torch.nn.Linear], torch.nn.Module], device: torch.device
) -> None:
    kind = type(model).__name__
    # Such models read the weights of some linear layers directly, and would take the codes for values.
    if stacked := next((name for name, weight in model.named_parameters() if weight.dim() > 2), None):
        raise ValueError(f"only dense decoders can be quantized, but {kind} has experts or convolutions ({stacked})")
    head = model.get_output_embeddings()
    names = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear and layer is not head]
    if not names:
        raise ValueError(f"{kind} has no torch.nn.Linear layers to quantize")
    for name in names:
        model.set_submodule(name, convert(model.get_submodule(name).to(device)).eval())
    model.save_pretrained = _refuse_to_save


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "a model quantized on load cannot be saved, because transformers would read its codes back "
        "without their scales; keep the original checkpoint and quantize it on load"
    )
