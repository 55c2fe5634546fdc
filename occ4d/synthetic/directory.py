"""Inspection of a demo world's directory: which parts are complete, and which files it owns."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from occ4d.datasets.readers import maps
from occ4d.datasets.readers.nuscenes import DEMO_RELEASE
from occ4d.datasets.readers.waymo import SPLITS
from occ4d.datasets.recordings.description import BOXES
from occ4d.errors import Occ4dError
from occ4d.fileio.files import read_json, write_json
from occ4d.synthetic.log_writer import DIRECTORY as LOGS
from occ4d.synthetic.records import SCENE_PREFIX
from occ4d.synthetic.stc_writer import DIRECTORY as STC
from occ4d.synthetic.tables import MAP
from occ4d.synthetic.waymo_writer import MAX_SCENES

Settings = dict[str, Any]

RELEASE = DEMO_RELEASE
# The last file written for each layout, which records the world's settings.
ANNOTATIONS = "annotations.json"
SETTINGS = f"{RELEASE}/synthetic.json"
# These also list the files.
_MANIFESTS = dict(
    waymo="waymo-synthetic.json", stc=f"{STC}/synthetic.json", logs=f"{LOGS}/synthetic.json"
)
_UNFINISHED = ".unfinished-demo-world"  # marks a directory while it is being written
_TABLES = (
    *("attribute", "calibrated_sensor", "category", "ego_pose", "instance", "log", "map"),
    *("sample", "sample_annotation", "sample_data", "scene", "sensor", "splits", "visibility"),
)
_TOKEN, _SCENE = "[0-9a-f]{32}", r"demo-(train|val)-\d+"
_CHANNEL = "(LIDAR_TOP|CAM_(FRONT|BACK)(_LEFT|_RIGHT)?)"
# For each file type, one pattern per path component.
_LAYOUT = (
    (re.escape(ANNOTATIONS),),
    ("gts", _SCENE, _TOKEN, r"labels\.npz"),
    (re.escape(BOXES),),
    (maps.DIRECTORY, rf"{_SCENE}\.png|{re.escape(maps.INDEX)}"),
    (re.escape(RELEASE), rf"({'|'.join(_TABLES)}|synthetic)\.json"),
    tuple(map(re.escape, MAP.split("/"))),
    ("samples", _CHANNEL, rf"{_SCENE}__{_CHANNEL}__\d+\.(jpg|pcd\.bin)"),
    ("nuScenes-Occupancy", f"scene_{SCENE_PREFIX}[0-9a-f]+", "occupancy", rf"{_TOKEN}\.npy"),
)
# Real data sets use these names too, so they belong to the demo world only if there is a manifest
# or the unfinished marker.
_MANIFEST_LAYOUTS = dict(
    stc=((STC, _SCENE, _TOKEN, r"labels\.npz"), (STC, r"synthetic\.json")),
    logs=(
        (LOGS, "train|val", _SCENE, "velodyne", r"\d{6}\.bin"),
        (LOGS, "train|val", _SCENE, r"(poses|times)\.txt"),
        (LOGS, r"synthetic\.json"),
    ),
    waymo=(
        *((f.directory, f"00[0-{MAX_SCENES[s] - 1}]", r"\d{3}_04\.npz") for s, f in SPLITS.items()),
        *((re.escape(name),) for f in SPLITS.values() for name in (f.infos, f.poses)),
        (re.escape(_MANIFESTS["waymo"]),),
    ),
)
_TEMPORARY_NAME = re.compile(r"\.(.+)\.\d+(\.\w+)")  # the temporary name that `atomic_path` uses


def get_occupancy_path(scene_token: str, lidar_token: str) -> str:
    return f"nuScenes-Occupancy/scene_{scene_token}/occupancy/{lidar_token}.npy"


def write_manifest(out: Path, part: str, settings: Settings, files: list[str]) -> None:
    """Record the settings and files of a part whose layout cannot store settings."""
    write_json(out / _MANIFESTS[part], dict(synthetic=settings, files=files))


def find_complete_parts(out: Path, settings: Settings) -> set[str]:
    """Return the complete parts of the world in `out`. `tables` counts as a part.

    Raises:
        Occ4dError: if `out` contains a world with other settings, or another data set's index.
    """
    files: dict[str, list[str]] = {}
    if (out / ANNOTATIONS).exists():
        with _reject_if_unreadable(out, ANNOTATIONS):
            annotations = read_json(out / ANNOTATIONS)
            stored_settings, scenes = annotations["synthetic"], annotations["scene_infos"].values()
            files["occ3d"] = [frame["gt_path"] for scene in scenes for frame in scene.values()]
            map_names = [maps.INDEX, *(f"{name}.png" for name in annotations["scene_infos"])]
            files["occ3d"] += [BOXES, *(f"{maps.DIRECTORY}/{name}" for name in map_names)]
        _require_same_settings(out, stored_settings, settings)
    if (out / SETTINGS).exists():
        with _reject_if_unreadable(out, SETTINGS):
            stored_settings = read_json(out / SETTINGS)
        _require_same_settings(out, stored_settings, settings)
        files |= _list_sensor_files(out)
    for part, name in _MANIFESTS.items():
        if (out / name).exists():
            with _reject_if_unreadable(out, name):
                manifest = read_json(out / name)
                stored_settings, files[part] = (
                    manifest["synthetic"],
                    list(map(str, manifest["files"])),
                )
            _require_same_settings(out, stored_settings, settings)
    return {part for part, names in files.items() if all((out / n).is_file() for n in names)}


@contextmanager
def reserve_directory(out: Path) -> Iterator[None]:
    """Mark `out` as unfinished until the block succeeds. Raise if it contains other data.

    Call `find_complete_parts` first. Files that no index lists may have been written with other
    settings, so they are deleted.
    """
    out.mkdir(parents=True, exist_ok=True)
    indexed = any((out / name).exists() for name in (ANNOTATIONS, SETTINGS, *_MANIFESTS.values()))
    unfinished = (out / _UNFINISHED).exists()
    layout: tuple[tuple[str, ...], ...] = _LAYOUT if indexed or unfinished else ()
    for part, manifest in _MANIFESTS.items():
        if unfinished or (out / manifest).exists():
            layout += _MANIFEST_LAYOUTS[part]
    world_paths = list(_iter_world_paths(out, out, layout))
    (out / _UNFINISHED).touch()
    for path in world_paths:
        if not path.is_dir():
            if not indexed or _TEMPORARY_NAME.fullmatch(path.name):
                path.unlink()
        elif not indexed and not path.is_symlink() and not any(path.iterdir()):
            path.rmdir()
    yield
    (out / _UNFINISHED).unlink()


def _list_sensor_files(out: Path) -> dict[str, list[str]]:
    """List each part's files in the nuScenes layout; none if a table that lists them is missing."""
    samples, sample_data = (f"{RELEASE}/{name}.json" for name in ("sample", "sample_data"))
    if not ((out / samples).is_file() and (out / sample_data).is_file()):
        return {}
    files = {"tables": [MAP, *(f"{RELEASE}/{n}.json" for n in _TABLES)], "cameras": [], "lidar": []}
    with _reject_if_unreadable(out, samples):
        scenes = {row["token"]: row["scene_token"] for row in read_json(out / samples)}
    with _reject_if_unreadable(out, sample_data):
        for row in read_json(out / sample_data):
            if row["fileformat"] == "jpg":
                files["cameras"].append(row["filename"])
            else:
                voxels = get_occupancy_path(scenes[row["sample_token"]], row["token"])
                files["lidar"] += [row["filename"], voxels]
    return files


