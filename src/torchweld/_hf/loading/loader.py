"""`load`: a transformers model from a checkpoint, quantized or not."""

import functools
import os

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from torchweld._checkpoint import files
from torchweld._checkpoint.files import ADAPTER_CONFIG, AdapterSource, Source
from torchweld._checkpoint.scales import is_scale
from torchweld._checkpoint.schemes import ON_LOAD
from torchweld._checkpoint.shards import Shards
from torchweld._hf.attention import kv_rounding, probe
from torchweld._hf.loading import adapters, configs, experts, quantized, skeleton
from torchweld._hf.tensor_parallel import splitting
from torchweld._hf.tensor_parallel.group import TensorParallelGroup
from torchweld._ir import gpus
from torchweld._ir.specs import ACTIVATION_DTYPES
from torchweld._ops import fixed_buffers, quantized_layer


def load(
    folder_or_hub_id: str | os.PathLike[str],
    quant: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    trust_remote_code: bool = False,
    fp8_cache: bool = False,
    revision: str | None = None,
) -> PreTrainedModel:
    """Loads the transformers model that a checkpoint's config names, from safetensors, ready for inference.

    A quantized checkpoint keeps its codes and scales. For an unquantized one, `quant` may be "fp8", "fp8-block",
    "int8", "fp8-weights", "int8-weights" or "int4", which quantizes the text side's linear layers. `dtype` defaults
    to the checkpoint's, and `device` to the GPU if there is one. With `fp8_cache`, transformers' caches hold FP8
    codes by the checkpoint's KV-cache scales, and only this model can read them. `revision` is a branch,
    tag or commit on the Hub.

    For a LoRA adapter, it loads the base model that the adapter names, with the adapter in it and active.
    """
    with quantized.as_if_on(gpus.named("h100")):  # so that the layers, and state dicts of them, fit on every GPU
        model = read(source := files.resolve(folder_or_hub_id, revision, trust_remote_code), quant, dtype, device)
    if fp8_cache:
        for remark in probe.support_of(model).remarks:
            raise ValueError(f"fp8_cache needs torchweld's attention, but {remark.reason}")
        if not kv_rounding.cache_codes(model):
            raise ValueError(f"fp8_cache needs KV-cache scales, and {source.name} has none")
    return model


def read(
    source: Source,
    quant: str | None,
    dtype: torch.dtype | str | None,
    device: torch.device | str | None,
    tp: TensorParallelGroup | None = None,
) -> PreTrainedModel:
    """The model in `source`, or with a `tp` this rank's part of it."""
    if isinstance(source, AdapterSource):
        if tp is not None:
            raise ValueError(f"{source.name} is an adapter, which tensor parallelism does not split; merge it first")
        adapter = adapters.read(source)  # first, since it is small
        adapters.install(model := read(source.base, quant, dtype, device), adapter)
        return model
    name, dtype, device = source.name, resolve_dtype(dtype), resolve_device(device)
    if tp is not None and len(commits := set(tp.all_gather(source.commit))) > 1:
        raise ValueError(f"the ranks found different commits of {name}; give one of {commits} as the revision")
    config, recipe = configs.read_config_and_recipe(source, quant)
    _check_weight_files(source, config)
    empty = skeleton.empty_model(source, config)
    generation = configs.read_generation_config(source) if empty.can_generate() else None
    skeleton.check_size(empty, shards := Shards(source))
    dtype = dtype or _stored_dtype(config, shards)
    narrow = functools.partial(splitting.narrow, tp) if tp else lambda *_: None
    if recipe is not None:
        model = quantized.read(empty, shards, recipe, dtype, device, narrow)
    elif stray := [key for key, entry in shards.entries.items() if entry.holds_codes or is_scale(key)]:
        raise ValueError(f"{name} holds {min(stray)}, which is part of a quantization, but no quantization config")
    elif quant is not None:
        model = quantized.quantize(empty, shards, ON_LOAD[quant], dtype, device, narrow)
    elif tp is not None:
        model = _read_parts(empty, shards, dtype, device, narrow)
    else:
        model = _read_unquantized(source, empty, dtype, generation)
    model.name_or_path = model.config.name_or_path = name
    if generation is not None:
        model.generation_config = generation
    for layer in model.modules():
        if isinstance(layer, quantized_layer.QuantizedLayer):
            quantized_layer.note_dtype(layer, dtype)
    fixed_buffers.check_first(model)
    model.requires_grad_(False).to(device)
    if tp is not None:
        splitting.connect(tp, model)
    probe.adopt(model, weightless=empty)
    return model


def resolve_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    by_name = {str(known).removeprefix("torch."): known for known in ACTIVATION_DTYPES}
    if dtype is None or dtype == "auto":
        return None
    if (name := str(dtype).removeprefix("torch.")) not in by_name:
        raise ValueError(f"dtype={dtype!r} is not supported; choose from {', '.join(by_name)}")
    return by_name[name]


def resolve_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a device; use cpu, cuda or cuda:N") from error
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device={str(device)!r} is not supported; use cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={str(device)!r} is not available: PyTorch sees {torch.cuda.device_count()} GPUs")
    return device


def _check_weight_files(source: Source, config: PreTrainedConfig) -> None:
    # With either, transformers would read files that were not checked, and that may be pickles.
    if (other := getattr(config, "transformers_weights", None)) is not None:
        raise ValueError(f"transformers_weights is {other!r} in config.json, but only model.safetensors is read")
    if source.find(ADAPTER_CONFIG):
        raise ValueError(
            f"{source.name} has both a model's weights and an {ADAPTER_CONFIG}; "
            "merge the adapter into the weights, or give it a folder of its own"
        )


def _stored_dtype(config: PreTrainedConfig, shards: Shards) -> torch.dtype:
    stored = [entry.dtype for key, entry in shards.entries.items() if len(entry.shape) == 2 and not is_scale(key)]
    return next((dtype for dtype in (config.dtype, *stored) if dtype in ACTIVATION_DTYPES), torch.float32)


def _read_parts(
    empty: PreTrainedModel, shards: Shards, dtype: torch.dtype, device: torch.device, narrow: quantized.Narrow
) -> PreTrainedModel:
    built = skeleton.build(empty, shards, dtype, device, stored := experts.StoredExperts(empty, shards))
    narrow(built, shards, lambda _: None)
    experts.read_unquantized(built.model, built.places, stored, device)
    for key, name in built.places.items():
        built.model.get_parameter(name).data = shards.read(key, device, dtype)
    return built.model


def _read_unquantized(
    source: Source, empty: PreTrainedModel, dtype: torch.dtype, generation: GenerationConfig | None
) -> PreTrainedModel:
    model, info = source.from_pretrained(
        type(empty),
        config=empty.config,
        # Given one, transformers would not look for a generate() in the model's own code.
        generation_config=None if source.trust_remote_code else generation,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below, by name
    )
    skeleton.check_complete(model, info)
    return model
