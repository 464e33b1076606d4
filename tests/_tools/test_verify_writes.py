"""`verify` follows the writes of fused ops through the code that Inductor generates."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import aliasing
from support.random_caches import CacheProgram

import torchweld
from torchweld._compiler.backend import lowering
from torchweld._compiler.graph import walk
from torchweld._tools.verify import copies
from torchweld._tools.verify.writes import SecondRun, WriteTally


def verified(program, arguments):
    before = [each.clone() for each in arguments]
    result = torchweld.verify(program.fitted(), *arguments)
    assert all(map(torch.equal, arguments, before))
    return {each.op: each.mismatch for each in result.checks}


def test_a_planted_write_to_a_view_is_found(monkeypatch, device):
    monkeypatch.setattr(walk, "starts_its_memory", lambda node: True)
    keys, values, *others = CacheProgram().inputs(device=device)
    # The fault reads what follows the values. Past the storage's end, that could be a copy of them.
    keys, values, _ = torch.stack([keys, values, -values])
    mismatches = verified(CacheProgram(), (keys, values, *others))
    assert mismatches["rope_cache"] == ""
    assert "rows that the graph leaves as they were" in mismatches["written inputs"]


def test_right_writes_pass_whatever_unfused_code_rounds(device):
    program = CacheProgram("first rows", ending="write the input", layers=2, holds_codes=True, dtype=torch.bfloat16)
    assert verified(program, program.inputs(device=device)) == {"rope_quant_cache": "", "written inputs": ""}


def test_no_code_is_generated_unless_a_fused_op_writes(monkeypatch):
    monkeypatch.delattr(lowering, "compile_fx")
    result = torchweld.verify(lambda x: F.pad(F.silu(x.mul_(2)), (0, 32)), torch.randn(4, 32))
    assert [each.op for each in result.checks] == ["act_pad"]


@pytest.mark.parametrize("has_history", [False, True])
def test_copies_keep_offsets_and_aliasing(has_history):
    both = torch.randn(3, 4, requires_grad=has_history) * 2
    originals = [both[1], both[2, 1:], both, both.detach()[1:].view(torch.int32), torch.ones(2)]
    copied = copies.of(originals)
    assert aliasing(originals + copied) == [0, 0, 0, 0, 4, 5, 5, 5, 5, 9]
    assert [each.storage_offset() for each in copied] == [4, 9, 0, 4, 0]
    assert all(map(torch.equal, originals, copied))
    assert copied[0]._base is copied[2]


@pytest.mark.parametrize(
    ("generated", "message"),
    [
        (lambda x: x[0].fill_(5.01), ""),
        (lambda x: x[0].fill_(-5), "other values in the rows that the graph writes"),
        (lambda x: None, "other values in the rows that the graph writes"),
        (lambda x: (x[0].fill_(5), x[1].fill_(torch.nan)), "overwrites 1 rows"),
        (lambda x: (x[0].fill_(5), x.as_strided([1], [1], 0).mul_(1.001)), "writes outside an input"),
    ],
)
def test_what_counts_as_a_stray_write(generated, message):
    cache, tally = torch.ones(4, 8)[1:3], WriteTally()
    second_run = SecondRun(generated, [cache], [cache])
    cache[0] = 5
    second_run.compare(tally, None)
    assert (message in tally.mismatch, bool(tally.mismatch)) == (True, bool(message))
