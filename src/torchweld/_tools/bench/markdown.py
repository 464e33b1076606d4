"""Tables in Markdown."""

from collections.abc import Sequence


def table(heading: Sequence[str], *rows: Sequence[str]) -> list[str]:
    """Its lines. The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    cells = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in (heading, rule, *rows))
    return [f"| {' | '.join(line)} |" for line in cells]
