"""What `LLM` would fuse, from a config alone. The model is built of fake tensors, which have shapes and no values."""

import fnmatch
import re
from typing import Any

import torch
from transformers import PreTrainedModel

from torchweld._checkpoint.files import Source
from torchweld._checkpoint.rounding import Quantized
from torchweld._checkpoint.schemes import ON_LOAD, AnyScheme, Recipe, WeightOnly
from torchweld._compat.compiler import FakeTensorMode
from torchweld._compiler.report import Report
from torchweld._engine.limits import Options
from torchweld._engine.runner import Runner
from torchweld._hf.attention import kv_rounding, probe
from torchweld._hf.experts import stacked
from torchweld._hf.experts.layer import QuantExperts
from torchweld._hf.experts.stack import Stack
from torchweld._hf.loading import configs, kv_scales, linears, loader, quantized, skeleton
from torchweld._ir.gpus import Gpu
from torchweld._ir.specs import ACTIVATION_DTYPES
from torchweld.nn import QuantLinear


class NeedsWeights(ValueError):
    """The model's layers or its forward depend on values, or it has an op that fake tensors lack."""


def report(
    source: Source, quant: str | None, dtype: str | None, max_model_len: int | None, backend: Any, gpu: Gpu | None
) -> Report:
    config, recipe = configs.read_config_and_recipe(source, quant)
    chosen = loader.resolve_dtype(dtype) or (config.dtype if config.dtype in ACTIVATION_DTYPES else torch.bfloat16)
    model, twin = (skeleton.empty_model(source, config).eval() for _ in range(2))
    if quant is not None:
        schemes = dict.fromkeys(_layers(model), ON_LOAD[quant])
    else:
        schemes = {} if recipe is None else _schemes(model, recipe, gpu)
    if any(isinstance(scheme, WeightOnly) and scheme.has_g_idx for scheme in schemes.values()):
        raise NeedsWeights(f"{type(model).__name__} does not run without its weights (they hold its activation order)")
    with (fake := FakeTensorMode(allow_non_fake_inputs=True)):
        _fill(model, chosen)
        _quantize(model, schemes, recipe is not None and recipe.has_kv_scales)
    probe.adopt(model, twin)
    try:
        with fake:
            (runner := Runner(model, backend, frozenset(), Options(max_model_len))).trace()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise NeedsWeights(f"{type(model).__name__} does not run without its weights ({cause})") from error
    return runner.report


def _layers(model: PreTrainedModel) -> dict[str, str]:
    """Those that can be quantized, each with the name that a config knows it by. The first expert stands for all."""
    experts = {name: f"{name}.0.{stacked.DOWN}" for name in stacked.understood(model)}
    return {name: name for name in quantized.linears_to_quantize(model)} | experts


def _schemes(model: PreTrainedModel, recipe: Recipe, gpu: Gpu | None) -> dict[str, AnyScheme]:
    names = {
        name: known for name, known in _layers(model).items() if not any(_matches(known, p) for p in recipe.ignored)
    }
    return {name: scheme for name, known in names.items() if (scheme := recipe.scheme_on(gpu, [known])) is not None}


def _matches(layer: str, pattern: str) -> bool:
    """Tools write a regular expression, a glob, or a part of the layer's path."""
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(f".{layer}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), layer) is not None
    except re.error as error:
        raise ValueError(f"the quantization config ignores {pattern!r}, which is no regular expression") from error


def _fill(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape, dtype=dtype), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _quantize(model: PreTrainedModel, schemes: dict[str, AnyScheme], has_kv_scales: bool) -> None:
    """Siblings get one static scale, since calibration gives those that read one input the same."""
    static_scales: dict[str, torch.Tensor] = {}
    for name, scheme in schemes.items():
        layer = model.get_submodule(name)
        scale = static_scales.setdefault(name.rpartition(".")[0], torch.empty(1))
        if stacked.is_understood(layer):
            stacks = {
                projection: Stack(_empty_layer(rows, None, scheme, scale), len(layer.get_parameter(weight)))
                for weight in stacked.projections(layer)
                for projection, rows in stacked.split(layer, weight, layer.get_parameter(weight)[0]).items()
            }
            model.set_submodule(name, QuantExperts(layer, stacks))
        else:
            rows = layer.weight.t() if linears.is_transposed_linear(layer) else layer.weight
            model.set_submodule(name, _empty_layer(rows, layer.bias, scheme, scale))
    for module in [each for each in model.modules() if has_kv_scales and kv_scales.is_attention(each)]:
        kv_rounding.install(module, torch.empty(1), torch.empty(1))


def _empty_layer(rows: torch.Tensor, bias: Any, scheme: AnyScheme, static_scale: torch.Tensor) -> Quantized:
    if isinstance(scheme, WeightOnly):
        return linears.weight_only(scheme.empty(rows.shape, rows.dtype, rows.device), bias, scheme)
    blocks = [-(-size // step) for size, step in zip(rows.shape, scheme.block or (1, rows.shape[1]), strict=True)]
    operands = torch.empty(rows.shape, dtype=scheme.codes), torch.empty(blocks), None if scheme.inputs else static_scale
    return QuantLinear(*operands, bias, block_size=scheme.block, input_quant=scheme.inputs).eval()
