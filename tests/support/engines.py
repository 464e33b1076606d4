"""Engines around small models, and the check of their answers against transformers."""

import copy

import torch

from support.models import tiny_decoder
from torchweld import LLM, SamplingParams
from torchweld._engine.limits import Options
from torchweld._engine.runner import Runner
from torchweld._hf.attention import probe
from torchweld._ir.paging import NULL_PAGE

GREEDY = SamplingParams(temperature=0, max_tokens=10)
PROMPTS = [[5], [7, 200, 31], list(range(10, 26)), list(range(1, 251)), [9, 9], list(range(60, 49, -1))]
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


def token_ids(llm, prompts=PROMPTS, params=GREEDY):
    return [result.outputs[0].token_ids for result in llm.generate(prompts, params, use_tqdm=False)]


def original(kind="llama", **config):
    """The same weights every time, with transformers' plainest attention."""
    torch.manual_seed(0)
    model = tiny_decoder(kind, **config).requires_grad_(False)
    model.set_attn_implementation("eager")
    return model


def as_loaded(model):
    probe.adopt(twin := copy.deepcopy(model), weightless=twin)
    return twin


def around(model, pages=None, backend=None, disable=(), **options):
    """An `LLM` on a copy of `model`, with a pool of exactly `pages` if that is given."""
    if pages is not None:
        page_bytes = Runner(as_loaded(model), None, frozenset(disable), Options()).cache.page_bytes
        options["kv_cache_memory_bytes"] = pages * page_bytes
    return LLM._around(as_loaded(model), backend, disable, **options)


def cache_tensors(llm):
    return [tensor for layer in llm._engine.executor.cache.layers for tensor in (layer.keys, layer.values)]


def fill(llm, value):
    """Overwrites every page that a sequence could get."""
    for tensor in cache_tensors(llm):
        tensor[NULL_PAGE + 1 :] = value
        if tensor.is_cuda:
            torch.cuda.synchronize()  # steps run on another stream


def held_pages(llm):
    pool = llm._engine._core.pool
    return pool.limit - pool.available


def random_tokens(rng, count):
    return [rng.randrange(256) for _ in range(count)]


def logprobs_alone(model, tokens):
    """Row i is the distribution of the token after tokens[i]."""
    return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].log_softmax(-1).cpu()


def check_scores(entries, tokens, expected, top):
    assert len(entries) == len(tokens)
    for entry, token, row in zip(entries, tokens, expected, strict=True):
        assert entry.keys() == {token, *row.topk(top).indices.tolist()}
        for each, score in entry.items():
            assert abs(score.logprob - row[each]) < 1e-4
            assert (row > row[each] + 2e-4).sum() < score.rank <= (row > row[each] - 2e-4).sum()


def check_against_transformers(model, results, params):
    """If each token is the likeliest after those before it, the answer is the greedy one."""
    all_params = params if isinstance(params, list) else [params] * len(results)
    for result, own in zip(results, all_params, strict=True):
        prompt = result.prompt_token_ids
        assert result.finished
        assert [answer.index for answer in result.outputs] == list(range(own.n))
        for answer in result.outputs:
            tokens = answer.token_ids
            expected = logprobs_alone(model, prompt + tokens[:-1])
            stops = [token in own.stop_token_ids for token in tokens]
            assert not any(stops[:-1])
            assert answer.finish_reason == ("stop" if stops[-1] else "length")
            assert stops[-1] or len(tokens) == own.max_tokens
            if own.temperature == 0:
                assert tokens == expected[len(prompt) - 1 :].argmax(-1).tolist()
            if own.logprobs is not None:
                check_scores(answer.logprobs, tokens, expected[len(prompt) - 1 :], own.logprobs)
        if own.prompt_logprobs is None:
            assert result.prompt_logprobs is None
        else:
            assert result.prompt_logprobs[0] is None
            check_scores(result.prompt_logprobs[1:], prompt[1:], expected[: len(prompt) - 1], own.prompt_logprobs)
