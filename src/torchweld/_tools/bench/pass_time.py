"""The processor time of torchweld's passes on a decode step of a plain FP8 Llama with a static cache."""

import copy
import gc
import statistics
import time

import torch
import transformers
import typer

from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._compiler.backend import entry, lowering
from torchweld._tools.bench import models

_BATCH, _SLOTS, _RUNS = 5, 48, 5
# Widths do not matter to the passes.
_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}


def _time_passes(graph: torch.fx.Graph) -> None:
    times = []
    for _ in range(_RUNS):
        (fresh := copy.deepcopy(graph)).owning_module = graph.owning_module
        gc.collect()
        started = time.process_time()
        for graph_pass in entry.pipeline(()):
            graph_pass(fresh)
        times.append(time.process_time() - started)
    print(f"{len(graph.nodes)} nodes, fused to {len(fresh.nodes)}: {statistics.median(times):.2f} s")


def main(layers: int = 32, dynamic: bool = False) -> None:
    model = models.plain_llama(torch.device("cpu"), num_hidden_layers=layers, vocab_size=96, **_SIZES)
    models.quantize_in_plain_pytorch(model)
    cache, tokens = transformers.StaticCache(model.config, max_cache_len=_SLOTS), torch.ones(_BATCH, 1).long()
    cache.early_initialization(_BATCH, model.config.num_key_value_heads, model.config.head_dim, model.dtype, "cpu")
    for tensor in (tokens, *(each for layer in cache.layers for each in (layer.keys, layer.values))) if dynamic else ():
        maybe_mark_dynamic(tensor, 0)
    passes = [_time_passes, *entry.pipeline(())]
    compiled = torch.compile(
        model, backend=lambda graph, inputs: lowering.directly(graph, inputs, passes), fullgraph=True
    )
    with torch.no_grad():
        compiled(tokens, past_key_values=cache)


if __name__ == "__main__":
    typer.run(main)
