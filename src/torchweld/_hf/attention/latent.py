"""Latent attention, with its up-projection absorbed into the queries and the output, so that no key is ever expanded.

transformers' modules cache a latent and a rotary part, and hand them to their `expand_kv`.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from torchweld._checkpoint import rounding
from torchweld._compat import live
from torchweld._compat.compiler import unset_fake_temporarily
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld.nn import QuantLinear

EXPAND = "expand_kv"


def modules(model: Module) -> list[Module]:
    return [each for each in model.modules() if hasattr(type(each), EXPAND)]


@unset_fake_temporarily()
def obstacle(module: Any, heads: int, key_size: int, latent_size: int, rotary_size: int) -> str | None:
    """Why `absorbed` would not give the results of this module."""
    up: Any = getattr(module, "kv_b_proj", None)
    forward = getattr(type(up), "forward", None)
    if forward not in (Linear.forward, QuantLinear.forward, WeightOnlyLinear.forward) or up.bias is not None:
        return "its kv_b_proj is no plain linear layer without a bias, as with an adapter on it"
    if any(vars(up)[name] for name in live.HOOKS):
        return "its kv_b_proj has hooks"
    # Small integers, so that a product is exact.
    seeded = torch.Generator().manual_seed(0)
    shapes = (up.out_features, latent_size), (2, 1, 3, latent_size), (2, 1, 3, rotary_size)
    weight, latent, rotary = (torch.randint(-8, 8, each, generator=seeded, device="cpu").float() for each in shapes)
    stand_in = copy.copy(module)
    vars(stand_in)["kv_b_proj"] = lambda x: x @ weight.t()
    expanded, plain_size = latent @ weight.view(heads, -1, latent_size).mT, key_size - rotary_size
    keys = torch.cat([expanded[..., :plain_size], rotary.expand(-1, heads, -1, -1)], -1)
    if not all(map(torch.equal, type(module).expand_kv(stand_in, latent, rotary), (keys, expanded[..., plain_size:]))):
        return "its keys and values are not its kv_b_proj's product, head by head"
    return None


def _weight(layer: Any, like: Tensor) -> Tensor:
    """It is read in each step, so that no copy can go stale."""
    if isinstance(layer, WeightOnlyLinear):
        return layer(torch.eye(layer.in_features, dtype=like.dtype, device=like.device)).t()
    return (rounding.dequantized(layer) if isinstance(layer, QuantLinear) else layer.weight).to(like.dtype)


def absorbed(module: Any, query: Tensor, rotary_size: int, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """From [tokens, heads, 1, size] to [tokens, 1, heads, size]. `attend` gives rows of mixed latents."""
    heads, plain_size = query.shape[1], query.shape[3] - rotary_size
    up = _weight(module.kv_b_proj, query).unflatten(0, (heads, -1))
    plain = torch.bmm(query[:, :, 0, :plain_size].transpose(0, 1), up[:, :plain_size]).transpose(0, 1)
    mixed = attend(torch.cat([plain[:, :, None], query[..., plain_size:]], -1))[:, 0].unflatten(1, (heads, -1))
    return torch.bmm(mixed.transpose(0, 1), up[:, plain_size:].mT).transpose(0, 1)[:, None]
