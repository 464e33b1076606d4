"""Dynamo, AOTAutograd, Inductor and fake tensors."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import lookup_backend, maybe_mark_dynamic
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.source import AttrSource
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass, ir, list_mode_options
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

__all__ = [
    "AttrSource",
    "CustomGraphPass",
    "FakeTensorMode",
    "TorchDynamoException",
    "aot_autograd",
    "cache_dir",
    "compile_fx",
    "detect_fake_mode",
    "dynamo_config",
    "enable_python_dispatcher",
    "inductor_config",
    "innermost_fn",
    "list_mode_options",
    "lookup_backend",
    "make_boxed_func",
    "maybe_mark_dynamic",
    "register_bytecode_hook",
    "select_decomp_table",
    "unset_fake_temporarily",
]

MERGES_CASTS = torch.__version__ < "2.13"  # fp32 -> bf16 -> fp32 into nothing, even with `emulate_precision_casts`
InferenceAwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())  # not in torch 2.11

forget_graphs_of = torch._C._dynamo.eval_frame.reset_code


def original_module(module: torch.nn.Module) -> Any:
    """What `torch.compile` wrapped, or else `module`."""
    return getattr(module, "_orig_mod", module)


def skip_lowering(node: torch.fx.Node) -> None:
    """Has Inductor call the node's op as eager code does."""
    node.meta["should_fallback"] = True


def store_once(node: torch.fx.Node) -> None:
    """Has Inductor keep the node's value in one buffer. It would compute a cheap one anew for each op that reads it."""
    node.meta["inductor_realize_to_strides"] = True


@contextlib.contextmanager
def brief_opaque_ops() -> Iterator[None]:
    """Inside the block, Inductor's messages show a call of an opaque op without its inputs.

    It would print all the opaque ops behind it, once for each path, so each fused layer multiplies the time. Torch 2.11
    builds such a message for every op that it meets for the first time, though no log asks for it.
    """

    def brief(node: Any) -> str:
        return f"{type(node).__name__}(name={node.name}, kernel={node.python_kernel_name}, layout={node.layout})"

    with mock.patch.multiple(ir.ExternKernel, __str__=brief, __repr__=brief):
        yield


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class Argument(NamedTuple):
    """A tensor in generated code. A size or a stride is None if it is symbolic."""

    code: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    node: Any

    def memo(self) -> str | None:
        """The name of a dict that is new in each run of the graph. None if the tensor may change during a run."""
        graph, name = V.graph, self.node.get_name()
        buffer = graph.try_get_buffer(name)
        is_own = isinstance(buffer, ir.ComputedBuffer) and type(buffer.layout) is ir.FixedLayout
        if not is_own or name in graph.mutated_buffers:
            return None
        if any(name in each.get_inputs_that_alias_output() for each in graph.buffers):
            return None
        memos = vars(graph.wrapper_code).setdefault("torchweld_memos", {})  # each function has its own wrapper
        if self.code not in memos:
            memos[self.code] = f"{name}_memo{len(memos)}"
            graph.wrapper_code.writeline(f"{memos[self.code]} = {{}}")
        return memos[self.code]


def _argument(code: str, tensor: Any) -> Argument:
    shape, strides = (
        tuple(int(each) if isinstance(each, int) or each.is_Integer else None for each in sizes)
        for sizes in (tensor.get_size(), tensor.get_stride())
    )
    return Argument(code, tensor.get_dtype(), tensor.get_device(), shape, strides, tensor)


@contextlib.contextmanager
def writing_calls(
    ops: Iterable[Any], call: Callable[[str, str, list[Argument], torch.device | None], tuple[list[str], str]]
) -> Iterator[None]:
    """Inside the block, Inductor's Python code for `ops` is `call(op's name, spec, tensors, current device)`.

    That gives lines for the top of the module, and the expression. The results' layouts are not asserted.
    """

    def write(node: Any, writeline: Callable[[str], None]) -> None:
        codes = [code for code in node.codegen_args() if code != "None"]
        tensors = [_argument(*each) for each in zip(codes, node.inputs, strict=True)]
        name = node.op_overload.overloadpacket.__name__
        preamble, expression = call(name, node.kwargs["spec"], tensors, V.graph.current_device)
        for output in node.outputs:
            output.skip_size_stride_alignment_checks = True
        for line in preamble:
            V.graph.wrapper_code.add_import_once(line)
        writeline(f"{node.get_name()} = {expression}")

    names = [f"torch.ops.{op}" for op in ops]
    CUSTOM_EXTERN_KERNEL_CODEGEN.update(dict.fromkeys(names, CustomCodegen(python=write)))
    try:
        yield
    finally:
        for name in names:
            CUSTOM_EXTERN_KERNEL_CODEGEN.pop(name, None)
