"""The page's cards: one for each table, except that tables of one row are listed together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from occ4d.reporting.leaderboard.rows import Key, Machine, Row
from occ4d.reporting.leaderboard.tables import Table, collect_machines, collect_metric_keys

SINGLE_ROWS_HEADING = "Alone in their setting"


@dataclass(frozen=True)
class Card:
    """A collapsible table. `table` is None if the rows have different settings and no ranks."""

    title: str
    rows: list[Row]
    columns: list[Key]
    table: Table | None = None

    @property
    def machines(self) -> list[Machine]:
        return collect_machines(self.rows)


def build_cards(tables: Sequence[Table]) -> dict[tuple[str, str], list[Card]]:
    """Return the cards by section and heading, in the order of the page."""
    cards: dict[tuple[str, str], list[Card]] = defaultdict(list)
    single_rows: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for table in tables:
        if len(table.ranks) > 1:
            card = Card(table.setting.title, list(table.ranks), table.columns, table)
            cards[table.section, table.setting.data_title].append(card)
        else:
            task = "Semantic grids" if table.headline[0] == "mIoU" else "Instances"
            single_rows[table.section, task] += table.ranks
    for (section, task), rows in single_rows.items():
        cards[section, SINGLE_ROWS_HEADING].append(Card(task, rows, collect_metric_keys(rows)))
    sections = list(dict.fromkeys(table.section for table in tables))
    return dict(sorted(cards.items(), key=lambda item: sections.index(item[0][0])))
