"""`torchweld explain`."""

from typing import Annotated

import typer
from rich.console import Console

from torchweld._cli.common import Dtype, Model, Quant, errors_as_messages, start_engine
from torchweld._report import as_table


def explain(
    model: Model,
    quant: Quant = None,
    dtype: Dtype = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every remark as JSON.")] = False,
) -> None:
    """Show what fuses in a model's layers, what does not, and why. Needs no GPU."""
    with errors_as_messages():
        report = start_engine(model, quant, dtype, "cpu").report
    console = Console()
    if as_json:
        print(report.to_json())
    elif console.is_terminal:
        console.print(as_table(report))
    else:
        print(report)
