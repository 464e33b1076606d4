"""What `LLM` would fuse, from a config alone. The model is built of fake tensors, which have shapes and no values."""

import fnmatch
import re
from typing import Any

import torch
from transformers import PreTrainedModel

from torchweld._checkpoint.files import Source
from torchweld._checkpoint.schemes import ON_LOAD, AnyScheme, Recipe, WeightOnly
from torchweld._compat.compiler import FakeTensorMode
from torchweld._compiler.report import Report
from torchweld._engine.limits import Options
from torchweld._engine.runner import Runner
from torchweld._hf.attention import kv_rounding, probe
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
        schemes = dict.fromkeys(quantized.linears_to_quantize(model), ON_LOAD[quant])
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


def _schemes(model: PreTrainedModel, recipe: Recipe, gpu: Gpu | None) -> dict[str, AnyScheme]:
    names = [
        name for name in quantized.linears_to_quantize(model) if not any(_matches(name, p) for p in recipe.ignored)
    ]
    return {name: scheme for name in names if (scheme := recipe.scheme_on(gpu, [name])) is not None}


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
        linear = model.get_submodule(name)
        shape = linear.weight.shape[:: -1 if linears.is_transposed_linear(linear) else 1]
        if isinstance(scheme, WeightOnly):
            weight = scheme.empty(shape, linear.weight.dtype, linear.weight.device)
            model.set_submodule(name, linears.weight_only(weight, linear.bias, scheme))
            continue
        blocks = [-(-size // step) for size, step in zip(shape, scheme.block or (1, shape[1]), strict=True)]
        scale = None if scheme.inputs else static_scales.setdefault(name.rpartition(".")[0], torch.empty(1))
        operands = torch.empty(shape, dtype=scheme.codes), torch.empty(blocks), scale, linear.bias
        model.set_submodule(name, QuantLinear(*operands, block_size=scheme.block, input_quant=scheme.inputs).eval())
    for module in [each for each in model.modules() if has_kv_scales and kv_scales.is_attention(each)]:
        kv_rounding.install(module, torch.empty(1), torch.empty(1))
