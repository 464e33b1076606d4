"""Which linear layers and experts of a module `quantize_` takes."""

import re
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from torchweld._compat import hf
from torchweld._hf import architectures, written_weights
from torchweld._hf.experts import stacked
from torchweld._hf.loading import linears

# Only for modules outside a transformers model, which says itself where its heads are.
_HEAD = re.compile(r"(\w+_)?head|classifier|score|pooler|prompt_encoder")
_GATE = re.compile(r"(\w+_)?gate|gating")


def is_candidate(layer: Module) -> bool:
    return isinstance(layer, torch.nn.Linear) or linears.is_transposed_linear(layer) or stacked.is_understood(layer)


def layers(root: Module, ignore: Iterable[str]) -> dict[Module, str]:
    """Each with its first name. A layer with several names is left alone if any of them says so."""
    kept = {layer for part in (*_ignored(root, ignore), *_heads(root), *routers(root)) for layer in part.modules()}
    kept.update(_adapter_parts(root))
    return {layer: name for name, layer in root.named_modules() if is_candidate(layer) and layer not in kept}


def _ignored(root: Module, ignore: Iterable[str]) -> Iterator[Module]:
    if isinstance(ignore, str):
        raise TypeError(f"ignore takes a list of patterns, not one string; write ignore=[{ignore!r}]")
    named = dict(root.named_modules(remove_duplicate=False))
    for pattern in ignore:
        if not isinstance(pattern, str):
            raise TypeError(f"ignore holds patterns of module names, but got a {type(pattern).__name__}")
        if not (matches := [module for name, module in named.items() if fnmatchcase(name, pattern)]):
            raise ValueError(
                f"the ignore pattern {pattern!r} matches no module; it must match a whole name, "
                f"such as {next(reversed(named))!r}, and * stands for any text"
            )
        yield from matches


def _heads(module: Module) -> Iterator[Module]:
    if isinstance(module, PreTrainedModel):  # as `load` chooses
        stacks = architectures.text_stacks(module)
        inside = {layer for stack in stacks for layer in stack.modules()}
        written = written_weights.layers(module)
        for name, layer in module.named_modules():
            if name in written or (is_candidate(layer) and (layer not in inside or hf.is_kept_in_fp32(module, name))):
                yield layer
        heads = [module.get_output_embeddings(), *(getattr(stack, "pooler", None) for stack in stacks)]
        yield from (head for head in heads if isinstance(head, Module))
    elif type(module).__module__.startswith("sentence_transformers.") and type(module).__name__ == "Dense":
        yield module
    else:
        for name, child in module.named_children():
            yield from [child] if _HEAD.fullmatch(name) else _heads(child)


def routers(root: Module) -> Iterator[Module]:
    """A gate is a router only beside experts, since a gated MLP has one too."""
    for parent in root.modules():
        for name, child in parent.named_children():
            if name == "router" or (_GATE.fullmatch(name) and hasattr(parent, "experts")):
                yield child


def _adapter_parts(root: Module) -> Iterator[Module]:
    """All that is in PEFT's layers, but for the base of a linear one."""
    if (peft := sys.modules.get("peft")) is None:
        return
    for layer in root.modules():
        if isinstance(layer, (peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper)):
            base = layer.get_base_layer() if "Linear" in type(layer).__name__ else None
            yield from (part for part in layer.modules() if part is not base)
