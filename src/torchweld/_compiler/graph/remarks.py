"""Places a node in the user's model and source."""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.fx import GraphModule, Node

from torchweld import _compat
from torchweld._compiler.report import Remark
from torchweld._ir import source

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{source.ROOT}{os.sep}")
_ROOT = re.compile(r"[LG]\['args'\]\[\d+\]|[LG]\['\w+'\]")  # the variable that holds the model
_STEP = re.compile(r"\w+")
_PLUMBING = {"getattr", "_modules", "_orig_mod", "__self__"}

# The line at which Dynamo ended the graph that is being compiled. The passes get a later graph, which does not know.
GRAPH_BREAK = contextvars.ContextVar("torchweld_graph_break", default="")


@contextlib.contextmanager
def noting_break(traced: GraphModule) -> Iterator[None]:
    frames = _compat.frames_of_graph_break(traced)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    token = GRAPH_BREAK.set(f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else "")
    try:
        yield
    finally:
        GRAPH_BREAK.reset(token)


def source_of(node: Node) -> str:
    """The innermost line that is not in PyTorch or in torchweld."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    return ":".join((own or frames or [()])[-1])


def module_of(node: Node) -> str:
    """Turns Dynamo's L['self']._modules['layers'][0].norm into layers.0.norm."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    # A global module that a layer calls, as newer transformers' RoPE is, has no place in the model.
    own = [path for path in paths if not path.startswith("G[") or path.startswith(paths[0])]
    steps = _STEP.findall(_ROOT.sub("", own[-1], count=1)) if own else []
    return ".".join(step for step in steps if step not in _PLUMBING)


def remark(fusion: str, node: Node, reason: str, suggestion: str = "") -> Remark:
    return Remark(fusion, module_of(node), source_of(node), reason, suggestion)
