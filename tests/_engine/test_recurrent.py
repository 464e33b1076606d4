"""Hybrids and state-space models decode in batches, with each sequence's state in a slot."""

import random
import re

import pytest
import torch
from support.architectures import GATED_DELTA, GENERAL, PROMPTS, SLOTS, answers, engine, greedy_answers, path_of, tiny
from support.engines import check_against_transformers
from support.models import save
from support.processes import torchweld_command
from torch._dynamo.utils import counters

from torchweld import LLM, SamplingParams
from torchweld._compat.generation import Decoding
from torchweld._engine import memory
from torchweld._engine.scheduler import Scheduler

KINDS = ["qwen3_5_text", "lfm2", "granitemoehybrid", "mamba2", "qwen3_next", "nemotron_h", "jamba", "qwen3_5"]


def path_for(kind):
    return GATED_DELTA if kind.startswith("qwen") else SLOTS


@pytest.mark.sweep(kind=KINDS[:3])
@pytest.mark.parametrize("kind", KINDS)
def test_mixed_batches_give_transformers_tokens(kind, device):
    expected = greedy_answers(model := tiny(kind).to(device))
    llm = engine(model, backend=None)
    assert len({token for answer in expected for token in answer}) > len(PROMPTS)
    assert (path_of(llm)[0], answers(llm), answers(llm)) == (path_for(kind), expected, expected)
    assert llm.stats.computed_tokens > 2 * llm.stats.steps


