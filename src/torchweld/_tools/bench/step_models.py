"""Flux and ModernBERT at their real widths, with random weights that are drawn on the GPU."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._tools.bench.timing import DEVICE

Prepare = Callable[[Module], None]  # quantizes and compiles a model or one block, in place


@dataclasses.dataclass(frozen=True)
class Flux:
    """One step of FLUX.1-dev. With fewer `layers`, a third are still double-stream blocks."""

    layers: int = 57
    batch: int = 1
    pixels: int = 1024
    text_tokens: int = 512
    heads: int = 24

    @property
    def title(self) -> str:
        return f"A Flux step at {self.pixels} x {self.pixels}, batch {self.batch}, {self.layers} blocks"

    def build(self, prepare: Prepare) -> Callable[[], Tensor]:
        from diffusers.models.transformers import transformer_flux as flux

        doubles, side = -(-self.layers // 3), self.pixels // 16
        with DEVICE:
            model = flux.FluxTransformer2DModel(
                num_layers=0, num_single_layers=0, num_attention_heads=self.heads, guidance_embeds=True
            )
            config = model.bfloat16().eval().requires_grad_(False).config
            shapes = {
                "hidden_states": (side * side, config.in_channels),
                "encoder_hidden_states": (self.text_tokens, config.joint_attention_dim),
                "pooled_projections": (config.pooled_projection_dim,),
            }
            inputs = {name: torch.randn(self.batch, *shape).bfloat16() for name, shape in shapes.items()}
            inputs["timestep"], inputs["guidance"] = (torch.full([self.batch], each) for each in (0.5, 3.5))
            inputs["img_ids"] = torch.cartesian_prod(*(torch.arange(float(count)) for count in (1, side, side)))
            inputs["txt_ids"] = torch.zeros(self.text_tokens, 3)
        for index in range(self.layers):  # one at a time, so that an FP8 model is never held in 16 bits
            is_double = index < doubles
            kind = flux.FluxTransformerBlock if is_double else flux.FluxSingleTransformerBlock
            torch.manual_seed(index)  # whatever `prepare` draws
            with DEVICE:
                block = kind(model.inner_dim, self.heads, config.attention_head_dim)
            prepare(block.bfloat16().eval().requires_grad_(False))
            (model.transformer_blocks if is_double else model.single_transformer_blocks).append(block)
        return lambda: model(**inputs, return_dict=False)[0]


@dataclasses.dataclass(frozen=True)
class ModernBert:
    """A batch of full sequences through ModernBERT-large."""

    layers: int = 28
    batch: int = 32
    tokens: int = 512
    heads: int = 16
    intermediate_size: int = 2624

    @property
    def title(self) -> str:
        return f"ModernBERT-large on {self.batch} x {self.tokens} tokens, {self.layers} layers"

    def build(self, prepare: Prepare) -> Callable[[], Tensor]:
        from transformers import AutoModel, ModernBertConfig

        config = ModernBertConfig(
            hidden_size=64 * self.heads,
            intermediate_size=self.intermediate_size,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
        )
        with DEVICE:
            model = AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
            tokens = torch.randint(config.vocab_size, (self.batch, self.tokens))
        prepare(model.eval().requires_grad_(False))  # whole, since the host could not keep up with so short a layer
        mask = torch.ones_like(tokens)  # as a tokenizer gives it. With none, PyTorch would attend in fp32 matmuls.
        return lambda: model(tokens, mask).last_hidden_state


Workload = Flux | ModernBert
