"""The leaderboard as Markdown and as CSV. Names are escaped, so they stay literal text."""

from collections.abc import Sequence
from typing import Any

from occ4d.reporting.leaderboard.rows import Key, Row
from occ4d.reporting.leaderboard.tables import (
    LEGEND,
    Board,
    Table,
    collect_machines,
    collect_metric_keys,
)
from occ4d.reporting.markup import (
    escape_formula,
    escape_markdown,
    format_csv_rows,
    format_markdown_table,
)


def format_markdown(board: Board) -> str:
    blocks, data = ["# Leaderboard", LEGEND], None
    for table in board.tables:
        title = f"{table.section}: {table.setting.data_title}"
        if title != data:
            blocks.append(f"## {escape_markdown(data := title)}")
        blocks += [
            f"### {escape_markdown(table.setting.title)}",
            f"{escape_markdown(table.summary)}.",
        ]
        blocks.append(_format_markdown_table(table))
    if board.unmatched_benchmarks:
        lines = "\n".join(f"- Timed {escape_markdown(line)}" for line in board.unmatched_benchmarks)
        blocks += ["## Benchmarks that match no result", lines]
    return "\n\n".join(blocks) + "\n"


def format_csv(board: Board) -> str:
    """Return one line for each row of each table. Ranks are comparable only within one `table`."""
    rows = [row for table in board.tables for row in table.ranks]
    records = [
        _build_csv_record(number, table, row)
        for number, table in enumerate(board.tables, 1)
        for row in table.ranks
    ]
    keys = collect_metric_keys(rows)
    metric_cells = [_format_csv_metrics(row, keys) for row in rows]
    filled = [name for name in metric_cells[0] if any(cells[name] for cells in metric_cells)]
    machines = collect_machines(rows)
    header = [*records[0], *filled, *(f"ms on {machine}" for machine in machines)]
    lines = [list(map(escape_formula, header))]
    for row, record, cells in zip(rows, records, metric_cells, strict=True):
        numbers = [
            *(cells[name] for name in filled),
            *(_format_number(row.ms.get(m)) for m in machines),
        ]
        lines.append([*map(escape_formula, record.values()), *numbers])
    return format_csv_rows(lines)


def _format_markdown_table(table: Table) -> str:
    columns, machines = table.columns, table.machines
    titles = [*map(_format_title, columns), *(f"ms on {machine}" for machine in machines)]
    lines = [["Rank", "Method", *map(escape_markdown, titles), "Notes", "Source"]]
    for row, rank in table.ranks.items():
        lines.append(
            [
                *(str(rank or "-"), escape_markdown(row.name)),
                *(str(row.metrics.get(key, "-")) for key in columns),
                *(_format_number(row.ms.get(machine)) or "-" for machine in machines),
                escape_markdown("; ".join(filter(None, [*row.tags, row.remarks]))),
                escape_markdown(row.source),
            ]
        )
    return format_markdown_table(lines, [True, False, *[True] * len(titles), False, False])


def _build_csv_record(number: int, table: Table, row: Row) -> dict[str, Any]:
    setting = table.setting
    return dict(
        table=number,
        rank=table.ranks[row],
        method=row.method,
        variant=row.variant,
        data=setting.data_title,
        protocol=setting.protocol,
        input=f"{setting.input} {setting.cameras}".strip(),
        trajectory=setting.trajectory,
        details="; ".join(setting.details),
        quoted=row.quoted,
        tuned_on_val=row.tuned_on_val,
        seeds=None if row.quoted else row.seeds,
        unranked="; ".join(filter(None, [setting.unranked_reason, row.unranked_reason])),
        note=row.note,
        source=row.source,
    )


def _format_csv_metrics(row: Row, keys: Sequence[Key]) -> dict[str, str]:
    cells = {}
    for key in keys:
        score = row.metrics.get(key)
        values = (
            (score.mean, score.spread, *(score.interval or (None, None))) if score else [None] * 4
        )
        for suffix, value in zip(("", " sd", " low", " high"), values, strict=True):
            cells[_format_title(key) + suffix] = _format_number(value)
    return cells


def _format_title(key: Key) -> str:
    return " ".join(filter(None, key))


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
