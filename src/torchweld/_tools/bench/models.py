"""Models to measure: one with random weights, and the same model with other linear layers."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from torchweld import _compat, ops
from torchweld._checkpoint import files, nearest, rounding
from torchweld._checkpoint.schemes import MXFP4, NVFP4, ON_LOAD, WeightOnly
from torchweld._hf.attention import probe
from torchweld._hf.experts import stacked
from torchweld._hf.experts.layer import has_quantized_experts
from torchweld._hf.loading import configs, linears, loader, quantized, skeleton
from torchweld._hf.quantize import quantized_experts
from torchweld._ir.gpus import native_fp8
from torchweld._tools.bench import random_experts
from torchweld._tools.bench.timing import DEVICE
from torchweld.nn import QuantLinear

_FP4 = {"nvfp4": WeightOnly(NVFP4), "mxfp4": WeightOnly(MXFP4)}
QUANTS = (*ON_LOAD, "fp8-static", *_FP4, "none")
EXPERTS_ONLY = "mxfp4"  # in a model that has any, as the checkpoints of that `quant_method` are
# Where Llama-3.1-8B differs from the defaults of LlamaConfig.
_LLAMA_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_CALIBRATION_TOKENS = 64
_HEADROOM = 2  # of a static scale, over the largest input that calibration saw


def plain_llama(device: torch.device = DEVICE, **sizes: int) -> Any:
    """transformers' own Llama with random bf16 weights, in Llama-3.1-8B's shape but for `sizes`."""
    rope = _ROPE | {"original_max_position_embeddings": 8192}
    config = LlamaConfig(**(_LLAMA_8B | sizes), rope_parameters=rope, max_position_embeddings=131072)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def load(name: str, random_weights: bool = False, layers: int | None = None, device: torch.device = DEVICE) -> Any:
    """A checkpoint as it is stored, or its config's model with random bf16 weights. `name` may be a config file."""
    torch.manual_seed(0)
    if not random_weights:
        return loader.load(name, device=device)
    weightless = without_weights(name, layers)
    probe.adopt(model := _drawn(weightless, device), weightless)
    return model


def load_quantized(
    name: str, quant: str | None, random_weights: bool = False, layers: int | None = None, device: torch.device = DEVICE
) -> Any:
    """As `load` and `ensure_quantized`, but random experts are drawn in their format."""
    if quant == "none" or not (random_weights and stacked.understood(weightless := without_weights(name, layers))):
        ensure_quantized(model := load(name, random_weights, layers, device), quant)
        return model
    if (quant := quant or "fp8") == "fp8-static":
        raise ValueError(f"--quant {quant} does not cover experts; choose from {', '.join(ON_LOAD | _FP4)}")
    torch.manual_seed(0)
    model = random_experts.build(
        lambda: _drawn(weightless, device), weightless, lambda rows: _rounded(rows, None, quant)
    )
    probe.adopt(model, weightless)
    if quant != EXPERTS_ONLY:
        quantize(model, quant)
    return model


def without_weights(name: str, layers: int | None) -> PreTrainedModel:
    source = files.resolve(name, may_be_config=True)
    return skeleton.empty_model(source, for_random_weights(configs.read_config(source), layers))


def _drawn(weightless: PreTrainedModel, device: torch.device) -> Any:
    with device:
        model = AutoModelForCausalLM.from_config(copy.deepcopy(weightless.config), dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def for_random_weights(config: Any, layers: int | None) -> Any:
    """Changes `config` to that of a bf16 model with this many layers."""
    if layers is not None:
        (text := config.get_text_config()).num_hidden_layers = layers
        if kinds := getattr(text, "layer_types", None):
            text.layer_types = (kinds * layers)[:layers]
        if kinds := getattr(text, "mlp_layer_types", None):  # only the first few are dense
            text.mlp_layer_types = (kinds + kinds[-1:] * layers)[:layers]
    vars(config).pop("quantization_config", None)
    config.dtype = torch.bfloat16
    return config


def title(name: str, quant: str | None, layers: int | None) -> str:
    depth = f"{layers} layers" if layers else None
    return ", ".join(filter(None, (Path(name).name.removesuffix(".json"), quant, depth)))


def quant_linears(model: PreTrainedModel) -> dict[str, rounding.Quantized]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, rounding.Quantized)}


