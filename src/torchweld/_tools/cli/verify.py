"""`torchweld verify`."""

from pathlib import Path
from typing import Annotated

import typer

from torchweld._tools.cli import prompts
from torchweld._tools.cli.common import (
    AsJson,
    Device,
    Dtype,
    MaxModelLen,
    Model,
    Quant,
    Revision,
    TrustRemoteCode,
    errors_as_messages,
    fail_check,
    messages,
    printable,
    show,
)

_TOKEN_CHARACTERS = 32  # far above any text's mean; the rest of a large file is not worth encoding


def verify(
    model: Model,
    quant: Quant = None,
    file: Annotated[Path | None, typer.Option(help="The text to run on.", show_default="a short sample")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of that file.", show_default="UTF-8, -16 or -32")] = None,
    tokens: Annotated[int, typer.Option(help="The most tokens of it to use.")] = 1024,
    as_json: AsJson = False,
    dtype: Dtype = None,
    device: Device = None,
    max_model_len: MaxModelLen = None,
    trust_remote_code: TrustRemoteCode = False,
    revision: Revision = None,
) -> None:
    """Check each fused op, and the logits, against unfused code. A mismatch exits with 3."""
    with errors_as_messages():
        text = None if file is None else prompts.read_text(file, encoding)[: max(tokens, 1024) * _TOKEN_CHARACTERS]
        # Imported here so that --help does not wait for transformers.
        from torchweld._checkpoint import files
        from torchweld._engine.limits import Options
        from torchweld._engine.settings import Settings
        from torchweld._tools.verify import engine as verification
        from torchweld._tools.verify.results import as_tables

        source = files.resolve(model, revision, trust_remote_code)
        settings = Settings(source, quant, dtype, device, Options(max_model_len))
        result = verification.verify(settings, text, tokens, lambda step: messages.print(printable(step), style="dim"))
    show(result, as_tables(result), as_json)
    fail_check(result.mismatches)
