"""Runs and times vLLM for `vllm_peer`, in an interpreter that need not have torchweld."""

import functools
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_GREEDY = {"temperature": 0.0}
_MXFP4_SCALE = 120  # 2 ** -7, which gives random codes a deviation of about 0.02
_ROUTE = "_apply_quant_method"  # of vLLM 0.26's experts layers: it takes the router's logits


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
            _redraw_mxfp4_experts(self.get_model())

    def watch_routers(self: Any) -> None:
        self.noted_choices = list[Any]()
        for layer in _routed_layers(self.get_model()):
            route = getattr(layer, _ROUTE)
            setattr(layer, _ROUTE, functools.partial(_note, self.noted_choices, layer.moe_config, route))

    def take_choices(self: Any, tokens: int, last: int) -> list[list[list[int]]]:
        """For each layer that has just run a step of `tokens`, the choices of its `last` rows."""
        taken = [each[-last:].tolist() for each in self.noted_choices if len(each) == tokens]
        self.noted_choices.clear()
        return taken

    def leave_routers(self: Any) -> None:
        for layer in _routed_layers(self.get_model()):
            delattr(layer, _ROUTE)


def _redraw_mxfp4_experts(model: Any) -> None:
    """Their codes are left at zero, and for vLLM's Triton kernels they are no parameters. Any bits are valid codes."""
    for layer, name in itertools.product(model.modules(), ("w13", "w2")):
        method = getattr(layer, "quant_method", None)
        if "Mxfp4" not in type(method).__name__ or not hasattr(layer, f"{name}_weight"):
            continue
        precision = getattr(method, f"{name}_precision_config", None)
        scales = precision.weight_scale if precision else getattr(layer, f"{name}_weight_scale")
        _bytes(getattr(layer, f"{name}_weight")).random_(256)
        _bytes(scales).fill_(_MXFP4_SCALE)


def _bytes(held: Any) -> Any:
    import torch

    tensor = held if isinstance(held, torch.Tensor) else held.storage.data
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _routed_layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, _ROUTE) and hasattr(layer, "moe_config")]


def _note(noted: list[Any], config: Any, route: Any, *args: Any, **keywords: Any) -> Any:
    if (logits := keywords.get("router_logits")) is not None:
        noted.append(logits.topk(config.experts_per_token).indices)
    return route(*args, **keywords)


def choices(llm: Any, answers: Any, prompts: list[list[int]], first: int, end: int) -> list[list[list[int]]]:
    """Decode steps are CUDA graphs, so each sequence runs again as one prompt, which is too long for one."""
    texts, taken = answers(prompts, [end] * len(prompts), _GREEDY), []
    llm.reset_prefix_cache()
    llm.collective_rpc(Redraw.watch_routers.__name__)
    for prompt, text in zip(prompts, texts, strict=True):
        answers([[*prompt, *text]], [1], _GREEDY)
        layers, *_ = llm.collective_rpc(Redraw.take_choices.__name__, args=(len(prompt) + end, end - first))
        taken.append([row for layer in layers for row in layer])
    llm.collective_rpc(Redraw.leave_routers.__name__)
    return [list(step) for step in zip(*taken, strict=False)]


def _serve(parent: Connection) -> None:
    import vllm  # type: ignore[import-not-found]

    llm = vllm.LLM(**parent.recv(), worker_extension_cls=f"{Path(__file__).stem}.{Redraw.__name__}")
    llm.collective_rpc(Redraw.redraw_weights.__name__)

    def answers(prompts: list[list[int]], counts: list[int], sampling: dict[str, float]) -> list[Any]:
        params = [vllm.SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False, **sampling) for n in counts]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    def generate(prompts: list[list[int]], counts: list[int], sampling: dict[str, float]) -> tuple[float, list[int]]:
        started, tokens = time.perf_counter(), answers(prompts, counts, sampling)
        return time.perf_counter() - started, [len(each) for each in tokens]

    def versions() -> dict[str, str]:
        import torch  # after vLLM, which sets variables that torch reads on import

        return {"vllm": str(vllm.__version__), "torch": str(torch.__version__)}

    calls: dict[str, Any] = {"generate": generate, "versions": versions, "reset_prefix_cache": llm.reset_prefix_cache}
    calls["choices"] = functools.partial(choices, llm, answers)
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
