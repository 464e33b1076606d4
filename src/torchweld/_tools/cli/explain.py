"""`torchweld explain`."""

import functools
import os
import re
from typing import Annotated, Any

import typer

from torchweld._compiler.report import as_table, fusion_names
from torchweld._ir import gpus
from torchweld._tools.cli.common import (
    AsJson,
    Dtype,
    MaxModelLen,
    Quant,
    Revision,
    TrustRemoteCode,
    errors_as_messages,
    fail_check,
    load_engine,
    messages,
    printable,
    show,
)


def explain(
    model: Annotated[str, typer.Argument(help="A model's folder, its name on the Hugging Face Hub, or a config file.")],
    quant: Quant = None,
    dtype: Dtype = None,
    gpu: Annotated[str | None, typer.Option(help=f"Report for this GPU: {', '.join(gpus.NAMED)}.")] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="FUSION=COUNT", help="Exit with 3 if fewer fuse; repeat for more.")
    ] = None,
    weights: Annotated[bool, typer.Option("--weights", help="Load the checkpoint, not only its config.")] = False,
    as_json: AsJson = False,
    max_model_len: MaxModelLen = None,
    trust_remote_code: TrustRemoteCode = False,
    revision: Revision = None,
) -> None:
    """Show what fuses in a model's layers, what does not, and why. Needs no weights and no GPU."""
    # Imported here so that --help does not wait for the compiler and transformers.
    from torchweld._checkpoint import files
    from torchweld._compiler.backend import entry
    from torchweld._hf.loading import quantized
    from torchweld._tools import weightless

    with errors_as_messages():
        required = list(map(_requirement, require or ()))
        target = None if gpu is None else gpus.named(gpu)
        backend, report = functools.partial(entry.uncompiled, gpu=target), None
        if not weights:
            messages.print(printable(f"Tracing {model} from its config"), style="dim")
            source = files.resolve(model, revision, trust_remote_code, may_be_config=True)
            try:
                report = weightless.report(source, quant, dtype, max_model_len, backend, target)
            except weightless.NeedsWeights as error:
                if os.path.isfile(model):
                    raise
                messages.print(printable(str(error)), style="dim")
        if report is None:
            with quantized.as_if_on(target):
                engine: Any = load_engine(
                    model, quant, dtype, "cpu", revision, trust_remote_code, max_model_len, backend=backend
                )
            report = engine.report
    show(report, as_table(report), as_json)
    counts = report.counts
    fail_check(
        [
            f"{name} fused {counts[name]} times, but {least} are required"
            for name, least in required
            if counts[name] < least
        ]
    )


def _requirement(text: str) -> tuple[str, int]:
    if not (parts := re.fullmatch(r"(\w+)=([0-9]+)", text)):
        raise ValueError(f"--require takes FUSION=COUNT, such as norm_quant=64, but got {text!r}")
    fusion_names([parts[1]])
    return parts[1], int(parts[2])
