"""The pass that joins all between the projections and attention into one op, which writes to any cache itself."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from torchweld import _compat
from torchweld._compiler.graph import calls, edit, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.placement import late_operands
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize import cache, norm, rope
from torchweld._compiler.recognize.attention import TOKEN_MAJOR, is_token_major
from torchweld._compiler.recognize.cache import Write
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, Expected, Produced, check_enabled
from torchweld._compiler.recognize.rope import Rotated
from torchweld._ir import operands
from torchweld._ir.gpus import Needs
from torchweld._ir.specs import CacheWrite, Producer, RMSNorm, RopeOp, RotateOp
from torchweld._ops.attention import ATTENTION
from torchweld._ops.rope import ROPE

_NAME = "rope_cache"
_WRITES = (aten.index_put.default, aten.copy.default, aten.slice_scatter.default)
_Heads = tuple[Any, int]  # a node, or a producer of one, and its axis of tokens: 1 or 2


class _Fusion(NamedTuple):
    rotated: Rotated
    axis: int  # of the tokens, in the rotation
    inputs: list[_Heads]  # the queries and the keys, and then those of any tokens before them
    writes: tuple[Write, ...]
    outputs: list[tuple[list[Node], int]]  # for each result the old node and views of it, and its axis of tokens
    before: Node
    recomputed: list[Node]


class RopePass(ReportingPass):
    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        by_angles: dict[object, list[Rotated]] = {}
        for each in rope.rotations(graph, notes):
            by_angles.setdefault((each.spec.cos, each.spec.sin, each.parts), []).append(each)
        if not by_angles:
            return
        writes: dict[Node, Write] = {}
        for node in graph.nodes:
            with notes.attempt(_NAME, node):
                if found := cache.write(node):
                    for member in found.members:  # a write to the first rows holds one to a view of them
                        writes.pop(member, None)
                    writes[node] = found
        head_sizes = {facts.fixed(facts.width(each.x)) for rotations in by_angles.values() for each in rotations}
        norms, by_source, fusions = norm.every(graph, head_sizes), _by_source(list(writes.values())), []
        for rotations in by_angles.values():
            # Layers may share their angles, and each rotates its queries and its keys one after the other.
            for pair in zip(rotations[::2], rotations[1::2], strict=False):
                with notes.attempt(_NAME, root := pair[0].output):
                    check_enabled(_NAME, self._disabled)
                    fusion = _plan(pair, by_source, norms, notes.position)
                    quant = fusion.writes[0].quant if fusion.writes else None
                    description = wording.describe_rope(fusion.inputs[0][0], quant, bool(fusion.writes))
                    notes.fuse(_NAME, root, description, Needs.of(quant))
                    fusions.append(fusion)
        replacements: dict[Node, Node] = {}
        slices: dict[object, Node] = {}
        for fusion in sorted(fusions, key=lambda each: notes.position[each.before]):
            replacements |= _insert(fusion, notes.position, slices)
        edit.replace_all(graph, replacements, self._watcher)


def _swaps(node: Node) -> bool:
    return walk.is_call(node, aten.permute.default) and [axis % 4 for axis in walk.operand(node, 1)] == TOKEN_MAJOR


def _path(node: Node, axis: int) -> dict[Node, int]:
    """The copies and transposes that lead to `node`, first to last, each with its axis of tokens."""
    if _swaps(node) or (walk.keeps_order(node) and facts.same_shape(node, walk.operand(node))):
        return _path(walk.operand(node), 3 - axis if _swaps(node) else axis) | {node: axis}
    return {node: axis}


def _by_source(writes: list[Write]) -> dict[Node, tuple[Write, ...]]:
    """For each node that is cached, its write, and any neighbour that goes to the same places of another cache."""
    pairs: dict[Node, tuple[Write, ...]] = {}
    for one, other in itertools.pairwise(writes):
        places = [(each.slots, each.rows, each.axis, each.quant is None) for each in (one, other)]
        is_beside = places[0] == places[1] and facts.same_shape(one.new, other.new) and one.cache is not other.cache
        if is_beside and one.root not in pairs:
            pairs |= {one.root: (one, other), other.root: (other, one)}
    return {node: pairs.get(each.root, (each,)) for each in writes for node in _path(each.new, each.axis)}


def _normed(x: Node, axis: int, norms: dict[Node, Produced]) -> _Heads | None:
    """The RMSNorm of each head that gives `x`, before or after the heads and the tokens change places."""
    if len(facts.shape(x)) > 4:  # a row is only a part of a head
        return None
    for node, own_axis in _path(x, axis).items():
        if (found := norms.get(node)) and type(found.spec) is RMSNorm and not (found.add or found.spec.modulations):
            source = next((each for each in walk.descendants(found.spec.x) if facts.same_shape(each, node)), None)
            return (replace(found.spec, x=source), own_axis) if source else None
    return None


def _inputs(pair: tuple[Rotated, ...], axis: int, norms: dict[Node, Produced], may_join: bool) -> list[_Heads]:
    """With their norms if all have one. Joint attention puts the tokens of two streams end to end first."""
    sources = [each.x for each in pair]
    joins = [walk.arguments(x) for x in sources if may_join and walk.is_call(x, aten.cat.default)]
    if [(len(each["tensors"]), each["dim"] % 4) for each in joins] == [(2, axis)] * 2:
        parts = [each["tensors"][at] for at in (1, 0) for each in joins]
        are_whole = all(len(facts.shape(each)) == 4 and facts.dtype(each) == facts.dtype(sources[0]) for each in parts)
        sources = parts if are_whole and facts.equal(*(facts.shape(each)[axis] for each in parts[:2])) else sources
    normed: Any = [_normed(x, axis, norms) for x in sources]
    return normed if all(normed) else [(Producer(x), axis) for x in sources]


def _check_is_stored(output: Node) -> None:
    """Without a cache, our kernel pays only where Inductor would store the result too."""
    for user in output.users:
        if walk.is_view(user) or walk.keeps_order(user):
            _check_is_stored(user)
        elif not (user.target in (*_compat.ATTENTIONS, *walk.MATMULS) or calls.family_of(user) is ATTENTION):
            reason = "its keys are not written to a cache of fixed size, and Inductor joins it with what follows"
            if walk.is_call(user, aten.cat.default) and walk.arguments(user)["dim"] % 4 in (1, 2):
                raise Declined(reason, "use a static cache")
            if user.op != "output" and facts.is_tensor(user):
                raise (Declined if user.target in _WRITES else Expected)(reason)


def _plan(
    pair: tuple[Rotated, ...],
    cached: dict[Node, tuple[Write, ...]],
    norms: dict[Node, Produced],
    position: dict[Node, int],
) -> _Fusion:
    queries, keys = pair = pair[::-1] if pair[0].output in cached else pair
    writes, shapes = cached.get(keys.output, ()), [facts.shape(each.output) for each in pair]
    if queries.output in cached or len(writes) == 1:
        raise Declined("no values are cached beside the keys, at the same places and in the same way")
    angles = [(1, 1, 1, *facts.shape(each))[-4:] for each in (keys.spec.cos, keys.spec.sin)]
    path = _path(writes[0].new, writes[0].axis) if writes else {}
    axes = [path[keys.output]] if writes else [1, 2] if facts.equal(shapes[0][1], 1) else [2, 1]
    axes = [axis for axis in axes if all(facts.equal(sizes[3 - axis], 1) for sizes in angles)]
    if not axes:
        raise Declined("its angles differ from head to head")
    axis, dtype = axes[0], facts.dtype(writes[0].new if writes else keys.output)
    sizes = [[shape[at] for at in (0, axis, 3)] for shape in shapes]
    if queries.spec != keys.spec or not facts.same_sizes(*sizes) or dtype != keys.spec.rotated_dtype:
        raise Declined("its queries and keys differ in dtype, in tokens or in head size")
    if not all(facts.fixed(shape[3 - axis]) for shape in shapes):
        raise Declined("the heads are not fixed in number", "fix their number with torch._dynamo.mark_static")
    last = queries.output
    while len(last.users) == 1 and walk.is_call(copy := next(iter(last.users)), aten.clone.default):
        last = copy
    outputs, readers = [([last], axis), ([keys.output], axis)], [*last.users]
    if writes:
        outputs[1:], readers = _stored(writes, list(path)[list(path).index(keys.output) :], path, readers, position)
    else:
        readers += keys.output.users
        for each in pair[::-1]:
            _check_is_stored(each.output)
    if not all(facts.is_dense(nodes[0]) or (axis == 2 and is_token_major(nodes[0])) for nodes, axis in outputs):
        raise Declined("its results are laid out neither token by token nor head by head")

    inputs, before = _inputs(pair, axis, norms, not writes), min(readers, key=position.__getitem__)
    stages: list[Any] = [*(rows for rows, _ in inputs), keys.spec, *(each.quant for each in writes if each.quant)]
    stages += [CacheWrite(each.new, None, None, each.slots, each.rows) for each in writes[1:]]
    read = [node for stage in stages for _, _, node in operands.tensors_of(stage)]
    if any(walk.may_read_memory_of(read, each.cache) for each in writes):
        raise Declined("what it writes comes from the cache itself")
    if any(position[each.cache] >= position[before] for each in writes):
        raise Declined("a cache is made after other code has read the queries or the keys")
    return _Fusion(keys, axis, inputs, writes, outputs, before, late_operands(stages, position[before], position, None))


def _stored(
    writes: tuple[Write, ...], path: list[Node], axes: dict[Node, int], readers: list[Node], position: dict[Node, int]
) -> tuple[list[tuple[list[Node], int]], list[Node]]:
    """What other code wants of the keys on `path` and of the values, and the nodes that the op must precede."""
    keys, values = writes
    if not all(walk.starts_its_memory(each.cache) for each in writes):
        raise Declined(
            "a cache is a view of a larger tensor, or a copy of one, which only Inductor's own ops can write to",
            "give the keys and the values of each layer a tensor of their own",
        )
    if keys.quant and not all(keys.quantizer.union(path).issuperset(each.users) for each in path):
        raise Declined("other code reads the keys before they are quantized")
    wanted = [keys, values] if keys.quant else [replace(keys, stored=path + keys.stored[1:], axis=axes[path[0]])]
    others = [reader for each in wanted for reader in each.other_readers]
    last = max(keys.root, values.root, key=position.__getitem__)
    outputs = [(each.stored, each.axis) for each in wanted if others]
    return outputs, [*readers, *others, *keys.root.users, *values.root.users, last.next]


def _insert(fusion: _Fusion, position: dict[Node, int], slices: dict[object, Node]) -> dict[Node, Node]:
    """`slices` has the indices of each slice so far, which layers share."""
    before, rotated, writes = fusion.before, fusion.rotated, fusion.writes
    copies = edit.insert_copies(before, fusion.recomputed)

    def by_head(node: Node, axis: int, part: int | None = None) -> Node:
        node = copies.get(node, node)
        if len(facts.shape(node)) > 4:  # queries or keys that lie in pairs
            node = edit.insert_flatten(before, node, 3)
        if part is not None:
            node = edit.insert(before, aten.select.int, edit.insert(before, aten.view_as_real.default, node), -1, part)
        while axis == 1 and len(facts.shape(node)) < 4:
            node = edit.insert(before, aten.unsqueeze.default, node, 0)
        return edit.insert(before, aten.permute.default, node, TOKEN_MAJOR) if axis == 1 else node

    queries, keys, *leads = (replace(rows, x=by_head(rows.x, axis)) for rows, axis in fusion.inputs)
    cos, sin = map(by_head, (rotated.spec.cos, rotated.spec.sin), [fusion.axis] * 2, rotated.parts)
    rotation = replace(rotated.spec, cos=cos, sin=sin)
    op: Any = RotateOp(queries, keys, rotation, leads)
    if writes:
        slots, values = writes[1].slots, by_head(writes[1].new, writes[1].axis)
        if not facts.is_tensor(slots):
            key = slots, facts.expression(facts.shape(values)[2]), facts.device(values)
            slots = slices[key] = slices.get(key) or edit.insert_range(before, copies.get(slots, slots), values, 2)
        write = CacheWrite(values, writes[0].cache, writes[1].cache, slots, writes[0].rows, writes[0].axis == 1)
        # Tracing does not compare the sizes of a write by index.
        write = replace(write, fills_rows=write.rows is None and facts.is_tensor(writes[1].slots))
        op = RopeOp(queries, keys, rotation, write, writes[0].quant, writes[1].quant, len(fusion.outputs) > 1)
    _, results = calls.insert(before, op, copies, fusion.outputs[0][0][0])
    replacements = {each.root: new for each, new in zip(writes, results[ROPE.fixed_results :], strict=True)}
    for ((old, *views), axis), new in zip(fusion.outputs, results, strict=False):
        heads = by_head(new, 3 - axis)
        heads = heads if axis == 1 or is_token_major(old) else edit.insert_dense_copy(before, heads)
        early_views = [view for view in views if position[view] < position[before]]
        replacements |= edit.insert_copies(before, early_views, {old: heads})
    return replacements
