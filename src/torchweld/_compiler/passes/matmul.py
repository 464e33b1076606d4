"""The pass that gives matmuls our kernel, joins those of one input, and moves an activation into them."""

from collections.abc import Container
from dataclasses import replace

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.launches import Launch, grouped, insert_launch
from torchweld._compiler.passes.placement import late_operands
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize import idioms, matmul
from torchweld._compiler.recognize.matmul import Multiplied
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, check_enabled
from torchweld._ir.gpus import Needs
from torchweld._ir.specs import Activate, Activation, Matmul, MatmulOp, Quantize
from torchweld._ops import matmul as ops
from torchweld._ops.rows import ROWS

_MOST_WEIGHTS = 4  # of one launch


class MatmulPass(ReportingPass):
    """It comes after FusionPass, which has merged equal quantizations and made activations into ops."""

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        found: dict[Node, Multiplied] = {}
        for node in graph.nodes:
            with notes.attempt("matmul", node):
                if each := matmul.find(node):
                    check_enabled("matmul", self._disabled)
                    _check_pays(each)
                    notes.fuse("matmul", node, wording.describe_matmul(each.spec), _needs(each.spec))
                    found[each.output] = each
        fusions = []
        for node in filter(walk.is_own_op, graph.nodes) if found else ():
            with notes.attempt("matmul_act", node):
                if fusion := self._with_activation(node, found):
                    notes.fuse("matmul_act", node, wording.describe_matmul_act(fusion.op), _needs(fusion.op.producer))
                    fusions.append(fusion)
                    for member in fusion.members:
                        del found[member.output]
        siblings: dict[object, list[Multiplied]] = {}
        for each in found.values():
            siblings.setdefault(_input_of(each.spec), []).append(each)
        for members in siblings.values():
            fusions += grouped(members, _together, _MOST_WEIGHTS, self._disabled, notes)
        for fusion in fusions:
            if (count := len(fusion.members)) > 1:
                needs = _needs(fusion.op.producer)
                notes.fuse("matmul_group", fusion.members[0].root, f"one launch for {count} weights", needs)
        replacements = {old: new for each in fusions for old, new in _insert(each, notes.position).items()}
        edit.replace_all(graph, replacements, self._watcher)

    def _with_activation(self, node: Node, found: dict[Node, Multiplied]) -> Launch | None:
        match calls.read(node, ROWS):
            case (op, outputs) if isinstance(op.producer, Activation) and isinstance(op.epilogue, Quantize):
                act = op.producer
            case _:
                return None
        paths = [walk.lineage(each) for each in filter(None, (act.x, act.up))]
        if not any(_is_view_of(path[0], found) for path in paths):
            return None
        check_enabled("matmul_act", self._disabled)
        sources = [next((index for index, each in enumerate(path) if each in found), None) for path in paths]
        if None in sources or len({path[0] for path in paths}) < len(paths):
            raise Declined(
                "the activation and its gate do not each read one whole product", "give gate and up a weight each"
            )
        members = [found[path[index or 0]] for path, index in zip(paths, sources, strict=True)]
        if any(len(each.users) > 1 for path in paths for each in path):
            raise Declined("other code reads the same product")
        if len(members) > 1:
            check_enabled("matmul_group", self._disabled)
            if _input_of(members[0].spec) != _input_of(members[1].spec):
                raise Declined(
                    "its two matmuls differ in their quantized input, or in whether they have a bias",
                    "have both quantize alike, with one scale tensor if it is static",
                )
        activation = Activate(act.function, act.inner_dtype, act.activated_dtype, act.dtype)
        joined = MatmulOp(_joined(members), activation, op.epilogue, op.store_value)
        return Launch(joined, members, node, list(outputs.values()))


def _needs(spec: Matmul[Node]) -> Needs:
    if not facts.dtype(spec.codes).is_floating_point:
        return Needs.KERNELS
    return Needs.FP8 if spec.block else Needs.TIMINGS


def _check_pays(each: Multiplied) -> None:
    tokens = facts.fixed(facts.shape(each.spec.codes)[0]) or 0
    if tokens > ops.MOST_TOKENS and facts.dtype(each.spec.codes).is_floating_point:
        raise Declined(f"it has {tokens} rows, and PyTorch's FP8 matmul is as fast from {ops.MOST_TOKENS + 1}")


def _is_view_of(node: Node, products: Container[Node]) -> bool:
    while node not in products and walk.is_view(node):
        node = walk.operand(node)
    return node in products


def _input_of(spec: Matmul[Node]) -> object:
    """Equal for matmuls that one launch can do."""
    source = spec.scale and walk.lineage(spec.scale, walk.keeps_rows if spec.block else walk.keeps_order)[0]
    scale = idioms.constant(source) or source
    kinds = (spec.product_dtype, tuple(spec.block or ()), tuple(map(facts.dtype, spec.biases)), spec.fast_accumulation)
    return walk.lineage(spec.codes)[0], scale, kinds


def _joined(members: list[Multiplied]) -> Matmul[Node]:
    specs = [member.spec for member in members]
    return replace(
        specs[0],
        weights=[each for spec in specs for each in spec.weights],
        weight_scales=[each for spec in specs for each in spec.weight_scales],
        biases=[each for spec in specs for each in spec.biases],
    )


def _together(members: list[Multiplied], position: dict[Node, int]) -> Launch:
    spec, before = _joined(members), members[0].output
    recomputed = late_operands([spec], position[before], position, None)
    return Launch(MatmulOp(spec), members, before, [[each.output] for each in members], recomputed)


def _insert(fusion: Launch, position: dict[Node, int]) -> dict[Node, Node]:
    before, spec = fusion.before, fusion.op.producer
    copies = edit.insert_copies(before, fusion.recomputed)
    scales = [copies.get(scale, scale) for scale in spec.weight_scales]
    for index, member in enumerate(fusion.members):
        if member.is_pytorchs and spec.block:
            scales[index] = edit.insert(before, aten.permute.default, scales[index], [1, 0])
    op = replace(fusion.op, producer=replace(spec, weight_scales=scales))
    return insert_launch(replace(fusion, op=op), copies, spec.codes, position)
