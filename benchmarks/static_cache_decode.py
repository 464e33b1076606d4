"""One decode step of a plain transformers Llama with FP8 linears, under `torch.compile`.

The model has Llama-3.1-8B's shape, random weights, its own attention and a static cache. Nothing in it comes from
torchweld. The step is replayed from a CUDA graph.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

POSITION, SLOTS, REPLAYS = 1024, 1280, 30
CONFIG = Path(__file__).parent / "configs" / "llama-3.1-8b.json"
STATIC_RANGE = 32


def row_scales(x: Tensor) -> Tensor:
    return (x.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1e-12)


def codes(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


class FP8Linear(torch.nn.Module):
    def __init__(self, weight: Tensor, input_scale: Tensor | None) -> None:
        super().__init__()
        scale = row_scales(weight) if input_scale is None else row_scales(weight).max()
        self.register_buffer("weight", codes(weight, scale))
        self.register_buffer("weight_scale", scale.view(1, -1))
        self.register_buffer("input_scale", input_scale)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        scale = row_scales(rows) if self.input_scale is None else self.input_scale
        product = torch._scaled_mm(codes(rows, scale), self.weight.t(), scale, self.weight_scale, out_dtype=x.dtype)
        return product.unflatten(0, x.shape[:-1])


def build_model(layers: int, static: bool) -> LlamaForCausalLM:
    config = LlamaConfig.from_pretrained(CONFIG, num_hidden_layers=layers)
    with torch.device("cuda"):
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).eval()
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                scale = torch.full((1, 1), STATIC_RANGE / 448, device="cuda") if static else None
                setattr(parent, name, FP8Linear(child.weight, scale))
    return model


class Decoder:
    """A cache that holds `POSITION` tokens, and a step that leaves it so."""

    def __init__(self, model: LlamaForCausalLM, batch: int) -> None:
        self.cache = StaticCache(model.config, max_cache_len=SLOTS)
        tokens = torch.randint(model.config.vocab_size, (batch, POSITION + 1), device="cuda")
        model(tokens[:, :-1], past_key_values=self.cache, logits_to_keep=1)
        self.token, self.position = tokens[:, -1:].clone(), torch.full((batch, 1), POSITION, device="cuda")

    def step(self, model: torch.nn.Module) -> Tensor:
        logits = model(self.token, position_ids=self.position, past_key_values=self.cache).logits
        torch._foreach_sub_([layer.cumulative_length for layer in self.cache.layers], 1)
        return logits


def milliseconds(decoder: Decoder, model: torch.nn.Module) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decoder.step(model)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--static", action="store_true", help="scales for whole tensors, each linear with its own")
    parser.add_argument("--backend", default="torchweld", help="or inductor")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = build_model(arguments.layers, arguments.static)
    compiled = torch.compile(model, backend=arguments.backend, fullgraph=True, dynamic=False)
    for batch in arguments.batch:
        decoder = Decoder(model, batch)
        expected, start = decoder.step(model).float(), time.perf_counter()
        error = float((decoder.step(compiled) - expected).norm() / expected.norm())
        compiling = time.perf_counter() - start
        step = milliseconds(decoder, compiled)
        print(f"batch {batch}: {step:.2f} ms a step, logits {error:.1%} from eager's, compiled in {compiling:.0f} s")


if __name__ == "__main__":
    main()
