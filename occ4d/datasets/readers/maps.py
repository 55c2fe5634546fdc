"""The raster maps of a data root: `maps/<scene>.png`, placed by `maps/maps.csv`."""

from functools import lru_cache
from pathlib import Path

from occ4d.datasets.readers.images import read_index_image
from occ4d.datasets.recordings.csv_files import parse_name, parse_number, read_csv
from occ4d.errors import ArgumentError, Occ4dError
from occ4d.structures.raster_map import RasterMap

DIRECTORY, INDEX = "maps", "maps.csv"
COLUMNS = dict(scene=parse_name, x=parse_number, y=parse_number, pixels_per_metre=parse_number)


def read_map(root: str | Path, scene: str) -> RasterMap:
    index, image = Path(root, DIRECTORY, INDEX), Path(root, DIRECTORY, f"{scene}.png")
    if not index.is_file():
        raise Occ4dError(f"{index} is missing. Add the maps, or use a config that reads none.")
    placements = _read_placements(index, index.stat().st_mtime_ns)
    if scene not in placements:
        raise Occ4dError(f"{index} has no row for {scene}. Add it, or use a config without maps.")
    try:
        return RasterMap(read_index_image(image), **placements[scene])
    except ArgumentError as error:
        raise Occ4dError(f"{image}, or its row in {INDEX}: {error}") from None


@lru_cache(maxsize=4)
def _read_placements(index: Path, modification_time: int) -> dict[str, dict[str, float]]:
    placements = {}
    for location, row in read_csv(index, COLUMNS):
        if (scene := row.pop("scene")) in placements:
            raise Occ4dError(f"{location} places {scene} a second time. Remove one row.")
        placements[scene] = row
    return placements
