import gc
import os

import pytest
import torch
from support import sweeps

HAS_FP8_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
if not HAS_FP8_GPU:
    # Read when Triton is first imported.
    os.environ["TRITON_INTERPRET"] = "1"
# An error inside a recogniser is fatal in child processes too.
os.environ["PYTHONWARNINGS"] = "error:torchweld failed to read"
# Scalar C++ builds faster, and no process has to probe the compiler for vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# Tracing makes millions of objects, which the collector would walk again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # before -m and -k choose
def pytest_collection_modifyitems(config, items):
    picks_cases = config.getoption("lf", False) or any("[" in argument for argument in config.args)
    if not picks_cases:
        sweeps.mark_unsampled(items)
    if config.getoption("markexpr") == "gpu" and not HAS_FP8_GPU:
        raise pytest.UsageError("the GPU tests need an NVIDIA GPU with FP8, and none was found")
    for item in items:
        if "gpu" in item.keywords and not HAS_FP8_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU with FP8"))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.cuda.empty_cache()  # test processes share the GPU


@pytest.fixture
def warm_up():
    """Lets `LLM()` record its common CUDA graphs, as it does for users."""


@pytest.fixture(autouse=True)
def _no_warm_up(request, monkeypatch):
    """It builds the kernels of dozens of shapes. Without it, a shape is recorded the second time that it occurs."""
    if HAS_FP8_GPU and "warm_up" not in request.fixturenames:
        monkeypatch.setattr("torchweld._engine.runner.Runner.warm_up", lambda runner: None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_FP8_GPU else "cpu"])
def kernel_device(request):
    """Where Triton kernels run: on the GPU, or else in the interpreter."""
    return request.param


@pytest.fixture
def fresh_plans():
    from support.interpreter import planning_anew

    with planning_anew():
        yield


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    from support.models import byte_tokenizer, save, tiny_decoder

    torch.manual_seed(0)
    return save(tmp_path_factory.mktemp("llama"), tiny_decoder(), byte_tokenizer())
