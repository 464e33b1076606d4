"""A linear layer whose weight is quantized and whose input is not."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.formats import Unpacked
from torchweld._ops.fixed_buffers import FixedBuffers
from torchweld._reference import weights


class WeightOnlyLinear(FixedBuffers):
    def __init__(self, weight: Unpacked, bias: Tensor | None = None) -> None:
        super().__init__()
        self.format = weight.format
        self.out_features, self.in_features = weight.codes.shape
        for name in Unpacked._fields[1:]:
            self.register_buffer(name, getattr(weight, name))
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)

    def unpacked(self) -> Unpacked:
        """What it was made from."""
        return Unpacked(self.format, *(getattr(self, name) for name in Unpacked._fields[1:]))

    def store_(self, weight: Unpacked) -> None:
        """Writes a weight of the same format, shape and `g_idx` to the same memory."""
        for name in Unpacked._fields[1:]:
            if (tensor := getattr(self, name)) is not None:
                tensor.copy_(getattr(weight, name))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, weights.dequantized(self.unpacked()).to(x.dtype), self.bias)
