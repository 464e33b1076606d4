"""One decode step of a plain transformers Llama with FP8 linears, under stock `torch.compile` and under torchweld.

The model has Llama-3.1-8B's shape, random weights, its own attention and a static cache. Nothing in it comes from
torchweld. The step is replayed from a CUDA graph.
"""

import argparse
import statistics
import time

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

POSITION, SLOTS, REPLAYS = 1024, 1280, 30


def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1e-12)
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


class FP8Linear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        codes, scale = quantized(linear.weight)
        self.register_buffer("weight", codes)
        self.register_buffer("weight_scale", scale.view(1, -1))

    def forward(self, x: Tensor) -> Tensor:
        codes, scale = quantized(x.flatten(0, -2))
        product = torch._scaled_mm(codes, self.weight.t(), scale, self.weight_scale, out_dtype=x.dtype)
        return product.unflatten(0, x.shape[:-1])


def build_model(layers: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=layers, vocab_size=128256, **sizes)
    with torch.device("cuda"):
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).eval()
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, FP8Linear(child))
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
    parser.add_argument("--batch", type=int, default=16)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = build_model(arguments.layers)
    decoder = Decoder(model, arguments.batch)
    expected = decoder.step(model).float()
    for backend in ("inductor", "torchweld"):
        compiled, start = torch.compile(model, backend=backend, fullgraph=True, dynamic=False), time.perf_counter()
        error = float((decoder.step(compiled) - expected).norm() / expected.norm())
        compiling = time.perf_counter() - start
        step = milliseconds(decoder, compiled)
        print(f"{backend}: {step:.2f} ms a step, logits {error:.1%} from eager's, compiled in {compiling:.0f} s")


if __name__ == "__main__":
    main()
