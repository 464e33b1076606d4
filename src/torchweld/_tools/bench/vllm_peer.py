"""vLLM in a child process, with dummy weights in a model's shape."""

import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torchweld._tools.bench.models import EXPERTS_ONLY
from torchweld._tools.bench.results import Record
from torchweld._tools.bench.routing import Choices

_LOG_LINES = 60
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # so that FlashInfer need not be installed
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "PYTHONUNBUFFERED": "1",  # so that the log is whole after a crash
}
# Given the cache's bytes, vLLM only checks that this share of the GPU is free.
_OPTIONS = {"load_format": "dummy", "skip_tokenizer_init": True, "gpu_memory_utilization": 0.1}


def _compressed_tensors(format: str, weights: Record, inputs: Record | None) -> Record:
    return {
        "quant_method": "compressed-tensors",
        "format": f"{format}-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
    }


def _with_inputs(kind: str, static: bool = False) -> Record:
    codes = {"num_bits": 8, "type": kind, "symmetric": True}
    inputs = codes | {"dynamic": not static, "strategy": "tensor" if static else "token"}
    return _compressed_tensors(kind, codes | {"strategy": "tensor" if static else "channel"}, inputs)


def _weight_only(format: str, kind: str, bits: int, strategy: str, **more: Any) -> Record:
    weights = {"num_bits": bits, "type": kind, "symmetric": True, "strategy": strategy, **more}
    return _compressed_tensors(format, weights, None)


QUANTIZATION_CONFIGS = {
    "fp8": _with_inputs("float"),
    "fp8-static": _with_inputs("float", static=True),
    "fp8-block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
    },
    "int8": _with_inputs("int"),
    "fp8-weights": _weight_only("float", "float", 8, "channel"),
    "int8-weights": _weight_only("pack", "int", 8, "channel"),
    "int4": _weight_only("pack", "int", 4, "group", group_size=128),
    "nvfp4": _weight_only("nvfp4-pack", "float", 4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"),
    "mxfp4": _weight_only("mxfp4-pack", "float", 4, "group", group_size=32, scale_dtype="torch.uint8"),
}


def quantization_config(quant: str, routers: list[str]) -> Record:
    """It leaves `routers` unquantized."""
    config = QUANTIZATION_CONFIGS[quant]
    if not routers:
        return config
    if quant == EXPERTS_ONLY:
        return {"quant_method": quant}
    return config | {"ignore" if "ignore" in config else "modules_to_not_convert": ["lm_head", *routers]}


@dataclass(frozen=True)
class Vllm:
    """A call waits until vLLM has started, and raises ChildProcessError if it has died."""

    _child: "Connection[Any, Any]"
    _log: Path

    def versions(self) -> dict[str, str]:
        return self._call("versions")

    def generate(
        self, prompts: list[list[int]], counts: list[int], sampling: dict[str, float]
    ) -> tuple[float, list[int]]:
        """The child takes the time, so the prompts' way there does not count."""
        return self._call("generate", prompts, counts, sampling)

    def choices(self, prompts: list[list[int]], first: int, end: int) -> Choices:
        """Of the decode steps from `first` to `end`. There are none if this vLLM's routers cannot be watched."""
        return self._call("choices", prompts, first, end)

    def reset_prefix_cache(self) -> None:
        self._call("reset_prefix_cache")

    def _call(self, name: str, *arguments: object) -> Any:
        try:
            self._child.send((name, arguments))
            return self._child.recv()
        except (EOFError, ConnectionError):
            tail = "\n".join(self._log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:])
            raise ChildProcessError(f"vLLM's process has died. Its log, {self._log}, ends:\n{tail}") from None


@contextlib.contextmanager
def start(python: str, config: Record, log: Path, **options: Any) -> Iterator[Vllm]:
    """Returns at once, while vLLM starts on the model of `config`. `options` are for its `LLM`."""
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, log.open("wb") as output:
        (model := Path(folder, "model")).mkdir()
        (model / "config.json").write_text(json.dumps(config), encoding="utf-8")
        ours.send({"model": str(model), **_OPTIONS, **options})
        # A script's folder is on its import path, and our kernels.py would hide the package of that name.
        script = shutil.copy(Path(__file__).with_name("vllm_child.py"), folder)
        with subprocess.Popen(
            [python, script, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | _ENVIRONMENT | {name: os.path.join(folder, name) for name in _CACHES},
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        ) as process:
            try:
                theirs.close()
                yield Vllm(ours, log)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
