import pkgutil

from support.processes import run_python

import torchweld

WITHOUT_TRITON_OR_TRANSFORMERS = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None
import torch, torchweld
from torchweld import nn, passes, testing

model = torch.nn.Sequential(nn.RMSNorm(64), nn.QuantLinear.from_linear(torch.nn.Linear(64, 32)))
x = torch.randn(4, 64)
print(torchweld.explain(model, x).counts["norm_quant"])
print(torch.equal(torch.compile(model, backend="torchweld")(x), model(x)))
"""

GLOBAL_SETTINGS = """
import logging, os, warnings
import torch, torch._inductor.compile_fx, transformers.modeling_utils

def settings():
    configs = [module.config.get_config_copy() for module in (torch._dynamo, torch._inductor, torch._functorch)]
    flags = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
    return configs, flags, dict(os.environ), list(warnings.filters), list(logging.root.handlers)

before = settings()
from torchweld import *
print(before == settings())
"""

BY_NAME_ALONE = """
import sys, torch
assert "torchweld" not in sys.modules
print(torch.compile(lambda x: x.t() @ x, backend="torchweld")(torch.ones(32, 32))[0, 0].item())
"""


def test_passes_and_ops_need_neither_triton_nor_transformers():
    assert run_python("-c", WITHOUT_TRITON_OR_TRANSFORMERS).split() == ["1", "True"]


def test_importing_changes_no_global_setting():
    assert run_python("-c", GLOBAL_SETTINGS).split() == ["True"]


def test_the_backend_is_found_without_an_import():
    assert run_python("-c", BY_NAME_ALONE).split() == ["32.0"]


def test_only_the_documented_modules_are_public():
    modules = {module.name for module in pkgutil.iter_modules(torchweld.__path__)}
    assert {name for name in modules if not name.startswith("_")} == {"distributed", "nn", "ops", "passes", "testing"}
