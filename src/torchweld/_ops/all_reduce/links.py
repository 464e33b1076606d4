"""What the link between two NVIDIA GPUs can do. PyTorch tells only of peer access, so this asks the driver."""

import ctypes

import torch

_NATIVE_ATOMIC_SUPPORTED = 3  # a CUdevice_P2PAttribute


def _ask(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(ctypes.byref(answer), *arguments):
        raise RuntimeError(f"{function} gave the CUDA error {status}")
    return answer.value


def has_native_atomics(device: torch.device, peer: torch.device) -> bool:
    """On the memory of `peer`. NVLink has them, and PCIe as a rule does not."""
    if not torch.cuda.can_device_access_peer(device, peer):
        return False
    handles = (_ask("cuDeviceGet", each.index) for each in (device, peer))
    return bool(_ask("cuDeviceGetP2PAttribute", _NATIVE_ATOMIC_SUPPORTED, *handles))
