"""Write a scene's raster map into a data root."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image

from occ4d.datasets.checks.limits import IMAGE_SIZE_LIMITS, is_valid_image_size
from occ4d.datasets.readers import maps
from occ4d.datasets.recordings.csv_files import parse_name, read_cells, read_csv, write_csv
from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path
from occ4d.structures.raster_map import RasterMap


def validate_map(scene: str, raster_map: RasterMap) -> None:
    """Raise unless the reader would accept the map under the name `scene`."""
    if not isinstance(raster_map, RasterMap):
        raise Occ4dError("Give `raster_map` as occ4d.RasterMap(values, x, y, pixels_per_metre).")
    if not is_valid_image_size(shape := raster_map.values.shape):
        raise Occ4dError(f"`raster_map` has shape {shape}. Use {IMAGE_SIZE_LIMITS}.")
    if parse_name(scene) != scene:
        raise Occ4dError(f"{maps.INDEX} cannot name {scene!r}. Use only single, inner spaces.")


def write_map(root: Path, scene: str, raster_map: RasterMap) -> None:
    """Write `maps/<scene>.png`, and add or replace the scene's row in `maps/maps.csv`."""
    index = root / maps.DIRECTORY / maps.INDEX
    placement = raster_map.x, raster_map.y, raster_map.pixels_per_metre
    cells = dict(zip(maps.COLUMNS, [scene, *map(float, placement)], strict=True))
    with atomic_path(index.with_name(f"{scene}.png")) as temporary_path:
        Image.fromarray(raster_map.values).save(temporary_path)
        with _lock_directory(index.parent):
            titles, rows = _read_other_rows(index, scene)
            rows.append((scene, [str(cells.get(title.lower(), "")) for title in titles]))
            write_csv(index, titles, [row for _, row in sorted(rows)])


def _read_other_rows(index: Path, scene: str) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Return the titles, and the name and cells of each other scene, with any extra columns."""
    if not index.exists():
        return list(maps.COLUMNS), []
    names = [row["scene"] for _, row in read_csv(index, maps.COLUMNS)]
    titles, rows = read_cells(index)
    return titles, [
        (name, cells) for name, (_, cells) in zip(names, rows, strict=True) if name != scene
    ]


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other threads and processes, which would otherwise overwrite each other's rows."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
