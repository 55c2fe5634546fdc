"""A comparison as plain text, Markdown, LaTeX and CSV."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from occ4d.fileio.text_tables import format_table
from occ4d.reporting.comparison.differences import GROUPS, Difference
from occ4d.reporting.comparison.report import Comparison
from occ4d.reporting.markup import (
    escape_formula,
    escape_latex,
    escape_markdown,
    format_csv_rows,
    format_markdown_table,
    replace_control_characters,
)

MARKDOWN_HEADING = "# Comparison"
LATEX_HEADING = r"% Comparison. It needs \usepackage{booktabs}."
CSV_COLUMNS = (
    *("method", "reference", "protocol", "group", "metric", "name", "reference_score", "score"),
    *("difference", "low", "high", "frame", "reference_command", "command", "note"),
)
_LEGEND = (
    "Scores are in percent. The 95 % interval of a difference is over scenes, not over seeds; "
    "* marks one that excludes 0."
)


class Section(NamedTuple):
    """A table. `rows` starts with the header, and only the first column contains names."""

    title: str
    rows: list[list[str]]


def format_plain_text(comparisons: Sequence[Comparison]) -> str:
    blocks = []
    for comparison in comparisons:
        blocks.append([comparison.title, comparison.description, *comparison.notes])
        for title, (header, *rows) in _iter_sections(comparison):
            cells = [[title, *header[1:]], *([f"  {row[0]}", *row[1:]] for row in rows)]
            table = format_table([list(map(replace_control_characters, row)) for row in cells])
            blocks.append(table.splitlines())
        if commands := _list_commands(comparison):
            blocks.append(["Draw them with:", *commands])
    blocks.append([_LEGEND])
    return "\n\n".join("\n".join(map(replace_control_characters, lines)) for lines in blocks)


def format_markdown(comparisons: Sequence[Comparison]) -> str:
    blocks = [MARKDOWN_HEADING, escape_markdown(_LEGEND)]
    for comparison in comparisons:
        blocks += [f"## {escape_markdown(comparison.title)}"]
        blocks += [f"Data: {escape_markdown(comparison.description)}."]
        blocks += [f"Note: {escape_markdown(note)}" for note in comparison.notes]
        for title, rows in _iter_sections(comparison):
            # The other cells are numbers, whose brackets are not markup.
            lines = [[*map(escape_markdown, rows[0])]]
            lines += [[escape_markdown(row[0]), *row[1:]] for row in rows[1:]]
            is_numeric = [index > 0 for index in range(len(rows[0]))]
            blocks += [f"### {title}", format_markdown_table(lines, is_numeric)]
        if commands := _list_commands(comparison):
            # No command starts with a backtick or has a line break, so none can end the block.
            blocks.append("\n".join(["```bash", *commands, "```"]))
    return "\n\n".join(blocks) + "\n"


def format_latex(comparisons: Sequence[Comparison]) -> str:
    """Return one float for each table, to include with `\\input`. Commands are comments."""
    blocks = [LATEX_HEADING]
    for comparison in comparisons:
        for index, (title, rows) in enumerate(_iter_sections(comparison)):
            caption = (
                f"{title}: the method {comparison.entry.name} against the reference "
                f"{comparison.reference.name}."
            )
            if index == 0:
                caption += " ".join([f" {comparison.description}.", _LEGEND, *comparison.notes])
            header, *body = [
                # Two config names would exceed the page's width, and the caption has them.
                ["", "reference", "method", *map(escape_latex, rows[0][3:])],
                *([escape_latex(row[0]), *map(_format_latex_number, row[1:])] for row in rows[1:]),
            ]
            lines = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{escape_latex(caption)}}}"]
            lines += [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule"]
            lines += [" & ".join(header) + r" \\", r"\midrule"]
            lines += [" & ".join(row) + r" \\" for row in body]
            blocks.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}"]))
        if commands := _list_commands(comparison):
            blocks.append("\n".join(f"% {command}" for command in commands))
    return "\n\n".join(blocks) + "\n"


def format_csv(comparisons: Sequence[Comparison]) -> str:
    lines: list[Sequence[str]] = [CSV_COLUMNS]
    for comparison in comparisons:
        entry = comparison.entry
        names = dict(method=entry.name, reference=comparison.reference.name)
        names["protocol"] = entry.setting.protocol
        records = [_build_csv_record(difference) for difference in comparison.differences]
        for loss in comparison.losses:
            commands = dict(reference_command=loss.reference_command, command=loss.command)
            records.append(_build_csv_record(loss.difference) | dict(frame=loss.frame) | commands)
        notes = [comparison.description, *comparison.notes]
        records += [dict(group="note", note=note) for note in notes]
        for record in records:
            lines.append([_format_csv_cell((names | record).get(name)) for name in CSV_COLUMNS])
    return format_csv_rows(lines)


def _build_csv_record(difference: Difference) -> dict[str, object]:
    low, high = difference.interval or (None, None)
    scores = dict(reference_score=difference.reference_score, score=difference.score)
    return difference.key._asdict() | scores | dict(difference=difference.value, low=low, high=high)


def _format_csv_cell(value: object) -> str:
    if isinstance(value, float):  # a negative number is not a formula
        return "" if math.isnan(value) else f"{value:z.4f}"
    return escape_formula(value)


def _iter_sections(comparison: Comparison) -> Iterator[Section]:
    header = ["", comparison.reference.name, comparison.entry.name, "difference"]
    has_intervals = any(difference.interval for difference in comparison.differences)
    for group in GROUPS:
        rows = [[*header, *["95 % interval"] * has_intervals]]
        for difference in comparison.differences:
            if difference.key.group == group:
                _, metric, name = difference.key
                label = name if group == "class" else f"{metric} {name}".strip()
                interval = [_format_interval(difference)] * has_intervals
                rows.append([label, *_format_scores(difference), *interval])
        if len(rows) > 1:
            titles = {"overall": "Overall", "class": "IoU by class"}
            yield Section(titles.get(group, f"By {group}"), rows)
    if comparison.losses:
        rows = [
            [loss.difference.key.name, *_format_scores(loss.difference), str(loss.frame)]
            for loss in comparison.losses
        ]
        metric = comparison.losses[0].difference.key.metric
        yield Section(f"Largest {metric} losses", [[*header, "worst frame"], *rows])


def _list_commands(comparison: Comparison) -> list[str]:
    pairs = ((loss.reference_command, loss.command) for loss in comparison.losses)
    return [command for pair in pairs for command in pair if command]


def _format_scores(difference: Difference) -> list[str]:
    values = (difference.reference_score, ""), (difference.score, ""), (difference.value, "+")
    return ["-" if math.isnan(value) else f"{value:{sign}z.2f}" for value, sign in values]


def _format_interval(difference: Difference) -> str:
    if difference.interval is None:
        return "-"
    low, high = difference.interval
    return f"{'* ' * (low > 0 or high < 0)}[{low:+z.2f}, {high:+z.2f}]"


def _format_latex_number(text: str) -> str:
    return "--" if text == "-" else f"${text.replace('* ', '{}^*')}$"
