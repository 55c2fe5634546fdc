"""Latencies by machine. They do not depend on the protocol, so they compare across tables."""

from collections import defaultdict
from collections.abc import Sequence

from occ4d.reporting.leaderboard.rows import Machine, Row
from occ4d.reporting.leaderboard.tables import Table

# Each entry has the rows of one timed model, one for each of its protocols.
Latencies = dict[Machine, list[list[Row]]]


def collect_latencies(tables: Sequence[Table]) -> Latencies:
    """Return every timed model of each named machine, the fastest first."""
    models: dict[Machine, dict[tuple[float, str], list[Row]]] = defaultdict(dict)
    for row in (row for table in tables for row in table.ranks):
        for machine, ms in row.ms.items():
            if machine.named:
                models[machine].setdefault((ms, row.name), []).append(row)
    return {
        machine: [rows_by_model[key] for key in sorted(rows_by_model)]
        for machine, rows_by_model in models.items()
    }


def select_complete_machines(table: Table, latencies: Latencies) -> list[Machine]:
    """Return the machines whose timed models are all scored in `table`.

    A chart of only some of them would present a slow model as the fastest.
    """
    return [
        machine
        for machine in table.machines
        if machine in latencies
        and len(latencies[machine])
        == sum(machine in row.ms and row.score is not None for row in table.ranks)
    ]
