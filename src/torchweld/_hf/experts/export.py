"""Quantized experts as compressed-tensors stores them: a linear layer for each expert and projection."""

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from torchweld._checkpoint.rounding import Quantized
from torchweld._hf.experts.layer import QuantExperts
from torchweld._hf.loading.experts import OF_ONE_EXPERT, PROJECTIONS


def separate(model: PreTrainedModel, rebuilt: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Quantized]:
    """Those layers by name. `state` and the weightless `rebuilt` are changed to have them in place of the stacks."""
    layers: dict[str, Quantized] = {}
    for name, experts in model.named_modules(remove_duplicate=False):
        if not isinstance(experts, QuantExperts):
            continue
        on_disk = _projections_on_disk(name, rebuilt, experts)
        stacks = {on_disk[own]: (own, each) for own, each in experts.stacks().items()}
        places = [torch.nn.ModuleDict() for _ in range(experts.down_proj.count)]
        for projection, (own, stack) in stacks.items():
            entries = {key: state.pop(f"{name}.{own}.{key}", None) for key in stack.state_dict()}
            for key in (key for key, each in entries.items() if each is not None and len(each) != stack.count):
                raise ValueError(f"{name} cannot be saved: {own}.{key} must have {stack.count} experts")
            for index, place in enumerate(places):
                layers[prefix := f"{name}.{index}.{projection}"] = layer = stack.expert(index)
                place[projection] = torch.nn.Linear(layer.in_features, layer.out_features, False, device="meta")
                state |= {f"{prefix}.{key}": each[index] for key, each in entries.items() if each is not None}
        rebuilt.set_submodule(name, torch.nn.ModuleList(places))
    return layers


def _projections_on_disk(name: str, rebuilt: PreTrainedModel, experts: QuantExperts) -> dict[str, str]:
    weights = dict(rebuilt.named_parameters())
    if any(f"{name}.{weight}" not in weights for weight in experts.weight_shapes):
        raise ValueError(f"{name} cannot be saved: {type(rebuilt).__name__} has no such experts")
    own = {key: each[:2] for key, each in weights.items() if key.startswith(f"{name}.")}
    matches = [OF_ONE_EXPERT.fullmatch(key) for key in revert_weight_conversion(rebuilt, own)]
    if not all(matches):
        raise ValueError(
            f"{name} cannot be saved: compressed-tensors needs a tensor for each expert, "
            f"and transformers reads those of {type(rebuilt).__name__} only stacked; store the state dict instead"
        )
    return {PROJECTIONS[match[3]]: match[3] for match in matches if match}
