"""Group comparable rows into tables, and rank them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from occ4d.configuration.catalogue import STATED_CHOICES
from occ4d.reporting.leaderboard.rows import Key, Machine, Row
from occ4d.reporting.settings import DATASETS, Setting, get_headline_key

PROTOCOLS = (
    *("strict", "gast", "occworld", "i2world", "geniedrive", "dome", "i2world-padded"),
    *("strict-8s", "dome-8s", "lightrocc", "cam4docc"),
)
_METRICS = ("mIoU", "IoU", "AP", "RayIoU", "AP_ctr", "Recall_loc", "TSC", "VPQ")
_SUMMARIES = ("cur", "fut", "avg", "weighted")
LEGEND = (
    "Scores are in percent. Rows share a table only if their data set, split, labels, protocol, "
    "input and trajectory agree, so scores of different tables don't compare. Quoted rows are "
    "copied from their sources, and were not measured with occ4d. ± is the standard deviation over "
    "seeds, and [low, high] the 95 % bootstrap interval over scenes."
)


@dataclass(frozen=True)
class Table:
    """The rows of one setting.

    `ranks` lists the best row first, and ends with the unranked rows, whose rank is None.
    """

    setting: Setting
    ranks: dict[Row, int | None]

    @cached_property  # the page reads it for every row
    def has_measured_rows(self) -> bool:
        return not all(row.quoted for row in self.ranks)

    @property
    def section(self) -> str:
        return "Your results" if self.has_measured_rows else "Published"

    @property
    def headline(self) -> Key:
        return get_headline_key(self.setting.protocol)

    @property
    def columns(self) -> list[Key]:
        """The metrics to show. The charts and the CSV also have the other horizons."""
        return [
            (metric, span)
            for metric, span in collect_metric_keys(self.ranks)
            if span in ("", *_SUMMARIES) or (self.headline[0] == "mIoU" and metric != "RayIoU")
        ]

    @property
    def machines(self) -> list[Machine]:
        return collect_machines(self.ranks)

    @property
    def summary(self) -> str:
        reason, key = self.setting.unranked_reason, " ".join(self.headline)
        return "; ".join(
            [f"Unranked: {reason}" if reason else f"Ranked by {key}", *self.setting.details]
        )


@dataclass(frozen=True)
class Board:
    """All tables, and a description of each benchmark that matches no result."""

    tables: Sequence[Table]
    unmatched_benchmarks: Sequence[str]


def build_tables(rows: Iterable[Row]) -> list[Table]:
    """Group `rows` into tables: the user's first, and those of the same data adjacent."""
    groups: dict[Setting, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.setting].append(row)
    return sorted(
        (Table(setting, _rank_rows(setting_rows)) for setting, setting_rows in groups.items()),
        key=_get_table_sort_key,
    )


def collect_metric_keys(rows: Iterable[Row]) -> list[Key]:
    """Return the key of every metric in `rows`, with a metric's horizons before its summaries."""

    def get_sort_key(key: Key) -> tuple[Any, ...]:
        metric, span = key
        summary = _SUMMARIES.index(span) if span in _SUMMARIES else -1
        return _METRICS.index(metric), summary, parse_horizon_seconds(span) or 0

    return sorted(dict.fromkeys(key for row in rows for key in row.metrics), key=get_sort_key)


def collect_machines(rows: Iterable[Row]) -> list[Machine]:
    return sorted({machine for row in rows for machine in row.ms})


def parse_horizon_seconds(span: str) -> float | None:
    """Return the horizon of `span` in seconds, or None if it is a summary such as `avg`."""
    match = re.fullmatch(r"\d{1,6}(\.\d{1,6})?s", span)
    return float(span[:-1]) if match else 0.0 if span == "cur" else None


def _rank_rows(rows: Sequence[Row]) -> dict[Row, int | None]:
    # Papers print two decimals, so a finer difference can't break a tie.
    scores = {row: round(row.score.mean, 2) if row.score else -math.inf for row in rows}
    ranked = {
        row: scores[row] for row in rows if not (row.unranked_reason or row.setting.unranked_reason)
    }
    rank_by_score: dict[float, int] = {}
    for rank, score in enumerate(sorted(ranked.values(), reverse=True), 1):
        rank_by_score.setdefault(score, rank)
    return {
        row: rank_by_score[scores[row]] if row in ranked else None
        for row in sorted(rows, key=lambda row: (row not in ranked, -scores[row], row.name))
    }


def _get_table_sort_key(table: Table) -> tuple[Any, ...]:
    def get_choice_order(choices: Iterable[str], choice: str) -> tuple[int, str]:
        return [*choices, choice].index(choice), choice

    setting = table.setting
    return (
        *(
            not table.has_measured_rows,
            bool(setting.extent),
            get_choice_order(DATASETS, setting.dataset),
        ),
        *(setting.data_title, get_choice_order(PROTOCOLS, setting.protocol)),
        *(
            get_choice_order(STATED_CHOICES[key], vars(setting)[key])
            for key in ("input", "trajectory")
        ),
        repr(setting),
    )
