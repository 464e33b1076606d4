"""Gated DeltaNet hybrids run decode tokens and the chunks of prompts in one packed step, on torchweld's op."""

import copy
import random
import re
import sys
from array import array
from unittest import mock

import pytest
import torch
import transformers
from support.architectures import GATED_DELTA, PROMPTS, SLOTS, answers, engine, greedy_answers, path_of, tiny
from support.engines import check_against_transformers
from support.interpreter import kernels_on_the_cpu
from support.recurrent import make_gated_delta
from torch._inductor.utils import run_and_get_code

import torchweld
from torchweld._engine import shapes
from torchweld._engine.gated_delta import Logs, Slots, counts_of, spans
from torchweld._engine.limits import Limits
from torchweld._engine.packing import Batch
from torchweld._engine.scheduler import Chunk, Scheduler
from torchweld._hf.slots import PackedSlotCache
from torchweld._ir.operands import mapped
from torchweld._ir.recurrent import LOG_ROWS, NO_SLOT, TILE_TOKENS, Span
from torchweld._ops.recurrent import RECURRENT, gated_delta


def chunk(page, tokens, start=0):
    return Chunk(array("q", [0] * tokens), start, array("i", [page]), 1)


@pytest.mark.sweep(kind=["qwen3_next"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next", "qwen3_5_moe_text"])
def test_padded_steps_run_none_of_the_models_own_rule(kind, device, monkeypatch):
    expected = greedy_answers(model := tiny(kind).to(device))
    llm, own = engine(model, backend=None), type(model.model.layers[0].linear_attn)
    llm._engine.executor._steps._pads = True
    with monkeypatch.context() as patch:
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            patch.delattr(sys.modules[own.__module__], name)
        assert (path_of(llm), answers(llm), answers(llm)) == ((GATED_DELTA, ""), expected, expected)
    assert [each for each in llm.report.missed if each.fusion == "attention"] == []
    assert (type(model.model.layers[0].linear_attn), greedy_answers(model)) == (own, expected)


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the interpreter is off")
def test_padded_steps_on_the_interpreted_kernels():
    model, params = tiny("qwen3_5_text"), torchweld.SamplingParams(temperature=0, max_tokens=3)
    prompts = [[5], list(range(10, 100)), [7, 200, 31]]
    expected = [model.generate(torch.tensor([each]), max_new_tokens=3)[0, -3:].tolist() for each in prompts]
    llm = engine(model, backend=None, max_num_batched_tokens=80)
    llm._engine.executor._steps._pads = True
    with kernels_on_the_cpu():
        assert [each.outputs[0].token_ids for each in llm.generate(prompts, params, use_tqdm=False)] == expected


def test_many_sequences_log_their_updates_and_a_chunk_may_follow_a_log(device):
    model, rng = tiny("qwen3_5_text").to(device), random.Random(0)
    prompts = [[rng.randrange(5, 200) for _ in range(each)] for each in (2, 2, 2, 2, 2, 2, 2, 3, 19, 30, 5, 12)]
    params = torchweld.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    llm = engine(model, backend=None, max_num_batched_tokens=17, max_num_seqs=10)

    def with_a_chunk_of_one(scheduler, sequence, forecast, own=Scheduler._chunk_end):
        end = own(scheduler, sequence, forecast)
        return min(end, max(sequence.computed + 1, 5)) if sequence.computed <= 5 else end

    with (
        mock.patch.object(PackedSlotCache, "apply_log", autospec=True, side_effect=PackedSlotCache.apply_log) as apply,
        mock.patch.object(Scheduler, "_chunk_end", with_a_chunk_of_one),
    ):
        results = llm.generate(prompts, params, use_tqdm=False)
    assert apply.called
    check_against_transformers(model, results, params)


def other_epsilon(module, patch):
    code = sys.modules[type(module).__module__]
    patch.setattr(code, "l2norm", lambda x, dim, eps, own=code.l2norm: own(x, dim, 1e-3))


CHANGES = {
    "gate": lambda module, patch: patch.setattr(module.norm, "activation", "sigmoid"),
    "activation": lambda module, patch: patch.setattr(module, "activation", "gelu"),
    "epsilon": other_epsilon,
    "parameter": lambda module, patch: module.register_parameter("skip", torch.nn.Parameter(torch.zeros(1))),
}


@pytest.mark.sweep(name=["epsilon"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_module_that_may_compute_something_else_keeps_its_own_code(name, monkeypatch):
    CHANGES[name]((model := tiny("qwen3_5_text")).model.layers[2].linear_attn, monkeypatch)
    llm = engine(model, backend=None)
    assert (path_of(llm)[0], answers(llm)) == (SLOTS, greedy_answers(model))


@pytest.mark.parametrize("backend", [None, pytest.param("torchweld", marks=pytest.mark.full)])
def test_a_live_models_attributes_are_followed_even_off_the_op(backend, device):
    llm = engine(model := tiny("qwen3_5_text").to(device), backend=backend)
    before, norm = answers(llm), model.model.layers[2].linear_attn.norm
    norm.variance_epsilon = 1e-5
    assert (answers(llm), path_of(llm)[0]) == (expected := greedy_answers(model), GATED_DELTA)
    assert expected != before

    stream = llm.stream(PROMPTS[1], torchweld.SamplingParams(temperature=0, max_tokens=8))
    first = next(stream).outputs[0].token_ids
    norm.activation = "sigmoid"
    *_, last = stream
    tokens = model.generate(torch.tensor([PROMPTS[1] + first], device=device), max_new_tokens=7)[0, -8:].tolist()
    assert last.outputs[0].token_ids == tokens
    assert (answers(llm), path_of(llm)[0]) == (changed := greedy_answers(model), SLOTS)
    assert changed != expected
    assert "has recurrent state" in str(llm.report.missed)


@pytest.mark.full
def test_optimize_leaves_generate_to_transformers(caplog):
    expected = greedy_answers(model := tiny("qwen3_5_text"))
    assert greedy_answers(torchweld.optimize(model)) == expected
    assert "has recurrent state" in caplog.text


def test_a_slot_goes_to_a_newcomer_only_from_a_sequence_that_has_left():
    slots = Slots(2)
    assert slots.assign([chunk(7, 3), chunk(8, 2), chunk(0, 5)]) == [0, 1, NO_SLOT]
    assert slots.assign([chunk(8, 1, 2)]) + slots.assign([chunk(7, 1, 3)]) == [1, 0]
    assert slots.assign([chunk(9, 4), chunk(7, 1, 4)]) == [1, 0]
    with pytest.raises(RuntimeError, match="has lost its recurrent state"):
        slots.assign([chunk(9, 1, 5)])


def test_a_log_fills_only_in_large_steps_and_a_new_sequence_starts_without_one():
    logs = Logs(8)

    def advance(*chunks):
        batch = Batch(chunks, (None,), [index for index, each in enumerate(chunks) if len(each.tokens) == 1])
        table = spans(batch.ordered, range(len(chunks)), batch.tokens, counts_of(shapes.exact(batch, may_pad=False)))
        return logs.advance(table, batch.decodes), *table[0, -2:].tolist()

    many = [chunk(1, 1, 9)] * 8
    assert [advance(*many) for _ in range(LOG_ROWS + 2)] == [([], rows, rows < LOG_ROWS) for rows in (0, 1, 2, 3, 0)]
    assert advance(chunk(1, 1, 0), *many[1:]) == ([], 0, 0)
    assert advance(many[0], chunk(1, 70, 9), chunk(1, 70, 0)) == ([(1, 2)], 0, 0)
    assert [advance(*many), advance(many[0]), advance(many[0])] == [([], 0, 1), ([], 1, 0), ([], 0, 0)]


def test_in_every_shape_spans_cover_each_token_once():
    rng, limits = random.Random(0), Limits(9, 4096, 4096, 200, 4096, 256, (None,))
    for _ in range(200):
        lengths = [1] * rng.choice([0, 0, 3, 17, 130]) + rng.choices(
            [2, 63, 65, 128, 700, 2100], k=rng.choice([0, 1, 8])
        )
        batch = Batch([chunk(1, each) for each in lengths or [1]], (None,))
        for shape in filter(None, (shapes.recurring(batch, limits), shapes.exact(batch, may_pad=True))):
            counts = counts_of(shape)
            table = list(
                map(Span._make, spans(batch.ordered, range(len(batch.ordered)), shape.tokens, counts).tolist())
            )
            decodes, tiles = table[: counts.decodes], table[counts.decodes :]
            owners = [(token, each.slot) for token, each in enumerate(decodes) if each.tokens or not tiles]
            owners += [(each.first + at, each.slot) for each in tiles for at in range(min(each.tokens, TILE_TOKENS))]
            expected = [slot for slot, each in enumerate(batch.ordered) for _ in each.tokens]
            assert sorted(owners) == list(enumerate(expected + [NO_SLOT] * (shape.tokens - batch.tokens)))
            assert all(each.before or each.slot == NO_SLOT for each in tiles[counts.chunks :])


@pytest.mark.full
def test_inductor_lets_the_op_write_in_place(device):
    op = make_gated_delta(device, [(1, 3), (5, 0)], dtype=torch.float32)
    own = mapped(op, torch.clone)
    tensors = list(vars(op).values())[:-2]
    actual, (code,) = run_and_get_code(torch.compile(gated_delta, backend="torchweld", fullgraph=True), tensors, op.eps)
    expected = RECURRENT.reference(own)["value"]
    torch.testing.assert_close((actual, op.states), (expected, own.states), rtol=1e-4, atol=1e-4)
    assert re.search(r"gated_delta_[\w.]+\(arg", code)
    assert "empty_strided_" + device + "(" not in code


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, "fp8"])
def test_recorded_steps_with_the_heads_of_qwen(quant, warm_up):
    """In bf16 it is as near to fp32 as transformers is, and CUDA graphs change no number."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "num_hidden_layers": 2, "head_dim": 256}
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
    }
    config = transformers.Qwen3_5TextConfig(**sizes, **heads, layer_types=["linear_attention", "full_attention"])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    prompts = [torch.randint(512, (each,)).tolist() for each in (200, 3, 1, 70, 150)]

    def scores(model):
        tokens = torch.tensor(prompts[:1], device="cuda")
        return model(tokens).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].cpu()

    exact = scores(copy.deepcopy(model).float())
    own_error = (scores(torchweld.quantize_(model, quant) if quant else model) - exact).norm()
    params = torchweld.SamplingParams(temperature=0, max_tokens=6, prompt_logprobs=0, ignore_eos=True)
    options = {"max_model_len": 256, "max_num_batched_tokens": 128, "kv_cache_memory_bytes": 1 << 24}
    llm = engine(model, **options)
    recorded = llm.generate(prompts, params, use_tqdm=False)
    runner = llm._engine.executor
    assert path_of(llm)[0] == GATED_DELTA
    assert len(runner._staging.graphs._graphs) > 4
    runner._staging.graphs = None
    assert [(each.prompt_logprobs, each.outputs[0].token_ids) for each in recorded] == [
        (each.prompt_logprobs, each.outputs[0].token_ids) for each in llm.generate(prompts, params, use_tqdm=False)
    ]
    ours = [each[token].logprob for each, token in zip(recorded[0].prompt_logprobs[1:], prompts[0][1:], strict=True)]
    assert (torch.tensor(ours) - exact).norm() < 2 * own_error
