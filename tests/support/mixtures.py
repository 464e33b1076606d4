"""Tiny mixtures of experts, and the same with a plain loop over one linear layer for each expert and projection."""

import copy

import torch

import torchweld
from support import checkpoints
from support.saving import decoder
from torchweld._checkpoint import rounding

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
CONFIGS = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 128},
    "qwen3_moe": {"num_experts": 4, **_ROUTED},
    "glm4_moe": {"n_routed_experts": 4, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5, **_ROUTED},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128, "sliding_window": 8},
}
EXPERTS = "model.layers.0.mlp.experts"


def mixture(kind="qwen3_moe", **overrides):
    model = decoder(kind, **CONFIGS[kind] | overrides).requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith(("bias", "gate.weight")):  # they start at zero
            weight.normal_(std=0.2)
    return model


def _linear(matrix):
    layer = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(matrix.clone(memory_format=torch.contiguous_format), requires_grad=False)
    return layer


class Loop(torch.nn.ModuleList):
    def __init__(self, source):
        super().__init__()
        vars(self)["source"] = source
        for first, down in zip(source.gate_up_proj, source.down_proj, strict=True):
            first, down = (first.t(), down.t()) if source.is_transposed else (first, down)
            gate, up = first.chunk(2) if source.is_concatenated else (first[::2], first[1::2])
            matrices = {"gate_proj": gate, "up_proj": up, "down_proj": down}
            self.append(torch.nn.ModuleDict({name: _linear(each) for name, each in matrices.items()}))

    def forward(self, x, chosen, weights):
        source, total = self.source, torch.zeros_like(x)
        for index, expert in enumerate(self):
            halves = expert.gate_proj(x), expert.up_proj(x)
            first = torch.cat(halves, 1) if source.is_concatenated else torch.stack(halves, 2).flatten(1)
            output = expert.down_proj(
                source._apply_gate(first + (source.gate_up_proj_bias[index] if source.has_bias else 0))
            )
            output = output + (source.down_proj_bias[index] if source.has_bias else 0)
            total += output * (weights * (chosen == index)).sum(1, keepdim=True)
        return total


def looped(model):
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if name.endswith(".experts"):
            model.set_submodule(name, Loop(layer))
    model._weight_conversions = []  # so that it is saved under these names
    return model


def write(folder, model, layout):
    """A checkpoint with tensors for each expert. Returns a plain model that rounds where its scheme does."""
    model = looped(model)
    checkpoints.write(folder, model, layout, ignore=("lm_head", "mlp.router"))
    return checkpoints.dequantized(folder, layout, looped)


def rounded(matrix, quant):
    """As a linear layer with that weight is quantized."""
    return rounding.dequantized(torchweld.quantize_(torch.nn.Sequential(_linear(matrix)), quant)[0])
