"""What both experts kernels do with a tile: its sums over the depth, and the activation of those.

Each row of a tile has its own expert, channel and fold, and each column its own row of x and fold. A fold is a share
of the depth, as in `matmul/kernel.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchweld._kernels.common.formulas import sigmoid
from torchweld._kernels.common.steps import follow, round_to
from torchweld._kernels.common.weights import Weight, load_tile, sum_scale
from torchweld._kernels.experts import mxfp4
from torchweld._kernels.matmul.kernel import WeightRows, add_codes_product


class Rows(NamedTuple):
    experts: tl.tensor  # real ones, in int64
    channels: tl.tensor
    folds: tl.tensor


class Columns(NamedTuple):
    rows: tl.tensor  # of x, in int64
    exist: tl.tensor
    folds: tl.tensor


@triton.jit
def _packed(stack: tl.tuple, rows: tl.tuple, format: tl.tuple) -> tl.tuple:
    scales = 0 if format.bits == 16 else stack.scales
    global_scale = tl.load(stack.global_scale + rows.experts[:, None]) if format.has_global_scale else 1.0
    return Weight(stack.codes, scales, stack.zeros if format.has_zeros else 0, global_scale)


@triton.jit
def _load_values(weight: tl.tuple, lines: tl.tensor, starts: tl.tensor, format: tl.tuple, shape: tl.tuple) -> tl.tensor:
    if shape.is_mxfp4:
        tile = mxfp4.load_tile(weight, lines, starts, format, shape.step)
    else:
        tile = load_tile(weight, lines, starts, format, shape.step)
    return tile


@triton.jit
def _add_values(total: tl.tensor, left: tl.tensor, right: tl.tensor, format: tl.tuple) -> tl.tensor:
    """An identity makes Triton wait for decoded tiles, as `add_product` does, but with no second set of registers."""
    total = tl.dot(left, right, total, input_precision="ieee")
    if format.bits < 16:
        if format.multiplies_in_ptx:
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
        else:
            total = tl.fma(total, 1.0, -0.0)
    return total


@triton.jit
def _with_values(
    x: tl.tensor, stacks: tl.tuple, rows: tl.tuple, columns: tl.tuple, end: tl.tensor, format: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    lines, STRIDE = rows.experts * shape.expert_rows + rows.channels, shape.folds * shape.step
    own, up = _packed(stacks[0], rows, format), _packed(stacks[shape.stacks - 1], rows, format)
    scale, scale_up = mxfp4.UNIT, mxfp4.UNIT
    if not shape.is_mxfp4:
        scale, scale_up = sum_scale(own, lines[:, None], format), sum_scale(up, lines[:, None], format)
    inputs = (columns.folds * shape.step)[None, :] + tl.arange(0, shape.step)[:, None]
    x += columns.rows[None, :] * shape.depth + inputs
    total = tl.zeros([lines.shape[0], columns.rows.shape[0]], tl.float32)
    total_up = total
    for done in tl.range(0, end, STRIDE, num_stages=shape.stages):
        starts, inside = done + rows.folds * shape.step, columns.exist[None, :]
        if shape.depth % (shape.folds * shape.step) != 0:  # a fold past the end repeats the last tile, against zeros
            starts = tl.minimum(starts, (shape.depth - 1) // shape.step * shape.step)
            inside &= done + inputs < shape.depth
        right = tl.load(x + done, inside, 0.0)
        total = _add_values(total, _load_values(own, lines, starts, format, shape), right, format)
        if shape.stacks == 2:
            total_up = _add_values(total_up, _load_values(up, lines, starts, format, shape), right, format)
    return total * scale, total_up * scale_up


@triton.jit
def _code_rows(stack: tl.tuple, rows: tl.tuple, shape: tl.tuple) -> tl.tuple:
    blocks = rows.experts * tl.cdiv(shape.width, shape.block_rows) + rows.channels // shape.block_rows
    codes = stack.codes + (rows.experts * shape.width + rows.channels) * shape.depth + rows.folds * shape.step
    return WeightRows(codes, stack.scales + blocks * shape.groups + (rows.folds if shape.blocked else 0), 1)


@triton.jit
def _add_block(
    total: tl.tensor, weight: tl.tuple, scale: tl.tensor, x: tl.tensor, of_pair: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """[pairs, channels], for channels that share their scales. A thread then has two factors, not one for each sum."""
    codes = tl.load(weight.codes[None, :] + step * x.shape[1] + tl.arange(0, x.shape[1])[:, None])
    return tl.fma(tl.dot(x, codes).to(tl.float32), (of_pair * tl.load(scale + step))[:, None], total)


@triton.jit
def _with_blocks(
    x: tl.tuple, stacks: tl.tuple, rows: tl.tuple, columns: tl.tuple, end: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    own, up = _code_rows(stacks[0], rows, shape), _code_rows(stacks[shape.stacks - 1], rows, shape)
    block = tl.min(rows.experts * (shape.width // shape.block_rows) + rows.channels // shape.block_rows) * shape.groups
    codes = x[0] + columns.rows[:, None] * shape.depth + tl.arange(0, shape.step)[None, :]
    total = tl.zeros([columns.rows.shape[0], rows.channels.shape[0]], tl.float32)
    total_up = total
    for step in tl.range(0, end // shape.step, num_stages=shape.stages):
        left = tl.load(codes + step * shape.step, columns.exist[:, None], 0.0)
        of_pair = tl.load(x[1] + columns.rows * shape.input_groups + step * (shape.input_groups > 1))
        total = _add_block(total, own, stacks[0].scales + block, left, of_pair, step)
        if shape.stacks == 2:
            total_up = _add_block(total_up, up, stacks[1].scales + block, left, of_pair, step)
    return tl.trans(total), tl.trans(total_up)


@triton.jit
def _with_codes(
    x: tl.tuple, stacks: tl.tuple, rows: tl.tuple, columns: tl.tuple, end: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    own, up = _code_rows(stacks[0], rows, shape), _code_rows(stacks[shape.stacks - 1], rows, shape)
    codes = x[0] + (columns.rows * shape.depth + columns.folds * shape.step)[None, :]
    scales = x[1] + columns.rows * shape.input_groups
    if not shape.blocked:  # loaded here, so that their latency hides behind the weights'
        of_pair, scale, scale_up = tl.load(scales)[None, :], tl.load(own.scale)[:, None], tl.load(up.scale)[:, None]
    total = tl.zeros([rows.channels.shape[0], columns.rows.shape[0]], shape.total_dtype)
    total_up = total
    for step in tl.range(0, tl.cdiv(end, shape.step), shape.folds, num_stages=shape.stages):
        inputs, inside = step * shape.step + tl.arange(0, shape.step)[:, None], columns.exist[None, :]
        right = tl.load(codes + inputs, inside & (inputs < shape.depth) if shape.depth % shape.step else inside, 0.0)
        of_group = tl.load(scales + (step + columns.folds) * (shape.input_groups > 1)) if shape.blocked else 1.0
        total = add_codes_product(total, own, right, (of_group,), step, shape)
        if shape.stacks == 2:
            total_up = add_codes_product(total_up, up, right, (of_group,), step, shape)
    if not shape.blocked:
        total, total_up = total.to(tl.float32) * of_pair * scale, total_up.to(tl.float32) * of_pair * scale_up
    return total, total_up


@triton.jit
def multiply(
    x: tl.tuple, stacks: tl.tuple, rows: tl.tuple, columns: tl.tuple, end: tl.tensor, format: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    """fp32 [rows, columns] for the first stack and the second, up to the depth `end`. `x` has any scales too."""
    if len(x) == 1:
        totals = _with_values(x[0], stacks, rows, columns, end, format, shape)
    elif shape.one_block and columns.rows.shape[0] >= 64:
        totals = _with_blocks(x, stacks, rows, columns, end, shape)
    else:
        totals = _with_codes(x, stacks, rows, columns, end, shape)
    return totals


@triton.jit
def load_bias(stack: tl.tuple, experts: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return 0.0 if stack.bias is None else tl.load(stack.bias + experts * stack.bias_row + channels * stack.bias_step)


@triton.jit
def biased(total: tl.tensor, bias: tl.tensor, stack: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    product = round_to(total, DTYPE)
    return product if stack.bias is None else round_to(product + round_to(bias, DTYPE), DTYPE)


@triton.jit
def gated(gating: tl.tuple, product: tl.tensor, up: tl.tensor, HAS_UP: tl.constexpr) -> tl.tensor:
    R: tl.constexpr = gating.inner_dtype
    x = follow(gating.before, product, None)
    value = x * round_to(sigmoid(round_to(x * gating.slope, R)), R) if gating.has_slope else gating.function(x, 1.0)
    value = follow(gating.after, round_to(value, R), None)
    return round_to(value * follow(gating.up_steps, up, None) if HAS_UP else value, gating.dtype)


@triton.jit
def weighted(product: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    term = product * factor.to(tl.float32)
    return round_to(term, DTYPE) if factor.dtype == DTYPE else term
