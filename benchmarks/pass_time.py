"""The time that torchweld's passes take on one decode step of a whole transformers Llama with a static cache.

python benchmarks/pass_time.py [--layers 32 320] [--dynamic]

Its FP8 linears are plain PyTorch, so every norm and quantizer has to be recognised. Widths do not matter to the
passes, so the model is narrow. No GPU is needed.
"""

import argparse
import copy
import gc
import statistics
import time

import torch
import transformers
from torch.fx import Graph

from torchweld._compiler import report as _report
from torchweld._compiler.backend import entry, lowering
from torchweld._tools.bench import models

BATCH, HEAD_SIZE, SLOTS, RUNS = 5, 64, 48, 5


def copied(graph: Graph) -> Graph:
    fresh = copy.deepcopy(graph)
    fresh.owning_module = graph.owning_module
    return fresh


def time_passes(graph: Graph) -> tuple[float, _report.Report]:
    fresh = copied(graph)
    gc.collect()
    with _report.collecting() as report:
        start = time.process_time()
        for graph_pass in entry.pipeline(()):
            graph_pass(fresh)
        return time.process_time() - start, report


@torch.no_grad()
def trace(layers: int, dynamic: bool) -> Graph:
    torch.compiler.reset()
    sizes = {"hidden_size": 4 * HEAD_SIZE, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 96}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    models.quantize_in_plain_pytorch(model, static=False)
    cache, tokens = transformers.StaticCache(config, max_cache_len=SLOTS), torch.ones(BATCH, 1, dtype=torch.long)
    cache.early_initialization(BATCH, config.num_key_value_heads, HEAD_SIZE, model.dtype, model.device)
    if dynamic:
        for tensor in (tokens, *(each for layer in cache.layers for each in (layer.keys, layer.values))):
            torch._dynamo.mark_dynamic(tensor, 0)
    graphs: list[Graph] = []
    passes = [lambda graph: graphs.append(copied(graph)), *entry.pipeline(())]
    compiled = torch.compile(model, backend=lambda *graph: lowering.directly(*graph, passes), fullgraph=True)
    compiled(tokens, past_key_values=cache)
    return graphs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 320])
    parser.add_argument("--dynamic", action="store_true", help="trace with a symbolic batch size")
    arguments = parser.parse_args()
    graphs = [trace(layers, arguments.dynamic) for layers in arguments.layers]
    # In turns, so that the machine's moods fall on all sizes alike.
    rounds = [list(map(time_passes, graphs)) for _ in range(RUNS)]
    for layers, graph, runs in zip(arguments.layers, graphs, zip(*rounds, strict=True), strict=True):
        times, reports = zip(*runs, strict=True)
        each = ", ".join(f"{seconds:.2f}" for seconds in times)
        print(f"{layers} layers, {len(graph.nodes)} nodes: {statistics.median(times):.2f} s ({each})")
        print(f"  fused {_report.summary(reports[0])}")


if __name__ == "__main__":
    main()
