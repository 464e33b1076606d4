"""Helpers for tests on models that stay with their owner."""

import contextlib
import copy

import torch
from torch._dynamo.utils import counters

from support.models import tiny_decoder
from torchweld import optimize


def live(kind="llama", device="cpu", **config):
    torch.manual_seed(0)
    return tiny_decoder(kind, **config).to(device)


def pair(kind="llama", device="cpu", **config):
    """An optimized model, and an untouched copy."""
    model = live(kind, device, **config)
    return optimize(copy.deepcopy(model)), model


def padded(lengths, device="cpu"):
    tokens = torch.randint(1, 250, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def greedy(model, prompts, count=10):
    answers = [model.generate(torch.tensor([each], device=model.device), max_new_tokens=count) for each in prompts]
    return [answer[0, len(prompt) :].tolist() for answer, prompt in zip(answers, prompts, strict=True)]


def slow_paths(caplog):
    return [record.getMessage() for record in caplog.records if "transformers' own path" in record.getMessage()]


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


@contextlib.contextmanager
def compiling_nothing():
    before = graphs_compiled()
    yield
    assert graphs_compiled() == before


def with_adapters(model, names=("one", "two"), **options):
    """Random ones of rank 4, each with another alpha."""
    import peft

    for alpha, name in enumerate(names, 2):
        config = peft.LoraConfig(r=4, lora_alpha=alpha, target_modules="all-linear", init_lora_weights=False, **options)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            config.task_type = "CAUSAL_LM"
            model = peft.get_peft_model(model, config, name)
    return model.eval()
