"""The log type that all readers return, and the checks and files that they share."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.limits import MAX_SWEEP_BYTES
from occ4d.errors import Occ4dError

MAX_RANGE = 1e4  # metres along each axis


@dataclass(frozen=True)
class Scan:
    """One sweep, taken at `time` seconds.

    Attributes:
        points: (P, 3) finite metres in the sensor's frame.
        labels: (P,) uint8 indices of Occ3D's classes, and 255 for a point without one.
    """

    time: float
    world_from_sensor: NDArray[np.float64]
    points: NDArray[np.float32]
    labels: NDArray[np.uint8] | None = None


class Cloud(NamedTuple):
    """The `points` and `labels` of a `Scan` before they are checked, and `source` for messages."""

    source: str
    points: NDArray[np.float32]
    labels: NDArray[np.uint8] | None = None


@dataclass(frozen=True)
class ReaderOptions:
    """The options of `occ4d import` that select what is read. The manual describes them."""

    no_labels: bool = False
    odometry: bool = False
    scan_rate: float | None = None
    topic: str | None = None
    pose_topic: str | None = None
    release: str | None = None
    poses: Path | None = None
    up: str | Sequence[float] | None = None


@dataclass(frozen=True)
class Log:
    """One drive of N scans, which stay on disk until they are iterated.

    Attributes:
        times: (N,) increasing seconds.
        world_from_sensor: (N, 4, 4), with NaN for a scan outside the period that has poses. None
            if the log has no poses.
        read_clouds: yields the clouds at increasing indices.
        pose_source, label_source: where those come from, for the user. Empty without any.
        calibration: the fields of `Mounting` that the log specifies.
        get_boxes: from a scan's index and (4, 4) `ego_from_world` to `SceneWriter.add`'s boxes.
        drops_nan: whether points that are not finite are left out instead of rejected.
    """

    name: str
    times: NDArray[np.float64]
    world_from_sensor: NDArray[np.float64] | None
    read_clouds: Callable[[Sequence[int]], Iterator[Cloud]]
    pose_source: str = ""
    label_source: str = ""
    calibration: Mapping[str, Any] = field(default_factory=dict)
    get_boxes: Callable[[int, NDArray], list[dict[str, Any]]] | None = None
    drops_nan: bool = False

    def iter_clouds(self, indices: Sequence[int]) -> Iterator[Cloud]:
        """Yield the checked clouds at increasing `indices`."""
        for index, (source, points, labels) in zip(indices, self.read_clouds(indices), strict=True):
            if not abs(points).max(initial=0) <= MAX_RANGE:
                is_finite = np.isfinite(points).all(1)
                if not (self.drops_nan or is_finite.all()):
                    raise Occ4dError(
                        f"{source} (frame {index}) has {(~is_finite).sum()} NaN or infinite "
                        "points. Replace the scan, or leave those points out with --drop-nan."
                    )
                points, labels = points[is_finite], None if labels is None else labels[is_finite]
                if abs(points).max(initial=0) > MAX_RANGE:
                    raise Occ4dError(
                        f"{source} (frame {index}) has points beyond {MAX_RANGE:g} m. Give metres "
                        "in the sensor's frame."
                    )
            yield Cloud(source, np.ascontiguousarray(points, np.float32), labels)

    def iter_scans(self, indices: Sequence[int]) -> Iterator[Scan]:
        """Yield the scans at increasing `indices`, which must have poses."""
        assert self.world_from_sensor is not None
        for index, (_, points, labels) in zip(indices, self.iter_clouds(indices), strict=True):
            yield Scan(float(self.times[index]), self.world_from_sensor[index], points, labels)


def get_log_name(directory: Path) -> str:
    return Path(os.path.abspath(directory)).name  # noqa: PTH100 (a link keeps its own name)


def read_records(path: Path, frame: int, dtype: str, width: int) -> NDArray:
    """Return the (P, `width`) numbers of a binary file that has no header."""
    subject, record_size = f"{path} (frame {frame})", np.dtype(dtype).itemsize * width
    try:
        if (size := path.stat().st_size) > MAX_SWEEP_BYTES:
            raise Occ4dError(
                f"{subject} exceeds {MAX_SWEEP_BYTES >> 20} MiB. Give one sweep a file."
            )
        if size == 0 or size % record_size:
            raise Occ4dError(
                f"{subject} is truncated: it has {size} bytes, and a point takes {record_size}. "
                "Copy it again."
            )
        return np.fromfile(path, dtype).reshape(-1, width)
    except OSError as error:
        raise Occ4dError(f"Can't read {subject}: {error.strerror}. Copy it again.") from None


def check_times(times: NDArray[np.float64], source: object) -> None:
    if len(frames := np.flatnonzero(np.diff(times) <= 0) + 1):
        raise Occ4dError(
            f"In {source}, frame {frames[0]} is not later than the one before it. Give each scan "
            "its own time, in increasing order."
        )
