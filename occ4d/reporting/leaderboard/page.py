"""The leaderboard as one self-contained HTML page."""

import base64
import hashlib
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from occ4d.reporting.leaderboard import charts
from occ4d.reporting.leaderboard.cards import Card, build_cards
from occ4d.reporting.leaderboard.latencies import collect_latencies, select_complete_machines
from occ4d.reporting.leaderboard.overview import build_overviews
from occ4d.reporting.leaderboard.sources import find_source_url
from occ4d.reporting.leaderboard.tables import LEGEND, Board
from occ4d.reporting.settings import get_headline_key

_ASSETS = Path(__file__).parent / "assets"


def format_html(board: Board) -> str:
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    latencies = collect_latencies(board.tables)
    glossary = yaml.safe_load((_ASSETS / "terms.yml").read_bytes())
    rows = [row for table in board.tables for row in table.ranks]
    # The macros are in imported templates, which receive only globals.
    templates.globals |= dict(
        charts=charts,
        index_items=_index_items,
        row_indices=_index_items(rows),
        get_headline_key=get_headline_key,
        find_source_url=find_source_url,
        list_charts=lambda table: list(
            charts.iter_charts(table, select_complete_machines(table, latencies))
        ),
        select_terms=lambda card: _select_terms(card, glossary),
    )
    script = (_ASSETS / "page.js").read_text("utf-8")
    return templates.get_template("page.html").render(
        overviews=build_overviews(board.tables),
        cards=build_cards(board.tables),
        latencies=latencies,
        glossary=glossary,
        protocols=dict.fromkeys(table.setting.protocol for table in board.tables),
        unmatched_benchmarks=board.unmatched_benchmarks,
        legend=LEGEND,
        style=(_ASSETS / "page.css").read_text("utf-8"),
        script=script,
        # The browser then runs this script and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _select_terms(card: Card, glossary: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Return the definitions of the terms that `card` shows."""
    used = {part for key in card.columns for part in key} | ({"ms"} if card.machines else set())
    for row in card.rows:
        setting = row.setting
        used |= {setting.protocol, f"{setting.input} input", f"{setting.trajectory} trajectory"}
        used |= {*row.tags, "unranked" if row.unranked_reason or setting.unranked_reason else ""}
    return {
        term: text for terms in glossary.values() for term, text in terms.items() if term in used
    }


def _index_items(items: Iterable[Hashable]) -> dict[Hashable, int]:
    """Map each distinct item to its index. `list.index` in a template's loop is quadratic."""
    return {item: index for index, item in enumerate(dict.fromkeys(items))}
