"""Tiny models that are not transformers' decoders. Each builder gives a model and its inputs for a batch size."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from support import rotations

WIDTH, HEADS, KEY_HEADS, SIZE, TOKENS, SLOTS = 64, 4, 2, 16, 6, 16


def _values(*shape):
    return torch.randn(shape).bfloat16()


def flux(batch):
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 6, 6), "in_channels": 16}
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=SIZE, num_attention_heads=HEADS, **sizes
    )
    return model, {
        "hidden_states": _values(batch, 12, 16),
        "encoder_hidden_states": _values(batch, 5, 32),
        "pooled_projections": _values(batch, 32),
        "timestep": torch.rand(batch),
        "img_ids": torch.randint(8, (12, 3)).float(),
        "txt_ids": torch.zeros(5, 3),
    }


def wan(batch):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 96, "rope_max_seq_len": 8}
    model = pytest.importorskip("diffusers").WanTransformer3DModel(
        num_layers=2, num_attention_heads=HEADS, attention_head_dim=SIZE, **sizes
    )
    return model, {
        "hidden_states": _values(batch, 4, 2, 4, 6),
        "timestep": torch.randint(1000, (batch,)),
        "encoder_hidden_states": _values(batch, 5, 32),
    }


def dit(batch):
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(
        num_layers=2, num_attention_heads=HEADS, attention_head_dim=SIZE, sample_size=8, num_embeds_ada_norm=10
    )
    timesteps, labels = torch.randint(10, (2, batch))
    return model, {"hidden_states": _values(batch, 4, 8, 8), "timestep": timesteps, "class_labels": labels}


def _text(batch):
    mask = torch.ones(batch, 12, dtype=torch.long)
    mask[-1, 9:] = 0
    return {"input_ids": torch.randint(100, (batch, 12)), "attention_mask": mask}


_ENCODER = {"vocab_size": 100, "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}


def bert(batch):
    return transformers.BertModel(transformers.BertConfig(**_ENCODER, num_attention_heads=HEADS)), _text(batch)


def modernbert(batch):
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(**_ENCODER, **tokens, num_attention_heads=HEADS, local_attention=4)
    return transformers.ModernBertModel(config), _text(batch)


def t5(batch):
    config = transformers.T5Config(vocab_size=100, d_model=WIDTH, d_kv=SIZE, d_ff=96, num_layers=2, num_heads=HEADS)
    return transformers.T5EncoderModel(config), _text(batch)


class _Layer(nn.Module):
    def __init__(self, cache_shape):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * SIZE, bias=False)
        self.gate, self.up = (nn.Linear(WIDTH, 96, bias=False) for _ in range(2))
        self.out, self.down = nn.Linear(HEADS * SIZE, WIDTH, bias=False), nn.Linear(96, WIDTH, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(cache_shape))

    def forward(self, x, *places):
        heads = self.qkv(self.first_norm(x)).unflatten(-1, (-1, SIZE)).split([HEADS, KEY_HEADS, KEY_HEADS], 2)
        x = x + self.out(self.attend(*heads, *places).transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.gate(normed := self.second_norm(x))) * self.up(normed))


class _IndexedLayer(_Layer):
    """In the manner of gpt-fast: real pairs, rotated before the transpose, and a cache that is written by index."""

    def attend(self, q, k, v, table, positions):
        q, k = (rotations.stacked_pairs(x, table[None, :, None]).transpose(1, 2) for x in (q, k))
        self.keys[:, :, positions], self.values[:, :, positions] = k, v.transpose(1, 2)
        k, v = (each.repeat_interleave(HEADS // KEY_HEADS, 1) for each in (self.keys, self.values))
        return F.scaled_dot_product_attention(q, k, v, torch.arange(SLOTS, device=q.device) <= positions[:, None])


class _SlicedLayer(_Layer):
    """In the manner of Meta's Llama: complex numbers, and a cache of token-major rows that is written by slice."""

    by_hand = False

    def attend(self, q, k, v, turns, start):
        (batch, tokens), end = q.shape[:2], start + q.shape[1]
        q, k = (rotations.complex_numbers(x, turns.view(1, tokens, 1, -1)) for x in (q, k))
        self.keys[:batch, start:end] = k
        self.values[:batch, start:end] = v
        k, v = (each[:batch, :end].repeat_interleave(HEADS // KEY_HEADS, 2) for each in (self.keys, self.values))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        seen = torch.ones(tokens, end, dtype=torch.bool, device=q.device).tril(start)
        if not self.by_hand:
            return F.scaled_dot_product_attention(q, k, v, seen)
        return (q @ k.mT / SIZE**0.5).masked_fill(~seen, -torch.inf).float().softmax(-1).type_as(q) @ v


class Decoder(nn.Module):
    def __init__(self, kind, cache_shape):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(100, WIDTH), nn.ModuleList(kind(cache_shape) for _ in range(2))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, 100, bias=False)

    def forward(self, tokens, angles, place):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles, place)
        return self.head(self.norm(x))


def _decoding(batch, spelling):
    (angles,) = rotations.SPELLINGS[spelling][1](9 * torch.rand(TOKENS, SIZE // 2), torch.bfloat16)
    return {"tokens": torch.randint(100, (batch, TOKENS)), "angles": angles}


def indexed_decoder(batch):
    inputs = _decoding(batch, "stacked pairs") | {"place": torch.arange(3, 3 + TOKENS)}
    return Decoder(_IndexedLayer, (batch, KEY_HEADS, SLOTS, SIZE)), inputs


def sliced_decoder(batch):
    return Decoder(_SlicedLayer, (4, SLOTS, KEY_HEADS, SIZE)), _decoding(batch, "complex numbers") | {"place": 3}
