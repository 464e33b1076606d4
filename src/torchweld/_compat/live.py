"""The private parts of modules, tensors and models that a live model's twin reads."""

from typing import Any

from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.nn import Module
from torch.nn.modules import module as _module

CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
# Those of transformers and PEFT that only collect outputs, ask for gradients, or act in training.
IDLE_HOOKS = frozenset(
    {"output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads", "neftune_post_forward_hook"}
)
MODULE_STATE = frozenset(vars(Module()))
COMPILE_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)

MIXED_PRECISION_FORWARD = "_original_forward"  # accelerate keeps it when it wraps a model's forward in autocast
# What transformers, accelerate and PyTorch keep on a model between calls. None of it changes a plain forward.
BOOKKEEPING = frozenset(
    {
        MIXED_PRECISION_FORWARD,
        "_cache",
        "_cached_continuous_batching_manager",
        "_compiled_call",
        "_compiled_call_impl",
        "_gradient_checkpointing_func",
        "_is_hf_initialized",
        "_last_compile_config",
        "_output_capturing_hooks_installed",
        "_require_grads_hook",
        "_require_grads_hooks",
    }
)
CONFIG_BOOKKEEPING = frozenset(
    {"_attn_implementation_internal", "_attn_was_changed", "_name_or_path", "_output_attentions"}
)


def version(tensor: Tensor) -> int:
    """Most writes in place raise it, but not those through `.data`, or those of a fused optimizer."""
    return 0 if tensor.is_inference() else tensor._version


def has_global_hooks() -> bool:
    return bool(_module._global_forward_hooks or _module._global_forward_pre_hooks)


def commit_of(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)
