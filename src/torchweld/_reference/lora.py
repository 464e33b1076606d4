"""A layer's product with a LoRA adapter's update."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.specs import Adapter


def update(x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None, scale: Tensor) -> Tensor:
    """With PEFT's roundings."""
    return (F.linear(F.linear(x.to(down.dtype), down), up, bias).float() * scale).to(up.dtype)


def updated(x: Tensor, adapter: Adapter[Tensor]) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return (adapter.base + update(x, adapter.down, adapter.up, None, adapter.scale)).to(adapter.base.dtype)
