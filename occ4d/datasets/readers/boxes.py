"""The boxes beside semantic grids: a root's `boxes.csv`, nuScenes tables, or a recording's."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.issues import is_collecting_issues, report_errors, report_issue
from occ4d.datasets.readers.nuscenes_index import BOX, open_index
from occ4d.datasets.readers.nuscenes_tables import is_test_release, list_releases
from occ4d.datasets.readers.scenes import Scene
from occ4d.datasets.recordings import reader
from occ4d.datasets.recordings.csv_files import parse_name, read_csv
from occ4d.datasets.recordings.description import BOXES, Description
from occ4d.fileio.caches import read_array_with_cache

# Each scene's `BOX` records in the world frame, sorted by `frame`, an index into the scene.
Boxes = dict[str, NDArray]
ROOT_COLUMNS = dict(scene=parse_name, **reader.BOX_COLUMNS)


def read_table_boxes(
    root: Path, release: str | None, scenes: Sequence[Scene]
) -> tuple[Boxes, list[str]]:
    """Return the boxes and category names of the first release that contains all frames, if any."""
    for name in [release] if release else sorted(list_releases(root), key=is_test_release):
        if not (root / name / "sample_annotation.json").is_file():
            continue
        index = open_index(root / name)
        rows = {token.decode(): row for row, token in enumerate(index.frames["token"])}
        if any(token not in rows for scene in scenes for token in scene.tokens):
            continue
        starts = np.searchsorted(index.boxes["frame"], np.arange(len(rows) + 1))
        boxes = {}
        for scene in scenes:
            frames = [index.boxes[starts[rows[t]] : starts[rows[t] + 1]] for t in scene.tokens]
            boxes[scene.name] = np.concatenate([np.zeros(0, BOX), *frames])
            boxes[scene.name]["frame"] = np.arange(len(frames)).repeat(list(map(len, frames)))
        return boxes, index.categories
    return {}, []


def read_root_boxes(root: Path, scenes: Sequence[Scene], classes: Sequence[str]) -> Boxes:
    """Read the root's `boxes.csv`, if it has one. `category` indexes `classes`."""
    if not (path := root / BOXES).exists():
        return {}
    boxes = _read_cached(path, scenes, classes, lambda: _parse_root_boxes(path, scenes, classes))
    starts = np.cumsum([0, *(len(scene.tokens) for scene in scenes)])
    parts = np.split(boxes, np.searchsorted(boxes["frame"], starts[1:-1]))
    for part, start in zip(parts, starts, strict=False):
        part["frame"] -= start
    return {scene.name: part for scene, part in zip(scenes, parts, strict=True)}


def read_recording_boxes(drives: Sequence[reader.Drive], description: Description) -> Boxes:
    """Read the `boxes.csv` of each drive that has one. `category` indexes the classes."""
    return {
        drive.name: _read_cached(
            path, [drive], description.classes, partial(reader.read_boxes, drive, description)
        )
        for drive in drives
        if (path := drive.directory / BOXES).exists()
    }


def _read_cached(
    path: Path, scenes: Sequence[Scene], classes: Sequence[str], parse: Callable[[], NDArray]
) -> NDArray:
    with report_errors(path):
        if is_collecting_issues():  # a run would trust a cache without the invalid rows
            return parse()
        key = [list(classes), *((s.name, s.tokens, s.world_from_ego.tobytes()) for s in scenes)]
        return read_array_with_cache(path, repr(key), parse)
    return np.zeros(0, BOX)


def _parse_root_boxes(path: Path, scenes: Sequence[Scene], classes: Sequence[str]) -> NDArray:
    """Return `BOX` records, whose `frame` counts through all `scenes`."""
    keys = [(scene.name, number) for scene in scenes for number in _get_frame_numbers(scene)]
    frames = {key: frame for frame, key in enumerate(keys)}
    columns_without_z = {key: parse for key, parse in ROOT_COLUMNS.items() if key != "z"}
    selection = "scene", {scene.name for scene in scenes}
    rows: reader.BoxRows = {}
    for location, row in read_csv(path, ROOT_COLUMNS, columns_without_z, selection=selection):
        if (frame := frames.get((row["scene"], row["frame"]))) is None:
            report_issue(
                location,
                f"{location} is in frame {row['frame']}, which {row['scene']} does not have. "
                "Number its frames from 0 in time order.",
            )
        else:
            reader.add_box(rows, frame, {"z": 0.0} | row, location, list(classes))
    world_from_ego = np.concatenate([scene.world_from_ego for scene in scenes])
    return reader.build_boxes(rows, world_from_ego, list(classes))


def _get_frame_numbers(scene: Scene) -> Sequence[int]:
    """Return the numbers with which all tokens end, as in `name-07`, or else count from 0."""
    numbers = [int(match[1]) for t in scene.tokens if (match := re.search(r"-(\d+)$", t))]
    return numbers if len(set(numbers)) == len(scene.tokens) else range(len(scene.tokens))
