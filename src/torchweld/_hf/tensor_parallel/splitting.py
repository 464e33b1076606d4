"""Gives a rank its part of each linear layer, by the plan in transformers' config, and joins the results.

A "colwise" layer keeps some of its outputs. A "rowwise" one keeps some of its inputs, and the ranks add their products.
Experts need no plan, since transformers' interface describes them.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedConfig, PreTrainedModel

from torchweld import _compat
from torchweld._checkpoint.schemes import AnyScheme
from torchweld._checkpoint.shards import Cut, Shards
from torchweld._hf.experts import parts, stacked
from torchweld._hf.loading import linears
from torchweld._hf.loading.skeleton import Skeleton
from torchweld._hf.tensor_parallel import experts
from torchweld._hf.tensor_parallel.group import TensorParallelGroup
from torchweld.distributed import all_reduce

_OUTPUTS, _INPUTS = 0, 1  # a weight's axes
_AXES = {"colwise": _OUTPUTS, "colwise_gather_output": _OUTPUTS, "rowwise": _INPUTS, "rowwise_split_input": _INPUTS}
_KEPT_WHOLE = ("replicated_with_grad_allreduce", "embedding_rowwise")  # a lookup is no faster for being split
_LATENT = "mla_kv_a_proj"  # attention with such a layer stays whole, since all heads share its cache
_KEYS_AND_VALUES = ("k_proj", "v_proj")


def check(model: PreTrainedModel, size: int) -> None:
    """Raises unless the model, which needs no weights for this, can be split among `size` ranks."""
    config, kind, asked = model.config, type(model).__name__, f"tensor_parallel_size={size}"
    styles, mixtures = _styles(model), stacked.understood(model)
    of_experts = {weight for name in mixtures for weight in model.get_submodule(name).parameters(recurse=False)}
    weights = model.get_decoder().named_parameters()
    others = [name for name, weight in weights if weight.dim() > 2 and weight not in of_experts]
    for name in (*others, *(name for name, style in styles.items() if style not in _AXES)):
        raise ValueError(f"{asked} splits plain linear layers and experts, but {kind} has {name}")
    if not (styles or mixtures):
        raise ValueError(f"{asked} needs transformers' plan for splitting the model, and {kind} has none")
    _check_nothing_else_goes_by_head(model, styles)
    if not any(re.search("attn|attention", name) for name in styles):
        return  # every rank computes all heads
    heads, key_heads = config.get_text_config().num_attention_heads, _key_heads(config)
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (key_heads % n == 0 or n % key_heads == 0)]
    if size not in fitting:
        what = f"{heads} attention heads" if heads % size else f"{key_heads} key-value heads"
        raise ValueError(f"{asked} does not divide the model's {what}; choose from {', '.join(map(str, fitting))}")


def _plan(config: PreTrainedConfig) -> dict[str, str]:
    plan = config.get_text_config().base_model_tp_plan or {}
    latent = tuple(layer.rpartition(".")[0] + "." for layer, style in plan.items() if style == _LATENT)
    return {layer: style for layer, style in plan.items() if style not in _KEPT_WHOLE and not layer.startswith(latent)}


def _key_heads(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    return getattr(text, "num_key_value_heads", None) or text.num_attention_heads


def _planned(model: PreTrainedModel, named: Iterable[tuple[str, Any]]) -> dict[Any, str | None]:
    """The style of each of the decoder's modules or parameters."""
    plan = _plan(model.config)
    return {each: plan.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", name)) for name, each in named}


def _styles(model: PreTrainedModel) -> dict[str, str]:
    """By the names of the layers to split, other than experts."""
    styles = _planned(model, model.get_decoder().named_modules())
    layers = [(name, each) for name, each in model.named_modules() if not _is_experts(each)]
    return {name: style for name, layer in layers if (style := styles.get(layer))}


def _is_experts(layer: Module) -> bool:
    return parts.is_split(layer) or stacked.is_understood(layer)


def _by_head(model: PreTrainedModel) -> list[Tensor]:
    """Parameters with a value for each head that the plan splits, such as attention sinks."""
    shape = (getattr(model.config.get_text_config(), "num_attention_heads", None),)
    styles = _planned(model, model.get_decoder().named_parameters())
    return [each for each, style in styles.items() if style == "colwise" and each.shape == shape]


def _check_nothing_else_goes_by_head(model: PreTrainedModel, styles: dict[str, str]) -> None:
    """Between a split layer and its sum, a rank can only use what all heads share."""
    by_head = set(_by_head(model))
    for parent in sorted({name.rpartition(".")[0] for name, style in styles.items() if style == "colwise"}):
        head_size = getattr(module := model.get_submodule(parent), "head_dim", None)
        for name, weight in module.named_parameters(parent):
            if name.rpartition(".")[0] not in styles and weight not in by_head and weight.numel() not in (1, head_size):
                raise ValueError(f"{type(model).__name__} cannot be split among ranks: its plan leaves out {name}")


def narrow(
    tp: TensorParallelGroup, skeleton: Skeleton, shards: Shards, down_scheme: Callable[[str], AnyScheme | None]
) -> None:
    """Has the skeleton hold, and `shards` read, only this rank's parts."""
    model, keys = skeleton.model, {name: key for key, name in skeleton.places.items()}
    for name in stacked.understood(model):
        mixture = model.get_submodule(name)
        stand_ins = {weight for weight in stacked.projections(mixture) if f"{name}.{weight}" in keys}
        parts.keep(mixture, experts.choose_part(name, mixture, down_scheme(name), tp.rank, tp.size), stand_ins)
    for parameter in _by_head(model):
        parameter.data = parameter.data.chunk(tp.size)[tp.rank].clone()
    for name, style in _styles(model).items():
        layer, (parent, _, own_name) = model.get_submodule(name), name.rpartition(".")
        if not linears.is_linear(layer) or f"{name}.weight" not in keys:
            raise ValueError(f"{name} cannot be split among ranks: it is not a plain linear layer of the checkpoint")
        count, axis = tp.size, _AXES[style]
        if style == "colwise" and own_name in _KEYS_AND_VALUES and (key_heads := _key_heads(model.config)) < count:
            count = key_heads  # each is held by several ranks
            heads = model.config.get_text_config().num_attention_heads
            model.get_submodule(parent).num_key_value_groups = heads // tp.size
        share, rest = divmod(whole := layer.weight.shape[axis], count)
        if rest:
            raise ValueError(f"tensor_parallel_size={tp.size} does not divide the {whole} features of {name}")
        cut = Cut(axis, tp.rank * count // tp.size * share, share, whole)
        shards.narrow(keys[f"{name}.weight"], cut)
        layer.weight.data = layer.weight.data.narrow(axis, cut.start, share)
        layer.out_features, layer.in_features = layer.weight.shape
        if layer.bias is not None and axis == _OUTPUTS:
            layer.bias.data = layer.bias.data.narrow(0, cut.start, share).clone()
        elif layer.bias is not None and tp.rank:  # it counts once, and all ranks keep the same graph
            layer.bias.data = torch.zeros_like(layer.bias)


def connect(tp: TensorParallelGroup, model: PreTrainedModel) -> None:
    """Adds the collectives, once the layers are read and on their device."""
    for name, style in _styles(model).items():
        layer = model.get_submodule(name)
        if style == "colwise_gather_output":
            layer.register_forward_hook(functools.partial(_gathered, tp.group.group_name, tp.size, tp.uses_nccl))
        if style == "rowwise_split_input":
            layer.register_forward_pre_hook(functools.partial(_own_inputs, tp.rank))
        if _AXES[style] == _INPUTS:
            layer.register_forward_hook(functools.partial(_summed, tp.group))
    for layer in filter(parts.is_split, model.modules()):
        experts.route_to_own_experts(layer)
        layer.register_forward_hook(functools.partial(_summed, tp.group))
    _split_head(tp, model)


def _split_head(tp: TensorParallelGroup, model: PreTrainedModel) -> None:
    """It stays whole if it is quantized, or if the ranks do not divide the vocabulary."""
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or head.out_features % tp.size:
        return
    is_tied = head.weight is model.get_input_embeddings().weight
    for name, whole in list(head.named_parameters()):
        part = whole.chunk(tp.size)[tp.rank]
        setattr(head, name, Parameter(part if is_tied else part.clone(), requires_grad=False))
    head.out_features //= tp.size
    head.register_forward_hook(functools.partial(_gathered, tp.group.group_name, tp.size, tp.uses_nccl))


def _summed(group: Any, layer: Module, inputs: Any, output: Tensor) -> Tensor:
    return all_reduce(output, group)


def _gathered(group_name: str, size: int, uses_nccl: bool, layer: Module, inputs: Any, output: Tensor) -> Tensor:
    collectives = _compat.collectives
    part = output[None].contiguous() if uses_nccl else output[None].contiguous().cpu()  # gloo's gathers only there
    stacked = collectives.wait_tensor(collectives.all_gather_into_tensor(part, size, group_name))
    return stacked.to(output.device).movedim(0, -2).flatten(-2)


def _own_inputs(rank: int, layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].narrow(-1, rank * layer.in_features, layer.in_features)
