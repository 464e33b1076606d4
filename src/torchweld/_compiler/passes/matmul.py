"""The passes that give matmuls our kernels, join those of one input, and move an activation into them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.launches import Launch, LaunchPass
from torchweld._compiler.recognize import activation, idioms, linear, matmul
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, Expected, Product, check_enabled
from torchweld._ir.specs import Activate, Activation, Linear, LinearOp, Matmul, MatmulOp, Quantize, Weight
from torchweld._ops.linear_family import kind_of
from torchweld._ops.rows import ROWS

_ALIGNED_CHANNELS = 16  # a half of a weight, of its scales or of its bias then starts on 16 bytes

# An activation, the old nodes for each result of the op that takes it in, and that op's other fields.
_Activated = tuple[Activation[Node], list[list[Node]], dict[str, Any]]


class _ProductPass(LaunchPass):
    """It comes after FusionPass, which has merged equal quantizations and made quantized activations into ops."""

    _activation: Callable[[Node], _Activated | None]

    def _launches(self, graph: Graph, found: dict[Node, Product], notes: Notes) -> list[Launch]:
        launches = []
        for node in reversed(graph.nodes):
            with notes.attempt("matmul_act", node):
                if (activated := self._activation(node)) and (launch := self._with_activation(node, activated, found)):
                    description = wording.describe_activated("matmul", launch.op, len(launch.halves or launch.members))
                    notes.fuse("matmul_act", node, description, launch.members[0].needs)
                    launches.append(launch)
                    found = {key: each for key, each in found.items() if each not in launch.members}
        return launches + super()._launches(graph, found, notes)

    def _with_activation(self, node: Node, activated: _Activated, found: dict[Node, Product]) -> Launch | None:
        act, outputs, fields = activated
        inputs = [walk.lineage(each)[0] for each in filter(None, (act.x, act.up))]
        sources = [_viewed(each, found) for each in inputs]
        if not all(each in found for each in sources):
            return None
        check_enabled("matmul_act", self._disabled)
        members = [found[each] for each in dict.fromkeys(sources)]
        halves = (
            [] if sources == inputs and len(members) == len(inputs) else [_half(each, members[0]) for each in inputs]
        )
        if halves and (len(members) > 1 or set(halves) != {0, 1}):
            raise Declined(
                "the activation reads neither whole products nor the two halves of one, in whole blocks of channels",
                "give gate and up a weight each",
            )
        if len(members) > 1:
            check_enabled("matmul_group", self._disabled)
            if self._input_of(members[0].spec) != self._input_of(members[1].spec):
                raise Declined(
                    "its two matmuls differ in their input, their format or whether they have a bias",
                    "quantize both alike, with one scale tensor if it is static",
                )
        if not all(walk.only_feeds(each, {node}) for each in sources):
            raise Expected("other code reads the same product")
        if facts.is_tensor(node) and not facts.is_dense(node):
            raise Declined("the activation's result is not laid out row by row")
        activate = Activate(act.function, act.inner_dtype, act.activated_dtype, act.dtype)
        op = self._op(self._joined(members), activate, **fields)
        return Launch(op, members, node, outputs, halves=halves)


def _viewed(node: Node, products: dict[Node, Product]) -> Node:
    while node not in products and walk.is_view(node):
        node = walk.operand(node)
    return node


def _half(node: Node, product: Product) -> int | None:
    """Which half of the product's columns the view `node` holds, however the code cut it out."""
    whole, sizes, width = product.output, facts.shape(node), facts.fixed(facts.width(node))
    block = (getattr(product.spec, "block", None) or [1])[0]
    if not width or width % _ALIGNED_CHANNELS or width % block or facts.dtype(node) != facts.dtype(whole):
        return None
    strides = [*(2 * facts.product(sizes[axis:]) for axis in range(1, len(sizes))), 1]
    is_half = facts.equal(2 * width, facts.width(whole)) and facts.equal(2 * facts.numel(node), facts.numel(whole))
    start = facts.fixed(facts.value(node).storage_offset() - facts.value(whole).storage_offset())
    if not (is_half and start in (0, width) and facts.is_dense(whole) and facts.has_strides(node, strides)):
        return None
    return int(start == width)


def _cut(launch: Launch, node: Node, axis: int, rows_in_block: int = 1) -> list[Node]:
    """The launch's halves of an operand that has an axis of channels, or else one element."""
    size = int(facts.width(launch.members[0].output)) // 2 // rows_in_block
    if facts.equal(facts.numel(node), 1):
        return [node, node]
    return [
        edit.insert(launch.before, aten.slice.Tensor, node, axis, at * size, (at + 1) * size) for at in launch.halves
    ]


class MatmulPass(_ProductPass):
    """For inputs that are 8-bit codes."""

    _op, _per_weight, _most_weights = MatmulOp, ("weights", "weight_scales", "biases"), 4
    _find = staticmethod(matmul.find)

    @staticmethod
    def _activation(node: Node) -> _Activated | None:
        match calls.read(node, ROWS):
            case (op, outputs) if isinstance(op.producer, Activation) and isinstance(op.epilogue, Quantize):
                fields = {"epilogue": op.epilogue, "store_value": op.store_value}
                return None if op.producer.lead else (op.producer, list(outputs.values()), fields)
        return None

    @staticmethod
    def _input_of(spec: Matmul[Node]) -> object:
        source = spec.scale and walk.lineage(spec.scale, walk.keeps_rows if spec.block else walk.keeps_order)[0]
        kinds = (
            spec.product_dtype,
            tuple(spec.block or ()),
            tuple(map(facts.dtype, spec.biases)),
            spec.fast_accumulation,
        )
        return walk.lineage(spec.codes)[0], idioms.constant(source) or source, kinds

    def _prepared(self, launch: Launch) -> Matmul[Node]:
        spec, scales = launch.op.producer, list(launch.op.producer.weight_scales)
        for index, member in enumerate(launch.members):
            if spec.block and not walk.is_own_op(member.root):  # PyTorch's scales lie as the weight does
                scales[index] = edit.insert(launch.before, aten.permute.default, scales[index], [1, 0])
        if not launch.halves:
            return replace(spec, weight_scales=scales)
        axis = 0 if spec.block or facts.equal(facts.width(scales[0]), 1) else -1
        scales = _cut(launch, scales[0], axis, spec.block[0] if spec.block else 1)
        biases = [half for bias in spec.biases for half in _cut(launch, bias, 0)]
        return replace(spec, weights=_cut(launch, spec.weights[0], 1), weight_scales=scales, biases=biases)


class LinearPass(_ProductPass):
    """For inputs that are not quantized. Its op has no room for the tensors of more than three weights."""

    _op, _per_weight, _most_weights = LinearOp, ("weights",), 3
    _find = staticmethod(linear.find)

    @staticmethod
    def _activation(node: Node) -> _Activated | None:
        found: Any = activation.before_a_layer(node)
        return found and (found.spec, [[node]], {})

    @staticmethod
    def _input_of(spec: Linear[Node]) -> object:
        kinds = facts.dtype(spec.x), spec.in_fp32, spec.format, spec.group_size, kind_of(spec.weights[0], facts.dtype)
        return walk.lineage(spec.x)[0], kinds

    def _prepared(self, launch: Launch) -> Linear[Node]:
        if not launch.halves:
            return launch.op.producer
        parts = [_cut(launch, each, 0) if each else [None] * 2 for each in vars(launch.op.producer.weights[0]).values()]
        return replace(launch.op.producer, weights=[Weight(*half) for half in zip(*parts, strict=True)])
