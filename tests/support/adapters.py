"""LoRA adapters for tests. Importing this skips the test file if PEFT is absent."""

import pytest
import torch

peft = pytest.importorskip("peft")


def config(**options):
    """Its update is random, and not zero as a new adapter's is."""
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})


def adapted(model, seed=0, **options):
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config(**options))


def lora_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, peft.tuners.lora.Linear)}
