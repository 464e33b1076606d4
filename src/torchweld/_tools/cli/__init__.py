"""The `torchweld` command. Results go to standard output, and all else to standard error."""

import typer

from torchweld._tools.cli import bench
from torchweld._tools.cli.explain import explain
from torchweld._tools.cli.generate import generate
from torchweld._tools.cli.verify import verify

app = typer.Typer(
    help="Fused kernels for quantized inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(explain)
app.command()(verify)
app.add_typer(bench.app, name="bench")


def main() -> None:
    app(prog_name="torchweld")
