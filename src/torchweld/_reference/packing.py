"""The packed layout of a weight's codes.

A row is cut into blocks of 128 inputs, and each block into runs of 16 words. Four threads hold a row of a tensor core's
operand: thread t has inputs 2t and 2t + 1 of every eight, as the halves of a register. So thread t gets words 4t to
4t + 3 of a run, which is one 16-byte load, and the two codes of a pair lie 16 bits apart, where one mask takes both.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.formats import BLOCK, SMALLEST_GROUP


def words_in_row(depth: int, bits: int) -> int:
    return -(-depth // BLOCK) * BLOCK * bits // 32


def packed(codes: Tensor, bits: int) -> Tensor:
    """int32 [N, words], from a byte for each code [N, K]."""
    padded = F.pad(codes.view(torch.uint8), (0, -codes.shape[1] % BLOCK))
    # From [run, word, pair, thread, half] to [run, thread, word, half, pair].
    fields = padded.reshape(-1, 4, 16 // bits, 4, 2).permute(0, 3, 1, 4, 2)
    fields = fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4
    return fields.reshape(-1).view(torch.int32).view(len(codes), words_in_row(codes.shape[1], bits))


def unpacked(words: Tensor, bits: int, depth: int) -> Tensor:
    """uint8 [N, `depth`]."""
    fields = words.contiguous().view(torch.uint8)
    fields = fields if bits == 8 else torch.stack([fields & 15, fields >> 4], -1)
    codes = fields.view(-1, 4, 4, 2, 16 // bits).permute(0, 2, 4, 1, 3)
    return codes.reshape(len(words), words.shape[1] * 32 // bits)[:, :depth]


def order_by_group(g_idx: Tensor, groups: int) -> Tensor:
    """The input for each column of a weight whose groups are in order and equal in size. K stands for padding."""
    counts = torch.bincount(g_idx, minlength=groups)
    size = -(-int(counts.max()) // SMALLEST_GROUP) * SMALLEST_GROUP
    is_filled = torch.arange(size, device=g_idx.device) < counts[:, None]
    order = g_idx.new_full((groups * size,), len(g_idx), dtype=torch.int32)
    return order.masked_scatter_(is_filled.flatten(), g_idx.argsort(stable=True).int())


def gathered(x: Tensor, order: Tensor) -> Tensor:
    """The columns of the matrix `x` in `order`, with zeros for padding."""
    return F.pad(x, (0, 1)).index_select(1, order)


def columns_of_inputs(order: Tensor, depth: int) -> Tensor:
    """The inverse of `order`."""
    return order.argsort()[:depth]
