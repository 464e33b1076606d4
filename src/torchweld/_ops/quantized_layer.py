"""Bases of the quantized linear layers."""

import importlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._compat import modules, peft
from torchweld._ops.fixed_buffers import FixedBuffers, _once
from torchweld._ops.read_only import ReadOnly, refuse_write
from torchweld._reference import weights


class QuantizedLayer(FixedBuffers):
    """Knows the dtype that its weight would have if it were not quantized. Once one exists, PEFT takes such layers."""

    in_features: int
    out_features: int
    _dtype = torch.float32
    _is_tied = False  # another layer holds the same codes

    def __init__(self) -> None:
        super().__init__()
        _join_peft()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _join_peft()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = modules.buffers_of(self)
        before = dict(buffers) if self._is_tied else {}
        dtype = fn(torch.empty(0, dtype=self._dtype, device=next(self.buffers()).device)).dtype
        super()._apply(fn, recurse)
        buffers.update({name: _once(old, buffers[name]) for name, old in before.items() if old is not buffers[name]})
        self._dtype = dtype
        return self


class WeightAsValues(QuantizedLayer):
    """Its `weight` reads as that of the layer that it replaced. The state dict holds the codes."""

    _was_transposed = False

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler drops the values if nothing reads them
            return ReadOnly(self._values())
        shape = (self.out_features, self.in_features)[:: -1 if self._was_transposed else 1]
        like = torch.empty(shape, dtype=self._dtype, device="meta")
        return ReadOnly(like, self._values, next(self.buffers()).device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif getattr(value, "_compute", None) != self._values:  # PEFT assigns a layer its own weight
            refuse_write()

    def _values(self) -> Tensor:
        values = self._dequantized().to(self._dtype)
        return (values.t() if self._was_transposed else values).contiguous()

    def _dequantized(self: Any) -> Tensor:
        """fp32 [out features, in features]."""
        return weights.dequantized(self.unpacked())


def note_dtype(layer: QuantizedLayer, dtype: torch.dtype) -> None:
    vars(layer)["_dtype"] = dtype


def is_tied(layer: QuantizedLayer) -> bool:
    return vars(layer).get("_is_tied", False)


def tie(first: QuantizedLayer, other: QuantizedLayer) -> None:
    """Has `other` hold the codes and scales of `first`."""
    modules.buffers_of(other).update(modules.buffers_of(first))
    for layer in (first, other):
        vars(layer)["_is_tied"] = True


@_compat.constant_while_tracing
def _join_peft() -> None:
    peft.before_injection(_prepare_adapter)


def _prepare_adapter(config: Any, model: torch.nn.Module, wants_all_linear: bool) -> None:
    if any(isinstance(layer, FixedBuffers) for layer in model.modules()):
        # By name, since it needs transformers and PEFT, which are loaded by now.
        importlib.import_module("torchweld._hf.lora").prepare(config, model, wants_all_linear)
