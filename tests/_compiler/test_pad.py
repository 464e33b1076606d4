import pytest
import torch
import torch.nn.functional as F
from support.cases import activations, norm_weight
from support.checks import assert_same_bits
from support.graphs import OPS, rewrite

from torchweld import nn, ops
from torchweld.passes import CleanupPass, FusionPass, NoOpEliminationPass
from torchweld.testing import TestBackend

aten = torch.ops.aten


class PaddedLayers(torch.nn.Module):
    """Each layer cuts the padding off, adds and normalizes, routes, and pads again."""

    def __init__(self, hidden, multiple):
        super().__init__()
        self.hidden, self.padding = hidden, -hidden % multiple
        self.norms = torch.nn.ModuleList(nn.RMSNorm(hidden, 1e-5) for _ in range(3))
        self.routers = torch.nn.ModuleList(torch.nn.Linear(hidden, 128, bias=False) for _ in range(3))
        for norm in self.norms:
            norm.weight.copy_(norm_weight(hidden))

    def forward(self, x):
        residual, logits = x.relu(), []
        for norm, router in zip(self.norms, self.routers, strict=True):
            x, residual = norm(x[:, : self.hidden], residual)
            logits.append(router(x))
            x = F.pad(x, (0, self.padding))
        return x, residual, *logits


@pytest.mark.parametrize(("hidden", "multiple"), [(2880, 256), (769, 128), (96, 1024)])
@torch.no_grad()
def test_three_padded_layers_with_routers(hidden, multiple, device):
    model = PaddedLayers(hidden, multiple).to(device, torch.bfloat16)
    fusion = FusionPass()
    backend = TestBackend(NoOpEliminationPass(), fusion, CleanupPass())
    # Inductor pads a matmul if that times faster on the day, which changes the router's last bits.
    compiled = torch.compile(model, backend=backend, fullgraph=True, options={"shape_padding": False})
    for tokens in (1, 257, 64):
        x = activations(tokens, hidden, device=device)
        for actual, expected in zip(compiled(x), model(x), strict=True):
            assert_same_bits(actual, expected)
        assert fusion.matched_count == 3
        backend.check_before_ops([aten.constant_pad_nd, OPS.add_rms_norm])
        backend.check_after_ops([OPS.add_rms_norm_pad])


@pytest.mark.parametrize(
    ("function", "fusion"),
    [
        (lambda x: F.pad(F.rms_norm(x, [96]).view(-1, 96), (0, 32, 0, 0)), "norm_pad"),
        (lambda x: F.pad(F.rms_norm(x, [96]).float(), (0, 1)), "norm_pad"),
        (lambda x: torch.cat([F.rms_norm(x, [96]), x.new_zeros(2, 7, 160)], -1), "norm_pad"),
        (lambda x: F.pad(F.silu(x[..., :48]) * x[..., 48:], (0, 16)), "act_pad"),
        (lambda x: F.pad(F.rms_norm(x, [96]), (0, 32), value=1.0), None),
        (lambda x: F.pad(F.rms_norm(x, [96]), (16, 16)), None),
        (lambda x: F.pad(F.rms_norm(x, [96]), (0, 32, 0, 1)), None),
        (lambda x: F.pad(F.rms_norm(x, [96]), (0, 0, 1, -1)), None),
        (lambda x: F.pad(F.rms_norm(x, [96]), (0, -32)), None),
        (lambda x: torch.cat([x.new_zeros(2, 7, 32), F.rms_norm(x, [96])], -1), None),
    ],
)
def test_only_zeros_after_the_last_axis_fuse(function, fusion):
    assert rewrite(function, activations(2, 7, 96)).report.counts == ({fusion: 1} if fusion else {})


def test_a_pad_and_a_quantization_of_one_norm():
    def function(x):
        y = F.rms_norm(x, [96])
        return F.pad(y, (0, 32)), ops.quantize(y, ops.Quant())

    x = activations(7, 96)
    assert rewrite(function, x).report.counts == {"norm_pad": 1}
    assert rewrite(function, x, passes=[FusionPass(["norm_pad"])]).report.counts == {"norm_quant": 1}
