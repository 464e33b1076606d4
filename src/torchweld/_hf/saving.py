"""`save_pretrained` for a model with quantized layers: it writes compressed-tensors."""

import copy
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from torchweld._checkpoint import folders
from torchweld._hf import export


def save(original: Callable[..., None], live: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """`original` is transformers' own method, which writes the files."""
    arguments = inspect.signature(original).bind(live, *args, **kwargs).arguments
    arguments |= arguments.pop("kwargs", {})
    del arguments["self"]
    folder = Path(arguments.pop("save_directory"))
    if arguments.get("distributed_checkpoint"):
        raise ValueError("a quantized model cannot be saved with distributed_checkpoint=True")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but a model is saved to a folder")
    model = copy.copy(live)
    model.config = copy.deepcopy(live.config)  # both `export` and transformers write to it
    state = export.prepare(model, arguments.get("state_dict"), arguments.get("save_original_format", True))
    arguments |= {"state_dict": state, "save_original_format": False}  # the names are final
    if arguments.get("push_to_hub"):
        arguments.setdefault("repo_id", folder.resolve().name)
    write = functools.partial(original, model, **arguments)
    if model.should_save_on_this_rank(arguments.get("is_main_process", True)):
        folders.replace(folder.resolve(), arguments.get("variant"), write)
    else:
        write(folder)  # it writes nothing, but may meet the other ranks
