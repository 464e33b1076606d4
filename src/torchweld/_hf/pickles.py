"""Brings a pickled model up to date as it is opened: one from an earlier release, or from another transformers.

What the model holds is unpickled before the model gets its attributes. That is when its `__setstate__` is taken over.
"""

import copy
import functools
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._hf.attention import kv_rounding

_VERSION = "_transformers_version"
_DROPPED = object()


class Versioned:
    """For an attribute of a model. Its pickle tells which transformers built that model."""

    def __getstate__(self) -> dict[str, Any]:
        return {_VERSION: transformers.__version__} | vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({_VERSION: None} | state)
        if vars(self)[_VERSION] == transformers.__version__:
            del vars(self)[_VERSION]
        else:
            _intercept()


def __getattr__(name: str) -> object:
    """Earlier releases put `_refuse_to_save` on a model as its `save_pretrained`, so their pickles ask for it."""
    if name != "_refuse_to_save":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _intercept()
    return _DROPPED


@functools.cache
def _intercept() -> None:
    original = PreTrainedModel.__setstate__

    def set_state(self: PreTrainedModel, state: dict[str, Any]) -> None:
        original(self, {name: value for name, value in state.items() if value is not _DROPPED})
        for each in state.values():
            if isinstance(each, Versioned) and _VERSION in vars(each):
                del vars(each)[_VERSION]
                _add_missing_attributes(self)
                kv_rounding.find_caches_again(self)

    PreTrainedModel.__setstate__ = set_state


def _add_missing_attributes(model: PreTrainedModel) -> None:
    """Unpickling runs no constructor, so a module lacks what this version's sets. A model with no weights shows it."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            fresh = type(model)(copy.deepcopy(model.config))
    except Exception as error:  # the model may well run as it is
        message = f"{type(model).__name__} was pickled with another transformers, and could not be updated: {error!r}"
        warnings.warn(message, stacklevel=2)
        return
    modules = dict(model.named_modules())
    for name, new in fresh.named_modules():
        if type(old := modules.get(name)) is type(new):
            for key, value in vars(new).items():
                if not isinstance(value, Tensor):
                    vars(old).setdefault(key, value)
