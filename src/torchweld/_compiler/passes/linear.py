"""As `matmul.py`, for inputs that are not quantized: joins the products of one input, and takes in an activation."""

from dataclasses import replace

from torch.fx import Graph, Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.launches import Launch, grouped, insert_launches
from torchweld._compiler.passes.placement import late_operands
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize import activation, linear
from torchweld._compiler.recognize.linear import Projected
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, Produced, check_enabled
from torchweld._ir.specs import Activate, Activation, Linear, LinearOp
from torchweld._ops.linear_family import kind_of

_MOST_WEIGHTS = 3  # of one launch; an op has no room for the tensors of more


class LinearPass(ReportingPass):
    """It comes after FusionPass, so an activation that is quantized has gone there."""

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        found: dict[Node, Projected] = {}
        for node in graph.nodes:
            with notes.attempt("matmul", node):
                if each := linear.find(node, notes):
                    check_enabled("matmul", self._disabled)
                    notes.fuse("matmul", node, wording.describe_linear(each.spec))
                    found[each.output] = each
        launches = []
        for node in graph.nodes if found else ():
            with notes.attempt("matmul_act", node):
                if launch := self._with_activation(node, found):
                    notes.fuse("matmul_act", node, wording.describe_matmul_act(launch.op))
                    launches.append(launch)
                    for member in launch.members:
                        del found[member.output]
        siblings: dict[object, list[Projected]] = {}
        for each in found.values():
            siblings.setdefault(_input_of(each.spec), []).append(each)
        for members in siblings.values():
            launches += grouped(members, _together, _MOST_WEIGHTS, self._disabled, notes)
        insert_launches(graph, launches, notes, self._watcher)

    def _with_activation(self, node: Node, found: dict[Node, Projected]) -> Launch | None:
        """Takes in as much of the activation at `node` as reads products alone."""
        for stage in reversed(list(activation.plain_pytorch(node)) if "val" in node.meta else []):
            act = stage.spec
            assert isinstance(act, Activation)
            paths = [walk.lineage(each) for each in filter(None, (act.x, act.up))]
            members = [found[each] for path in paths for each in path if each in found]
            if len({member.output for member in members}) != len(paths):
                continue
            check_enabled("matmul_act", self._disabled)
            if len(members) > 1:
                check_enabled("matmul_group", self._disabled)
                if _input_of(members[0].spec) != _input_of(members[1].spec):
                    raise Declined("its two matmuls differ in their input, their format or whether they have a bias")
            _check_is_only_reader(stage, members)
            activate = Activate(act.function, act.inner_dtype, act.activated_dtype, act.dtype)
            return Launch(LinearOp(_joined(members), activate), members, stage.output, [[stage.output]])
        return None


def _check_is_only_reader(stage: Produced, members: list[Projected]) -> None:
    products, inside, pending = {member.output for member in members}, {stage.output}, [stage.output]
    while pending:
        if (node := pending.pop()) not in products:
            pending += (new := {each for each in node.all_input_nodes if facts.is_tensor(each)} - inside)
            inside |= new
    if any(not inside.issuperset(each.users) for each in inside - {stage.output}):
        raise Declined("other code reads the same product")
    if not facts.is_dense(stage.output):
        raise Declined("the activation's result is not laid out row by row")


def _input_of(spec: Linear[Node]) -> object:
    """Equal for products that one launch can do."""
    kinds = facts.dtype(spec.x), spec.format, spec.group_size, kind_of(spec.weights[0], facts.dtype)
    return walk.lineage(spec.x)[0], kinds


def _joined(members: list[Projected]) -> Linear[Node]:
    return replace(members[0].spec, weights=[member.spec.weights[0] for member in members])


def _together(members: list[Projected], position: dict[Node, int]) -> Launch:
    spec, before = _joined(members), members[0].output
    recomputed = late_operands(spec.weights, position[before], position, None)
    return Launch(LinearOp(spec), members, before, [[each.output] for each in members], recomputed)
