"""Places a node in the user's model and source."""

import os
import re

import torch
from torch.fx import Node

from torchweld._report import Remark

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_ROOT = re.compile(r"[LG]\['args'\]\[\d+\]|[LG]\['\w+'\]")  # the variable that holds the model
_STEP = re.compile(r"\w+")
_PLUMBING = {"getattr", "_modules", "_orig_mod", "__self__"}


def source_of(node: Node) -> str:
    """The innermost line that is not in PyTorch or in torchweld."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    return ":".join((own or frames or [()])[-1])


def module_of(node: Node) -> str:
    """Turns Dynamo's L['self']._modules['layers'][0].norm into layers.0.norm."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    steps = _STEP.findall(_ROOT.sub("", stack[-1][0], count=1)) if stack else []
    return ".".join(step for step in steps if step not in _PLUMBING)


def remark(fusion: str, node: Node, reason: str, suggestion: str = "") -> Remark:
    return Remark(fusion, module_of(node), source_of(node), reason, suggestion)
