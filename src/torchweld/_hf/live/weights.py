"""Writes new weights into a model's own memory, and quantizes those of its quantized layers."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._checkpoint import rounding
from torchweld._compat import hf, modules
from torchweld._hf.experts import parts
from torchweld._hf.experts.layer import QuantExperts
from torchweld._hf.loading import linears
from torchweld._hf.tensor_parallel.group import TensorParallelGroup
from torchweld._ir.specs import ACTIVATION_DTYPES
from torchweld._ops.fixed_buffers import FixedBuffers
from torchweld._ops.weight_only import WeightOnlyLinear

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Spec(NamedTuple):
    """What a new weight must be like."""

    shape: torch.Size  # of the whole, where a rank holds a part
    dtype: torch.dtype
    first_name: str  # among those that are tied to it


class _Stacked(NamedTuple):
    """A stacked weight of experts that are quantized."""

    layer: QuantExperts
    name: str


_Target = Tensor | rounding.Quantized | _Stacked


def checksum(tensor: Tensor) -> Tensor:
    """Of its bits, so that the least change shows."""
    flat = tensor.detach().reshape(-1)
    is_aligned = not (flat.nbytes | int(flat.storage_offset()) * flat.itemsize) % torch.int64.itemsize
    return flat.contiguous().view(torch.int64 if is_aligned and len(flat) else _INTEGERS[flat.itemsize]).sum()


def _plain(name: str) -> str:
    """Without what PEFT's wrappers add."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _memory(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())  # PyTorch keeps one object for each storage


