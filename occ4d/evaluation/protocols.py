"""Protocols: which windows and frames count, and how classes and time are averaged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from occ4d.errors import Occ4dError
from occ4d.evaluation.iou import AbsentRule, Counts, Fractions, average_defined


@dataclass(frozen=True)
class Protocol:
    """A definition of how to score a split.

    Attributes:
        history, future: the frame counts of a window. A model may use less history.
        horizons: the groups of future frames, from 1, whose counts are pooled. Each is labelled
            with the time of its last frame, unless a mapping gives the labels.
        average: `avg` is the `mean` of the horizons' scores, or the score of their `pooled` counts.
        absent_classes: in mIoU, a class that the labels lack is `skipped`, or counts as `zero` or
            `one`. `skipped-with-misses` also skips a class whose IoU is 0.
        windows: `all` of a scene, only its `first`, or one for each frame, `padded` at the edges.
        dropped: the number of windows at the end of a scene that are not scored.
    """

    name: str
    history: int
    future: int
    horizons: Sequence[Sequence[int]] | Mapping[str, Sequence[int]]
    average: Literal["mean", "pooled"] = "mean"
    absent_classes: AbsentRule = "skipped"
    windows: Literal["all", "first", "padded"] = "all"
    dropped: int = 0

    def __post_init__(self) -> None:
        for key in ("average", "absent_classes", "windows"):
            if getattr(self, key) not in (choices := get_args(Protocol.__annotations__[key])):
                raise Occ4dError(f"Set {key} of protocol {self.name!r} to {', '.join(choices)}.")
        if not self.groups or not all(
            g and 0 < min(g) <= max(g) <= self.future for g in self.groups
        ):
            raise Occ4dError(
                f"Give each horizon of protocol {self.name!r} frames from 1 to {self.future}."
            )

    @property
    def groups(self) -> list[Sequence[int]]:
        return list(self.horizons.values() if isinstance(self.horizons, Mapping) else self.horizons)

    def get_horizon_names(self, period: float) -> list[str]:
        """Return the names of the horizons, followed by `avg`."""
        times = [f"{max(group) * period:g}s" for group in self.groups]
        return [*(self.horizons if isinstance(self.horizons, Mapping) else times), "avg"]

    def is_compatible(self, meta: Mapping[str, Any]) -> bool:
        """Return whether the data set of `meta` has all windows, with no excess history."""
        has_padding = self.windows != "padded" or meta.get("pad_edges", False)
        return self.future == meta["future"] and self.history >= meta["history"] and has_padding

    def includes_window(self, frame: int, contiguous_counts: Sequence[int]) -> bool:
        """Return whether the window whose present is `frame` is scored.

        `contiguous_counts` are the numbers of contiguous frames before and after `frame`.
        """
        before, after = contiguous_counts
        is_complete = before >= self.history - 1 and after >= self.future + self.dropped
        return self.windows == "padded" or (
            is_complete and (self.windows == "all" or frame == self.history - 1)
        )

    def pool_horizons(self, counts: Counts) -> Counts:
        """Return the (horizons, ...) sums of (F, ...) counts."""
        return np.stack([counts[np.subtract(group, 1)].sum(0) for group in self.groups])

    def score_by_horizon(self, counts: Counts, score: Callable[[Counts], Fractions]) -> Fractions:
        """Stack the `score` of each horizon and their average, from (F, ...) counts."""
        return score_pools(self.pool_horizons(counts), score, self.average)


def score_pools(pools: Counts, score: Callable[[Counts], Fractions], average: str) -> Fractions:
    """Stack the `score` of (horizons, ...) counts and their `Protocol.average`."""
    scores = score(pools)
    summary = score(pools.sum(0)) if average == "pooled" else average_defined(scores, 0)
    return np.concatenate([scores, summary[None]])


_STRICT = Protocol("strict", 4, 6, [[2], [4], [6]])
_STRICT_8S = Protocol("strict-8s", 4, 16, [[frame] for frame in range(2, 17, 2)])
_I2WORLD = replace(_STRICT, name="i2world", history=5, absent_classes="skipped-with-misses")
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        _STRICT,
        Protocol("gast", 4, 6, [[1, 2], [3, 4], [5, 6]], "pooled", "zero"),
        replace(_STRICT, name="occworld", history=5, absent_classes="one", dropped=2),
        _I2WORLD,
        replace(_I2WORLD, name="geniedrive", history=4),
        replace(_STRICT, name="dome", absent_classes="one", windows="first"),
        replace(_I2WORLD, name="i2world-padded", windows="padded"),
        _STRICT_8S,
        replace(_STRICT_8S, name="dome-8s", absent_classes="one", windows="first"),
    )
}


def find_protocol(protocol: str | Mapping[str, Any]) -> Protocol:
    """Return the protocol with a registered name, or build one from a mapping of its fields."""
    if not isinstance(protocol, str):
        return Protocol(**protocol)
    if protocol not in PROTOCOLS:
        raise Occ4dError(f"There is no protocol {protocol!r}. Use {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[protocol]


def as_percent(fractions: Fractions) -> list[float | None]:
    return [None if np.isnan(fraction) else 100 * float(fraction) for fraction in fractions]
