"""Finds matmuls of 8-bit codes: torchweld's `scaled_mm`, PyTorch's two scaled forms, and `_int_mm` with its scaling."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torchweld import _compat
from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.recognize import idioms
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, Expected, Product
from torchweld._ir.gpus import Needs
from torchweld._ir.specs import FP8, FP8_FNUZ, Matmul
from torchweld._ops import products
from torchweld._ops.matmul import MATMUL, MOST_TOKENS, may_be_persistent

# The values of `torch.nn.functional.ScalingType`, for the input and for the weight.
_RECIPES = {(0, 0): "plain", (1, 1): "plain", (4, 5): "blocks"}


def find(node: Node, notes: Notes) -> Product | None:
    found = _product(node)
    if found is None or not facts.dtype(found.spec.codes).is_floating_point:
        return found
    tokens = facts.fixed(facts.shape(found.spec.codes)[0]) or 0
    if tokens > MOST_TOKENS and not may_be_persistent(found.spec, notes.gpu_of(node)):
        raise Expected(f"it has {tokens} rows, and PyTorch's FP8 matmul is as fast from {MOST_TOKENS + 1}")
    return replace(found, needs=Needs.FP8 if found.spec.block else Needs.TIMINGS)


def _product(node: Node) -> Product | None:
    if call := calls.read(node, MATMUL):
        picks = walk.results(node, 0)
        return Product(call.op.producer, node, picks[0]) if call.op.is_unfused and len(picks) == 1 else None
    if walk.is_call(node, _compat.INT_MM):
        return _integers(node)
    if walk.is_call(node, _compat.SCALED_MM):
        named = walk.arguments(node)
        if named["scale_result"] is not None:
            raise Declined("it scales its result")
        return _scaled(node, named, named["scale_a"], named["scale_b"], None)
    if walk.is_call(node, _compat.SCALED_MM_V2):
        named = walk.arguments(node)
        recipe = _RECIPES.get((*named["recipe_a"], *named["recipe_b"]))
        if recipe is None or any([*named["swizzle_a"], *named["swizzle_b"]]) or named["contraction_dim"]:
            raise Declined("its scales are not per tensor, per row or per block of 128 by 128")
        return _scaled(node, named, named["scale_a"][0], named["scale_b"][0], recipe)
    return None


def fixed_shape(weight: Node) -> tuple[int, int]:
    rows, columns = map(facts.fixed, facts.shape(weight))
    if not (rows and columns):
        raise Declined("the weight's shape is not fixed, or is empty", "fix its shape with torch._dynamo.mark_static")
    return rows, columns


def _check_weight(weight: Node) -> tuple[int, int]:
    depth, channels = fixed_shape(weight)
    if not facts.has_strides(weight, [1, depth]):
        raise Declined(
            "the weight is not the transpose of a dense matrix",
            "store it as [out features, in features], and pass weight.t()",
        )
    return depth, channels


def _scaled(node: Node, named: dict[str, Any], scale: Node, weight_scale: Node, recipe: str | None) -> Product:
    codes, weight, bias = named["self"], named["mat2"], named["bias"]
    if not (facts.dtype(codes) == facts.dtype(weight) and facts.dtype(codes) in (FP8, FP8_FNUZ)):
        raise Declined("its operands are not both e4m3")
    if not (idioms.is_float(node) and facts.dtype(scale) == facts.dtype(weight_scale) == torch.float32):
        raise Declined("its scales are not fp32, or its result has 8 bits")
    if any(facts.device(each) != facts.device(codes) for each in filter(None, (scale, weight_scale, bias))):
        raise Declined("its operands are on several devices")
    (depth, channels), tokens = _check_weight(weight), facts.shape(codes)[0]
    if bias is not None and not (idioms.is_float(bias) and facts.same_sizes(facts.shape(bias), [channels])):
        raise Declined("its bias is not a vector")

    def have_shapes(*wanted: list[int]) -> bool:
        return all(map(facts.same_sizes, (facts.shape(scale), facts.shape(weight_scale)), wanted))

    per_tensor = facts.equal(facts.numel(scale), 1) and facts.equal(facts.numel(weight_scale), 1)
    rows, columns = products.PYTORCHS_BLOCK
    block = None
    if recipe == "blocks" or not (per_tensor or have_shapes([tokens, 1], [1, channels])):
        is_whole = depth % products.PYTORCHS_BLOCK_DEPTHS == channels % rows == 0
        if not (is_whole and have_shapes([tokens, depth // columns], [depth // columns, channels // rows])):
            raise Declined("its scales are not per tensor, per row or per whole block of 128 by 128")
        block = [rows, columns]
    spec = Matmul.of_one(codes, weight, scale, weight_scale, bias, facts.dtype(node), block)
    return Product(replace(spec, fast_accumulation=named["use_fast_accum"]), node, node)


def _integers(node: Node) -> Product:
    """Takes in the scales and the bias if they follow in fp32, where no rounding of the code is lost."""
    codes, weight = walk.operand(node), walk.operand(node, 1)
    if not facts.dtype(codes) == facts.dtype(weight) == torch.int8:
        raise Declined("its operands are not both signed")
    if _check_weight(weight)[0] > products.DEEPEST_INT8:
        raise Declined("its sums may not fit in 32 bits")
    found = Product(Matmul(codes, [weight], None, [], [], torch.int32), node, node)
    held, factors, bias = node, list[Node](), None
    while len(held.users) == 1 and facts.dtype(held).itemsize == 4:
        user = next(iter(held.users))
        if not (facts.is_tensor(user) and facts.same_rows(user, held) and facts.is_dense(user)):
            break
        factor, addend = (idioms.other(pair, held) for pair in (idioms.factors(user), idioms.addends(user)))
        in_fp32 = facts.dtype(user) == torch.float32 and bias is None
        if factor is not None and in_fp32:
            factors += _outer_factors(factor, held)
        elif addend is not None and in_fp32 and found.output is not node and _is_per_channel(addend, held):
            bias = walk.before_widening(addend)
        elif not (walk.keeps_rows(user) or (walk.is_cast(user) and (in_fp32 or found.output is held))):
            break
        held = user
        scales = _token_and_channel_scales(factors, held)
        if len(factors) >= 2 and not (scales and idioms.is_float(held)):
            break
        if scales:
            spec = Matmul.of_one(codes, weight, *scales, bias, facts.dtype(held), None)
            found = Product(spec, node, held)
    return found


def _outer_factors(factor: Node, product: Node) -> list[Node]:
    """`factor` itself, or the two scales that were multiplied first."""
    pair = idioms.factors(factor)
    return (
        list(pair)
        if pair and all(map(idioms.is_float, pair)) and _token_and_channel_scales([*pair], product)
        else [factor]
    )


def _is_per_channel(node: Node, product: Node) -> bool:
    return facts.same_sizes(facts.shape(node), [facts.width(product)]) and facts.device(node) == facts.device(product)


def _token_and_channel_scales(factors: list[Node], product: Node) -> tuple[Node, Node] | None:
    if len(factors) != 2 or not all(
        facts.dtype(each) == torch.float32 and facts.device(each) == facts.device(product) for each in factors
    ):
        return None
    channels = facts.width(product)
    for of_token, of_channel in (factors, factors[::-1]):
        per_token = facts.equal(facts.width(of_token), 1) and facts.equal(
            facts.numel(of_token) * channels, facts.numel(product)
        )
        per_channel = any(facts.same_sizes(facts.shape(of_channel), each) for each in ([channels], [1, channels]))
        if (per_token or facts.equal(facts.numel(of_token), 1)) and (
            per_channel or facts.equal(facts.numel(of_channel), 1)
        ):
            return of_token, of_channel
    return None
