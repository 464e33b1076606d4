"""Finds attention: torchweld's own op, or one of PyTorch's fused forms of `scaled_dot_product_attention`."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from torchweld import _compat
from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import idioms
from torchweld._compiler.recognize.records import Attended, Declined, Expected
from torchweld._ir.specs import Attention
from torchweld._ops import attention as ops

_CUDNN_HIDDEN = -65504.0  # what PyTorch puts in a mask for cuDNN, in place of -inf
TOKEN_MAJOR = [0, 2, 1, 3]  # from [batch, heads, queries, head size] to the order of our op's rows, and back


def own_op(node: Node) -> Iterator[Attended]:
    if (call := calls.read(node, ops.ATTENTION)) and call.op.epilogue is None:
        yield Attended(call.op.producer, node, call.results["value"])


def plain_pytorch(node: Node) -> Iterator[Attended]:
    if not walk.is_call(node, *_compat.ATTENTIONS):
        return
    named, outputs = walk.arguments(node), walk.results(node, 0)
    queries, keys, values = named["query"], named["key"], named["value"]
    bias = named.get("attn_mask", named.get("attn_bias"))
    if named["dropout_p"] != 0:
        raise Declined("it has dropout", "call model.eval(), or pass dropout_p=0")
    if any(user.users for user in node.users if user not in outputs):
        raise Declined("other code reads its log-sum-exp")
    _check_operands(queries, keys, values)
    if named["is_causal"] and (bias is not None or not facts.equal(facts.shape(queries)[2], facts.shape(keys)[2])):
        raise Declined("it is causal, and also has a mask or keys of another length than its queries")
    if not all(is_token_major(output) or facts.is_dense(output) for output in outputs):
        raise Declined("its output is laid out neither token by token nor head by head")

    shared = _before_repeat(keys), _before_repeat(values)
    repeats = shared[0] is not keys and facts.same_shape(*shared)
    mask, hidden = (None, None) if bias is None else _mask(bias, node.target is _compat.CUDNN_ATTENTION)
    keys, values = shared if repeats else (keys, values)
    sizes_vary = any(facts.fixed(facts.shape(each)[2]) is None for each in (queries, keys))
    spec = Attention(queries, keys, values, named["scale"], named["is_causal"], mask=mask, sizes_vary=sizes_vary)
    blind_queries_see_all = hidden is not None and hidden > -torch.inf
    yield Attended(spec, node, outputs, True, repeats, blind_queries_see_all)


def by_hand(node: Node) -> Iterator[Attended]:
    """Only says so, of a batched matmul that reads a softmax."""
    weights = walk.lineage(walk.operand(node), _passes_on)[0] if walk.is_call(node, aten.bmm.default) else None
    is_softmax = walk.is_call(weights, aten.div.Tensor) and walk.is_call(walk.operand(weights), aten.exp.default)
    is_pytorchs = "scaled_dot_product" in str(node.meta.get("source_fn_stack"))
    if is_softmax and not is_pytorchs:
        raise Declined("the attention is written by hand, in matmuls", "call F.scaled_dot_product_attention")
    if is_pytorchs and weights is not None and _reads_softmax(weights) and facts.device(node).type == "cuda":
        raise Expected(
            "none of PyTorch's fused kernels takes these operands, so it attends in slow fp32 matmuls",
            "make the mask contiguous; for transformers' encoders, pass an attention_mask",
        )
    yield from ()


def _reads_softmax(weights: Node) -> bool:
    """PyTorch's own gives zeros for a query that sees nothing."""
    return walk.is_call(weights, aten.where.self) and walk.is_call(weights.args[2], aten.div.Tensor)


def _passes_on(node: Node) -> bool:
    return walk.keeps_order(node) or walk.is_cast(node)


