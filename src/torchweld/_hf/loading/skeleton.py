"""Has transformers build a model and place a checkpoint's tensors, without reading the large ones.

transformers renames tensors, ties them and sets up buffers in ways that differ by model. So it is handed
a stand-in for each large matrix, one row of NaN that poses as many, and we see where each lands.
Those that it cuts up or joins are handed to it whole, in a second try.
"""

import copy
import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from torchweld._checkpoint.files import Source
from torchweld._checkpoint.scales import is_scale
from torchweld._checkpoint.shards import Entry, Shards
from torchweld._compat import hf
from torchweld._hf import architectures
from torchweld._hf.loading.experts import StoredExperts

_IN_A_LAYER = re.compile(r"\.\d+\..*weight$")
_BUFFER_VALUES = 1 << 29
_SPARE_VALUES = 1 << 26  # so few cost little to allocate, and `check_complete` then names the tensor


@dataclass(frozen=True)
class Skeleton:
    model: PreTrainedModel
    places: dict[str, str]  # each stand-in's name in the checkpoint, and in the model
    left_out: list[str]  # those that transformers drops on purpose, such as the layers of a draft head
    unexpected: list[str]


def empty_model(source: Source, config: PreTrainedConfig) -> PreTrainedModel:
    """The model that the config names, on the meta device."""
    try:
        kind = architectures.model_class(source, config)
        with torch.device("meta"):
            return hf.from_config(kind, copy.deepcopy(config))
    except KeyError as error:
        raise ValueError(f"config.json names {error}, which transformers does not know") from error
    except (ArithmeticError, AssertionError, AttributeError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"no model can be built from the config of {config.name_or_path}: {error}") from error


def check_size(empty: PreTrainedModel, shards: Shards) -> None:
    """Refuses a config that asks for far more than the checkpoint holds, before transformers allocates it."""
    kinds = (
        (
            dict(empty.named_parameters()),
            2 * shards.value_count + _SPARE_VALUES,
            f"the checkpoint holds {shards.value_count}",
        ),
        (dict(empty.named_buffers()), _BUFFER_VALUES, f"the limit for buffers is {_BUFFER_VALUES}"),
    )
    for tensors, limit, reason in kinds:
        if (count := sum(tensor.numel() for tensor in tensors.values())) > limit:
            name, largest = max(tensors.items(), key=lambda named: named[1].numel())
            raise ValueError(
                f"the config needs {count} values, with {name} of shape {list(largest.shape)}, but {reason}"
            )


def build(
    empty: PreTrainedModel, shards: Shards, dtype: torch.dtype, device: torch.device, experts: StoredExperts
) -> Skeleton:
    """It is on the CPU, and may depend on the files until it has moved to `device`."""
    attempt = functools.partial(_build, empty, shards, dtype, device, experts)
    built = attempt(set())
    if _changed_stand_in(built) is None:
        return built
    whole = {key for key in built.left_out if key in shards.entries and not shards.entries[key].holds_codes}
    del built  # what transformers has joined takes memory
    if name := _changed_stand_in(built := attempt(whole)):
        raise ValueError(f"transformers rearranges or casts {name} on load, so it cannot be read as codes or in parts")
    return built


def _build(
    empty: PreTrainedModel,
    shards: Shards,
    dtype: torch.dtype,
    device: torch.device,
    experts: StoredExperts,
    whole: set[str],
) -> Skeleton:
    """The tensors in `whole` are read now, however large."""
    stand_ins = {key: _stand_in(shape, dtype) for key, shape in experts.shapes.items() if key not in whole}
    tensors = {}
    for key, entry in shards.entries.items():
        if is_scale(key) or key in stand_ins or key in experts.hidden:
            continue
        if dtype == torch.float16 and hf.is_kept_in_fp32(empty, key) and not entry.holds_codes:
            tensors[key] = shards.read(key)
        elif _is_read_later(key, entry) and key not in whole:
            stand_ins[key] = _stand_in(entry.shape, dtype)
        elif entry.holds_codes:
            raise ValueError(f"{key} holds 8-bit codes, but only the weights of linear layers may")
        elif len(entry.shape) != 2 or entry.dtype is None:
            tensors[key] = shards.read(key)  # in its own dtype, since transformers holds some small tensors in fp32
        elif device.type == "cpu" or key in whole:
            tensors[key] = shards.read(key, dtype=dtype)
        else:
            tensors[key] = shards.mapped(key).to(dtype)  # copying embeddings on the host is slower than their upload
    model, info = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict=tensors | stand_ins,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below, by name
    )
    for key, stored, expected in sorted(info["mismatched_keys"]):
        if packed_in := key in shards.entries and shards.entries[key].packed_in:
            raise ValueError(f"{packed_in} unpacks to shape {list(stored)}, but the config needs {list(expected)}")
    check_complete(model, info)
    names = {_identity(parameter): name for name, parameter in model.named_parameters()}
    places = {key: names[_identity(each)] for key, each in stand_ins.items() if _identity(each) in names}
    return Skeleton(model, places, sorted(stand_ins.keys() - places.keys()), sorted(info["unexpected_keys"]))


def check_complete(model: PreTrainedModel, info: dict[str, Any]) -> None:
    """transformers would carry on with random weights, or with weights that have lost their scales."""
    if scales := sorted(key for key in info["unexpected_keys"] if "scale" in key.rpartition(".")[2]):
        raise ValueError(f"{scales[0]} is unused: the model has no place for it")
    if not model.config.architectures and (unused := sorted(info["unexpected_keys"])):  # such as another kind of head
        raise ValueError(
            f"{unused[0]} is unused in {type(model).__name__}; name the model's class in config.json's architectures"
        )
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} of the model's tensors, among them {missing[0]}")
    for key, stored, expected in sorted(info["mismatched_keys"]):
        raise ValueError(f"{key} has shape {list(stored)}, but the config needs {list(expected)}")


def _stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.full(shape[-1:], torch.nan, dtype=dtype).expand(shape)


def _is_read_later(key: str, entry: Entry) -> bool:
    return len(entry.shape) == 2 and (entry.holds_codes or bool(entry.dtype and _IN_A_LAYER.search(key)))


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _changed_stand_in(built: Skeleton) -> str | None:
    """The name of a tensor that transformers has made out of stand-ins."""
    tensors = (*built.model.named_parameters(), *built.model.named_buffers()) if built.left_out else ()
    placed = set(built.places.values())
    floats = ((name, each) for name, each in tensors if name not in placed and each.is_floating_point())
    return next((name for name, each in floats if each.sum().isnan()), None)
