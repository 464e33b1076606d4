"""The engine on a GPU: steps that are recorded and replayed, and the memory that they hold."""

import collections
import dataclasses
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import LAYOUTS, write
from support.engines import GREEDY, PROMPTS, around, check_against_transformers, original, random_tokens, token_ids
from support.graphs import in_layers
from support.models import tiny_decoder
from support.processes import launched_kernels

from torchweld import LLM, SamplingParams
from torchweld._engine import cuda_graph

pytestmark = pytest.mark.gpu

SCORED = dataclasses.replace(GREEDY, logprobs=0)
SMALL = {"max_num_seqs": 8, "enable_prefix_caching": False}  # so that a call's steps are the same every time


@pytest.fixture
def recordings(monkeypatch):
    """An entry for each CUDA graph that has been recorded."""
    seen, record = [], cuda_graph.CudaGraphs._record
    monkeypatch.setattr(cuda_graph.CudaGraphs, "_record", lambda *arguments: seen.append(1) or record(*arguments))
    return seen


def runtime_calls(function):
    with torch.profiler.profile() as profile:
        function()
    return collections.Counter(event.name for event in profile.events())


def test_replayed_and_launched_steps_give_the_same_tokens_from_the_fused_kernels(llama_folder):
    replayed, launched = (LLM(llama_folder, "fp8", "bfloat16", cuda_graphs=on, **SMALL) for on in (True, False))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [token_ids(replayed) for _ in range(3)] == [token_ids(launched)] * 3
    assert replayed.report == launched.report
    assert replayed.report.counts == in_layers(3, "attention_quant", "rope_cache", "dependent_launch")
    for _ in range(2):  # a shape is recorded the second time that it occurs
        token_ids(replayed, [[1, 2, 3]])
    kernels = collections.Counter(launched_kernels(lambda: token_ids(replayed, [[1, 2, 3]])))
    counts = {"add_rms_norm_quant": 60, "matmul": 90, "matmul_act": 30}
    assert {name: kernels[f"torchweld_{name}"] for name in counts} == counts
    assert runtime_calls(lambda: token_ids(replayed, [[1, 2, 3]]))["cudaGraphLaunch"] == 1 + 9
    assert runtime_calls(lambda: token_ids(launched, [[1, 2, 3]]))["cudaGraphLaunch"] == 0


def test_after_the_warm_up_common_steps_record_nothing(warm_up, recordings):
    model = original(num_hidden_layers=1).cuda()
    llm = around(model, pages=64, max_num_seqs=4, max_num_batched_tokens=32)
    count = len(recordings)
    check_against_transformers(model, llm.generate(PROMPTS, SCORED), SCORED)
    assert len(recordings) == count > 0


def test_graphs_are_recorded_and_replayed_while_another_thread_uses_the_gpu(recordings):
    model = original(num_hidden_layers=1).cuda()
    llm, has_begun, is_done = around(model, **SMALL), threading.Event(), threading.Event()

    def allocate_multiply_and_read():
        errors = []
        while not is_done.is_set():
            has_begun.set()
            ones = torch.ones(size := 1 + len(errors) % 200, size, device="cuda")
            errors.append((ones @ ones).max().item() - size)
        return errors

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(allocate_multiply_and_read)
        try:
            has_begun.wait()
            rounds = [llm.generate(PROMPTS, SCORED) for _ in range(3)]
        finally:
            is_done.set()
    assert set(other.result()) == {0}
    assert len(recordings) >= 2
    for results in rounds:
        check_against_transformers(model, results, SCORED)


def test_two_llms_work_in_turn_and_at_once(recordings):
    models = [original(num_hidden_layers=layers).cuda() for layers in (1, 2)]
    llms = [around(model, **SMALL) for model in models]
    for _ in range(2):
        for model, llm in zip(models, llms, strict=True):
            check_against_transformers(model, llm.generate(PROMPTS, SCORED), SCORED)
    count = len(recordings)
    with ThreadPoolExecutor(2) as pool:  # fewer prompts, so that there are new shapes to record
        rounds = list(pool.map(lambda llm: [llm.generate(PROMPTS[:3], SCORED) for _ in range(3)], llms))
    assert len(recordings) > count > 0
    for model, own in zip(models, rounds, strict=True):
        for results in own:
            check_against_transformers(model, results, SCORED)


def test_a_mixed_batch_with_a_long_shared_prefix_equals_transformers(monkeypatch):
    model, rng, shapes, run = original(num_hidden_layers=2).cuda(), random.Random(0), [], cuda_graph.CudaGraphs.run
    monkeypatch.setattr(cuda_graph.CudaGraphs, "run", lambda *given: shapes.append(given[1]) or run(*given))
    llm, prefix = around(model, backend="torchweld", max_num_seqs=48), random_tokens(rng, 300)
    prompts = [prefix * (index % 8 > 0) + random_tokens(rng, rng.randint(1, 40)) for index in range(64)]
    params = [dataclasses.replace(SCORED, max_tokens=rng.randint(6, 14)) for _ in prompts]
    check_against_transformers(model, llm.generate(prompts, params), params)
    assert llm.stats.cached_tokens >= 55 * 288
    assert {bool(shape.work.prefills) for shape in shapes if shape.work.prefixes} == {False, True}


def test_decode_waits_only_for_its_tokens_and_deleting_frees_the_gpu(tmp_path):
    write(tmp_path, tiny_decoder(), LAYOUTS["ct_static_kv"])

    def life_cycle():
        llm, waits = LLM(tmp_path, dtype="bfloat16", **SMALL), []
        for count in (2, 2, 20, 60):  # the first two record the graphs
            params = SamplingParams(max_tokens=count, top_p=0.9)
            if count == 2:
                token_ids(llm, PROMPTS[:3], params)
                continue
            calls = runtime_calls(lambda params=params: token_ids(llm, PROMPTS[:3], params))
            assert calls["cudaGraphLaunch"] == count
            waits.append(calls["cudaStreamSynchronize"] + calls["cudaDeviceSynchronize"])
        assert waits[0] == waits[1]
        return torch.cuda.memory_allocated()

    life_cycle()  # cuBLAS keeps a workspace for each stream that it has seen
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    before = torch.cuda.memory_allocated()
    assert life_cycle() > before
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() == before
