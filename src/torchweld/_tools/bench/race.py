"""Times workloads through `LLM.generate`, in turns with vLLM."""

import contextlib
import functools
import gc
import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from torchweld import LLM, SamplingParams
from torchweld._checkpoint import files
from torchweld._hf import selection
from torchweld._hf.experts import stacked
from torchweld._hf.loading import configs
from torchweld._tools.bench import model as model_benchmark
from torchweld._tools.bench import models, results, routing, timing, vllm_peer, workloads
from torchweld._tools.bench.results import OURS, VLLM, Record
from torchweld._tools.bench.workloads import WORKLOADS, Client

_STATS = ("prompt_tokens", "cached_tokens", "computed_tokens", "steps", "preemptions")
_HYBRID_SEQUENCES = 64  # vLLM takes their states out of the cache's bytes, and does not start if they do not fit


@dataclass(frozen=True)
class Setup:
    """What both engines get. `model` is a checkpoint, or a config file for random weights."""

    model: str
    quant: str | None = None  # None: the checkpoint's, or fp8
    kv_gb: float = 10
    random_weights: bool = False
    layers: int | None = None

    @property
    def _is_random(self) -> bool:
        return self.random_weights or Path(self.model).is_file()

    @functools.cached_property
    def config(self) -> Any:
        config = configs.read_config(files.resolve(self.model, may_be_config=True))
        return models.for_random_weights(config, self.layers) if self._is_random else config

    @functools.cached_property
    def routers(self) -> list[str]:
        """Their names. A dense model has none."""
        model = models.without_weights(self.model, self.layers)
        routers = {part for each in selection.routers(model) for part in each.modules()}
        return [name for name, each in model.named_modules() if each in routers] if stacked.understood(model) else []

    @property
    def options(self) -> Record:
        """Keywords that both `LLM` classes take."""
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None) or workloads.MAX_MODEL_LEN
        sizes = {"max_model_len": min(workloads.MAX_MODEL_LEN, context), "kv_cache_memory_bytes": int(self.kv_gb * 1e9)}
        return sizes | ({"max_num_seqs": _HYBRID_SEQUENCES} if self._is_hybrid else {})

    @property
    def _is_hybrid(self) -> bool:
        return "linear_attention" in (getattr(self.config.get_text_config(), "layer_types", None) or ())

    @property
    def _vllm_options(self) -> Record:
        """No vision tower, and kernels that need no FlashInfer."""
        options: Record = {"language_model_only": True} if "vision_config" in self.config.sub_configs else {}
        return options | ({"gdn_prefill_backend": "triton"} if self._is_hybrid else {})

    def load(self, **options: Any) -> LLM:
        model = models.load_quantized(self.model, self.quant, self._is_random, self.layers)
        if self._is_random:
            model.get_input_embeddings().weight.normal_()  # as vLLM's are drawn
        gc.collect()
        torch.cuda.empty_cache()  # vLLM needs the room that the 16-bit weights took
        return LLM._around(model, "torchweld", [], **self.options | options)

    def client_of(self, llm: LLM) -> Client:
        return Client(OURS, functools.partial(_generate, llm), self.config.get_text_config().vocab_size)

    def start_vllm(
        self, python: str, output: Path, **options: Any
    ) -> contextlib.AbstractContextManager[vllm_peer.Vllm]:
        """Enter this before `load`, so that the two start side by side. The log is vllm.log in `output`."""
        config = json.loads(self.config.to_json_string())
        config["architectures"] = self.config.architectures or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
        if self.quant != "none" and "quantization_config" not in config:
            config["quantization_config"] = vllm_peer.quantization_config(self.quant or "fp8", self.routers)
        output.mkdir(parents=True, exist_ok=True)
        return vllm_peer.start(python, config, output / "vllm.log", **self.options | self._vllm_options | options)


