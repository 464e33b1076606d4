"""`update_weights`, `sleep` and `wake_up`."""

import pytest
import torch
from support.engines import GREEDY, token_ids
from support.live import compiling_nothing, greedy, live, with_adapters
from support.models import save, tiny_decoder

from torchweld import LLM, SamplingParams, quantize_
from torchweld._engine.offload import Offload

PROMPTS = [list(range(1, 70)), [7, 200, 31]]
SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=2)


def other(kind="llama", **config):
    torch.manual_seed(1)
    model = tiny_decoder(kind, **config).requires_grad_(False)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.normal_(std=0.2)
    return model


def scored(llm):
    return [each.outputs for each in llm.generate(PROMPTS, SCORED, use_tqdm=False)]


def state_of(llm):
    return {
        name: each.flatten().view(torch.uint8).clone() for name, each in llm._engine.executor.model.state_dict().items()
    }


def assert_same(state, expected):
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_an_update_compiles_nothing_and_leaves_no_prefix(llama_folder, tmp_path, device):
    options = {"quant": "fp8", "dtype": "bfloat16", "device": device, "max_model_len": 256}
    expected, llm = scored(LLM(save(tmp_path, other()), **options)), LLM(llama_folder, **options)
    addresses = [each.data_ptr() for each in llm._engine.executor.model.state_dict().values()]
    assert scored(llm) != expected
    with compiling_nothing():
        llm.update_weights(other().to(device).named_parameters())
        assert [each[0].cumulative_logprob for each in scored(llm)] == [each[0].cumulative_logprob for each in expected]
    assert llm.stats.cached_tokens == 0
    assert addresses == [each.data_ptr() for each in llm._engine.executor.model.state_dict().values()]


@pytest.mark.parametrize(
    ("kind", "quant"),
    [
        ("llama", None),
        ("llama", "fp8-block"),
        ("qwen2", "int8"),
        ("gpt2", "fp8"),
        ("llama", "int4"),
        ("gpt2", "fp8-weights"),
    ],
)
def test_it_gives_the_codes_of_a_load(kind, quant, tmp_path):
    config = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "tie_word_embeddings": True}
    llm = LLM(save(tmp_path / "old", live(kind, **config)), quant=quant, device="cpu", backend=None)
    llm.update_weights((new := other(kind, **config)).state_dict().items())
    assert_same(state_of(llm), state_of(LLM(save(tmp_path / "new", new), quant=quant, device="cpu", backend=None)))


def test_a_live_model_gets_the_update():
    llm = LLM(model := quantize_(live(), "int8"), backend=None)
    llm.update_weights(other().named_parameters())
    torch.testing.assert_close(model.state_dict(), quantize_(other(), "int8").state_dict(), rtol=0, atol=0)


def test_names_may_be_pefts():
    llm = LLM(model := with_adapters(live()), backend=None)
    llm.update_weights((new := with_adapters(other())).named_parameters())
    assert token_ids(llm, PROMPTS) == greedy(new, PROMPTS) == greedy(model, PROMPTS)


def test_weights_may_trade_places():
    llm, names = LLM(model := live(), backend=None), [f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 1)]
    weights = [model.get_parameter(name) for name in names]
    expected = [each.clone() for each in reversed(weights)]
    llm.update_weights(zip(names, reversed(weights), strict=True))
    assert_same(weights, expected)


def reusing_a_buffer():
    buffer = torch.empty(64)
    for layer in range(2):
        yield f"model.layers.{layer}.input_layernorm.weight", buffer.data.fill_(layer)


def failing():
    yield from ()
    raise OSError("the trainer is gone")


