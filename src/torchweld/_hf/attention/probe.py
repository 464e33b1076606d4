"""Finds out whether torchweld's op can do a model's attention, by watching one token go through.

The cache and the mask builder hand out objects that are of no use as tensors, so a model that does
anything but pass them to its attention function fails here, and not later.
"""

import contextlib
import inspect
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from torchweld._compat import generation, hf
from torchweld._compat.compiler import unset_fake_temporarily
from torchweld._compiler.report import Remark
from torchweld._hf import pickles
from torchweld._hf.attention import interface, latent
from torchweld._hf.meta import NoAddresses
from torchweld._ops.attention import PAGED_HEAD_SIZES, ROTARY_SIZES

ATTRIBUTE = "_torchweld_attention"  # of a model, and so of those that users have pickled
_PROBING = "torchweld_probe"
_UNUSED_TENSORS = ("position_ids", "cache_position")
_FAR = 1 << 20  # a position past any window

_log = logging.getLogger("torchweld")


@dataclass(frozen=True)
class AttentionSupport(pickles.Versioned):
    """It stays on the model. Unpickling it so registers the attention function that the model names."""

    own: str | None  # the attention that transformers chose
    windows: tuple[int | None, ...] = ()  # of each layer, if our op can do its attention
    remarks: tuple[Remark, ...] = ()  # why the model keeps its own attention

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        generation.batch_with(_for_generate_batch)


class _Lacking(Exception):
    """The op cannot do what the model needs. The message is for the user."""


@dataclass(frozen=True)
class _Mask:
    window: int | None


@dataclass(frozen=True)
class _Layer:
    window: int | None
    has_sinks: bool


@dataclass(frozen=True)
class _Handed:
    role: str
    tensor_shape: torch.Size
    layer: int
    seen: dict[int, _Layer]

    def to(self, device: torch.device) -> "_Handed":
        return self


class _Cache(DynamicCache):
    seen: dict[int, _Layer]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        super().update(keys, values, layer_idx, *args, **kwargs)
        return _Handed("key", keys.shape, layer_idx, self.seen), _Handed("value", values.shape, layer_idx, self.seen)


@unset_fake_temporarily()  # `explain` has no values, but this needs none of the model's
def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> object:
    """Tries the rule on both sides of every edge that a causal mask or a window has."""
    window = local_size or _FAR
    edges = torch.tensor([0, window, 2 * window, _FAR], device="cpu")
    slots = (edges[:, None] + torch.arange(-1, 3, device="cpu")).flatten().clamp(min=0)
    behind, zero = slots[:, None] - slots, slots[0]
    expected = (behind >= 0) & (behind < local_size) if local_size else behind >= 0
    if use_vmap or not torch.equal(mask_function(zero, zero, slots[:, None], slots[None]).expand_as(behind), expected):
        return object()  # a model may build a mask that none of its layers takes
    return _Mask(local_size)


