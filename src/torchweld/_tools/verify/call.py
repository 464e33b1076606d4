"""`verify`, for one call of any model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._compat import tree_map_only
from torchweld._compiler.backend import entry, isolation
from torchweld._ops.registry import Oracles
from torchweld._tools.verify import copies, language
from torchweld._tools.verify.checker import Checker
from torchweld._tools.verify.results import Verification

_HALVES = (torch.float16, torch.bfloat16)

_log = logging.getLogger("torchweld")


@torch.no_grad()
def verify(model_or_fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Runs `model_or_fn(*args, **kwargs)`, and holds each fused op against the code that it replaces.

    If the call turns token ids into logits, those are compared with an unfused run's too. Each run gets
    its own copy of the arguments.
    """
    model = isolation.uncompiled("verify", model_or_fn)

    def arguments() -> tuple[Sequence[Any], Mapping[str, Any]]:
        return copies.of((args, kwargs))

    output = isolation.run_once(model, *arguments(), checker := Checker())
    tokens: Any = kwargs.get("input_ids", args[0] if args else None)
    if (fused := _logits(output, tokens)) is None:
        return Verification(checker.checks, None)
    if fused.is_cuda:  # as it is shipped; on a CPU the C++ build would take minutes
        fused = _logits(isolation.run_once(model, *arguments(), entry.backend), tokens)
    positional, keywords = arguments()
    assert fused is not None
    with Oracles():
        unfused = _logits(model(*positional, **keywords), tokens)
        noisy = _logits(_in_another_precision(model, *arguments(), fused.device), tokens)
    assert unfused is not None

    mask = kwargs.get("attention_mask")
    is_token = mask[:, -tokens.shape[1] :] != 0 if isinstance(mask, Tensor) and mask.dim() == 2 else tokens >= 0
    following = tokens.long().masked_fill(~is_token | (tokens >= unfused.shape[-1]), language.NO_TARGET)[:, 1:]
    targets, counts = (
        each[:, -unfused.shape[1] :] for each in (F.pad(following, (0, 1), value=language.NO_TARGET), is_token)
    )
    runs = unfused[counts], fused[counts], None if noisy is None else noisy[counts]
    return Verification(checker.checks, language.compare(*runs, targets[counts]))


def _logits(output: Any, tokens: Any) -> Tensor | None:
    """[batch, the last tokens, vocabulary], if that is what the call gives for `tokens`."""
    if not (isinstance(tokens, Tensor) and tokens.dim() == 2 and tokens.dtype in (torch.int32, torch.int64)):
        return None
    logits = getattr(output, "logits", output[0] if type(output) is tuple and output else output)
    if not (isinstance(logits, Tensor) and logits.dim() == 3 and logits.is_floating_point() and logits.numel()):
        return None
    return logits if len(logits) == len(tokens) and logits.shape[1] <= tokens.shape[1] else None


def _in_another_precision(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> Any:
    """16-bit weights are widened for the call. A model that has none runs under autocast."""
    if getattr(model, "__name__", None) == "forward":
        model = getattr(model, "__self__", model)
    is_module = isinstance(model, torch.nn.Module)
    state = dict([*model.named_parameters(), *model.named_buffers()]) if is_module else {}
    try:
        if wide := {name: each.float() for name, each in state.items() if each.dtype in _HALVES}:
            args, kwargs = tree_map_only(Tensor, lambda x: x.float() if x.dtype in _HALVES else x, (args, kwargs))
            return torch.func.functional_call(model, wide, tuple(args), dict(kwargs))
        with torch.autocast(device.type, torch.bfloat16):
            return model(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError) as error:
        _log.info("the model does not run in another precision: %s", error)
        return None
