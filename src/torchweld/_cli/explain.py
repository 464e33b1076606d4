"""`torchweld explain`."""

from typing import Annotated

import typer
from rich.console import Console

from torchweld._cli.common import (
    Dtype,
    MaxModelLen,
    Model,
    Quant,
    TrustRemoteCode,
    compile_engine,
    errors_as_messages,
    load_engine,
)
from torchweld._report import as_table


def explain(
    model: Model,
    quant: Quant = None,
    dtype: Dtype = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every remark as JSON.")] = False,
    max_model_len: MaxModelLen = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Show what fuses in a model's layers, what does not, and why. Needs no GPU."""
    with errors_as_messages():
        engine = load_engine(model, quant, dtype, "cpu", trust_remote_code, max_model_len)
        compile_engine(engine, batches=False)
    report = engine.report
    console = Console()
    if as_json:
        print(report.to_json())
    elif console.is_terminal:
        console.print(as_table(report))
    else:
        print(report)
