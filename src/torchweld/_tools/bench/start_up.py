"""The time from the start of a process to its first token, on empty compile caches and then on warm ones."""

import os
import subprocess
import sys
import tempfile
import time

import typer

_PROGRAM = """
import sys, time, torchweld
llm = torchweld.LLM(sys.argv[1])
llm.generate([list(range(1, 129))], torchweld.SamplingParams(max_tokens=1), use_tqdm=False)
print(f"{sys.argv[2]} caches: {time.time() - float(sys.argv[3]):.1f} s")
"""
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {name: os.path.join(folder, name) for name in _CACHES}
        for state in ("empty", "warm"):
            subprocess.run(
                [sys.executable, "-c", _PROGRAM, model, state, str(time.time())], env=environment, check=True
            )


if __name__ == "__main__":
    typer.run(main)