def run(
    llm: Any,
    setup: Setup,
    names: Iterable[str],
    output: Path,
    vllm: vllm_peer.Vllm | None = None,
    before_timing: Callable[[], object] = lambda: None,
    report: Callable[[str], object] = lambda line: print(line, flush=True),
) -> str:
    """Writes race.md and race.json to `output` after each figure, and returns the Markdown.

    `before_timing` is called once, when both engines are up and idle. `report` gets a line for each figure.
    """
    names, vocabulary = workloads.choose(names), setup.config.get_text_config().vocab_size
    output.mkdir(parents=True, exist_ok=True)
    versions = {OURS: {each.__name__: str(each.__version__) for each in (torch, transformers)}}
    engines = [(llm, setup.client_of(llm))]
    if vllm is not None:
        versions[VLLM] = vllm.versions()
        engines.append((vllm, Client(VLLM, vllm.generate, vocabulary)))
    for _, client in engines:
        client.seconds([[1] * 1024], [workloads.FEW_TOKENS])
    before_timing()
    title = models.title(setup.model, setup.quant, setup.layers)
    measured: Record = {"machine": results.machine(), "versions": versions, "model": title, **setup.options}
    measured["workloads"] = {}
    text = ""
    for name in names:
        row: Record = {"unit": WORKLOADS[name].unit}
        measured["workloads"][name] = row
        for _, client in engines if setup.routers else ():  # vLLM builds kernels for experts as it meets new sizes
            WORKLOADS[name].measure(client)
        before = _stats(llm)
        for engine, client in engines:
            engine.reset_prefix_cache()  # an earlier race drew the same prompts
            row[client.name] = WORKLOADS[name].measure(client)
            row["stats"] = {key: total - before[key] for key, total in _stats(llm).items()}
            if VLLM in row:
                row["ratio"] = WORKLOADS[name].speedup(row[OURS], row[VLLM])
            text = _write(measured, output)
            report(f"{name}, {client.name}: {row[client.name]:.2f} {row['unit']}")
    # Last, since it leans on vLLM's internals, and a failure must not cost the times.
    if (batch := max(WORKLOADS[name].batch for name in names)) and setup.routers:
        measured["copy_bytes_per_second"] = model_benchmark.copy_bandwidth()
        prompts = torch.randint(vocabulary, (batch, workloads.PROMPT_TOKENS)).tolist()
        _add_routing(measured, OURS, routing.choices(llm, prompts), llm)
        text = _write(measured, output)
        if vllm is not None:
            _add_routing(measured, VLLM, vllm.choices(prompts, workloads.FEW_TOKENS, workloads.MANY_TOKENS), llm)
            text = _write(measured, output)
    return text


def _add_routing(measured: Record, engine: str, choices: routing.Choices, llm: LLM) -> None:
    """A mixture's bytes depend on what each engine's weights choose."""
    for name, row in measured["workloads"].items():
        if choices and (batch := WORKLOADS[name].batch):
            experts = routing.touched(choices, batch)
            least = routing.step_bytes(llm, batch, workloads.PROMPT_TOKENS, experts)
            share = 1000 * least / measured["copy_bytes_per_second"] / row[engine]
            row.setdefault("routing", {})[engine] = {"experts": experts, "share_of_limit": share}


def _generate(
    llm: LLM, prompts: list[list[int]], counts: list[int], sampling: dict[str, Any]
) -> tuple[float, list[int]]:
    timing.synchronize()
    started = time.perf_counter()
    params = [SamplingParams(max_tokens=count, ignore_eos=True, **sampling) for count in counts]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - started, [len(output.outputs[0].token_ids) for output in outputs]


def _stats(llm: Any) -> dict[str, int]:
    return {key: getattr(llm.stats, key) for key in _STATS}


def _write(measured: Record, folder: Path) -> str:
    gigabytes = measured["kv_cache_memory_bytes"] / 1e9
    heading = f"{measured['model']} on {measured['machine']}, with {gigabytes:g} GB of KV cache."
    if peer := measured["versions"].get(VLLM):
        heading += f" vLLM is {peer['vllm']}. A ratio above 1 means that torchweld is faster."
    rows = [
        {"workload": name} | {key: row[key] for key in ("unit", OURS, VLLM, "ratio") if key in row}
        for name, row in measured["workloads"].items()
    ]
    touched = [
        {"workload": name, "engine": engine, "experts touched in a layer": own["experts"]}
        | {"of the bandwidth limit": f"{own['share_of_limit']:.0%}"}
        for name, row in measured["workloads"].items()
        for engine, own in row.get("routing", {}).items()
    ]
    return results.write(folder / "race", measured, heading, results.table(rows), results.table(touched))
