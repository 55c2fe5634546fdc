"""The overview: the user's results side by side, and why each is not ranked with others."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from occ4d.reporting.leaderboard.rows import Row
from occ4d.reporting.leaderboard.tables import Table
from occ4d.reporting.settings import INPUT_FIELDS, Setting


class Cell(NamedTuple):
    """A row, and its rank in its table as text."""

    row: Row
    table: Table
    standing: str


class Line(NamedTuple):
    """One result. `row` is that of its first protocol."""

    row: Row
    cells: dict[str, Cell]
    reasons: list[str]


@dataclass(frozen=True)
class Overview:
    """The results on one data set. `reasons` are those that apply to every line."""

    title: str
    protocols: list[str]
    lines: list[Line]
    reasons: list[str]


def build_overviews(tables: Sequence[Table]) -> list[Overview]:
    groups: dict[tuple[str, ...], dict[tuple[str, ...], dict[str, Cell]]] = defaultdict(dict)
    for table in (table for table in tables if table.has_measured_rows):
        setting, ranked_count = table.setting, sum(map(bool, table.ranks.values()))
        lines = groups[setting.data_title, setting.fingerprint, setting.content, setting.labels]
        for row, rank in table.ranks.items():
            if not row.quoted:
                standing = f"{rank} of {ranked_count}" if ranked_count > 1 else "alone"
                cells = lines.setdefault((row.name, row.source), {})
                cells[setting.protocol] = Cell(row, table, standing if rank else "unranked")
    published = [table.setting for table in tables if any(row.quoted for row in table.ranks)]
    overviews = []
    for (title, *_), results in groups.items():
        ranked_cells = [
            cell
            for cells in results.values()
            for cell in cells.values()
            if cell.table.ranks[cell.row]
        ]
        # By protocol, a result of the largest table. The stable sort keeps the first of equals.
        ranked_cells.sort(key=lambda cell: -len(cell.table.ranks))
        peers = {cell.row.setting.protocol: cell.row for cell in reversed(ranked_cells)}
        reasons = [
            list(dict.fromkeys(_iter_reasons(list(cells.values()), published, peers)))
            for cells in results.values()
        ]
        common = [reason for reason in reasons[0] if all(reason in other for other in reasons)]
        result_lines = [
            Line(
                next(iter(cells.values())).row, cells, [r for r in line_reasons if r not in common]
            )
            for cells, line_reasons in zip(results.values(), reasons, strict=True)
        ]
        protocols = dict.fromkeys(protocol for cells in results.values() for protocol in cells)
        overviews.append(Overview(title, list(protocols), result_lines, common))
    return overviews


def _iter_reasons(
    cells: Sequence[Cell], published: Sequence[Setting], peers: Mapping[str, Row]
) -> Iterator[str]:
    """Explain why a result has no rank, or none among the published rows or the user's others."""
    for row, table, _ in cells:
        if reason := table.setting.unranked_reason or row.unranked_reason:
            yield f"Unranked: {reason}."
    if all(cell.standing == "unranked" for cell in cells):
        return
    settings = [cell.table.setting for cell in cells]
    if published and not any(setting in published for setting in settings):
        candidates = [
            setting.describe_differences(other)
            for setting in settings
            for other in published
            if other.protocol == setting.protocol
        ]
        closest = min(candidates, key=len, default=dict(protocol="none has this protocol"))
        yield f"Not ranked with published rows: {_summarise_differences(closest)}."
    peer = peers.get(settings[0].protocol)
    if peer and (differences := settings[0].describe_differences(peer.setting)):
        yield f"Not ranked with {peer.name}: {_summarise_differences(differences)}."


def _summarise_differences(differences: Mapping[str, str]) -> str:
    """Return the first difference in the data, from which the others follow, or those in input."""
    data_reasons = [text for name, text in differences.items() if name not in INPUT_FIELDS]
    return "; ".join(data_reasons[:1] or differences.values())
