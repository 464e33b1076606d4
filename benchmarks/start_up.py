"""The time from the start of a process to its first token, on empty compile caches and then on warm ones.

python benchmarks/start_up.py MODEL    # load_memory.py --write-8b makes one of Llama-3.1-8B's shape
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

PROGRAM = """
import sys, torchweld
llm = torchweld.LLM(sys.argv[1])
llm.generate([list(range(1, 129))], torchweld.SamplingParams(max_tokens=1), use_tqdm=False)
print("token", flush=True)
"""
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def seconds_to_first_token(model: str, cache_folder: str) -> float:
    environment = os.environ | {name: os.path.join(cache_folder, name) for name in CACHES}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", PROGRAM, model], env=environment, stdout=subprocess.PIPE) as process:
        if b"token\n" not in process.stdout:
            sys.exit("the process ended without a token")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as cache_folder:
        for caches in ("empty", "warm"):
            print(f"{caches} caches: {seconds_to_first_token(model, cache_folder):.1f} s", flush=True)


if __name__ == "__main__":
    main()
