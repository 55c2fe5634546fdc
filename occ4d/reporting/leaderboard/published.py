"""Rows from the papers, which `published.yml` lists."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from occ4d.reporting.leaderboard.rows import Key, Machine, Row, Score
from occ4d.reporting.schema import Labels
from occ4d.reporting.settings import OFFICIAL_WINDOWS, Setting, serialise_labels


def iter_published_rows() -> Iterator[Row]:
    for table in yaml.safe_load(Path(__file__).with_name("published.yml").read_bytes()):
        for row in table["rows"]:
            yield _build_row(table | row)


def _build_row(row: Mapping[str, Any]) -> Row:
    dataset, protocol, labels = row["dataset"], row["protocol"], row.get("labels", "")
    period = row.get("frame_period", 0.5)
    setting = Setting(
        dataset=dataset,
        format=dataset,
        split="val",
        frame_period=period,
        protocol=protocol,
        input=row["input"],
        trajectory=row["trajectory"],
        windows=OFFICIAL_WINDOWS.get((dataset, "val", period, protocol)),
        labels=labels if isinstance(labels, str) else serialise_labels(Labels(**labels)),
    )
    metrics: dict[Key, Score] = {}
    for metric, values in row["scores"].items():
        spans, values = (row["spans"], values) if isinstance(values, list) else ([""], [values])
        span_values = zip(spans, values, strict=True)
        metrics |= {
            (metric, span): Score(value) for span, value in span_values if value is not None
        }
    return Row(
        method=row["method"],
        setting=setting,
        metrics=metrics,
        source=row["source"],
        ms={Machine(row["hardware"], "precision unknown"): row["ms"]} if "ms" in row else {},
        quoted=True,
        tuned_on_val=row.get("tuned_on_val", False),
        note=row.get("note", ""),
        unconfirmed=row.get("unconfirmed", ""),
    )
