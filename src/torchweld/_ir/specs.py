"""What an op computes, as frozen values: a producer of rows, an attention or a matmul, and an epilogue.

`T` is a tensor when an op runs, a graph node when a recogniser describes code, and an `Operand` in a plan.
Arithmetic is in fp32, and each dtype field is a rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import torch

from torchweld._ir.steps import NO_STEPS, OPERAND, Program, Step

T = TypeVar("T")

ACTIVATION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8 = torch.float8_e4m3fn
FP8_FNUZ = torch.float8_e4m3fnuz
CODE_RANGES = {FP8: (-448.0, 448.0), FP8_FNUZ: (-240.0, 240.0), torch.int8: (-128.0, 127.0)}
GROUP_SIZES = (32, 64, 128)
ALL_REDUCE_PATHS = ("auto", "kernel", "collective")
MOST_RANKS = 8  # of the all-reduce kernel

_RSQRT_WITH_EPS = Program([Step("add", OPERAND), Step("rsqrt")])


def _no_steps() -> Program:
    """A factory, since Dynamo cannot trace a default value of our own class."""
    return NO_STEPS


class Op:
    """All that one call computes. Each op family has a subclass."""

    dependent_launch: bool  # its kernels may start while the one before drains
    # An op whose order of summing follows the token count also has a field `batch_invariant`, which fixes it.


@dataclass(frozen=True)
class Add(Generic[T]):
    """Turns the producer's x into x * (branch_scale or gate) + residual, and stores that as `sum_dtype`."""

    residual: T
    sum_dtype: torch.dtype
    round_sum: bool  # the producer reads the stored sum, not the fp32 one
    branch_scale: float = 1.0  # the product is rounded to x's dtype
    gate: T | None = None  # a row for each of several equal runs of x's rows, such as the tokens of a sample
    gated_dtype: torch.dtype = torch.float32  # of x * gate


@dataclass(frozen=True)
class Producer(Generic[T]):
    """Rows along the last axis of `x`. On its own, it yields them unchanged."""

    op_name: ClassVar[str]  # its part of the names of ops
    fusion_name: ClassVar[str]  # and of fusions
    one_row_fields: ClassVar[tuple[str, ...]] = ()  # tensors that all rows share; any other has the shape of x

    x: T

    @property
    def modulations(self) -> tuple[str, ...]:
        """Those of the `one_row_fields` that have several rows here."""
        return ()


@dataclass(frozen=True)
class Norm(Producer[T]):
    """dtype(weighted_dtype(normed_dtype(v * root) * weight_steps(weight)) + bias).

    The root is `root_steps`, with `eps` as their operand, of the mean or sum of square_dtype(v * v).
    """

    fusion_name = "norm"
    one_row_fields = ("weight", "bias")

    weight: T | None = None
    bias: T | None = None
    eps: float = 0.0
    square_dtype: torch.dtype = torch.float32
    averages: bool = True
    root_steps: Program = field(default_factory=lambda: _RSQRT_WITH_EPS)
    divides: bool = False  # v / root
    weight_steps: Program = field(default_factory=_no_steps)
    weight_first: bool = False  # normed_dtype(v * weight) * root
    normed_dtype: torch.dtype = torch.float32
    weighted_dtype: torch.dtype = torch.float32
    dtype: torch.dtype = torch.float32
    # The tensor has a row for each of several equal runs of x's rows, such as the tokens of a sample.
    modulates_weight: bool = False
    modulates_bias: bool = False

    @property
    def modulations(self) -> tuple[str, ...]:
        return ("weight",) * self.modulates_weight + ("bias",) * self.modulates_bias


@dataclass(frozen=True)
class RMSNorm(Norm[T]):
    """v = x."""

    op_name = "rms_norm"


@dataclass(frozen=True)
class LayerNorm(Norm[T]):
    """v = x - mean(x)."""

    op_name = "layer_norm"


@dataclass(frozen=True)
class Activation(Producer[T]):
    """dtype(activated_dtype(function(inner_dtype(x), up))), after the columns of `lead`.

    The function is a formula of `torchweld._ir.formulas`. If it does not read `up`, that multiplies its result.
    """

    op_name = fusion_name = "act"

    function: str
    up: T | None = None
    inner_dtype: torch.dtype = torch.float32
    activated_dtype: torch.dtype = torch.float32
    dtype: torch.dtype = torch.float32
    lead: T | None = None  # as many rows as x, of any width


class Epilogue:
    """What is stored of a producer's rows."""

    op_name: ClassVar[str]  # its part of the names of ops and fusions

    def outputs(self) -> dict[str, torch.dtype]:
        """In order. Each has the shape of the rows, unless `_ops/outputs.py` gives another."""
        raise NotImplementedError(f"{type(self).__name__} must name its outputs")


