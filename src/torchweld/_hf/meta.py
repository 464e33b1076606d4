"""Guards a forward on the meta device."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class NoAddresses(TorchFunctionMode):
    """A Triton kernel, such as flash-linear-attention's, would run on the null address and break the CUDA context."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.data_ptr and args[0].is_meta:
            raise RuntimeError("a kernel asks for the address of a tensor that has no values")
        return function(*args, **(kwargs or {}))
