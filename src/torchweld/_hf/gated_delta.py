"""Runs transformers' Gated DeltaNet modules on torchweld's op, once a trial has shown that it gives their results."""

import contextlib
import copy
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from torchweld._compat import live
from torchweld._compat.compiler import unset_fake_temporarily
from torchweld._hf.decoder import Decoder
from torchweld._hf.slots import LOG, OneLayer, empty_log
from torchweld._ir.recurrent import GatedDeltaOp, Span, SpanCounts
from torchweld._ops.recurrent import HEAD_SIZES, gated_delta
from torchweld._reference import recurrent as reference

# transformers stores the input projections in one of two ways.
_SEPARATE, _INTERLEAVED = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba")
_WEIGHTS = {"A_log", "dt_bias", "conv1d.weight", "norm.weight"}
_MOST_TAPS = 16
# Small tokens show the epsilons, and large ones any clamp. The last is a decode step.
_TRIAL_SIZES = (1e-3, 1.0, 30.0, 0.03, 1.0, 3.0, 1.0)


def _project(module: Any, x: Tensor) -> list[Tensor]:
    """qkv, the gate, b and a, with a row for each token."""
    if hasattr(module, _SEPARATE[0]):
        parts = [getattr(module, name)(x) for name in _SEPARATE]
    else:
        q, k, v, *others = module.fix_query_key_value_ordering(*[getattr(module, name)(x) for name in _INTERLEAVED])
        parts = [torch.cat([each.flatten(2) for each in (q, k, v)], -1), *others]
    return [each.flatten(2).flatten(0, 1) for each in parts]


def _operands(module: Any, x: Tensor, slots: Any) -> tuple[Any, ...]:
    weights = module.conv1d.weight, module.conv1d.bias, module.A_log, module.dt_bias, module.norm.weight
    held = slots.conv_states[0], slots.recurrent_states[0], slots.recurrent_states[LOG]
    return *held, *_project(module, x), *weights, slots.spans, slots.counts


def _forward(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    (cache,) = [each for each in (*args, *kwargs.values()) if isinstance(each, Cache | OneLayer)]
    operands = _operands(module, hidden_states, cache.layers[module.layer_idx])
    return module.out_proj(gated_delta(operands, module.norm.variance_epsilon).unflatten(0, hidden_states.shape[:2]))


@functools.cache
def _with_our_forward(kind: type) -> type:
    """A class, since Dynamo would compile a graph for each module that had a `forward` of its own."""
    return type(kind.__name__, (kind,), {"forward": _forward})


@contextlib.contextmanager
def on_the_op(modules: Sequence[Module]) -> Iterator[None]:
    """Inside the block, these take a packed batch, and a cache whose layers have its spans."""
    kinds: list[type] = [type(module) for module in modules]
    for module, kind in zip(modules, kinds, strict=True):
        module.__class__ = _with_our_forward(kind)
    try:
        yield
    finally:
        for module, kind in zip(modules, kinds, strict=True):
            module.__class__ = kind


def modules(parts: Decoder) -> list[Module]:
    """One for each recurrent layer, or none unless the op does the work of them all."""
    found = [[each for each in parts.layers[index].modules() if _has_the_parts(each)] for index in parts.states]
    pairs = zip(found, parts.states.values(), strict=True)
    return [own for (own,) in found] if all(len(own) == 1 and _is_the_op(own[0], held) for own, held in pairs) else []


def attributes(found: Sequence[Module]) -> list[dict[str, Any]]:
    """What the trial of these modules depends on. It holds for as long as each entry is the same object."""
    return [dict(vars(part)) for module in found for part in (module, *map(module.get_submodule, ("conv1d", "norm")))]


def _projections(module: Module) -> tuple[str, ...]:
    return _SEPARATE if hasattr(module, _SEPARATE[0]) else _INTERLEAVED


def _has_the_parts(module: Any) -> bool:
    """And no others, which a trial could miss while their values are neutral."""
    linears = {*_projections(module), "out_proj"}
    if set(vars(module)[live.CHILDREN]) != linears | {"conv1d", "norm"} or "forward" in vars(module):
        return False
    tensors = (name for name, _ in (*module.named_parameters(), *module.named_buffers()))
    is_watched = any(vars(part)[name] for part in (module.conv1d, module.norm) for name in live.HOOKS)
    return {name for name in tensors if name.split(".")[0] not in linears} - {
        "conv1d.bias"
    } == _WEIGHTS and not is_watched


@unset_fake_temporarily()  # `explain` has no values, but this needs none of the model's
def _is_the_op(module: Any, held: LinearAttentionLayer) -> bool:
    """`held` is the state that one token has left."""
    if len(held.conv_states) != 1 or (state := held.recurrent_states[0]) is None or held.conv_states[0] is None:
        return False
    weight = module.conv1d.weight
    if (state.dtype, state.dim(), weight.dtype) != (torch.float32, 4, held.conv_states[0].dtype):
        return False
    if not all(size in HEAD_SIZES for size in state.shape[2:]) or weight.shape[-1] > _MOST_TAPS:
        return False
    # Where flash-linear-attention is installed, transformers runs it, which needs a GPU and multiplies in TF32.
    for device, tolerance in ((torch.device("cpu"), 1e-4), (weight.device, 1e-2)):
        with contextlib.suppress(Exception), torch.no_grad(), torch.autocast(device.type, enabled=False):
            own, ours = _trial(module, state.shape[1:], device)
            return bool(((own - ours).norm(dim=-1) <= tolerance * own.norm(dim=-1)).all())
    return False


def _trial(module: Any, state_shape: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows of the module's own code and of the op, for random fp32 weights and random projections."""
    seeded, tokens = torch.Generator().manual_seed(0), len(_TRIAL_SIZES)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=seeded, device="cpu", dtype=torch.float32).to(device)

    stand_in = copy.copy(module)
    vars(stand_in).update(conv1d=copy.copy(module.conv1d), norm=copy.copy(module.norm), layer_idx=0)
    for part in (stand_in, stand_in.conv1d, stand_in.norm):
        vars(part).update({name: drawn(*each.shape) for name, each in part.named_parameters(recurse=False)})
    for name in _projections(module):
        vars(stand_in)[name] = functools.partial(torch.matmul, other=drawn(tokens, getattr(module, name).out_features))
    vars(stand_in)["out_proj"] = torch.clone
    x, cache = (
        torch.tensor(_TRIAL_SIZES, dtype=torch.float32, device=device).diag()[None],
        Cache([LinearAttentionLayer()]),
    )
    own = torch.cat([type(module).forward(stand_in, each, cache)[0] for each in x.split(tokens - 1, 1)])

    channels, _, taps = module.conv1d.weight.shape
    states = {0: (state := drawn(1, *state_shape)), LOG: empty_log(state)}
    slots = types.SimpleNamespace(conv_states=[drawn(1, taps, channels)], recurrent_states=states)
    slots.spans, slots.counts = torch.tensor([Span(0, tokens, 0, 0, 0)]), torch.tensor(SpanCounts(0, 1, 1))
    fields: Any = (*_operands(stand_in, x, slots), module.norm.variance_epsilon)
    return own, reference.run(GatedDeltaOp(*fields))