@dataclass(frozen=True)
class Quantize(Epilogue, Generic[T]):
    """codes = code_steps(value), whose operand is the factor.

    If `granularity` is "static", the factor is `factor_steps` of `operand`. If it is "tensor", "token" or
    "group", the factor and the stored scale are their steps of the largest magnitude there, and `operand`
    is the operand of both.
    """

    op_name = "quant"

    code_dtype: torch.dtype
    granularity: str
    code_steps: Program
    operand: T | None = None  # one element
    factor_steps: Program = field(default_factory=_no_steps)
    scale_steps: Program = field(default_factory=_no_steps)
    scale_dtype: torch.dtype = torch.float32
    group_size: int = 0
    column_alignment: int = 0  # if not 0, scales are column-major, and columns start at multiples of it

    def outputs(self) -> dict[str, torch.dtype]:
        if self.granularity == "static":
            return {"codes": self.code_dtype}
        return {"codes": self.code_dtype, "scales": self.scale_dtype}


@dataclass(frozen=True)
class Pad(Epilogue):
    """`count` zeros after each row."""

    op_name = "pad"

    count: int
    padded_dtype: torch.dtype

    def outputs(self) -> dict[str, torch.dtype]:
        return {"padded": self.padded_dtype}


def kinds_of(stage: type[object]) -> list[Any]:
    """The subclasses of `Producer` or `Epilogue` that have an `op_name`. Each pair of the two is an op."""
    own = [stage] if "op_name" in vars(stage) else []
    return own + [kind for subclass in stage.__subclasses__() for kind in kinds_of(subclass)]


@dataclass(frozen=True)
class RowOp(Op, Generic[T]):
    producer: Producer[T]
    epilogue: Epilogue | None = None
    add: Add[T] | None = None
    store_value: bool = False  # the producer's own result is wanted beside the epilogue's
    dependent_launch: bool = True


@dataclass(frozen=True)
class AllReduce(Generic[T]):
    """Turns the producer's x into its sum over the ranks of a process group, rounded to its dtype."""

    group: str  # its name
    path: str = "auto"  # one of ALL_REDUCE_PATHS
    after: T | None = None  # unread; the result of a collective that must run first
    store_reduced: bool = True


@dataclass(frozen=True)
class AllReduceOp(Op, Generic[T]):
    rows: RowOp[T]
    all_reduce: AllReduce[T]
    dependent_launch: bool = True


@dataclass(frozen=True)
class Paging(Generic[T]):
    """Turns an attention's batch into packed tokens, one query each, and its keys and values into a paged cache."""

    table: T  # int32, as `paging` lays it out; a copy has filled it, so a kernel may read it before it waits
    sizes: T  # the fields of `WorkSizes`, on the host


@dataclass(frozen=True)
class Attention(Generic[T]):
    """softmax(capped(queries @ keys.mT * scale) + mask) @ values, as rows: [batch, queries, heads * head size].

    A sequence fills the first `lengths` of its slots, and its queries stand at the last of those. A query
    that sees no slot gives zeros, and a length that does not fit gives NaN.
    """

    queries: T  # [batch, heads, queries, head size]
    keys: T  # [batch, heads that divide the queries', slots, head size]
    values: T
    scale: float | None = None  # head size ** -0.5
    causal: bool = False
    lengths: T | None = None  # [batch]
    mask: T | None = None  # True where a slot is seen, or a bias; broadcasts to [batch, heads, queries, slots]
    window: int | None = None  # with `causal`, a query sees this many slots, its own included
    softcap: float | None = None  # capped(x) = softcap * tanh(x / softcap)
    key_scale: T | None = None  # one element each, for FP8 keys and values
    value_scale: T | None = None
    sizes_vary: bool = False  # from call to call, so a kernel that must be planned for each size does not pay
    paging: Paging[T] | None = None
    sinks: T | None = None  # [heads]: one more score in each softmax, neither scaled nor capped, with a value of zero
    # With paging: `values` are latents, and a slot's key is its value followed by its entry in `keys`, the rotary part.
    is_latent: bool = False

    @property
    def sized_like_output(self) -> T:
        """Its last axis is the head size of the result."""
        return self.values if self.is_latent else self.queries


@dataclass(frozen=True)
class AttentionOp(Op, Generic[T]):
    producer: Attention[T]
    epilogue: Quantize[T] | None = None
    store_value: bool = False
    dependent_launch: bool = True
    batch_invariant: bool = False