def _check_operands(queries: Node, keys: Node, values: Node) -> None:
    if not all(idioms.is_float(each) and facts.dtype(each) == facts.dtype(queries) for each in (queries, keys, values)):
        raise Declined(f"it computes in {facts.dtype(queries)}")
    shapes = facts.shape(queries), facts.shape(keys)
    if not (facts.same_shape(keys, values) and facts.same_sizes(shapes[0][::3], shapes[1][::3])):
        raise Declined("its queries, keys and values may differ in batch size or head size")
    if (head_size := facts.fixed(facts.width(queries))) is not None and head_size not in ops.HEAD_SIZES:
        raise Declined(f"its head size of {head_size} is not a multiple of 8 up to 256")


def is_token_major(output: Node) -> bool:
    _, heads, count, size = facts.shape(output)
    return facts.has_strides(output, [count * heads * size, size, heads * size, 1])


def _before_repeat(repeated: Node) -> Node:
    """[batch, heads, 1, slots, size], expanded and flattened, gives each head to a run of query heads."""
    batch, _, *rest = facts.shape(repeated)
    expanded = walk.lineage(repeated, walk.keeps_order)[0]
    if not walk.is_call(expanded, aten.expand.default):
        return repeated
    source = walk.operand(expanded)
    for node in reversed(walk.lineage(source, walk.keeps_order)):
        shape = facts.shape(node)
        if len(shape) == 4 and facts.same_sizes([shape[0], *shape[2:]], [batch, *rest]):
            spread = [batch, shape[1], 1, *rest] if len(facts.shape(expanded)) == 5 else [batch, 1, *rest]
            axis = len(spread) - 3
            others = [1 if index == axis else size for index, size in enumerate(facts.shape(expanded))]
            is_repeat = facts.same_sizes(facts.shape(source), spread) and facts.same_sizes(others, spread)
            return node if is_repeat and facts.dtype(node) == facts.dtype(repeated) else repeated
    return repeated


def _mask(bias: Node, is_for_cudnn: bool) -> tuple[Node, float | None]:
    """The mask as it was before PyTorch aligned it; if it was boolean, also the bias that stood for False."""
    while walk.is_call(bias, aten.expand.default):
        bias = walk.operand(bias)
    bias = _before_alignment(bias)
    if walk.is_call(bias, aten.where.self):
        condition, shown, hidden = walk.operand(bias), *map(idioms.constant, bias.args[1:])
        hides = hidden == -torch.inf or (is_for_cudnn and hidden == facts.rounded(_CUDNN_HIDDEN, facts.dtype(bias)))
        if shown == 0 and hides and facts.shape(condition):
            return condition, hidden
    return bias, None


def _before_alignment(bias: Node) -> Node:
    """pad(x)[..., :width of x] is x."""
    if walk.is_call(bias, aten.slice.Tensor) and walk.is_call(
        padded := walk.operand(bias), aten.constant_pad_nd.default
    ):
        cut, (left, _, *others) = walk.arguments(bias), walk.operand(padded, 1)
        from_start = cut["dim"] in (-1, len(facts.shape(bias)) - 1) and cut["start"] in (0, None) and cut["step"] == 1
        if from_start and left == 0 and not others and facts.same_shape(bias, walk.operand(padded)):
            return walk.operand(padded)
    return bias


def path_from(value: Node, attentions: dict[Node, Attended]) -> list[Node] | None:
    """The nodes from an attention's output to `value`, if that holds its values token by token, head by head."""
    path, order = [value], None  # `order` lists the last node's axes as `value` nests them; None if as it does
    while (node := path[-1]) not in attentions:
        if walk.is_call(node, aten.permute.default):
            axes = [axis % len(facts.shape(node)) for axis in walk.operand(node, 1)]
            order = axes if order is None else [axes[axis] for axis in order]
        elif not walk.keeps_order(node):
            return None
        elif not facts.same_shape(node, walk.operand(node)):
            if not _nests_as(node, order, None):
                return None
            order = None
        path.append(walk.operand(node))
    return path[::-1] if _nests_as(node, order, TOKEN_MAJOR if attentions[node].is_pytorchs else None) else None


def _nests_as(node: Node, *orders: list[int] | None) -> bool:
    """Axes of one element may stand anywhere."""
    shape = facts.shape(node)
    one, other = ([axis for axis in each or range(len(shape)) if not facts.equal(shape[axis], 1)] for each in orders)
    return one == other
