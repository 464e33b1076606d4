"""Routes transformers' `save_pretrained` to torchweld. This module does not import transformers."""

import functools
import importlib
from typing import Any

from torch.nn import Module

from torchweld._compat.imports import when_imported

_MODELS = "transformers.modeling_utils"


@functools.cache
def intercept(holder: type[Module]) -> None:
    """From now on, torchweld saves each model that has a `holder` in it, even if transformers is imported later.

    A layer does not know the models that it is in, and transformers writes the config before it asks any layer.
    """
    when_imported(_MODELS, lambda module: _patch(module.PreTrainedModel, holder))


def _patch(models: Any, holder: type[Module]) -> None:
    original = models.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Module, *args: Any, **kwargs: Any) -> Any:
        saves_adapter = getattr(self, "_hf_peft_config_loaded", False)  # and none of the model's own tensors
        if saves_adapter or not any(isinstance(each, holder) for each in self.modules()):
            return original(self, *args, **kwargs)
        # By name, since it needs transformers, which is loaded by now.
        return importlib.import_module("torchweld._hf.saving").save(original, self, args, kwargs)

    models.save_pretrained = save_pretrained
