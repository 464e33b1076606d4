"""Spellings of RoPE. Each takes heads and one angle for each pair, which broadcast against each other."""

import torch


def _tables(angles, dtype):
    return angles.cos().to(dtype), angles.sin().to(dtype)


def _pairs(x):
    return x.unflatten(-1, (-1, 2))


def rotate_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def halves(x, cos, sin):
    first, second = x.split(x.shape[-1] // 2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def halves_by_unbind(x, cos, sin):
    first, second = x.unflatten(-1, (2, -1)).unbind(-2)
    return (x.float() * cos + torch.cat([-second, first], -1).float() * sin).to(x.dtype)


def every_two(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def stacked_pairs(x, table):
    pairs = _pairs(x.float())
    real = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    imaginary = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([real, imaginary], -1).flatten(3).type_as(x)


def assigned_pairs(x, cos, sin):
    (first, second), result = _pairs(x).unbind(-1), torch.empty_like(x)
    result[..., 0::2] = first * cos[..., 0::2] - second * sin[..., 1::2]
    result[..., 1::2] = first * sin[..., 1::2] + second * cos[..., 0::2]
    return result


def complex_numbers(x, turns):
    return torch.view_as_real(torch.view_as_complex(_pairs(x.float().contiguous())) * turns).flatten(3).type_as(x)


# Each with what it wants of the angles.
SPELLINGS = {
    "rotate half": (rotate_half, lambda angles, dtype: _tables(angles.tile(2), dtype)),
    "halves": (halves, _tables),
    "halves by unbind": (halves_by_unbind, lambda angles, dtype: _tables(angles.tile(2), torch.float32)),
    "every two": (every_two, lambda angles, dtype: _tables(angles.repeat_interleave(2, -1), dtype)),
    "stacked pairs": (stacked_pairs, lambda angles, dtype: [torch.stack(_tables(angles, dtype), -1)]),
    "assigned pairs": (assigned_pairs, lambda angles, dtype: _tables(angles.repeat_interleave(2, -1), torch.float32)),
    "complex numbers": (complex_numbers, lambda angles, dtype: [torch.polar(torch.ones_like(angles), angles)]),
}


def rotated(spelling, x, tables, width=None):
    """Of the first `width` columns."""
    rotate = SPELLINGS[spelling][0]
    return rotate(x, *tables) if width is None else torch.cat([rotate(x[..., :width], *tables), x[..., width:]], -1)
