"""Calls an op from its spec."""

import torch

from torchweld._ir import operands
from torchweld._ops import registry
from torchweld._ops.family import described


def call(op):
    """Through the registered op. Gives the outputs by name."""
    target, arguments, keywords = registry.encode(op)
    return dict(zip(registry.family_of(target).output_names(op), target(*arguments, **keywords), strict=False))


def family_of(op):
    return registry.family_of(registry.encode(op)[0])


def empty_outputs(op):
    family = family_of(op)
    return dict(zip(family.output_names(op), family.empty_outputs(op), strict=False))


def as_planned(op):
    """The spec that a plan is made from, and the tensors that it is called with."""
    bare, tensors = operands.split(op, family_of(op).written)
    return described(bare, family_of(op), tensors), tensors


def at_the_end(outputs):
    """Operands for outputs that are passed last."""
    return {name: operands.Operand(at, each.dtype) for at, (name, each) in enumerate(outputs.items(), -len(outputs))}


def passes_opcheck(op):
    return set(torch.library.opcheck(*registry.encode(op)).values()) == {"SUCCESS"}
