"""`torchweld explain`."""

import functools
import os
import re
from typing import Annotated, Any

import typer

from torchweld._compiler.report import Report, as_table, fusion_names
from torchweld._ir import gpus
from torchweld._tools.cli.common import (
    AsJson,
    Dtype,
    MaxModelLen,
    Quant,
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
) -> None:
    """Show what fuses in a model's layers, what does not, and why. Needs no weights and no GPU."""
    from torchweld._compiler.backend import entry  # here, so that --help does not wait for the compiler

    with errors_as_messages():
        required = list(map(_requirement, require or ()))
        backend = functools.partial(entry.uncompiled, gpu=None if gpu is None else gpus.named(gpu))
        report = None if weights else _from_config(model, quant, dtype, trust_remote_code, max_model_len, backend)
        if report is None:
            engine = load_engine(model, quant, dtype, "cpu", trust_remote_code, max_model_len, backend=backend)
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


def _from_config(
    name: str, quant: str | None, dtype: str | None, trust_remote_code: bool, max_model_len: int | None, backend: Any
) -> Report | None:
    """None if it takes the weights."""
    messages.print(printable(f"Tracing {name} from its config"), style="dim")
    from torchweld._tools import weightless  # here, so that --help does not wait for transformers

    try:
        return weightless.report(name, quant, dtype, trust_remote_code, max_model_len, backend)
    except weightless.NeedsWeights as error:
        if os.path.isfile(name):
            raise
        messages.print(printable(str(error)), style="dim")
        return None