@pytest.mark.sweep(kind=["lfm2"])
@pytest.mark.parametrize(("kind", "sorts"), [("lfm2", 2), ("qwen3_5_text", 2), ("mamba2", 1)])
def test_layers_of_one_sort_share_their_graphs(kind, sorts, device):
    expected, before = greedy_answers(model := tiny(kind).to(device)), counters["stats"]["unique_graphs"]
    llm = engine(model)
    assert (path_of(llm)[0], answers(llm), answers(llm)) == (path_for(kind), expected, expected)
    assert counters["stats"]["unique_graphs"] - before == 2 * sorts  # for one row, and for several


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.full) for each in range(2, 6))])
def test_state_survives_chunks_preemption_and_neighbours_that_end(seed, device, monkeypatch):
    rng, model = random.Random(seed), tiny("qwen3_5_text" if seed % 2 else "lfm2").to(device)
    page_bytes = engine(model, backend=None)._engine.executor.cache.page_bytes
    options = {"max_num_batched_tokens": rng.choice([5, 17]), "max_num_seqs": 5, "max_model_len": 96}
    llm = engine(model, backend=None, kv_cache_memory_bytes=7 * page_bytes, **options)
    prompts = [rng.choices(range(2, 250), k=rng.choice([1, 2, 6, 16, 18, 35])) for _ in range(9)]
    params = [
        SamplingParams(n=rng.choice([1, 2]), seed=seed, max_tokens=rng.randint(1, 20), logprobs=1, prompt_logprobs=each)
        for each in rng.choices([None, 0], k=len(prompts))
    ]

    def schedule(scheduler, own=Scheduler.schedule):
        if scheduler.running and not scheduler.running[-1].is_ended and rng.random() < 0.1:
            scheduler._preempt(scheduler.running.pop())
        return own(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", schedule)
    check_against_transformers(model, llm.generate(prompts, params, use_tqdm=False), params)
    assert (llm.stats.preemptions > 0, llm.stats.cached_tokens) == (True, 0)


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text"])
def test_state_does_not_outlive_its_request_or_its_weights(kind, device):
    llm = engine(model := tiny(kind).to(device), backend=None)
    stream = llm.stream(PROMPTS, SamplingParams(temperature=0, max_tokens=8))
    next(stream), stream.close()
    llm.sleep()
    assert not llm._engine.executor.cache._pools
    llm.wake_up()
    assert answers(llm) == greedy_answers(model)

    stream = llm.stream(PROMPTS[1], SamplingParams(temperature=0, max_tokens=8))
    first = next(stream).outputs[0].token_ids
    llm.update_weights([(name, -each) for name, each in model.named_parameters() if "out_proj" in name])
    *_, last = stream
    expected = model.generate(torch.tensor([PROMPTS[1] + first], device=device), max_new_tokens=7)[0, -8:].tolist()
    assert last.outputs[0].token_ids == expected


@pytest.mark.full
def test_a_layer_that_computes_with_its_index_takes_the_general_path(monkeypatch, tmp_path):
    kind = type((model := tiny("lfm2")).model.layers[0].conv)

    def forward(self, *args, own=kind.forward, **kwargs):
        return own(self, *args, **kwargs) * (2 if self.layer_idx == 0 else 1)

    monkeypatch.setattr(kind, "forward", forward)
    llm = engine(save(tmp_path, model), device="cpu")
    assert (path_of(llm), answers(llm)) == ((GENERAL, "its decode step does not run on slots"), greedy_answers(model))


@pytest.mark.full
@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_a_quantized_hybrid_fuses(quant, device, tmp_path):
    folder = save(tmp_path, tiny("qwen3_5_text"))
    fused, unfused = (engine(folder, quant=quant, device=device, backend=each) for each in ("torchweld", None))
    assert [each[:2] for each in answers(fused)] == [each[:2] for each in answers(unfused)]
    assert (path_of(fused)[0], fused.report.counts["norm_quant"]) == (GATED_DELTA, 8 * (quant == "int8"))


def test_what_needs_pages_alone_is_refused_by_name():
    for arguments in ({"enable_prefix_caching": True}, {"kv_cache_dtype": "fp8"}):
        with pytest.raises(ValueError, match=f"{next(iter(arguments))}.* needs torchweld's"):
            LLM(tiny("lfm2"), **arguments)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2"])
def test_the_commands(kind, tmp_path):
    folder = save(tmp_path, tiny(kind))
    explained, verified = (torchweld_command(each, folder, "--quant", "fp8") for each in ("explain", "verify"))
    assert (explained.exit_code, verified.exit_code) == (0, 1)
    text = " ".join(explained.stdout.split())
    assert ("has recurrent state" in text, "norm_quant" in text) == (path_for(kind) == SLOTS, True)
    assert re.search("verify does not cover this model: .* has recurrent state", " ".join(verified.stderr.split()))


def test_a_scored_prompt_runs_once_and_pages_without_keys_take_no_memory(monkeypatch):
    llm, lengths = LLM(tiny("mamba2"), backend=None, max_model_len=700, kv_cache_memory_bytes=2 << 30), []

    def prefill(self, tokens, rows, own=Decoding.prefill):
        lengths.append(tokens.shape[1])
        return own(self, tokens, rows)

    monkeypatch.setattr(Decoding, "prefill", prefill)
    llm.generate([[7] * 600], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    assert (lengths, llm._engine.executor.cache.page_count < 100) == ([600], True)


def test_no_more_sequences_run_than_fit_their_states(monkeypatch):
    slot_bytes = engine(model := tiny("lfm2"), backend=None)._engine.executor.cache.slot_bytes
    monkeypatch.setattr(memory, "_CPU_MEMORY", 4 * 40 * slot_bytes)
    counts = [
        engine(model, backend=None, max_num_seqs=each, max_num_batched_tokens=None)._engine.limits.sequences
        for each in (None, 50, 200)
    ]
    assert counts == [32, 50, 80]


@pytest.mark.parametrize(
    ("kind", "length"),
    [("lfm2", 128), ("qwen3_5_text", None), pytest.param("qwen3_next", 128, marks=pytest.mark.full)],
)
def test_too_few_pages_send_a_hybrid_to_the_general_path(kind, length, caplog):
    llm = engine(model := tiny(kind), backend=None, kv_cache_memory_bytes=20000, max_model_len=length)
    assert (path_of(llm)[0], answers(llm)) == (GENERAL, greedy_answers(model))
    assert llm._engine.limits.length == (length or model.config.max_position_embeddings)
    assert "cannot hold max_model_len tokens" in caplog.text
