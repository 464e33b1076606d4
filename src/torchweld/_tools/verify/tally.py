"""Holds one result of a fused op against the value that it replaced, over many calls."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchweld._ir.specs import CODE_RANGES

_MOST_UNEQUAL_CODES = 0.001
# Sums in another order differ by a rounding, which moves a code in about one case of twenty.
_MOST_UNEQUAL_CODES_OF_SUMS = 1 / 3
_SUMS_AGREE_TO = 2**-7  # two kernels that add FP8 products on tensor cores, or round attention's weights
_FP32_AGREES_TO = 1e-5
_ROUNDINGS = 3  # that lie between a statistic and a stored value


def _moved_by_a_scale(same: Tensor) -> Tensor:
    """For each row. A scale may differ by a rounding, and that moves up to half of its codes."""
    return (~same).sum(-1).clamp(max=same.shape[-1] // 2)


@dataclass
class Tally:
    activation_dtype: torch.dtype  # the narrowest that the op computes in
    is_sum: bool  # whose order differs: of attention, a matmul or an all-reduce
    terms_cancel: bool
    largest_code: float | None = None
    values: int = 0
    unequal: int = 0
    codes: int = 0
    saturated: int = 0
    _far: int = 0
    _wrong_nans: int = 0
    _worst_row: int = 0
    _scales: int = 0
    _unequal_scales: int = 0
    _unequal_under_those: int = 0
    _squared_error: float = 0.0
    _squares: float = 0.0

    def add(self, actual: Tensor, expected: Tensor, is_rescaled: Tensor | None = None) -> None:
        """For codes, `is_rescaled` tells for each of their scales whether it differs."""
        if not actual.numel():
            return
        dtype = actual.dtype
        wide = torch.float64 if dtype == torch.int32 else torch.float32
        ours, theirs = (torch.atleast_2d(each).flatten(0, -2).to(wide) for each in (actual, expected))
        same, finite = (ours == theirs) | (ours.isnan() & theirs.isnan()), ours.isfinite() & theirs.isfinite()
        self.values += ours.numel()
        if dtype in CODE_RANGES:
            self.codes += ours.numel()
            self.saturated += int((ours.abs() >= (self.largest_code or CODE_RANGES[dtype][1])).sum())
        if is_rescaled is not None and same.numel() % is_rescaled.numel() == 0:
            self._scales += is_rescaled.numel()
            self._unequal_scales += int(is_rescaled.sum())
            by_scale = same.reshape(is_rescaled.numel(), -1)
            self._unequal_under_those += int(_moved_by_a_scale(by_scale[is_rescaled.flatten()]).sum())
        if same.all():
            self._squares += float(theirs.where(finite, 0).double().square().sum())
            return
        self.unequal += int((~same).sum())
        self._worst_row = max(self._worst_row, int(_moved_by_a_scale(same).max()))
        self._wrong_nans += int((~same & ~finite).sum())
        ours, theirs = ours.where(finite, 0), theirs.where(finite, 0)
        error = (ours - theirs).abs()
        self._far += int((error > self._allowed(dtype, torch.maximum(ours.abs(), theirs.abs()), theirs)).sum())
        self._squared_error += float(error.double().square().sum())
        self._squares += float(theirs.double().square().sum())

    @property
    def _rounding(self) -> float:
        return max(torch.finfo(self.activation_dtype).eps, _SUMS_AGREE_TO if self.is_sum else _FP32_AGREES_TO)

    @property
    def _excused(self) -> int:
        """Rows that are much alike, such as padding, often share a rounding. If most scales differ, it is no chance."""
        are_few = self._unequal_scales <= max(self._scales / 2, 1)
        return max(self._worst_row, self._unequal_under_those * are_few)

    def _allowed(self, dtype: torch.dtype, size: Tensor, expected: Tensor) -> Tensor | float:
        """One step of a code, or a few roundings. Where terms cancel, what counts is the size of the row."""
        if dtype == torch.int32:
            return 0.0
        of_the_row = expected.abs().amax(-1, keepdim=True) * self._rounding * (2 if self.terms_cancel else 1 / 8)
        if dtype == torch.int8:
            return of_the_row + 1
        if dtype in CODE_RANGES:
            return of_the_row + torch.finfo(dtype).eps * size.clamp(min=torch.finfo(dtype).tiny)
        return of_the_row + _ROUNDINGS * self._rounding * size

    @property
    def mismatch(self) -> str:
        if self._wrong_nans:
            return f"{self._wrong_nans} values are NaN or infinite on one side only"
        if self._far:
            return f"{self._far} of {self.values} {'codes' if self.codes else 'values'} are off by more than a rounding"
        if self.codes:
            most = self.codes * (_MOST_UNEQUAL_CODES_OF_SUMS if self.is_sum else _MOST_UNEQUAL_CODES)
            is_chance = self.unequal - self._excused <= most + 3 * math.sqrt(most)
            return "" if is_chance else f"{self.unequal / self.codes:.2%} of its codes differ"
        if self._squared_error > self._squares * self._rounding**2:
            return f"its relative error is {math.sqrt(self._squared_error / self._squares):.2%}"
        return ""
