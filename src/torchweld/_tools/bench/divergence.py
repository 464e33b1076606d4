"""The mean KL divergence of quantized models from their bf16 original, over a text's first 2,048 tokens."""

from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

import torchweld

_TOKENS, _CHUNK = 2048, 16


@torch.no_grad()
def _log_probabilities(model: Any, tokens: torch.Tensor, chunked: bool) -> torch.Tensor:
    if not chunked:
        return model(tokens, use_cache=False).logits[0].float().log_softmax(-1)
    model.set_attn_implementation("sdpa")
    cache = transformers.StaticCache(model.config, max_cache_len=_TOKENS)
    cache.early_initialization(1, model.config.num_key_value_heads, model.config.head_dim, model.dtype, model.device)
    chunks = tokens[0].unfold(0, _CHUNK, _CHUNK)
    logits = [model(chunk[None].clone(), past_key_values=cache).logits[0] for chunk in chunks]
    return torch.cat(logits).float().log_softmax(-1)


def main(
    names: list[str], text: Annotated[Path, typer.Option()], quant: str | None = None, stock: bool = False
) -> None:
    """Compares checkpoints with the first name, or with --quant that model with itself, unfused and fused."""
    original, chunked = torchweld.load(names[0], dtype="bfloat16"), quant is not None  # chunks run every fusion
    encoded = transformers.AutoTokenizer.from_pretrained(names[0]).encode(text.read_text())
    tokens = torch.tensor([encoded[:_TOKENS]], device=original.device)
    expected = _log_probabilities(original, tokens, chunked)
    for name in names[1:] or names:
        if stock:
            models = {"stock": transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")}
        else:
            model = torchweld.load(name, quant, "bfloat16")
            models = {"unfused": model, "fused": torch.compile(model, backend="torchweld", fullgraph=True)}
        for label, model in models.items():
            actual = _log_probabilities(model.to(original.device), tokens, chunked)
            print(f"{name}, {label}: {(expected.exp() * (expected - actual)).sum(-1).mean():.4f}")


if __name__ == "__main__":
    typer.run(main)
