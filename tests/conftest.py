import os

import pytest
import torch

HAS_FP8_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
if not HAS_FP8_GPU:
    # Read when Triton is first imported.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(config, items):
    if config.getoption("markexpr") == "gpu" and not HAS_FP8_GPU:
        raise pytest.UsageError("the GPU tests need an NVIDIA GPU with FP8, and none was found")
    for item in items:
        if "gpu" in item.keywords and not HAS_FP8_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU with FP8"))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
