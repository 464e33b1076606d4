"""One module for each tool's quantization config."""

import dataclasses
from collections.abc import Callable

from transformers import PreTrainedConfig

from torchweld._checkpoint.files import Source
from torchweld._checkpoint.formats import awq, compressed_tensors, fbgemm, fp8, gptq, modelopt, mxfp4, quark
from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import Recipe

_READERS = {
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fbgemm.read,
    "fp8": fp8.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
    "quark": quark.read,
}
_CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name
_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude", "exclude_modules")
_MODELOPT_FILE = "hf_quant_config.json"


def take_recipe(source: Source, config: PreTrainedConfig) -> Recipe | None:
    """Removes the quantization settings from `config`, so that transformers does not act on them as well."""
    taken = [(key, vars(part).pop(key, None)) for part in (config, config.get_text_config()) for key in _CONFIG_KEYS]
    fields = next((Fields(values, key) for key, values in taken if values), None)
    if fields is None or fields.get("quant_method", "modelopt") == "modelopt":
        if (own_file := source.read_json(_MODELOPT_FILE)) is not None:
            return _read(modelopt.read, Fields(own_file, _MODELOPT_FILE).section("quantization"))
        if fields is not None and fields.get("quant_algo"):
            return _read(modelopt.read, fields)
    return None if fields is None else _read(_READERS[fields.one_of("quant_method", *_READERS)], fields)


def _read(reader: Callable[[Fields], Recipe], fields: Fields) -> Recipe:
    lists = (fields.get(key) for key in _IGNORE_KEYS)
    ignored = tuple(str(pattern) for patterns in lists if isinstance(patterns, list) for pattern in patterns)
    return dataclasses.replace(reader(fields), ignored=ignored)
