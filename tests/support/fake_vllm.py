"""Stands in for the package `vllm`. It prints what it is given, and forks a process as vLLM does."""

import importlib
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

__version__ = "0.0.fake"
SamplingParams = SimpleNamespace


def _say(**facts):
    print(json.dumps(facts))


class LLM:
    def __init__(self, model, worker_extension_cls, **options):
        core = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        core.start()
        module, name = worker_extension_cls.rsplit(".", 1)
        self.extension = getattr(importlib.import_module(module), name)
        config = json.loads(Path(model, "config.json").read_text())
        _say(config=config, options=options, pids=[os.getpid(), core.pid], has_torchweld="torchweld" in sys.modules)
        if options.get("fault") == "start":
            raise RuntimeError("no room on the GPU")
        self.fault = options.get("fault")

    def collective_rpc(self, name):
        _say(called=getattr(self.extension, name).__name__)

    def reset_prefix_cache(self):
        _say(called="reset_prefix_cache")

    def generate(self, prompts, params, use_tqdm):
        if self.fault == len(prompts[0]["prompt_token_ids"]):
            print("a kernel crashed")
            os._exit(1)
        _say(prompts=[prompt["prompt_token_ids"] for prompt in prompts])
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[0] * each.max_tokens)]) for each in params]


class _RoutedLayer:
    moe_config = SimpleNamespace(experts_per_token=2)

    def _apply_quant_method(self, router_logits):
        pass


class Routed:
    """An engine with one layer of 8 experts, in this process. Answer n repeats token n, which chooses n and n + 1."""

    def __init__(self, extension):
        self.layer, self.worker = _RoutedLayer(), extension()
        self.worker.get_model = lambda: SimpleNamespace(modules=lambda: [self.layer])

    def collective_rpc(self, name, args=()):
        return [getattr(self.worker, name)(*args)]

    def reset_prefix_cache(self):
        pass

    def answers(self, prompts, counts, sampling):
        import torch

        for prompt in prompts:
            self.layer._apply_quant_method(router_logits=-((torch.arange(8.0) - torch.tensor(prompt)[:, None]) % 8))
        return [[index] * count for index, count in enumerate(counts)]