def quantize(model: PreTrainedModel, quant: str) -> None:
    """Quantizes as `load` would, or to FP4, or with a scale for each weight and input scales from random tokens."""
    for name in stacked.understood(model):
        if quant not in ON_LOAD:
            raise ValueError(f"--quant {quant} does not cover experts; choose from {', '.join(ON_LOAD)}")
        model.set_submodule(name, quantized_experts(name, model.get_submodule(name), ON_LOAD[quant]))
    for name, weight, bias, input_scale in _linears(model, static=quant == "fp8-static"):
        if input_scale is None:
            layer = _rounded(weight, bias, quant)
        else:
            per_tensor = ops.Quant(native_fp8(weight.device), per_tensor=True)
            layer = QuantLinear(*ops.quantize(weight, per_tensor), input_scale, bias)
        model.set_submodule(name, layer)
    linears.share_input_scales(model)


def _rounded(weight: Tensor, bias: Tensor | None, quant: str) -> rounding.Quantized:
    if scheme := _FP4.get(quant):
        rounded = nearest.round_like(scheme.empty(weight.shape, weight.dtype, weight.device), weight)
        return linears.weight_only(rounded, bias, scheme)
    return linears.from_values([(0, weight)], weight.shape, bias, ON_LOAD[quant], weight.device)


def ensure_quantized(model: PreTrainedModel, quant: str | None) -> None:
    if not quant_linears(model) and not has_quantized_experts(model):
        if quant != "none":
            quantize(model, quant or "fp8")
    elif quant is not None:
        raise ValueError(f"the model is already quantized, so leave out --quant {quant}")


def quantize_in_plain_pytorch(model: PreTrainedModel, static: bool = False, buffers: bool = True) -> None:
    """Gives the model FP8 linears with no part of torchweld. Without `buffers`, their tensors are bare attributes."""
    for name, weight, bias, input_scale in _linears(model, static):
        model.set_submodule(name, _PlainLinear(weight, bias, input_scale, buffers))


def make_stock(model: PreTrainedModel) -> None:
    """Takes torchweld out of a model, which gets 16-bit linears. It keeps paged attention, the engine's fastest."""
    for name, layer in quant_linears(model).items():
        linear = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
        linear.weight = torch.nn.Parameter(rounding.dequantized(layer).to(model.dtype), requires_grad=False)
        linear.register_parameter("bias", layer.bias)
        model.set_submodule(name, linear)


@torch.no_grad()
def _linears(model: PreTrainedModel, static: bool) -> Iterator[tuple[str, Tensor, Tensor | None, Tensor | None]]:
    """The name, weight, bias and calibrated input scale of each layer to quantize."""
    names, scales = {model.get_submodule(name): name for name in quantized.linears_to_quantize(model)}, {}

    def watch(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        scales[layer] = inputs[0].abs().max().float().view(1) * _HEADROOM / torch.finfo(native_fp8(model.device)).max

    if static:
        for layer in names:  # the hooks go with their layers
            layer.register_forward_pre_hook(watch)
        model(torch.randint(model.get_input_embeddings().num_embeddings, (1, _CALIBRATION_TOKENS), device=model.device))
    while names:  # so that each 16-bit weight is freed once it is replaced
        layer, name = names.popitem()
        weight = layer.weight.t() if linears.is_transposed_linear(layer) else layer.weight
        yield name, weight.detach(), layer.bias, scales.pop(layer, None)


class _PlainLinear(torch.nn.Module):
    """FP8 with scales for each token and channel, or with `input_scale` for whole tensors."""

    def __init__(self, weight: Tensor, bias: Tensor | None, input_scale: Tensor | None, buffers: bool) -> None:
        super().__init__()
        self.code_dtype, self.bias = native_fp8(weight.device), bias
        codes, scale = self._quantize(weight if input_scale is None else weight.reshape(1, -1))
        store: Any = self.register_buffer if buffers else self.__setattr__
        store("weight", codes.reshape(weight.shape).contiguous())
        store("weight_scale", scale.t())
        store("input_scale", None if input_scale is None else input_scale.view(1, 1))

    def _quantize(self, rows: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        largest = torch.finfo(self.code_dtype).max
        if scale is None:
            scale = (rows.float().abs().amax(-1, keepdim=True) / largest).clamp(min=1e-12)
        return (rows.float() / scale).clamp(-largest, largest).to(self.code_dtype), scale

    def forward(self: Any, x: Tensor) -> Tensor:
        codes, scale = self._quantize(x.flatten(0, -2), self.input_scale)
        product = _compat.scaled_mm(codes, self.weight.t(), scale, self.weight_scale, self.bias, out_dtype=x.dtype)
        return product.unflatten(0, x.shape[:-1])
