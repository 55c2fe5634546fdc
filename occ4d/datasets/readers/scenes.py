"""The scene and split types that all readers return."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.issues import report_issue
from occ4d.datasets.checks.limits import MAX_NAME_LENGTH
from occ4d.errors import Occ4dError

# Keyframes are up to a fifth of a period early or late. A dropped one leaves a gap of two periods.
DEMO_SCENES = ("demo-train-", "demo-val-")  # how the names of the demo world's scenes start
GAP_PERIODS = 1.5
# The identity pose, which substitutes for a pose that was reported as invalid.
NO_MOTION = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Scene:
    """One drive, oldest frame first.

    Attributes:
        tokens: the N frames' identifiers.
        times: (N,) in seconds.
        world_from_ego: (N, 4, 4) float64 poses, in metres.
    """

    name: str
    tokens: list[str]
    times: NDArray[np.float64]
    world_from_ego: NDArray[np.float64]

    def check_rate(self, period: float) -> None:
        """Report frames that are much closer than `period`, which would mislabel every horizon."""
        if (
            len(self.times) > 1
            and (median_step := np.median(np.diff(self.times))) < period / GAP_PERIODS
        ):
            report_issue(
                self.name,
                f"The frames of {self.name} are {median_step:.2g} s apart, but the config's are "
                f"{period} s. Check that timestamps are in microseconds, or set "
                "metainfo.frame_period.",
            )

    def count_contiguous_frames(self, period: float) -> NDArray[np.int64]:
        """Return the (N, 2) numbers of contiguous frames before and after each frame."""
        run = np.cumsum(np.diff(self.times, prepend=self.times[:1]) > GAP_PERIODS * period)
        first, end = (np.searchsorted(run, run, side) for side in ("left", "right"))
        frames = np.arange(len(run))
        return np.stack([frames - first, end - 1 - frames], axis=1)


@dataclass(frozen=True)
class Split[AnyScene: Scene]:
    """The scenes of one split that a data root contains.

    Attributes:
        scenes_listed: the length of the split's list; more than `len(scenes)` in a partial root.
        synthetic: whether they come from the demo world.
    """

    name: str
    release: str | None
    scenes: list[AnyScene]
    scenes_listed: int
    synthetic: bool


def choose_split(
    splits: Mapping[str, Collection[str]],
    available: Collection[str],
    split: str | None,
    source: Path,
) -> tuple[str, list[str], int]:
    """Return the split's name, its `available` scenes and the number of scenes that it lists.

    If `split` is None, select all scenes.
    """
    if split is None:
        split, splits = "all", {"all": available}
    if unlisted := [name for name in splits if isinstance(splits[name], str)]:
        raise Occ4dError(f"Split {unlisted[0]!r} of {source} is text. Give a list of scene names.")
    available_by_split = {
        name: sorted(set(scenes or ()) & set(available)) for name, scenes in splits.items()
    }
    if not available_by_split.get(split):
        choices = (
            ", ".join(name for name in available_by_split if available_by_split[name]) or "none"
        )
        raise Occ4dError(
            f"{source} has no scene of split {split!r}. It has these splits: {choices}."
        )
    return split, available_by_split[split], len(set(splits[split]))


def check_names(*names: str) -> None:
    if any(name in ("", "..") or name != Path(name).name for name in names):
        raise ValueError("scene names and tokens also name files, so they can't be paths")
    if any(len(name) > MAX_NAME_LENGTH for name in names):
        raise ValueError(f"a name or token has more than {MAX_NAME_LENGTH} characters")
