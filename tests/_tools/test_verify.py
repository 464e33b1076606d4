"""`verify` passes what is right, and finds faults planted in each kind of fused op."""

import dataclasses
import json
import math
import re

import pytest
import torch
import transformers
from support.cases import activations
from support.checkpoints import LAYOUTS, write
from support.interpreter import kernels_on_the_cpu, running_kernels
from support.models import ThreeNorms, quant_linear, tiny_decoder
from support.processes import torchweld_command

import torchweld
from torchweld import _reference, nn, ops
from torchweld._compiler.backend import lowering
from torchweld._compiler.passes import noop
from torchweld._ir.specs import Activation, AttentionOp, MatmulOp, RopeOp, RowOp
from torchweld._ir.steps import parse
from torchweld._kernels.matmul.plan import MatmulKernel
from torchweld._ops import registry
from torchweld._ops.rows import RowFamily
from torchweld._tools.verify import language
from torchweld._tools.verify.tally import Tally

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
TOKENS = torch.arange(3, 83).view(2, 40) * 3


def plant(monkeypatch, kind, stage, **changes):
    """The passes build ops of `kind` whose `stage` is off."""

    def faulty(op, encode=registry.encode):
        if isinstance(op, kind) and getattr(op, stage) is not None:
            op = dataclasses.replace(op, **{stage: dataclasses.replace(getattr(op, stage), **changes)})
        return encode(op)

    monkeypatch.setattr(registry, "encode", faulty)


def run_rows_as(stand_in, monkeypatch):
    """On a CPU, row ops run `stand_in` as they would a kernel, and are still held against the reference."""
    monkeypatch.setattr(RowFamily, "oracle", RowFamily.reference)
    monkeypatch.setattr(RowFamily, "reference", stand_in)


def test_a_right_model_passes(device):
    result = torchweld.verify(ThreeNorms(256, 1e-5, BF16, device), activations(64, 256, device=device))
    assert result.passed
    assert result
    assert result.language is None
    norms = [(each.op, each.module) for each in result.checks if "norm" in each.op]
    assert norms == [("rms_norm_quant", "norms.0"), ("add_rms_norm_quant", "norms.1")]
    assert all(each.values >= 64 * 256 and "models.py:" in each.source for each in result.checks)
    assert str(result).endswith("passed")
    assert json.loads(result.to_json())["checks"][0]["mismatch"] == ""


def test_the_share_of_codes_that_saturate(device):
    x, scale = activations(64, 256, device=device), torch.tensor([0.002], device=device)
    model = torch.nn.Sequential(nn.RMSNorm(256, dtype=BF16, device=device), quant_linear(256, 32, scale, device))
    share = (ops.scaled_fp8_quant(model[0](x), scale)[0].float().abs() == 448).float().mean()
    assert share > 0.3
    assert [each.saturated for each in torchweld.verify(model, x).checks] == [
        pytest.approx(share.item(), abs=1e-3),
        None,
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"normed_dtype": torch.float32}, r"% of its codes differ"), ({"eps": 0.5}, "off by more than a rounding")],
    ids=["a skipped rounding", "another eps"],
)
def test_a_planted_mismatch_is_found_at_its_op_alone(changes, message, monkeypatch, device):
    plant(monkeypatch, RowOp, "producer", **changes)
    result = torchweld.verify(ThreeNorms(256, 1e-5, BF16, device), activations(64, 256, device=device))
    assert not result
    assert [bool(each.mismatch) for each in result.checks] == ["norm" in each.op for each in result.checks]
    assert re.search(f"rms_norm_quant in norms.0: .*{message}", result.mismatches[0])
    assert "FAILED" in str(result)


def test_arguments_are_left_as_they_were():
    def step(x, residual, weight):
        return ops.scaled_fp8_quant(torch.nn.functional.silu(residual.add_(x)) * weight)

    x, residual, weight = activations(3, 8, 64)
    before = residual.clone()
    assert [each.op for each in torchweld.verify(step, x, residual, weight=weight).checks] == ["act_quant"]
    assert torch.equal(residual, before)


def test_nothing_fused_is_said_and_a_name_is_an_error():
    assert "Nothing fused" in str(torchweld.verify(torch.sin, torch.ones(3)))
    with pytest.raises(TypeError, match="verify needs a module or a function"):
        torchweld.verify("some/model")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_language_models_scores(dtype, llama_folder, device):
    model, tokens = torchweld.load(llama_folder, "fp8", dtype, device), TOKENS.to(device)
    mask = torch.ones_like(tokens)
    mask[1, 30:] = 0
    result = torchweld.verify(model, tokens, attention_mask=mask)
    scores = result.language
    with registry.Oracles():  # unfused means without any kernel of ours
        loss = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss
    assert result.passed
    assert (scores.tokens, scores.unfused.perplexity) == (70, pytest.approx(loss.exp().item(), rel=1e-4))
    assert scores.noise.kl > 1e-5
    assert scores.fused.kl <= 4 * scores.noise.kl
    assert model.dtype == getattr(torch, dtype)


