"""A frame's LiDAR scan in a recording, against which forecasts of depth are scored."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from occ4d.errors import Occ4dError
from occ4d.fileio.archives import NUMBERS, open_archive, write_archive

MAX_SCORED_RAYS = 10_000  # of a scan
HINT = "Import the log again, or remove the scene's directory scans/ to score without it."


def write_scan(path: Path, points: ArrayLike, origin: ArrayLike) -> None:
    arrays = dict(points=np.asarray(points, np.float32), origin=np.asarray(origin, np.float32))
    shapes = arrays["points"].shape[1:], arrays["origin"].shape
    if shapes != ((3,), (3,)) or not all(np.isfinite(a).all() for a in arrays.values()):
        raise Occ4dError("Give `points` as (P, 3) and `origin` as (3,) finite metres.")
    write_archive(
        path, arrays, zipfile.ZIP_STORED
    )  # floats take long to deflate, and barely shrink


def read_scored_rays(path: str) -> NDArray[np.float32]:
    """Return (R, 6) rows of a ray's origin and its point: all rays, or a fixed random sample."""
    with open_archive(path, HINT) as archive:
        points = archive.read("points", (None, 3), NUMBERS)
        origin = archive.read("origin", (3,), NUMBERS)
        if not (np.isfinite(points).all() and np.isfinite(origin).all()):
            raise archive.build_error("has NaN or infinite coordinates")
    if len(points) > MAX_SCORED_RAYS:  # at random, since a stride would select some beams only
        points = np.random.default_rng(0).choice(points, MAX_SCORED_RAYS, replace=False)
    return np.hstack([np.broadcast_to(origin, points.shape), points], dtype=np.float32)
