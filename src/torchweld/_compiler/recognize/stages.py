"""Follows a producer forward through the casts and products that still belong to it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.recognize import idioms
from torchweld._compiler.recognize.records import Produced


def following(stage: Produced, extend: Callable[[Any, Node, Node], Any]) -> Iterator[Produced]:
    """`stage` and all later ones. Any may be the value that gets quantized.

    `extend(spec, held, user)` gives the spec that `user` computes from the stage's value in `held`, or None.
    The spec's `dtype` is set here.
    """
    yield stage
    spec: Any = stage.spec
    for held in walk.descendants(stage.output):
        for user in held.users:
            if not idioms.is_float(user) or walk.keeps_rows(user) or not facts.same_rows(user, held):
                continue
            rounds = walk.is_cast(user) and spec.dtype == torch.float32
            if later := spec if rounds else extend(spec, held, user):
                members = stage.members | {*walk.lineage(held), user}
                later = replace(later, dtype=facts.dtype(user))
                yield from following(replace(stage, spec=later, output=user, members=members), extend)