class Weights:
    """A model's weights, by the names that they have when it is not quantized."""

    def __init__(self, model: PreTrainedModel, tp: TensorParallelGroup | None = None) -> None:
        self._tp, self._dtype = tp, model.dtype
        self._targets: dict[str, _Target] = {}
        self._takers: dict[str, Callable[[Tensor], Tensor]] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            own: dict[str, _Target] = dict(module.named_parameters(prefix, recurse=False))
            if isinstance(module, rounding.Quantized):
                own[f"{prefix}.weight"] = module
            elif not isinstance(module, FixedBuffers):
                own |= module.named_buffers(prefix, recurse=False)
            if isinstance(module, QuantExperts):
                own |= {f"{prefix}.{name}": _Stacked(module, name) for name in module.weight_shapes}
            self._targets |= {_plain(name): each for name, each in own.items()}
            self._takers |= parts.takers(prefix, module)
        self._whole: dict[str, Tensor] = {}
        if tp is not None:
            with torch.device("meta"):
                whole = hf.from_config(type(model), copy.deepcopy(model.config))
            self._whole = dict(whole.named_parameters(remove_duplicate=False))

    def specs(self) -> dict[str, Spec]:
        specs, firsts = {}, dict[tuple[int, Hashable], str]()
        for name, target in self._targets.items():
            held = self.tensors(name)[0]
            # A rank's part of a tied head is a slice of the embedding, which comes first.
            place = id(self._whole[name]) if name in self._whole else (held.storage_offset(), held.shape)
            first = firsts.setdefault((_memory(held), place), name)
            dtype = target.dtype if isinstance(target, Tensor) else self._dtype
            specs[name] = Spec(self._whole[name].shape if name in self._whole else self._shape(name), dtype, first)
        return specs

    def tensors(self, name: str) -> list[Tensor]:
        """Those that a write of `name` reads or changes."""
        target = self._targets[name]
        if isinstance(target, Tensor):
            return [target]
        holders = target.layer.stacks_of(target.name) if isinstance(target, _Stacked) else [target]
        return sorted(
            (t for each in holders for t in modules.buffers_of(each).values() if t is not None), key=lambda t: -t.nbytes
        )

    def write(self, name: str, value: Tensor) -> None:
        target, value = self._targets[name], self._own_part(name, value)
        with torch.inference_mode(self.tensors(name)[0].is_inference()), torch.no_grad():
            if isinstance(target, Tensor):
                target.copy_(value)
                return
            like = target.layer.stacks_of(target.name)[0].like if isinstance(target, _Stacked) else target
            if isinstance(like, WeightOnlyLinear):  # as on load, where its scales get the model's dtype
                value = value.to(self._dtype)
            value = value if value.dtype in ACTIVATION_DTYPES else value.float()
            if isinstance(target, _Stacked):
                target.layer.requantize_(target.name, value)
            else:
                rounding.requantize_(target, value.t() if linears.was_transposed(target) else value)

    def _shape(self, name: str) -> torch.Size:
        if isinstance(target := self._targets[name], Tensor):
            return target.shape
        if isinstance(target, _Stacked):
            return target.layer.weight_shapes[target.name]
        sizes = target.out_features, target.in_features
        return torch.Size(sizes[::-1] if linears.was_transposed(target) else sizes)

    def _own_part(self, name: str, value: Tensor) -> Tensor:
        if self._tp is None:
            return value
        if name in self._takers:
            return self._takers[name](value)
        for axis, (share, whole) in enumerate(zip(self._shape(name), value.shape, strict=True)):
            value = value.narrow(axis, self._tp.rank * (whole // share) // self._tp.size * share, share)
        weight = f"{name.removesuffix('.bias')}.weight"
        is_summed = weight in self._whole and self._shape(weight)[1:] != self._whole[weight].shape[1:]
        return torch.zeros_like(value) if is_summed and self._tp.rank else value  # a bias counts once

    def detach_from(self, update: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies the values that lie in another weight's memory, which an earlier write could change."""
        held = {name: self.tensors(name)[0] for name in update}
        written = set(map(_memory, held.values()))
        at_risk = {name for name, t in update.items() if _memory(t) in written and not t.is_set_to(held[name])}
        return {name: value.clone() if name in at_risk else value for name, value in update.items()}


def checked(named_tensors: Iterable[tuple[str, Tensor]], specs: Mapping[str, Spec]) -> dict[str, Tensor]:
    """One tensor for each weight that is named, by its first name. Raises unless all of them can be written."""
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    update: dict[str, Tensor] = {}
    names, extremes, sums = [], [], []
    for pair in pairs:
        name, value = _checked_pair(pair, specs)
        earlier = update.setdefault(first := specs[_plain(name)].first_name, value)
        if earlier is value:
            names.append(name)
            extremes.append(_is_finite(value, specs[first].dtype))
            sums.append(checksum(value))
        elif not torch.equal(earlier, value.to(earlier)):
            raise ValueError(f"{name} is the same weight as {first}, but they were given different values")
    _refuse_first(names, extremes, lambda name: f"{name} holds NaN, infinity, or a value too large for its dtype")
    is_unchanged = [before == checksum(value) for before, value in zip(sums, update.values(), strict=True)]
    _refuse_first(names, is_unchanged, lambda name: f"{name} was overwritten after it was yielded; yield a copy")
    return update


def _checked_pair(pair: object, specs: Mapping[str, Spec]) -> tuple[str, Tensor]:
    name, given = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
    if not (isinstance(name, str) and isinstance(given, Tensor)):
        raise TypeError(f"update_weights takes (name, tensor) pairs, not {pair!r:.80}")
    if (spec := specs.get(_plain(name))) is None:
        raise ValueError(f"the model has no weight named {name!r}; its names are like {next(iter(specs))!r}")
    if type(value := given.detach()) is not Tensor or value.is_meta or value.layout != torch.strided:
        raise TypeError(f"{name} must be a plain tensor that holds all its values, not {given!r:.80}")
    if value.shape != spec.shape:
        raise ValueError(f"{name} must have shape {list(spec.shape)}, but has {list(value.shape)}")
    if value.dtype != spec.dtype and not (spec.dtype.is_floating_point and _is_unquantized(value)):
        raise TypeError(f"{name} is {value.dtype}, but must be unquantized, as {spec.dtype} is")
    return name, value


def _is_unquantized(value: Tensor) -> bool:
    return value.is_floating_point() and value.itemsize > 1


def _is_finite(value: Tensor, dtype: torch.dtype) -> Tensor:
    if not (value.numel() and _is_unquantized(value)):
        return torch.tensor(True, device="cpu")
    return torch.stack(value.aminmax()).to(dtype).isfinite().all()


def _refuse_first(names: list[str], are_fine: list[Tensor], message: Callable[[str], str]) -> None:
    for name, is_fine in zip(names, are_fine, strict=True):
        if not is_fine:
            raise ValueError(message(name))
