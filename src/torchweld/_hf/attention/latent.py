"""Latent attention, with its up-projection absorbed into the queries and the output, so that no cached key is expanded.

transformers' modules cache a latent and a rotary part, and hand them to their `expand_kv`.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module

from torchweld._checkpoint import rounding
from torchweld._compat import live
from torchweld._compat.compiler import unset_fake_temporarily
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld.nn import QuantLinear

EXPAND = "expand_kv"
DEQUANTIZED = "_dequantized_kv_b"  # of the attention module; as a buffer it would pass for a weight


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
    # Each output channel of the stand-in is a random multiple of one input, so it is exact and needs no matrix.
    seeded = torch.Generator().manual_seed(0)
    shapes = (up.out_features,), (2, 1, 3, latent_size), (2, 1, 3, rotary_size)
    factors, latent, rotary = (torch.randn(each, generator=seeded, device="cpu") for each in shapes)
    inputs = torch.randint(latent_size, factors.shape, generator=seeded, device="cpu")
    stand_in = copy.copy(module)
    vars(stand_in)["kv_b_proj"] = project = lambda x: x[..., inputs] * factors
    expanded, plain_size = project(latent[:, 0]).unflatten(2, (heads, -1)).transpose(1, 2), key_size - rotary_size
    keys = torch.cat([expanded[..., :plain_size], rotary.expand(-1, heads, -1, -1)], -1)
    if not all(map(torch.equal, type(module).expand_kv(stand_in, latent, rotary), (keys, expanded[..., plain_size:]))):
        return "its keys and values are not its kv_b_proj's product, head by head"
    return None


def _values(layer: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(layer, WeightOnlyLinear):
        return layer(torch.eye(layer.in_features, dtype=dtype, device=device)).t()
    return (rounding.dequantized(layer) if isinstance(layer, QuantLinear) else layer.weight).to(dtype)


def dequantize(model: Any) -> list[Tensor]:
    """Keeps the values of quantized up-projections, at one address. To be called again whenever their codes change."""
    absorbing: list[Any] = [each for each in modules(model) if EXPAND in vars(each)]
    copies = []
    for module in (each for each in absorbing if isinstance(each.kv_b_proj, rounding.Quantized)):
        values = _values(module.kv_b_proj, model.dtype, model.device).contiguous()
        copies.append(vars(module).setdefault(DEQUANTIZED, values).copy_(values))
    return copies


def _weight(module: Any, like: Tensor) -> Tensor:
    """With no copy, as in a live model whose owner may write to it, the layer is read in each step."""
    held = getattr(module, DEQUANTIZED, None)
    return _values(module.kv_b_proj, like.dtype, like.device) if held is None else held.to(like.dtype)


def value_size(module: Any, query: Tensor, rotary_size: int) -> int:
    """For a query of [tokens, heads, 1, size]."""
    return module.kv_b_proj.out_features // query.shape[1] - (query.shape[3] - rotary_size)


def expanded(
    module: Any, query: Tensor, latents: Tensor, rotary: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """As `absorbed`, for one whole prompt. `attend` takes dense queries, keys and values of one size."""
    heads, size, plain_size = query.shape[1], query.shape[3], query.shape[3] - rotary.shape[3]
    both = F.linear(latents[:, 0, 0], _weight(module, query)).unflatten(1, (heads, -1))
    keys, values = torch.cat([both[..., :plain_size], rotary[:, 0].expand(-1, heads, -1)], -1), both[..., plain_size:]
    padded = values if values.shape[2] == size else F.pad(values, (0, size - values.shape[2]))
    rows = attend(*[each.transpose(0, 1)[None] for each in (query[:, :, 0], keys, padded)])
    return rows[0].unflatten(1, (heads, size))[:, None, :, : values.shape[2]]


def absorbed(module: Any, query: Tensor, rotary_size: int, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """From [tokens, heads, 1, size] to [tokens, 1, heads, size]. `attend` gives rows of mixed latents."""
    heads, plain_size = query.shape[1], query.shape[3] - rotary_size
    up = _weight(module, query).unflatten(0, (heads, -1))
    plain = torch.bmm(query[:, :, 0, :plain_size].transpose(0, 1), up[:, :plain_size]).transpose(0, 1)
    mixed = attend(torch.cat([plain[:, :, None], query[..., plain_size:]], -1))[:, 0].unflatten(1, (heads, -1))
    return torch.bmm(mixed.transpose(0, 1), up[:, plain_size:].mT).transpose(0, 1)[:, None]
