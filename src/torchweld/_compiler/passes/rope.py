"""The pass that joins all between the projections and attention into one op, which writes to the cache itself."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.placement import late_operands
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize import rope
from torchweld._compiler.recognize.attention import TOKEN_MAJOR, is_token_major
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, check_enabled
from torchweld._ir.gpus import Needs
from torchweld._ir.specs import CacheWrite, Producer, RopeOp
from torchweld._ops.rope import ROPE

_NAME = "rope_cache"
_LARGEST_HEAD = 1024


class _Fusion(NamedTuple):
    op: RopeOp[Node]
    token_major: list[bool]  # for the queries and the keys: their tokens come before their heads
    outputs: list[list[Node]]  # the old node for each result, and views of it
    writes: tuple[rope.Write, rope.Write]
    before: Node
    recomputed: list[Node]


class RopePass(ReportingPass):
    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        by_angles: dict[tuple[Node, ...], list[rope.Rotated]] = {}
        writes: list[rope.Write] = []
        for node in graph.nodes:
            with notes.attempt(_NAME, node):
                if rotated := rope.rotation(node):
                    by_angles.setdefault((rotated.spec.cos, rotated.spec.sin), []).append(rotated)
                writes += filter(None, [rope.write(node)])
        position, fusions = notes.position, []
        by_source = {write.new: write for write in writes}
        neighbours = _neighbours(writes)
        for rotations in by_angles.values():
            # Layers may share their angles, and each rotates its queries and its keys one after the other.
            for pair in zip(rotations[::2], rotations[1::2], strict=False):
                with notes.attempt(_NAME, root := pair[0].outputs[0]):
                    check_enabled(_NAME, self._disabled)
                    fusion = _plan(pair, by_source, neighbours, position)
                    notes.fuse(_NAME, root, wording.describe_rope(fusion.op), Needs.of(fusion.op.key_quant))
                    fusions.append(fusion)
        replacements: dict[Node, Node] = {}
        for fusion in fusions:
            replacements |= _insert(fusion, position)
        edit.replace_all(graph, replacements, self._watcher)


def _neighbours(writes: list[rope.Write]) -> dict[Node, rope.Write]:
    """Pairs writes that go to the same places of two caches."""
    pairs: dict[Node, rope.Write] = {}
    for one, other in itertools.pairwise(writes):
        same_places = (one.slots, one.rows) == (other.slots, other.rows) and facts.same_shape(one.new, other.new)
        if same_places and one.root not in pairs and one.cache is not other.cache:
            pairs |= {one.root: other, other.root: one}
    return pairs


def _key_write(rotated: rope.Rotated, by_source: dict[Node, rope.Write]) -> rope.Write | None:
    return next((by_source[node] for node in rotated.outputs if node in by_source), None)


def _plan(
    pair: tuple[rope.Rotated, rope.Rotated],
    by_source: dict[Node, rope.Write],
    neighbours: dict[Node, rope.Write],
    position: dict[Node, int],
) -> _Fusion:
    queries, keys = pair[::-1] if _key_write(pair[0], by_source) else pair
    key_write = _key_write(keys, by_source)
    if key_write is None or _key_write(queries, by_source):
        grows = any(walk.is_call(user, walk.aten.cat.default) for each in pair for user in each.outputs[-1].users)
        reason = "its keys are not written to a cache of fixed size, so Inductor does as well"
        raise Declined(reason, "use a static cache" if grows else "")
    value_write = neighbours.get(key_write.root)
    if value_write is None or (key_write.quant is None) != (value_write.quant is None):
        raise Declined("no values are cached beside the keys, at the same places and in the same way")
    sizes = [[facts.shape(each.x)[axis] for axis in (0, 2, 3)] for each in pair]
    if (
        queries.spec != keys.spec
        or not facts.same_sizes(*sizes)
        or facts.dtype(key_write.new) != keys.spec.rotated_dtype
    ):
        raise Declined("its queries and keys differ in dtype, in tokens or in head size")
    head_size, heads = facts.fixed(facts.width(keys.x)), [facts.fixed(facts.shape(each.x)[1]) for each in pair]
    if not (head_size and head_size <= _LARGEST_HEAD and all(heads) and facts.same_shape(keys.x, key_write.new)):
        raise Declined(f"the heads are not fixed in number and size, or are wider than {_LARGEST_HEAD}")
    if key_write.quant and not key_write.quantizer.issuperset(key_write.new.users):
        raise Declined("other code reads the keys before they are quantized")

    writes = (key_write, value_write)
    if not all(walk.starts_its_memory(each.cache) for each in writes):
        raise Declined(
            "a cache is a view of a larger tensor, or a copy of one, which only Inductor's own ops can write to",
            "give the keys and the values of each layer a tensor of their own",
        )
    store_value = bool(key_write.other_readers or (value_write.quant and value_write.other_readers))
    norms = [rope.norm_before(each.x) for each in (queries, keys)]
    taken = [norm for norm in norms if norm and all(norms)]
    rows: list[Any] = [norm.spec for norm in taken] or [Producer(queries.x), Producer(keys.x)]
    write = CacheWrite(value_write.new, key_write.cache, value_write.cache, key_write.slots, key_write.rows)
    op = RopeOp(rows[0], rows[1], keys.spec, write, key_write.quant, value_write.quant, store_value)
    outputs = [queries.outputs[-1:], key_write.stored, value_write.stored][: len(ROPE.output_names(op))]
    if not all(is_token_major(each[0]) or facts.is_dense(each[0]) for each in outputs):
        raise Declined("its results are laid out neither token by token nor head by head")

    readers = [*queries.outputs[-1].users, *key_write.root.users, *value_write.root.users]
    readers += [reader for each in writes[: len(outputs) - 1] for reader in each.other_readers]
    before = min(
        [*readers, max(key_write.root, value_write.root, key=position.__getitem__).next], key=position.__getitem__
    )
    stages = list(filter(None, (op.queries, op.keys, op.rotation, op.write, op.key_quant, op.value_quant)))
    fields = [each for stage in stages for name, each in vars(stage).items() if not name.endswith("_cache")]
    read = [each for each in fields if isinstance(each, Node)]
    if any(walk.may_read_memory_of(read, each.cache) for each in writes):
        raise Declined("what it writes comes from the cache itself")
    recomputed = late_operands(stages, position[before], position, None)
    if not {key_write.cache, value_write.cache}.isdisjoint(recomputed):
        raise Declined("a cache is made after other code has read the queries or the keys")
    return _Fusion(op, [norm.is_token_major for norm in taken] or [False, False], outputs, writes, before, recomputed)


def _insert(fusion: _Fusion, position: dict[Node, int]) -> dict[Node, Node]:
    op, before = fusion.op, fusion.before
    copies = edit.insert_copies(before, fusion.recomputed)

    def by_head(rows: Producer[Node], is_by_token: bool) -> Producer[Node]:
        if not is_by_token:
            return rows
        return replace(rows, x=edit.insert(before, aten.permute.default, copies.get(rows.x, rows.x), TOKEN_MAJOR))

    queries, keys = map(by_head, (op.queries, op.keys), fusion.token_major)
    _, results = calls.insert(before, replace(op, queries=queries, keys=keys), copies, fusion.outputs[0][0])
    replacements = {
        write.root: cache for write, cache in zip(fusion.writes, results[ROPE.fixed_results :], strict=True)
    }
    for (old, *views), new in zip(fusion.outputs, results, strict=False):
        heads = edit.insert(before, aten.permute.default, new, TOKEN_MAJOR)
        heads = heads if is_token_major(old) else edit.insert_dense_copy(before, heads)
        early_views = [view for view in views if position[view] < position[before]]
        replacements |= edit.insert_copies(before, early_views, {old: heads})
    return replacements