def test_scores_follow_their_definitions():
    unfused, fused = (
        torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.9, 0.0]]),
        torch.tensor([[0.2, 0.7, 0.1], [0.1, 0.9, 0.0]]),
    )
    scores = language.compare(unfused.log(), fused.log(), None, torch.tensor([0, 1])).fused
    kl = (0.5 * math.log(0.5 / 0.2) + 0.25 * math.log(0.25 / 0.7) + 0.25 * math.log(0.25 / 0.1)) / 2
    assert dataclasses.astuple(scores) == pytest.approx((kl, 0.5, (0.2 * 0.9) ** -0.5))


def test_a_fault_outside_any_fused_op_shows_in_the_logits(llama_folder, monkeypatch):
    def drop_negations(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default):
            node.replace_all_uses_with(node.args[0])

    monkeypatch.setattr(noop.NoOpEliminationPass, "__call__", drop_negations)
    result = torchweld.verify(torchweld.load(llama_folder, "fp8", "bfloat16", "cpu"), input_ids=TOKENS)
    assert result.mismatches == ["the fused model's KL divergence is over 4 times the noise"]


def test_a_kernel_is_not_held_against_itself(device, monkeypatch, fresh_plans):
    def doubling(self, tensors, tokens, launch=MatmulKernel.__call__):
        launch(self, tensors, tokens)
        tensors[-1].mul_(2)

    monkeypatch.setattr(MatmulKernel, "__call__", doubling)
    layer = nn.QuantLinear(*ops.quantize(activations(32, 64, device=device), ops.Quant(torch.int8)))
    with running_kernels(device):
        result = torchweld.verify(layer, activations(4, 64, dtype=torch.float16, device=device))
    assert [(each.op, bool(each.mismatch)) for each in result.checks] == [("matmul", True)]


def test_a_function_a_method_and_a_cache_with_history():
    model, tokens = tiny_decoder(num_hidden_layers=1).bfloat16(), TOKENS[:, :4]
    assert torchweld.verify(lambda ids: model(ids).logits, tokens).language.noise is None
    assert torchweld.verify(model.forward, tokens).language.noise.kl > 0
    cache = model(tokens).past_key_values
    assert torchweld.verify(model, tokens[:, :1], past_key_values=cache).passed
    assert cache.get_seq_length() == 4


@pytest.mark.parametrize("noisy", [None, torch.full((40, 99), torch.nan)])
def test_unrelated_logits_are_a_mismatch_even_with_no_noise_to_go_by(noisy):
    scores = language.compare(*3 * torch.randn(2, 40, 99), noisy, torch.zeros(40, dtype=torch.long))
    assert (scores.noise, scores.mismatch) == (None, "the fused model's KL divergence is over 0.5")


def test_one_row_that_is_all_a_step_off_is_a_mismatch():
    codes, tally = torch.randint(-99, 99, (1, 4096), dtype=torch.int8), Tally(BF16, False, False)
    tally.add(codes + 1, codes)
    assert tally.mismatch == "100.00% of its codes differ"


@pytest.mark.parametrize("quant", [ops.Quant(), ops.Quant(group_size=128)], ids=["token", "group"])
@pytest.mark.parametrize(("alike", "passes"), [(12, True), (64, False)])
def test_scales_may_differ_by_a_rounding_in_rows_that_are_alike_but_not_in_most(alike, passes, quant, monkeypatch):
    """A GPU's exp can round the SiLU of 5.9375 the other way, as it lies between two bf16 numbers."""

    def other_way(self, op, run=_reference.run):
        if not isinstance(op.producer, Activation):
            return run(op)
        x = op.producer.x.float()
        return run(dataclasses.replace(op, producer=dataclasses.replace(op.producer, x=x.where(x != 5.9375, 5.938))))

    run_rows_as(other_way, monkeypatch)
    gates = torch.randn(64, 256).to(BF16)
    gates[:alike, ::128] = 5.9375
    (check,) = torchweld.verify(lambda x: ops.quantize(torch.nn.functional.silu(x), quant), gates).checks
    assert check.equal < 0.995
    assert re.fullmatch("" if passes else ".* of its codes differ", check.mismatch)