def _iter_world_paths(
    out: Path, directory: Path, layout: tuple[tuple[str, ...], ...]
) -> Iterator[Path]:
    """Yield all paths under `directory`, children first. Raise for a path not in `layout`."""
    for path in directory.iterdir():
        if path == out / _UNFINISHED:
            continue
        temporary_match, is_directory = _TEMPORARY_NAME.fullmatch(path.name), path.is_dir()
        name = "".join(temporary_match.groups()) if temporary_match else path.name
        inner = tuple(
            tuple(rest)
            for pattern, *rest in layout
            if re.fullmatch(pattern, name) and is_directory == bool(rest)
        )
        if not inner:
            raise _build_foreign_file_error(out, path)
        if is_directory:
            yield from _iter_world_paths(out, path, inner)
        yield path


def _require_same_settings(out: Path, stored_settings: object, settings: Settings) -> None:
    if stored_settings != settings:
        raise Occ4dError(
            f"{out} contains a demo world with the settings {stored_settings}, not {settings}. "
            "Delete it, or choose another directory."
        )


@contextmanager
def _reject_if_unreadable(out: Path, name: str) -> Iterator[None]:
    """Treat a file that the block cannot parse as not belonging to the demo world."""
    try:
        yield
    except (Occ4dError, KeyError, TypeError, AttributeError):
        raise _build_foreign_file_error(out, out / name) from None


def _build_foreign_file_error(out: Path, path: Path) -> Occ4dError:
    return Occ4dError(
        f"{out} contains {path.relative_to(out)}, which is not part of a demo world. "
        "Choose a new or empty directory."
    )
