"""Runs and times vLLM for `vllm_peer`, in an interpreter that need not have torchweld."""

import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class Redraw:
    """Mixed into vLLM's worker. Its dummy weights are nearly zero, which saves power and picks the same experts."""

    def redraw_weights(self: Any) -> None:
        import torch

        with torch.inference_mode():
            for name, weight in self.get_model().named_parameters():
                if weight.dtype == torch.float8_e4m3fn:
                    values = torch.randn(weight.shape, device=weight.device, dtype=torch.bfloat16)
                    weight.copy_(values.mul_(100).clamp_(-448, 448))
                elif weight.dtype == torch.int8:
                    weight.random_(-127, 128)
                elif weight.dtype == torch.int32 and name.endswith(("weight", "weight_packed")):
                    weight.random_(-(1 << 31), 1 << 31)
                elif not weight.is_floating_point() or weight.element_size() == 1:
                    continue
                elif "weight_scale" in name:
                    weight.fill_(2e-4)
                elif name.endswith("input_scale"):
                    weight.fill_(0.02)
                elif name.endswith("norm.weight"):
                    weight.fill_(1)
                elif name.endswith("weight") and weight.dim() >= 2:
                    weight.normal_(0, 1 if "embed_tokens" in name else 0.02)


def _serve(parent: Connection) -> None:
    import vllm  # type: ignore[import-not-found]

    llm = vllm.LLM(**parent.recv(), worker_extension_cls=f"{Path(__file__).stem}.{Redraw.__name__}")
    llm.collective_rpc(Redraw.redraw_weights.__name__)

    def generate(prompts: list[list[int]], counts: list[int], sampling: dict[str, float]) -> tuple[float, list[int]]:
        started = time.perf_counter()
        params = [vllm.SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False, **sampling) for n in counts]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return time.perf_counter() - started, [len(output.outputs[0].token_ids) for output in outputs]

    def versions() -> dict[str, str]:
        import torch  # after vLLM, which sets variables that torch reads on import

        return {"vllm": str(vllm.__version__), "torch": str(torch.__version__)}

    calls: dict[str, Any] = {"generate": generate, "versions": versions, "reset_prefix_cache": llm.reset_prefix_cache}
    while True:
        name, arguments = parent.recv()
        parent.send(calls[name](*arguments))


def _end_with_parent() -> None:
    """The parent holds our standard input open, and gave us a process group, which has vLLM's processes too."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    parent = Connection(int(sys.argv[1]))
    # The parent learns of our death when the connection closes, so no process of vLLM's may hold it.
    os.set_inheritable(parent.fileno(), False)
    os.register_at_fork(after_in_child=parent.close)
    try:
        _serve(parent)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # an ordinary exit would wait for vLLM's processes


if __name__ == "__main__":
    main()