def test_the_last_bit_of_a_scale_excuses_no_code(monkeypatch):
    def faulty(self, op):
        outputs = _reference.run(op)
        outputs["codes"][:24, ::2] |= 1
        outputs["scales"][:24] *= 1 + 2**-23
        return outputs

    run_rows_as(faulty, monkeypatch)
    result = torchweld.verify(lambda x: ops.quantize(x.relu().square(), ops.Quant(torch.int8)), activations(64, 256))
    assert "of its codes differ" in result.checks[0].mismatch


def test_the_real_kernels_pass_though_their_sums_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "through_inductor", lambda *graph: lowering.directly(*graph[:3]))  # for speed
    write(tmp_path, tiny_decoder(num_hidden_layers=1), LAYOUTS["ct_static_kv"])
    model = torchweld.load(tmp_path, dtype="float16", device="cpu")
    model.set_attn_implementation("sdpa")
    cache = transformers.StaticCache(model.config, max_cache_len=32)
    cache.early_initialization(1, 2, 16, model.dtype, model.device)
    with kernels_on_the_cpu():
        result = torchweld.verify(model, TOKENS[:1, :12], past_key_values=cache)
    assert result.passed, result
    assert min(each.equal for each in result.checks if each.op.startswith("attention")) < 1
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x, ""),
        (lambda x: x * (1 + 2**-10 * torch.randn(x.shape)), ""),
        (lambda x: x * 1.02, "relative error"),
        (lambda x: x.index_fill(0, torch.tensor([63]), 0), "off by more than a rounding"),
        (lambda x: x.where(x < 3, torch.nan), "NaN"),
    ],
)
def test_what_counts_as_a_mismatch_of_a_sum(spoil, message):
    exact, tally = torch.randn(64, 256), Tally(BF16, is_sum=True, terms_cancel=True)
    tally.add(spoil(exact).to(BF16), exact.to(BF16))
    assert (message in tally.mismatch, bool(tally.mismatch)) == (True, bool(message))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    return write(tmp_path_factory.mktemp("static"), tiny_decoder(num_hidden_layers=2), LAYOUTS["ct_static_kv"])


def test_the_command_checks_every_layers_ops(checkpoint, device):
    result = torchweld_command("verify", checkpoint, "--dtype", "bfloat16", "--device", device, "--json")
    fields = json.loads(result.stdout)
    assert (result.exit_code, fields["passed"], fields["language"]["tokens"]) == (0, True, 128)
    assert fields["language"]["noise"]["kl"] > 0
    each = [
        "rope_quant_cache",
        "attention_quant",
        "act_quant",
        "matmul_act_quant",
        *["add_rms_norm_quant", "matmul"] * 2,
    ]
    for layer in ("model.layers.0.", "model.layers.1."):
        ran = [check["op"] for check in fields["checks"] if check["module"].startswith(layer)]
        assert sorted(ran) == sorted([*each, "matmul"])
    written = [check["module"] for check in fields["checks"] if check["op"] == "written inputs"]
    assert written == ([] if device == "cpu" else ["model.layers.0", "model.layers.1"])
    assert "gets random tokens" in result.stderr


@pytest.mark.sweep(op=["matmul_act_quant"])
@pytest.mark.parametrize(
    ("kind", "stage", "changes", "op"),
    [
        (AttentionOp, "producer", {"scale": 0.3}, "attention_quant"),
        (MatmulOp, "epilogue", {"code_steps": parse("div $; mul 1.1; max -448.0; min 448.0")}, "matmul_act_quant"),
        (RopeOp, "value_quant", {"code_steps": parse("div $; mul 1.01; max -448.0; min 448.0")}, "rope_quant_cache"),
    ],
)
def test_the_command_exits_with_3_on_a_mismatch(kind, stage, changes, op, checkpoint, monkeypatch):
    plant(monkeypatch, kind, stage, **changes)
    result = torchweld_command("verify", checkpoint, "--tokens", 32, "--device", "cpu")
    assert result.exit_code == 3
    assert set(re.findall(r"failed: (\w+) in model\.layers\.\d", result.stderr)) == {op}
    assert "FAILED" in result.stdout


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [("Hi", [], "the text has 2 tokens"), (None, [], "text.txt"), ("Hi" * 40, ["--tokens", 3], "--tokens must be 16")],
)
def test_the_command_names_bad_input(text, flags, message, llama_folder, tmp_path):
    if text is not None:
        (tmp_path / "text.txt").write_text(text)
    result = torchweld_command("verify", llama_folder, "--file", tmp_path / "text.txt", "--device", "cpu", *flags)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(f"error: .*{message}", result.stderr)
