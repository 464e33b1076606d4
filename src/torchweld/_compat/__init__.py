"""Every private name of PyTorch, Triton and transformers that torchweld uses, and every version check.

This module has those that need only `import torch`. The others are apart, since their libraries are slow to import.
"""

import functools
import importlib.metadata
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import _check_value as check_value
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "check_value",
    "is_traceable_wrapper_subclass",
    "tree_leaves",
    "tree_map_only",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_aten = torch.ops.aten
_LOAD_STATE_DICT = torch.nn.Module.load_state_dict.__code__

INT_MM, SCALED_MM, SCALED_MM_V2 = _aten._int_mm.default, _aten._scaled_mm.default, _aten._scaled_mm_v2.default
TO_COPY, UNSAFE_VIEW = _aten._to_copy.default, _aten._unsafe_view.default
CUDNN_ATTENTION = _aten._scaled_dot_product_cudnn_attention.default
ATTENTIONS = (
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    CUDNN_ATTENTION,
)
# From CUDA 12.9 on, cuBLAS takes scales for rows and blocks on sm_90.
CUBLAS_SCALES_ROWS = tuple(map(int, (torch.version.cuda or "0").split(".")[:2])) >= (12, 9)

WITHOUT_COPIES = {"_only_clone_these_bases": ()}  # keywords that make the functional form of an op write in place

collectives = torch.ops._c10d_functional
scaled_mm, int_mm, sleep_on_gpu = torch._scaled_mm, torch._int_mm, torch.cuda._sleep
foreach_sub_ = torch._foreach_sub_
# A build for CPUs has neither.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


@functools.cache
def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """A function of sizes, strides and a dtype that skips the dispatcher. A GPU must be the current one.

    It takes exact tuples, which a `torch.Size` is not.
    """
    if device.type in ("cuda", "cpu"):
        return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A view that does not keep the memory of `tensor` from being reused."""
    memory = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


@functools.cache
def has_known_gluon() -> bool:
    """Gluon's interface changes between releases of Triton, nightly ones included. The interpreter cannot run it."""
    versions = [each.version for each in importlib.metadata.distributions(name="triton")]
    is_known = bool(versions) and re.fullmatch(r"3\.6\.\d+", versions[0]) is not None
    return is_known and not importlib.import_module("triton").knobs.runtime.interpret


def gpu_events(profile: Any) -> list[tuple[float, float, str]]:
    """The end and start in microseconds, and the name. `profile.events()` would take minutes for a long run."""
    trace, on_gpu = profile.profiler.kineto_results, torch.autograd.DeviceType.CUDA
    zero, events = trace.trace_start_ns(), (each for each in trace.events() if each.device_type() == on_gpu)
    return [((each.end_ns() - zero) / 1e3, (each.start_ns() - zero) / 1e3, each.name()) for each in events]


def schema_of(op: OpOverload) -> Any:
    return op._schema


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_function_transform() -> bool:
    """Such as `vmap` or `jvp`."""
    return in_forward_mode() or torch._C._are_functorch_transforms_active()


def is_watched() -> bool:
    """Whether a tracer, a mode or a function transform wants to see each op."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def note_write(tensor: torch.Tensor) -> None:
    """Tells autograd that a kernel has written to it."""
    torch._C._increment_version((tensor,))


def constant_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def was_written(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


def frames_of_graph_break(traced: Any) -> list[Any]:
    """The user's stack, if Dynamo ended this graph before its function did."""
    reason = getattr(traced, "compile_subgraph_reason", None)
    return list(reason.user_stack) if reason and reason.graph_break else []


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that it is a view of."""
    return tensor._base


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def replace_parameters(module: torch.nn.Module, **parameters: torch.nn.Parameter) -> None:
    """For a shallow copy of a module, which shares its table of parameters with the original."""
    module._parameters = dict(parameters)


def own_buffer(module: torch.nn.Module, name: str) -> torch.Tensor:
    """The buffer itself, even if a property of that name hides it."""
    return module._buffers[name]  # type: ignore[return-value]


class StateDictLoad(NamedTuple):
    """The arguments of a call of `Module.load_state_dict`."""

    root: torch.nn.Module
    state: Mapping[str, Any]
    strict: bool
    assign: bool


def running_state_dict_load() -> StateDictLoad | None:
    """The call of `load_state_dict` that this thread is in. PyTorch tells its hooks neither the root nor `strict`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _LOAD_STATE_DICT:
        frame = frame.f_back
    return frame and StateDictLoad(*(frame.f_locals[name] for name in ("self", "state_dict", "strict", "assign")))


def has_own_loading(module: torch.nn.Module, base: type[torch.nn.Module]) -> bool:
    """Whether hooks or code other than `base`'s may rename the keys of a state dict on their way into `module`."""
    usual = (torch.nn.Module._load_from_state_dict, base._load_from_state_dict)
    return bool(module._load_state_dict_pre_hooks) or type(module)._load_from_state_dict not in usual