@dataclass(frozen=True)
class Matmul(Generic[T]):
    """For each weight, product_dtype(codes @ weight * scale * weight_scale + bias).

    Without a `scale`, the products of INT8 codes stay as they are, in int32.
    """

    codes: T  # [tokens, depth]
    weights: Sequence[T]  # [depth, channels]
    scale: T | None  # one element, one for each token, or with a `block` [tokens, groups]
    weight_scales: Sequence[T]  # one element, one for each channel, or with a `block` [rows of blocks, groups]
    biases: Sequence[T]  # none, or one for each weight
    product_dtype: torch.dtype
    block: Sequence[int] | None = None  # (channels, depth) of the weights under one scale
    fast_accumulation: bool = False  # PyTorch's kernel may skip the sums in fp32

    @staticmethod
    def of_one(
        codes: T, weight: T, scale: T, weight_scale: T, bias: T | None, dtype: torch.dtype, block: Sequence[int] | None
    ) -> "Matmul[T]":
        return Matmul(codes, [weight], scale, [weight_scale], [] if bias is None else [bias], dtype, block)


@dataclass(frozen=True)
class Activate:
    """An `Activation` of a matmul's first product, with the second as `up` if there is one."""

    function: str
    inner_dtype: torch.dtype
    activated_dtype: torch.dtype
    dtype: torch.dtype

    def of(self, x: T, up: T | None = None) -> Activation[T]:
        return Activation(x, self.function, up, self.inner_dtype, self.activated_dtype, self.dtype)


@dataclass(frozen=True)
class MatmulOp(Op, Generic[T]):
    producer: Matmul[T]
    activation: Activate | None = None
    epilogue: Quantize[T] | None = None
    store_value: bool = False
    is_unfused: bool = False  # a layer's own call, which leaves plain FP8 to PyTorch's kernel until a pass takes it
    dependent_launch: bool = True
    batch_invariant: bool = False


@dataclass(frozen=True)
class Weight(Generic[T]):
    """One layer of a `Linear`. The first four are those of `formats.Unpacked`, but with the codes packed."""

    codes: T  # int32 [channels, words]; if it is not quantized, its values [channels, depth]
    scales: T | None = None
    zeros: T | None = None
    global_scale: T | None = None
    bias: T | None = None


@dataclass(frozen=True)
class Linear(Generic[T]):
    """For each weight, x @ its values.T + bias, in the dtype of x. The values may first be rounded to that too."""

    x: T  # [tokens, depth], not quantized
    weights: Sequence[Weight[T]]
    format: str | None = None  # of all their codes, one of `formats.BITS`; None if they are not quantized
    group_size: int = 0  # 0 for a whole row
    in_fp32: bool = False  # the products, which are then not rounded to the dtype of x


@dataclass(frozen=True)
class LinearOp(Op, Generic[T]):
    producer: Linear[T]
    activation: Activate | None = None
    dependent_launch: bool = True
    batch_invariant: bool = False


@dataclass(frozen=True)
class Adapter(Generic[T]):
    """base + x @ down.T @ up.T * scale, in the dtype of base. x and each product round to the dtype of down."""

    base: T  # [tokens, channels]
    down: T  # [rank, depth]
    up: T  # [channels, rank]
    scale: T  # fp32, with no axes


@dataclass(frozen=True)
class Lora(Generic[T]):
    x: T  # [tokens, depth]
    adapters: Sequence[Adapter[T]]  # of one rank and the same dtypes


@dataclass(frozen=True)
class LoraOp(Op, Generic[T]):
    producer: Lora[T]
    dependent_launch: bool = True
    batch_invariant: bool = False


@dataclass(frozen=True)
class Experts(Generic[T]):
    """For each weight, [pairs, channels] in `dtype`. A pair is a token and one of its choices, in that order.

    Its product is that of a `Linear` with that expert's matrix, or with a `scale` that of a `Matmul`. It is rounded
    before a bias is added, and again after. A choice that names no expert gives zeros.
    """

    x: T  # [tokens or pairs, depth]; with a `scale`, 8-bit codes
    chosen: T  # integers [tokens, choices]
    weights: Sequence[Weight[T]]  # each tensor has a first axis of experts
    dtype: torch.dtype
    format: str | None = None  # of packed codes; None for values or codes like x [experts, channels, depth]
    group_size: int = 0  # inputs under one scale; 0 for a whole row
    scale: T | None = None  # [rows of x, 1 or groups]
    block_rows: int = 1  # with a `scale`, the channels under one of the weights' [experts, blocks, groups]
    per_pair: bool = False  # x has a row for each pair
    order: T | None = None  # from a `SortOp` of `chosen`, so that several ops need one sort


