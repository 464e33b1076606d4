"""The mean KL divergence of a quantized model from its bf16 original: unfused, and with every fusion on.

python benchmarks/fused_divergence.py MODEL --text FILE [--quant fp8]

The text goes into a static cache a few tokens at a time, since the matmul and RoPE fusions are for that case.
"""

import argparse
from pathlib import Path

import torch
import transformers

import torchweld

TOKENS, AT_A_TIME = 2048, 16


def new_cache(model: torch.nn.Module) -> transformers.StaticCache:
    config, cache = model.config, transformers.StaticCache(model.config, max_cache_len=TOKENS)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, model.device)
    return cache


def log_probabilities(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    cache = new_cache(model)
    logits = [model(piece.clone(), past_key_values=cache).logits[0] for piece in tokens.split(AT_A_TIME, 1)]
    return torch.cat(logits).float().log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="its first 2,048 tokens are used")
    parser.add_argument("--quant", default="fp8")
    arguments = parser.parse_args()
    original, model = (torchweld.load(arguments.model, quant, "bfloat16") for quant in (None, arguments.quant))
    for each in (original, model):
        each.set_attn_implementation("sdpa")
    text = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(arguments.text.read_text())[:TOKENS]
    tokens = torch.tensor([text[: len(text) - len(text) % AT_A_TIME]], device=model.device)
    print(dict(torchweld.explain(model, tokens[:, :AT_A_TIME].clone(), past_key_values=new_cache(model)).counts))
    expected = log_probabilities(original, tokens)
    for name, each in {"unfused": model, "fused": torch.compile(model, backend="torchweld", fullgraph=True)}.items():
        print(f"{name}: {(expected.exp() * (expected - log_probabilities(each, tokens))).sum(-1).mean():.4f}")


if __name__ == "__main__":
    main()