NORM, UP = "model.norm.weight", "model.layers.2.mlp.up_proj.weight"
BAD = {
    "name": (lambda: [("model.nrom.weight", torch.ones(64))], ValueError, "no weight named 'model.nrom.weight'"),
    "scale": (lambda: [(f"{UP}_scale", torch.ones(96, 1))], ValueError, "no weight named"),
    "shape": (lambda: [(UP, torch.ones(64, 96))], ValueError, r"must have shape \[96, 64\], but has \[64, 96\]"),
    "broadcast": (lambda: [(NORM, torch.ones(1))], ValueError, "must have shape"),
    "codes": (lambda: [(UP, torch.ones(96, 64).to(torch.float8_e4m3fn))], TypeError, "must be unquantized"),
    "nan": (lambda: [(UP, torch.ones(96, 64).index_fill(0, torch.tensor(5), torch.nan))], ValueError, "holds NaN"),
    "overflow": (lambda: [(NORM, torch.full([64], 1e6))], ValueError, "too large for its dtype"),
    "meta": (lambda: [(NORM, torch.ones(64, device="meta"))], TypeError, "must be a plain tensor"),
    "no pair": (lambda: [torch.ones(2)], TypeError, r"takes \(name, tensor\) pairs"),
    "twice": (lambda: [(NORM, torch.ones(64)), (NORM, torch.zeros(64))], ValueError, "different values"),
    "reused": (reusing_a_buffer, ValueError, "overwritten after it was yielded"),
    "failing": (failing, OSError, "the trainer is gone"),
}


def test_a_bad_update_changes_nothing(llama_folder):
    llm = LLM(llama_folder, quant="fp8", dtype="float16", device="cpu", backend=None)
    before = state_of(llm)
    for pairs, error, message in BAD.values():
        good = [("model.layers.0.mlp.up_proj.weight", torch.ones(96, 64))]
        with pytest.raises(error, match=message):
            llm.update_weights(pair for each in (good, pairs()) for pair in each)
        assert_same(state_of(llm), before)


def test_tied_weights_cannot_part():
    llm = LLM(live(tie_word_embeddings=True), backend=None)
    with pytest.raises(ValueError, match=r"lm_head\.weight is the same weight as model\.embed_tokens\.weight"):
        llm.update_weights(other().named_parameters())


def test_ranks_take_their_parts(tmp_path):
    config = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 1}
    llm = LLM(save(tmp_path, live(**config)), tensor_parallel_size=2, device="cpu", backend=None)
    with pytest.raises(ValueError, match=r"must have shape \[96, 64\]"):
        llm.update_weights([(UP, torch.ones(48, 64))])
    llm.sleep()
    llm.update_weights((new := other(**config)).named_parameters())
    llm.wake_up()
    assert token_ids(llm, PROMPTS) == greedy(new, PROMPTS)


def test_it_sleeps_and_wakes(llama_folder, device):
    llm = LLM(llama_folder, device=device, max_model_len=256)
    before, runner = token_ids(llm, PROMPTS), llm._engine.executor
    next(stream := llm.stream(PROMPTS, GREEDY))
    with pytest.raises(RuntimeError, match="cannot sleep while a call or a stream is under way"):
        llm.sleep()
    stream.close()
    unstarted = llm.stream(PROMPTS, GREEDY)
    with compiling_nothing():
        for _ in range(2):
            llm.sleep()
        assert all(layer.keys is None for layer in runner.cache.layers)
        assert not any(each.is_cuda and each.untyped_storage().nbytes() for each in runner.model.parameters())
        for call in (lambda: llm.generate(PROMPTS), lambda: next(unstarted)):
            with pytest.raises(RuntimeError, match=r"asleep; call wake_up\(\)"):
                call()
        for _ in range(2):
            llm.wake_up()
        assert token_ids(llm, PROMPTS) == before
        llm.sleep()
        llm.update_weights(other().named_parameters())
        llm.wake_up()
        assert token_ids(llm, PROMPTS) == greedy(other(), PROMPTS)


def test_a_live_model_may_train_while_its_llm_sleeps(device):
    llm = LLM(model := live(device=device), backend=None, max_model_len=256)
    token_ids(llm, PROMPTS)
    llm.sleep()
    model.cpu().load_state_dict(other().state_dict())
    model.to(device)
    llm.wake_up()
    assert token_ids(llm, PROMPTS) == greedy(other(), PROMPTS)


def test_offloading_keeps_views_and_ties(device):
    whole, alone, offload = torch.arange(12.0, device=device), torch.ones(3, device=device), Offload()
    view = whole[2:8].view(2, 3).t()
    offload.move_out([whole, view, alone])
    with offload.visiting([view]):
        view.neg_()
        assert alone.untyped_storage().nbytes() == 0
    assert whole.untyped_storage().nbytes() == 0
    offload.move_back()
    assert whole.tolist() == [0, 1, -2, -3, -4, -5, -6, -7, 8, 9, 10, 11]
    assert alone.tolist() == [1, 1, 1]