@dataclass(frozen=True)
class Gating:
    """dtype(after(function(before(first product))) * up_steps(second product)), or its first factor alone.

    Each op within the function rounds to `inner_dtype`, and so does its result.
    """

    function: str
    inner_dtype: torch.dtype
    dtype: torch.dtype
    before: Program = field(default_factory=_no_steps)
    after: Program = field(default_factory=_no_steps)
    up_steps: Program = field(default_factory=_no_steps)
    slope: float | None = None  # makes "silu" x * sigmoid(slope * x)


@dataclass(frozen=True)
class ExpertsOp(Op, Generic[T]):
    """Gives the products, or their activation, or with `factors` each token's weighted sum of one product.

    A term of that sum is rounded as PyTorch's product of the two dtypes is, and the sum to the producer's dtype.
    """

    producer: Experts[T]
    activation: Gating | None = None
    epilogue: Quantize[T] | None = None  # of the activation
    factors: T | None = None  # [tokens, choices]
    store_value: bool = False
    dependent_launch: bool = True
    batch_invariant: bool = False


@dataclass(frozen=True)
class SortOp(Op, Generic[T]):
    """int32 [experts + 2 + pairs]: where each expert's pairs start, where the last end, and the pairs by expert.

    Choices that name no expert count as one more. Kernels neither write nor read it where the pairs are few.
    """

    chosen: T
    experts: int
    dependent_launch: bool = True
    batch_invariant: bool = False


@dataclass(frozen=True)
class Groups:
    """Only experts of the `kept` best of `count` equal groups keep their ranking scores. The others get `fill`."""

    count: int
    kept: int
    summed: int  # a group's score is the sum of its best 1 or 2
    fill: float


@dataclass(frozen=True)
class RouterOp(Op, Generic[T]):
    """Each token's weights and its `choices` best experts, best first. NaN is best, and ties go to the lower index.

    Scores are score_dtype(function(logits)). Experts are ranked by score + bias, and weighted by the score alone.
    The weights are `steps` of the chosen scores, once those are normalized.
    """

    logits: T  # [tokens, experts]
    choices: int
    function: str | None  # "softmax" or "sigmoid"
    score_dtype: torch.dtype
    dtype: torch.dtype
    bias: T | None = None  # [experts]
    groups: Groups | None = None
    normalize: str | None = None  # "softmax", or "sum" to divide by `sum_steps` of their sum
    sum_steps: Program = field(default_factory=_no_steps)
    steps: Program = field(default_factory=_no_steps)
    dependent_launch: bool = True
    batch_invariant: bool = False  # its kernel always is, but it has none for very many experts


@dataclass(frozen=True)
class Rotation(Generic[T]):
    """rotated_dtype(x * cos + cat(-x[half:], x[:half]) * sin), with each op rounded to `inner_dtype`.

    If `interleaved`, a column's partner is its neighbour, and not its like in the other half.
    Columns past those that `cos` covers are only cast.
    """

    cos: T  # broadcasts to [batch, 1, tokens, width]
    sin: T
    inner_dtype: torch.dtype
    rotated_dtype: torch.dtype
    repeats: int = 1  # 2 if the angles are those of each pair, and serve both of its columns
    interleaved: bool = False


@dataclass(frozen=True)
class CacheWrite(Generic[T]):
    """cache[:, :, slots] = new, or for one token in each sequence cache[rows, :, slots] = new.

    Without `rows`, the batch takes the first rows of the cache.
    """

    values: T  # [batch, heads, tokens, head size]
    key_cache: T
    value_cache: T
    slots: T
    rows: T | None = None
    is_token_major: bool = False  # the caches are [rows, slots, heads, head size]
    fills_rows: bool = False  # it is an error if the cache has more rows than the batch


@dataclass(frozen=True)
class RotateOp(Op, Generic[T]):
    """Rotates queries and keys, each plain or normalized head by head."""

    queries: Producer[T]  # [batch, heads, tokens, head size]
    keys: Producer[T]
    rotation: Rotation[T]
    leads: Sequence[Producer[T]] = ()  # none, or the queries and the keys of tokens that go before those
    dependent_launch: bool = True


@dataclass(frozen=True)
class RopeOp(Op, Generic[T]):
    """As `RotateOp`, and caches the keys and the values, or their codes."""

    queries: Producer[T]  # [batch, heads, tokens, head size]
    keys: Producer[T]
    rotation: Rotation[T]
    write: CacheWrite[T]
    key_quant: Quantize[T] | None = None  # static
    value_quant: Quantize[T] | None = None
    store_value: bool = False  # what is cached is wanted outside the cache too
    dependent_launch: bool = True


def fits_in_a_head(quant: Quantize[T], head_size: int) -> bool:
    """Whether a kernel that holds one head at a time has all that `quant` needs."""
    whole_groups = quant.granularity == "group" and head_size >= quant.group_size and head_size.bit_count() == 1
    return quant.granularity == "static" or whole_groups
