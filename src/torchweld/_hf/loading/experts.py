"""Reads stacked experts one matrix at a time, from a tensor for each expert or from one for all."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._checkpoint import packed, rounding
from torchweld._checkpoint.scales import Scales
from torchweld._checkpoint.schemes import MXFP4, AnyScheme, Recipe, Scheme, WeightOnly
from torchweld._checkpoint.shards import Shards
from torchweld._hf.experts import layer as quant_layer
from torchweld._hf.experts import parts, stacked
from torchweld._hf.experts.stack import Stack
from torchweld._hf.experts.stacked import DOWN, GATE, UP
from torchweld._hf.loading import linears
from torchweld._ir.formats import Unpacked
from torchweld._ir.gpus import Gpu

OF_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
PROJECTIONS = {GATE: GATE, UP: UP, DOWN: DOWN, "w1": GATE, "w3": UP, "w2": DOWN}  # by their names on disk
_BLOCKS, _BLOCK_SCALES = "_blocks", "_scales"  # gpt-oss's MXFP4


class StoredExperts:
    """The experts in a checkpoint. transformers is shown a stand-in for each stacked weight, so it joins nothing."""

    def __init__(self, empty: PreTrainedModel, shards: Shards) -> None:
        self._shards = shards
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the stand-ins
        self.hidden: set[str] = set()  # the tensors that they stand for
        self._keys: dict[str, list[dict[str, str]]] = {}  # of each expert's projections, by stand-in
        layers = [empty.get_submodule(name) for name in stacked.understood(empty)]
        if layers:
            self._find_separate(layers[0])
            self._find_stacked(layers)

    def _find_separate(self, like: Any) -> None:
        found = defaultdict[str, dict[tuple[int, str], str]](dict)
        for match in filter(None, map(OF_ONE_EXPERT.fullmatch, self._shards.entries)):
            if (other := found[match[1]].setdefault((int(match[2]), PROJECTIONS[match[3]]), match[0])) != match[0]:
                raise ValueError(f"{match[0]} and {other} are the same projection")
        for prefix, keys in found.items():
            count = len({index for index, _ in keys})
            for weight, names in stacked.projections(like).items():
                for index, name in ((index, name) for index in range(count) for name in names):
                    if (index, name) not in keys:
                        raise ValueError(f"the checkpoint lacks the {name} of {prefix}.{index}")
                own = [keys[index, name] for index in range(count) for name in names]
                shape = self._shards.entries[own[0]].shape
                for key in (key for key in own if len(shape) != 2 or self._shards.entries[key].shape != shape):
                    raise ValueError(f"{key} must be a matrix of the same shape as {own[0]}")
                self._keys[f"{prefix}.{weight}"] = [
                    {name: keys[index, name] for name in names} for index in range(count)
                ]
                self._stand_in(f"{prefix}.{weight}", like, (count, len(names) * shape[0], shape[1]), own)

    def _find_stacked(self, layers: list[Any]) -> None:
        """Any of another shape goes to transformers whole, which may rearrange it."""
        shapes = {tuple(layer.get_parameter(name).shape) for layer in layers for name in stacked.projections(layer)}
        for key, entry in self._shards.entries.items():
            if entry.shape in shapes and entry.dtype and not entry.holds_codes:
                self.shapes[key] = entry.shape
            elif key.endswith(_BLOCKS) and len(entry.shape) == 4:
                name, (count, rows, groups, _) = key.removesuffix(_BLOCKS), entry.shape
                self._stand_in(name, layers[0], (count, rows, groups * MXFP4.group_size), [key, name + _BLOCK_SCALES])

    def _stand_in(self, key: str, like: Any, shape: tuple[int, int, int], pieces: list[str]) -> None:
        if key in self._shards.entries:
            raise ValueError(f"the checkpoint holds both {key} and {pieces[0]}")
        self.shapes[key] = (shape[0], shape[2], shape[1]) if like.is_transposed else shape
        self.hidden.update(pieces)

    def is_joined(self, key: str) -> bool:
        """Whether a stand-in is no tensor of the checkpoint."""
        return key not in self._shards.entries

    def holds_codes(self, key: str) -> bool:
        """Of a stand-in."""
        if key not in self._keys:
            return self.is_joined(key)
        return any(self._shards.entries[each].holds_codes for expert in self._keys[key] for each in expert.values())

    def down_scheme(self, key: str, owner: str, recipe: Recipe, gpu: Gpu | None) -> AnyScheme | None:
        """`key` is the stand-in for the down projections of the layer `owner`."""
        if key not in self._keys:
            return WeightOnly(MXFP4) if self.is_joined(key) else None
        return recipe.scheme_on(gpu, (self._keys[key][0][DOWN].removesuffix(".weight"), f"{owner}.0.{DOWN}"))

    def _own_keys(self, key: str, layer: Any) -> dict[int, dict[str, str]]:
        """Of the experts that this rank holds. From now on, only its columns of them are read."""
        part = parts.of(layer)
        own = {index: self._keys[key][index] for index in part.experts}
        if len(part.columns) < part.width:
            for projection, each in (item for keys in own.values() for item in keys.items()):
                self._shards.narrow(each, part.cut(projection))
        return own

    def matrices(self, key: str, layer: Any, weight: str, dtype: torch.dtype | None = None) -> Iterator[Tensor]:
        """Each expert's part of the unquantized stand-in `key`, which is the stacked `weight` of `layer`."""
        if key not in self._keys:
            part = parts.of(layer)
            yield from (part.own_columns(layer, weight, self._shards.matrix(key, i)).to(dtype) for i in part.experts)
            return
        for keys in self._own_keys(key, layer).values():
            matrix = torch.empty(layer.get_parameter(weight).shape[1:], dtype=dtype or torch.float32, device="cpu")
            for name, rows in stacked.split(layer, weight, matrix).items():
                rows.copy_(self._shards.read(keys[name], dtype=dtype))
            yield matrix

    def quantized(
        self, key: str, name: str, layer: Any, recipe: Recipe, gpu: Gpu | None, scales: Scales, device: torch.device
    ) -> dict[str, Stack]:
        """For a stand-in that holds codes, and has the `name` in the model."""
        (owner, _, weight), held = name.rpartition("."), parts.of(layer).experts
        if key not in self._keys:
            if recipe.scheme_of([owner]) != WeightOnly(MXFP4):
                raise ValueError(f"{key}{_BLOCKS} holds MXFP4 codes, but the quantization config has no such scheme")
            experts = (self._from_blocks(key, index, layer, weight, device) for index in held)
            return quant_layer.stacks_from(experts, len(held))

        def read(index: int, projection: str, own: str) -> rounding.Quantized:
            if not self._shards.entries[own].holds_codes:
                raise ValueError(f"{own} is not quantized, but other experts of its layer are")
            scheme = recipe.scheme_on(gpu, (own.removesuffix(".weight"), f"{owner}.{index}.{projection}"))
            return linears.from_codes(own, scheme, None, self._shards, scales, device)

        if others := [keys for index, keys in enumerate(self._keys[key]) if index not in held]:
            scales.leave({each.removesuffix(".weight") for keys in others for each in keys.values()})
        experts = (
            {projection: (own, functools.partial(read, index, projection, own)) for projection, own in keys.items()}
            for index, keys in self._own_keys(key, layer).items()
        )
        return quant_layer.stacks_from(experts, len(held))

    def _from_blocks(self, key: str, index: int, layer: Any, weight: str, device: torch.device) -> quant_layer.Expert:
        whole = packed.read_blocks(key + _BLOCKS, key + _BLOCK_SCALES, index, self._shards, device)
        codes, scales = (stacked.split_rows(layer, weight, each) for each in (whole.codes, whole.scales))
        for name in codes:
            axis, start, length, _ = parts.of(layer).cut(name)
            step = MXFP4.group_size if axis else 1
            codes[name] = codes[name].narrow(axis, start, length)
            scales[name] = scales[name].narrow(axis, start // step, length // step)
        make = functools.partial(linears.weight_only, bias=None, scheme=WeightOnly(MXFP4))
        return {name: (key, functools.partial(make, Unpacked(MXFP4, codes[name], scales[name]))) for name in codes}


def read(
    model: PreTrainedModel,
    places: dict[str, str],
    stored: StoredExperts,
    recipe: Recipe,
    gpu: Gpu | None,
    scales: Scales,
    device: torch.device,
) -> None:
    """Fills the experts of a skeleton from a quantized checkpoint, and takes them out of its `places`."""
    for owner, layer, keys in _taken(model, places, stored):
        plain = [weight for weight, key in keys.items() if key is None or not stored.holds_codes(key)]
        if plain and len(plain) < len(keys):
            raise ValueError(f"{owner}.{plain[0]} is not quantized, but the other weight of those experts is")
        if plain:
            _fill(layer, keys, stored, device)
            continue
        stacks: dict[str, Stack] = {}
        for weight, key in ((weight, key) for weight, key in keys.items() if key is not None):
            stacks |= stored.quantized(key, f"{owner}.{weight}", layer, recipe, gpu, scales, device)
        model.set_submodule(owner, quant_layer.QuantExperts(layer, stacks))


def read_unquantized(
    model: PreTrainedModel, places: dict[str, str], stored: StoredExperts, device: torch.device
) -> None:
    """As `read`, for a model that stays unquantized."""
    for owner, layer, keys in _taken(model, places, stored):
        _check_unquantized(owner, keys, stored)
        _fill(layer, keys, stored, device)


def _check_unquantized(owner: str, keys: dict[str, str | None], stored: StoredExperts) -> None:
    for weight in (weight for weight, key in keys.items() if key is not None and stored.holds_codes(key)):
        raise ValueError(f"the checkpoint holds codes for {owner}.{weight}, but no quantization config")


def _fill(layer: Any, keys: dict[str, str | None], stored: StoredExperts, device: torch.device) -> None:
    for weight, key in ((weight, key) for weight, key in keys.items() if key is not None):
        values = layer.get_parameter(weight)
        values.data = torch.empty(values.shape, dtype=values.dtype, device=device)
        for index, matrix in enumerate(stored.matrices(key, layer, weight, values.dtype)):
            values.data[index] = matrix


def quantize(
    model: PreTrainedModel, places: dict[str, str], stored: StoredExperts, scheme: AnyScheme, device: torch.device
) -> None:
    """As `read`, from an unquantized checkpoint."""
    for owner, layer, keys in _taken(model, places, stored):
        _check_unquantized(owner, keys, stored)
        stacks: dict[str, Stack] = {}
        for weight, key in keys.items():
            values = layer.get_parameter(weight).detach()
            dtype = None if isinstance(scheme, Scheme) else values.dtype  # weight-only scales get the model's
            matrices = values if key is None else stored.matrices(key, layer, weight, dtype)
            stacks |= quant_layer.quantized(layer, weight, matrices, scheme, device)
        model.set_submodule(owner, quant_layer.QuantExperts(layer, stacks))


def _taken(
    model: PreTrainedModel, places: dict[str, str], stored: StoredExperts
) -> Iterator[tuple[str, Any, dict[str, str | None]]]:
    """Each layer that we understand, with the stand-in of each weight, or None for one that transformers has read."""
    keys = {name: key for key, name in places.items() if key in stored.shapes}
    for owner in stacked.understood(model):
        layer = model.get_submodule(owner)
        own = {weight: keys.pop(f"{owner}.{weight}", None) for weight in stacked.projections(layer)}
        for key in filter(None, own.values()):
            del places[key]
        yield owner, layer, own
    for name in (name for name, key in keys.items() if stored.is_joined(key)):
        raise ValueError(f"{name} holds experts outside the text side, or of a kind that torchweld cannot read")
