"""Plain-text tables."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED_WIDTH = 1_000_000  # in characters, so that no cell is wrapped or truncated


def format_table(
    rows: Sequence[Sequence[str]], label_column_count: int = 1, min_widths: Sequence[int] = ()
) -> str:
    """Align `rows` in columns that are two spaces apart, omitting empty columns.

    Args:
        rows: the cells, including any header. They are literal text, never markup.
        label_column_count: the number of leading columns to align left. The others align right.
        min_widths: the minimum widths of the leading columns, in characters.
    """
    columns = {index: cells for index, cells in enumerate(zip(*rows, strict=True)) if any(cells)}
    column_formats = [
        Column(
            justify="left" if index < label_column_count else "right",
            min_width=min_widths[index] if index < len(min_widths) else None,
            no_wrap=True,
        )
        for index in columns
    ]
    table = Table(*column_formats, box=None, show_header=False, pad_edge=False)
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, row))
    output = io.StringIO()
    Console(
        file=output, width=_UNLIMITED_WIDTH, height=1, color_system=None, force_jupyter=False
    ).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
