"""Reads a LoRA adapter that PEFT has saved."""

import dataclasses
import re
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._checkpoint.files import ADAPTER_CONFIG, AdapterSource, Source
from torchweld._ir.specs import ACTIVATION_DTYPES
from torchweld._ops.quantized_layer import QuantizedLayer

_WEIGHTS = "adapter_model.safetensors"
# These need a PeftModel around the model, other layers than it has, or code that the file names.
_REFUSED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config", "use_qalora")


class Adapter(NamedTuple):
    name: str
    config: Any
    tensors: dict[str, Tensor]


def read(source: AdapterSource) -> Adapter:
    return Adapter(source.name, _read_config(source), _read_tensors(source.own))


def _read_config(source: AdapterSource) -> Any:
    try:
        from peft import LoraConfig
    except ImportError as error:
        raise ImportError(f"{source.name} is an adapter, which needs PEFT: pip install 'torchweld[lora]'") from error
    what, fields = f"{ADAPTER_CONFIG} of {source.name}", source.own.read_json(ADAPTER_CONFIG) or {}
    if (kind := fields.get("peft_type")) != "LORA":
        raise ValueError(f"peft_type is {kind!r} in {what}, but only LORA is read")
    known = {field.name for field in dataclasses.fields(LoraConfig)}
    for key in (key for key, value in fields.items() if value and (key in _REFUSED or key not in known)):
        raise ValueError(
            f"{what} sets {key}, which {'is not supported' if key in known else 'this PEFT does not know'}"
        )
    try:
        return LoraConfig(**{key: value for key, value in fields.items() if key in known})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} is not valid: {error}") from error


def _read_tensors(source: Source) -> dict[str, Tensor]:
    if (path := source.find(_WEIGHTS)) is None:
        raise FileNotFoundError(f"{source.name} has no {_WEIGHTS}; pickled weights are never read")
    try:
        tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise ValueError(f"{_WEIGHTS} of {source.name} is damaged or cut short: {error}") from error
    for key, tensor in tensors.items():
        if tensor.dtype not in ACTIVATION_DTYPES or not tensor.isfinite().all():
            raise ValueError(f"{key} of {source.name} must hold finite floats of 16 or 32 bits")
    return tensors


def install(model: PreTrainedModel, adapter: Adapter) -> None:
    """Through PEFT, since transformers' `load_adapter` drops DoRA's magnitudes and the modules to save."""
    from peft import set_peft_model_state_dict

    quantized = {name for name, layer in model.named_modules() if isinstance(layer, QuantizedLayer)}
    for key in adapter.tensors:
        owner, _, kind = key.rpartition(".")
        if not kind.startswith(("bias", "lora_")) and owner.removesuffix(".base_layer") in quantized:
            raise ValueError(f"{key} of {adapter.name} would replace a weight that is quantized")
    own = set(model.parameters())
    try:
        model.add_adapter(adapter.config)
    except (TypeError, re.error) as error:
        raise ValueError(f"{ADAPTER_CONFIG} of {adapter.name} is not valid: {error}") from error
    try:
        result: Any = set_peft_model_state_dict(model, adapter.tensors)
    except KeyError as error:
        raise ValueError(f"{adapter.name} lacks {error.args[0]}") from error
    except RuntimeError as error:
        raise ValueError(f"{_WEIGHTS} of {adapter.name} does not fit: {_stored(str(error))}") from error
    for key in sorted(result.unexpected_keys):
        raise ValueError(f"{_stored(key)} of {adapter.name} is unused: {type(model).__name__} has no place for it")
    weights, absent = dict(model.named_parameters(remove_duplicate=False)), set(result.missing_keys)
    filled = own | {weight for key, weight in weights.items() if key not in absent}  # under any of its names
    for key in (key for key, weight in weights.items() if weight not in filled):
        raise ValueError(f"{adapter.name} lacks {_stored(key)}")
    model.requires_grad_(False).eval()


def _stored(key: str) -> str:
    """A file leaves out the adapter's name."""
    return key.replace(".modules_to_save", "").replace(".default", "")
