"""A row of the leaderboard: one method's metrics in one setting."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from occ4d.reporting.settings import Setting, get_headline_key

Key = tuple[str, str]  # a metric and its span, such as ("mIoU", "1s"), or ("TSC", "")


@dataclass(frozen=True)
class Score:
    """A score in percent.

    `spread` is the standard deviation over seeds, and `interval` the confidence interval over
    scenes.
    """

    mean: float
    spread: float | None = None
    interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        return " ".join([f"{self.mean:.2f}", *self.annotations])

    @property
    def annotations(self) -> list[str]:
        spread = [] if self.spread is None else [f"± {self.spread:.2f}"]
        return spread + (["[{:.2f}, {:.2f}]".format(*self.interval)] if self.interval else [])


@dataclass(frozen=True, order=True)
class Machine:
    """The hardware and precision of a latency.

    Latencies are comparable only on one machine. A machine that isn't `named` may represent
    several.
    """

    hardware: str
    precision: str
    named: bool = True

    def __str__(self) -> str:
        return f"{self.hardware}, {self.precision}"


@dataclass(frozen=True, eq=False)
class Row:
    """A row of a table.

    Attributes:
        source: the paper and table that it is quoted from, or the files that it was read from.
        variant: what distinguishes it from other rows of the same method in its table.
        unconfirmed: why a quoted row may not belong in its table.
    """

    method: str
    setting: Setting
    metrics: Mapping[Key, Score]
    source: str
    ms: Mapping[Machine, float] = field(default_factory=dict)
    quoted: bool = False
    tuned_on_val: bool = False
    seeds: int = 1
    variant: str = ""
    note: str = ""
    unconfirmed: str = ""

    @property
    def name(self) -> str:
        return f"{self.method} ({self.variant})" if self.variant else self.method

    @property
    def score(self) -> Score | None:
        return self.metrics.get(get_headline_key(self.setting.protocol))

    @property
    def unranked_reason(self) -> str:
        """The reason why this row is unranked in a ranked table, or an empty string."""
        missing = "" if self.score else f"no {' '.join(get_headline_key(self.setting.protocol))}"
        return self.unconfirmed or missing

    @property
    def tags(self) -> list[str]:
        tags = ["quoted"] if self.quoted else []
        if self.seeds > 1:
            tags.append(f"{self.seeds} seeds")
        if self.tuned_on_val:
            tags.append("tuned on val")
        return tags

    @property
    def remarks(self) -> str:
        return "; ".join(
            filter(None, [self.unranked_reason and f"unranked: {self.unranked_reason}", self.note])
        )
