"""`save_pretrained` for a model with quantized layers: it writes compressed-tensors."""

import copy
import inspect
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from transformers import PreTrainedModel

from torchweld._checkpoint import folders
from torchweld._compat import saving
from torchweld._hf import export
from torchweld._ops.fixed_buffers import FixedBuffers

_METHOD = "save_pretrained"


def attach(model: PreTrainedModel) -> PreTrainedModel:
    """Has `save_pretrained` deal with quantized layers, in `model` and in the transformers models that it is made of."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(isinstance(each, FixedBuffers) for each in part.modules()):
            vars(part)[_METHOD] = _Save(part)
    return model


class _Save:
    """Acts as a bound method, without the cycle that would keep a deleted model's memory. Pickles hold its name."""

    def __init__(self, model: PreTrainedModel) -> None:
        # The attributes outlive the model in `load(...).save_pretrained(...)`. When it dies, they let go of this.
        self._kind, self._attributes = type(model), (attributes := vars(model))
        self._model = weakref.ref(model, lambda _: attributes.pop(_METHOD, None))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _Save, (self._shallow_copy() if (model := self._model()) is None else model,)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(PreTrainedModel.save_pretrained).bind(None, *args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        del arguments["self"]
        _save(self._shallow_copy(), Path(arguments.pop("save_directory")), arguments)

    def _shallow_copy(self) -> PreTrainedModel:
        model = object.__new__(self._kind)
        vars(model).update((name, value) for name, value in self._attributes.items() if name != _METHOD)
        return model


def _save(model: PreTrainedModel, folder: Path, arguments: dict[str, Any]) -> None:
    """`model` is a shallow copy. It gets a config of its own, since transformers writes to that."""
    model.config = copy.deepcopy(model.config)
    if saving.saves_adapter(model):
        return model.save_pretrained(folder, **arguments)
    if arguments.get("distributed_checkpoint"):
        raise ValueError("a quantized model cannot be saved with distributed_checkpoint=True")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but a model is saved to a folder")
    vars(model)[saving.WRITES_SCALES] = True
    state = export.prepare(model, arguments.get("state_dict"), arguments.get("save_original_format", True))
    arguments |= {"state_dict": state, "save_original_format": False}  # the names are final
    if arguments.get("push_to_hub"):
        arguments.setdefault("repo_id", folder.name)
    if not model.should_save_on_this_rank(arguments.get("is_main_process", True)):
        return model.save_pretrained(folder, **arguments)
    folders.replace(folder.resolve(), arguments.get("variant"), lambda new: model.save_pretrained(new, **arguments))


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """What models that an earlier release pickled hold. It has no way to reach them."""
    raise NotImplementedError(f"this model was pickled by a release that could not save it. {saving.REMEDY}")