def _attend(
    module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, s_aux: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    key, is_latent = (key.cached, True) if isinstance(key, interface.Unexpanded) else (key, False)
    handed = [(each.role, each.layer) if isinstance(each, _Handed) else None for each in (key, value)]
    if None in handed or handed != [("key", key.layer), ("value", key.layer)]:
        raise _Lacking("its layers do not each attend to one layer's cached keys and values")
    if not (isinstance(attention_mask, _Mask) and interface.wants_causal(module, kwargs.get("is_causal"))):
        raise _Lacking("its mask is neither causal nor a sliding window")
    if extras := [name for name, each in kwargs.items() if isinstance(each, Tensor) and name not in _UNUSED_TENSORS]:
        raise _Lacking(f"its attention takes {extras[0]}")
    if not is_latent and (key.tensor_shape != value.tensor_shape or query.shape[3] not in PAGED_HEAD_SIZES):
        raise _Lacking("its head sizes are not all one multiple of 8 up to 512")
    if s_aux is not None and s_aux.shape != query.shape[1:2]:
        raise _Lacking("its attention sinks are not one for each head")
    if key.seen.setdefault(key.layer, layer := _Layer(attention_mask.window, s_aux is not None)) != layer:
        raise _Lacking("layers that share a cache differ in their windows or sinks")
    output = query.transpose(1, 2).contiguous()
    return _of_latents(module, output, key.tensor_shape, value.tensor_shape) if is_latent else output, None


def _of_latents(module: Any, query: Tensor, latents: torch.Size, rotary: torch.Size) -> Tensor:
    """An output of the right shape, for a query of [batch, tokens, heads, size]."""
    heads, size = query.shape[2:]
    if (latents[1], rotary[1]) != (1, 1) or latents[3] not in PAGED_HEAD_SIZES or rotary[3] not in ROTARY_SIZES:
        raise _Lacking("its latent and rotary part are not multiples of 8, up to 512 and 128")
    if reason := latent.obstacle(module, heads, size, latents[3], rotary[3]):
        raise _Lacking(reason)
    return query.new_zeros(*query.shape[:3], latent.value_size(module, query.transpose(1, 2), rotary[3]))


AttentionInterface.register(_PROBING, _attend)
AttentionMaskInterface.register(_PROBING, _mask)


@contextlib.contextmanager
def _using(model: PreTrainedModel, name: str) -> Iterator[None]:
    before = hf.attention_name(model.config.get_text_config())
    hf.set_attention(model, name)
    try:
        yield
    finally:
        hf.set_attention(model, before)


def _layers(model: PreTrainedModel, recurrent: Collection[int] = ()) -> list[_Layer]:
    if not hf.has_dot_product_attention(model):
        raise _Lacking("its attention is more than scaled dot products")
    cache, token = _Cache(config=model.config), torch.zeros(1, 1, dtype=torch.long, device=model.device)
    cache.seen = {}
    try:
        with torch.no_grad(), _using(model, _PROBING):
            model(
                input_ids=token,
                attention_mask=torch.ones_like(token),
                use_cache=True,
                **{hf.cache_keyword(model): cache},
            )
    except (AttributeError, TypeError) as error:
        raise _Lacking(f"it does more with its cached keys, values or mask than pass them on ({error})") from None
    if list(cache.seen) != [index for index in range(len(hf.own_layers(cache))) if index not in recurrent]:
        raise _Lacking("not all of its layers go through transformers' attention interface")
    return list(cache.seen.values())


def adopt(model: PreTrainedModel, weightless: PreTrainedModel) -> None:
    """Gives `model` our attention if it can take it. `weightless` is its twin on the meta device."""
    own = hf.attention_name(model.config.get_text_config())
    vars(model)[ATTRIBUTE] = AttentionSupport(own)
    try:
        try:
            with NoAddresses():
                layers = _layers(weightless.eval())
        except RuntimeError:  # it reads values, as experts and some RoPE do
            layers = _layers(model)
    except Exception as error:  # the model's own attention is always right
        keep_own(model, _reason(error))
    else:
        windows = tuple(layer.window for layer in layers)
        # With sinks ours returns weights too, to a call that asks for them.
        can_replace_eager = all(layer.has_sinks for layer in layers) and not model.config.output_attentions
        if own == "eager" and not can_replace_eager:
            keep_own(model, "that is eager, and returns weights where ours would not; LLM uses ours", windows)
        else:
            vars(model)[ATTRIBUTE] = AttentionSupport(own, windows)
            hf.set_attention(model, interface.WITH_MASKS)
            generation.batch_with(_for_generate_batch)


def absorb_latents(model: PreTrainedModel) -> None:
    """Gives our attention to a model with latents, if it can take it. That pays only on a paged cache."""
    for module in (modules := latent.modules(model)):
        vars(module)[latent.EXPAND] = interface.unexpanded
    try:
        if modules:
            windows = tuple(layer.window for layer in _layers(model))
            vars(model)[ATTRIBUTE] = AttentionSupport(support_of(model).own, windows)
    except Exception as error:
        keep_own(model, _reason(error))


def lack_beside(model: PreTrainedModel, recurrent: Collection[int]) -> str | None:
    """Why our op cannot do the attention of a hybrid's other layers."""
    try:
        return "it has sliding windows" if any(layer.window for layer in _layers(model, recurrent)) else None
    except Exception as error:
        return _reason(error)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, _Lacking) else f"a trial forward failed ({error!r:.200})"


def _for_generate_batch(model: PreTrainedModel) -> str | None:
    if hf.attention_name(model.config) not in interface.NAMES:
        return None
    return "eager" if _caps_scores(model) or not hf.has_sdpa(model) else "sdpa"


def _caps_scores(model: PreTrainedModel) -> bool:
    return any(getattr(module, "attn_logit_softcapping", None) for module in model.modules())


def keep_own(model: PreTrainedModel, reason: str, windows: tuple[int | None, ...] = ()) -> None:
    own, message = support_of(model).own, f"{type(model).__name__} keeps its own attention: {reason}"
    vars(model)[ATTRIBUTE] = AttentionSupport(own, windows, (Remark("attention", *_first_attention(model), message),))
    hf.set_attention(model, own)
    for module in latent.modules(model):
        vars(module).pop(latent.EXPAND, None)
        vars(module).pop(latent.DEQUANTIZED, None)
    if _caps_scores(model):
        model.set_attn_implementation("eager")  # transformers' SDPA function drops the cap
    _log.info(message)


def _first_attention(model: PreTrainedModel) -> tuple[str, str]:
    """Its path and its source line, or else the model's."""
    modules = (each for each in model.named_modules() if type(each[1]).__name__.endswith("Attention"))
    name, module = next(modules, ("", model))
    return name, source_of(module)


def source_of(module: torch.nn.Module) -> str:
    code = inspect.unwrap(type(module).forward).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def support_of(model: PreTrainedModel) -> AttentionSupport:
    return vars(model)[ATTRIBUTE]
