"""Models to measure: one with random weights, and the same model with other linear layers."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from torchweld import _compat, ops
from torchweld._checkpoint import files
from torchweld._checkpoint.schemes import ON_LOAD
from torchweld._hf.attention import probe
from torchweld._hf.loading import configs, linears, quantized, skeleton
from torchweld._ops.library import native_fp8
from torchweld._reference.matmul import scale_of_each_weight
from torchweld.nn import QuantLinear

STATIC = "fp8-static"
QUANTS = (*ON_LOAD, STATIC)

_CALIBRATION_TOKENS = 64
_HEADROOM = 2  # of a static scale, over the largest input that calibration saw


def _with_depth(config: PreTrainedConfig, layers: int | None) -> PreTrainedConfig:
    if layers is not None:
        text = config.get_text_config()
        text.num_hidden_layers = layers
        if kinds := getattr(text, "layer_types", None):
            text.layer_types = (kinds * layers)[:layers]
    return config


def with_random_weights(name: str, layers: int | None, device: torch.device) -> PreTrainedModel:
    """In bf16 and unquantized, whatever the config says. `name` may be that of a JSON file."""
    source = files.resolve(name, may_be_config=True)
    config = _with_depth(configs.read_config(source), layers)
    vars(config).pop("quantization_config", None)
    weightless = skeleton.empty_model(source, config)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    probe.adopt(model, weightless)
    return model


def is_quantized(model: PreTrainedModel) -> bool:
    return any(isinstance(layer, QuantLinear) for layer in model.modules())


def has_static_scales(model: PreTrainedModel) -> bool:
    return any(isinstance(layer, QuantLinear) and layer.input_scale is not None for layer in model.modules())


def quantize(model: PreTrainedModel, quant: str) -> None:
    """As `load` would, or with one scale for each weight and static input scales from random tokens."""
    if quant == STATIC:
        input_scales = _calibrate(model)

        def convert(name: str, weight: Tensor, bias: Tensor | None) -> torch.nn.Module:
            per_tensor = ops.Quant(native_fp8(weight.device), per_tensor=True)
            return QuantLinear(*ops.quantize(weight, per_tensor), input_scales[name], bias)
    else:

        def convert(name: str, weight: Tensor, bias: Tensor | None) -> torch.nn.Module:
            return linears.from_values([(0, weight)], weight.shape, bias, ON_LOAD[quant], weight.device)

    _replace_linears(model, convert)
    linears.share_input_scales(model)


def dequantize(model: PreTrainedModel) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantLinear):
            scales = scale_of_each_weight(layer.weight.t(), layer.weight_scale, layer.block_size)
            linear = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            values = (layer.weight.t().float() * scales).t().to(model.dtype)
            linear.weight = torch.nn.Parameter(values, requires_grad=False)
            linear.register_parameter("bias", layer.bias)
            model.set_submodule(name, linear)


def quantize_in_plain_pytorch(model: PreTrainedModel, static: bool) -> None:
    input_scales = _calibrate(model) if static else {}
    _replace_linears(model, lambda name, weight, bias: _PlainLinear(weight, bias, input_scales.get(name)))


def _replace_linears(model: PreTrainedModel, convert: Callable[[str, Tensor, Tensor | None], torch.nn.Module]) -> None:
    for name in quantized.linears_to_quantize(model):
        layer = model.get_submodule(name)
        weight = layer.weight.t() if linears.is_transposed_linear(layer) else layer.weight
        model.set_submodule(name, convert(name, weight.detach(), layer.bias))


@torch.no_grad()
def _calibrate(model: PreTrainedModel) -> dict[str, Tensor]:
    names = {model.get_submodule(name): name for name in quantized.linears_to_quantize(model)}
    scales, largest_code = {}, torch.finfo(native_fp8(model.device)).max

    def watch(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        scales[names[layer]] = inputs[0].abs().max().float().view(1) * _HEADROOM / largest_code

    hooks = [layer.register_forward_pre_hook(watch) for layer in names]
    model(torch.randint(model.get_input_embeddings().num_embeddings, (1, _CALIBRATION_TOKENS), device=model.device))
    for hook in hooks:
        hook.remove()
    return scales


class _PlainLinear(torch.nn.Module):
    """FP8 with no part of torchweld: scales for each token and channel, or with `input_scale` for whole tensors."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> None:
        super().__init__()
        self.code_dtype = native_fp8(weight.device)
        scale = self._row_scales(weight) if input_scale is None else self._row_scales(weight).max().view(1, 1)
        self.register_buffer("weight", self._codes(weight, scale).contiguous())
        self.register_buffer("weight_scale", scale.view(1, -1))
        self.register_buffer("input_scale", None if input_scale is None else input_scale.view(1, 1))
        self.bias = bias

    def _row_scales(self, x: Tensor) -> Tensor:
        return (x.float().abs().amax(-1, keepdim=True) / torch.finfo(self.code_dtype).max).clamp(min=1e-12)

    def _codes(self, x: Tensor, scale: Tensor) -> Tensor:
        largest = torch.finfo(self.code_dtype).max
        return (x.float() / scale).clamp(-largest, largest).to(self.code_dtype)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        scale = self._row_scales(rows) if self.input_scale is None else self.input_scale
        operands = self._codes(rows, scale), self.weight.t(), scale, self.weight_scale
        return _compat.scaled_mm(*operands, self.bias, out_dtype=x.dtype).unflatten(0, x.shape[:-1])
