"""Models to save, and their readers."""

import json

import pytest
import torch

import torchweld
from support.checks import assert_same_bits, typical_error
from support.models import tiny_decoder

TOKENS = torch.randint(256, (4, 10), generator=torch.Generator().manual_seed(0))


def decoder(kind="llama", **overrides):
    """Each layer's inputs are whole groups of 128, and the last block of the keys' rows is partial."""
    return tiny_decoder(
        kind, **{"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 32, **overrides}
    )


@torch.no_grad()
def output(model):
    tokens = TOKENS.to(model.device) % model.config.get_text_config().vocab_size
    more = {"decoder_input_ids": tokens[:, :3]} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, **more)[0]


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def check_torchweld_reads(folder, model):
    again = torchweld.load(folder, device=model.device)
    assert_same_bits(output(again), output(model))
    return again


def in_transformers(folder, kind, **arguments):
    pytest.importorskip("compressed_tensors")
    model, info = kind.from_pretrained(folder, output_loading_info=True, **arguments)
    assert not any(info.values()), info
    return model


def check_readers(folder, model):
    """For a model in fp32. Leaving out the quantization of inputs alone would move the logits by over 0.01."""
    check_torchweld_reads(folder, model)
    assert typical_error(output(in_transformers(folder, type(model))), output(model)) < 1e-5
