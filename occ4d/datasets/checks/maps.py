"""Checks of a root's raster maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from occ4d.datasets.checks.issues import ValidationIssue, collect_issues
from occ4d.datasets.readers import maps
from occ4d.datasets.readers.scenes import Scene
from occ4d.datasets.recordings.csv_files import read_csv
from occ4d.errors import Occ4dError
from occ4d.structures.raster_map import RasterMap

MIN_MAPPED_FRACTION = 0.5  # of a drive's positions, on values other than "nothing"
_HINT = "Check its x, y and pixels_per_metre, and that the row index grows with the world's x."


def check_maps(
    root: Path, scenes: Sequence[Scene], is_required: bool
) -> tuple[list[ValidationIssue], list[ValidationIssue]]:
    """Return the errors and warnings. Unless `is_required`, a scene may have no map."""
    index = root / maps.DIRECTORY / maps.INDEX
    with collect_issues() as errors:
        try:
            rows = list(read_csv(index, maps.COLUMNS)) if index.exists() else []
        except Occ4dError as error:
            errors.append(ValidationIssue(str(index), str(error)))
    if errors:
        return errors, []
    listed = {row["scene"] for _, row in rows}
    images = {scene.name: index.with_name(f"{scene.name}.png") for scene in scenes}
    expected = {name for name in images if is_required or name in listed or images[name].exists()}
    warnings = []
    # nuScenes has a directory of the same name, with other maps.
    for scene in scenes if expected else ():
        image = str(images[scene.name])
        if scene.name not in expected:
            message = f"{image} is missing. Add it to use a config that reads maps."
            warnings.append(ValidationIssue(image, message))
            continue
        try:
            values = _sample_route(maps.read_map(root, scene.name), scene)
        except Occ4dError as error:
            errors.append(ValidationIssue(image, str(error)))
            continue
        if not len(values):
            errors.append(ValidationIssue(image, f"{image} contains no pose of its scene. {_HINT}"))
        elif (count := np.count_nonzero(values)) < MIN_MAPPED_FRACTION * len(scene.tokens):
            message = f"{image} has a road or walkway at {count} of {len(scene.tokens)} poses."
            warnings.append(ValidationIssue(image, f"{message} {_HINT}"))
    return errors, warnings


def _sample_route(raster_map: RasterMap, scene: Scene) -> np.ndarray:
    """Return the map's values at those of the ego's positions that it contains."""
    offsets = scene.world_from_ego[:, :2, 3] - (raster_map.x, raster_map.y)
    pixels = offsets * raster_map.pixels_per_metre
    is_inside = ((pixels >= 0) & (pixels < raster_map.values.shape)).all(-1)
    return raster_map.values[tuple(pixels[is_inside].astype(int).T)]
