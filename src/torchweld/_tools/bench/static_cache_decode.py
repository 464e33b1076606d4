"""A decode step of a plain FP8 Llama with its own attention and a static cache, replayed from a CUDA graph."""

import torch
import transformers
import typer

from torchweld import _compat
from torchweld._tools.bench import models, timing
from torchweld._tools.bench.results import distance

_POSITION, _SLOTS = 1024, 1280


@torch.no_grad()
def main(batch: int = 1, layers: int = 32, static: bool = False, backend: str = "torchweld") -> None:
    models.quantize_in_plain_pytorch(model := models.plain_llama(num_hidden_layers=layers), static)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
    cache = transformers.StaticCache(model.config, max_cache_len=_SLOTS)
    tokens = torch.randint(model.config.vocab_size, (batch, _POSITION + 1), device=model.device)
    model(tokens[:, :-1], past_key_values=cache, logits_to_keep=1)
    token, position = tokens[:, -1:].clone(), torch.full((batch, 1), _POSITION, device=model.device)

    def step(forward: torch.nn.Module) -> torch.Tensor:
        logits = forward(token, position_ids=position, past_key_values=cache).logits
        _compat.foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)  # back to the same position
        return logits

    error = distance(expected=step(model), actual=step(compiled))  # type: ignore[arg-type]
    print(f"batch {batch}: {timing.microseconds(step, [compiled]) / 1000:.2f} ms a step, {error:.1%} from eager")


if __name__ == "__main__":
    typer.run(main)
