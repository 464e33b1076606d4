"""Watching other processes, and the GPU."""

import contextlib
import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from typer.testing import CliRunner

from torchweld._tools.cli import app


def torchweld_command(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)


def run_python(*arguments, **environment):
    """Standard output of a fresh interpreter, with Triton's interpreter off."""
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    search_path = [
        environment.pop("PYTHONPATH", ""),
        str(Path(__file__).parent.parent),
        os.getenv("PYTHONPATH"),
    ]
    variables.update(environment, PYTHONPATH=os.pathsep.join(filter(None, search_path)))
    result = subprocess.run([sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@contextlib.contextmanager
def process_without_interpreter(**environment):
    """An executor whose one process has Triton's interpreter off, so that it can build kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            os.environ.pop("TRITON_INTERPRET", None)
            pool.submit(gc.set_threshold, *gc.get_threshold()).result()  # the first call starts it
        yield pool


def launched_kernels(function):
    """The names of the GPU kernels that `function` runs, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
