"""Follows docs/adding-a-fusion.md to the letter, in a copy of the package."""

import re
import shutil
from pathlib import Path
from unittest import mock

import torch
from support.checks import Contract, assert_same_bits
from support.graphs import rewrite
from support.interpreter import INTERPRETED, exact_arithmetic, on_this_gpu
from support.processes import run_python

import torchweld
from torchweld._kernels.common.launcher import Launcher

PAGE = (Path(__file__).parents[1] / "docs" / "adding-a-fusion.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M))


def apply_edits(package):
    for name, hunks in re.findall(r"^\+\+\+ (\S+)\n(.*?)(?=^\+\+\+|\Z)", blocks("diff"), re.S | re.M):
        file = package / name
        text = file.read_text() if file.exists() else ""
        for hunk in hunks.split("@@\n"):
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
            assert text.count(old) == 1, f"{name} does not have this once:\n{old}"
            text = text.replace(old, new)
        file.write_text(text)


def run_the_example():
    torch.manual_seed(0)
    exec(blocks("python"), example := {})
    layer, inputs = example["layer"], (example["x"], example["up"])
    result, expected = rewrite(layer, *inputs), layer(*inputs)  # the references, to the bit
    assert result.report.counts == dict.fromkeys(expected, 1)
    assert rewrite(lambda x: x - x.mean(0), inputs[0]).missed == "the mean is not of each row"

    with (
        on_this_gpu(INTERPRETED),
        exact_arithmetic(),
        mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as launch,
        torch.no_grad(),
    ):
        actual = result.function(*inputs)
    assert launch.call_count == len(expected) == 4
    for name in ("act_quant", "center_quant"):
        with Contract(fewest_codes=8000) as contract:
            named = (dict(zip(("codes", "scales"), each[name], strict=True)) for each in (actual, expected))
            contract.check(*named, torch.bfloat16)
    for name in ("norm_binarize", "center_binarize"):
        assert_same_bits(actual[name], expected[name])


def test_the_new_fusions_fuse_with_the_right_numbers(tmp_path):
    apply_edits(shutil.copytree(Path(torchweld.__file__).parent, tmp_path / "torchweld"))
    script = "import test_adding_a_fusion as test; test.run_the_example()"
    assert "center_binarize" in run_python("-c", script, PYTHONPATH=str(tmp_path), TRITON_INTERPRET="1")
