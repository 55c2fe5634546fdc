"""Writing a demo world, without modifying unrelated files."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from pathlib import Path

from tqdm import tqdm

from occ4d.datasets.readers.boxes import ROOT_COLUMNS
from occ4d.datasets.recordings.csv_files import write_csv
from occ4d.datasets.recordings.description import BOXES
from occ4d.errors import Occ4dError
from occ4d.fileio.files import write_json
from occ4d.synthetic.directory import (
    ANNOTATIONS,
    RELEASE,
    Settings,
    find_complete_parts,
    reserve_directory,
    write_manifest,
)
from occ4d.synthetic.generator import generate_scene
from occ4d.synthetic.log_writer import write_log
from occ4d.synthetic.nuscenes_writer import write_sensors, write_tables
from occ4d.synthetic.occ3d_writer import build_box_rows, write_scene
from occ4d.synthetic.stc_writer import write_history
from occ4d.synthetic.styles import DEFAULT_TRAFFIC, get_style
from occ4d.synthetic.tables import Tables
from occ4d.synthetic.waymo_writer import MAX_SCENES, Drive, write_drive, write_pickles

DEFAULT_PARTS = ("occ3d", "cameras", "lidar", "waymo", "stc")
PARTS = (*DEFAULT_PARTS, "logs")
_DEPENDENCIES = dict(cameras="tables", lidar="tables", stc="occ3d")
_MINIMA = {"seed": 0, "train_scenes": 1, "val_scenes": 1, "frames": 1}
_MAX_THREADS = 8  # more would only contend for the GIL

Job = tuple[str, int]  # a split, and a scene's index in it


def write_world(
    out: Path,
    seed: int = 0,
    train_scenes: int = 48,
    val_scenes: int = 8,
    frames: int = 40,
    parts: Collection[str] = DEFAULT_PARTS,
    traffic: str = DEFAULT_TRAFFIC,
) -> None:
    """Write those `parts` of the demo world that `out` does not contain yet.

    `occ3d` is the Occ3D-nuScenes layout, `cameras` the images, and `lidar` the scans with their
    nuScenes-Occupancy labels. Either of the last two implies the nuScenes tables. `waymo` is a
    few other drives in the Occ3D-Waymo layout. `stc` simulates grids predicted from cameras,
    and implies `occ3d`. `logs`, which is not a default, is raw LiDAR logs for `occ4d import`.
    `traffic` is `regular` or `varied`.

    Raises:
        Occ4dError: if a setting is out of range, or `out` contains anything but this world or an
            unfinished one, or cannot be written.
    """
    out = Path(out)
    settings = _validate_settings(
        seed=seed, train_scenes=train_scenes, val_scenes=val_scenes, frames=frames
    )
    get_style(traffic)
    if traffic != DEFAULT_TRAFFIC:  # stored settings without the key mean the default
        settings["traffic"] = traffic
    if not parts or not set(parts) <= set(PARTS):
        raise Occ4dError(f"parts is {parts!r}. Give a list of one or more of {', '.join(PARTS)}.")
    requested = {*parts, *(_DEPENDENCIES[part] for part in parts if part in _DEPENDENCIES)}
    try:
        if missing := requested - find_complete_parts(out, settings):
            with reserve_directory(out):
                if missing - {"waymo", "logs"}:
                    _write_parts(out, settings, traffic, missing)
                if "waymo" in missing:
                    _write_waymo(out, settings, traffic)
                if "logs" in missing:
                    _write_logs(out, settings, traffic)
    except OSError as error:
        raise Occ4dError(
            f"Cannot write the demo world to {out} ({error}). Choose a writable directory with "
            "enough free space."
        ) from None


def _validate_settings(**settings: int) -> Settings:
    for name, value in settings.items():
        if not isinstance(value, Integral) or value < _MINIMA[name]:
            raise Occ4dError(f"{name} is {value!r}. Give an integer of at least {_MINIMA[name]}.")
    return {name: int(value) for name, value in settings.items()}


def _write_parts(out: Path, settings: Settings, traffic: str, parts: set[str]) -> None:
    """Write every scene's files, and then the indices that list them."""
    sensors = parts & {"tables", "cameras", "lidar"}

    def write(job: Job) -> tuple[str, dict, list, list[str], Tables]:
        scene = generate_scene(settings["seed"], *job, settings["frames"], traffic=traffic)
        infos = write_scene(out, scene) if "occ3d" in parts else {}
        boxes = build_box_rows(scene) if "occ3d" in parts else []
        history = write_history(out, scene) if "stc" in parts else []
        tables = write_sensors(out, scene, sensors) if sensors else {}
        return scene.name, infos, boxes, history, tables

    scenes = _run(write, _list_jobs(settings), "Demo world")
    names, infos, boxes, histories, tables = map(list, zip(*scenes, strict=True))
    train, val = names[: settings["train_scenes"]], names[settings["train_scenes"] :]
    if "occ3d" in parts:
        write_csv(out / BOXES, ROOT_COLUMNS, [row for rows in boxes for row in rows])
        annotations = {
            "release": RELEASE,
            "synthetic": settings,
            "train_split": train,
            "val_split": val,
            "scene_infos": dict(zip(names, infos, strict=True)),
        }
        write_json(out / ANNOTATIONS, annotations)
    if "tables" in parts:
        write_tables(out, tables, {"train": train, "val": val}, settings)
    if "stc" in parts:
        write_manifest(out, "stc", settings, [path for paths in histories for path in paths])


def _write_waymo(out: Path, settings: Settings, traffic: str) -> None:
    def write(job: Job) -> Drive:
        return write_drive(out, settings["seed"], *job, settings["frames"], traffic)

    counts = {split: min(settings[f"{split}_scenes"], limit) for split, limit in MAX_SCENES.items()}
    jobs = [(split, index) for split in counts for index in range(counts[split])]
    drives = _run(write, jobs, "Waymo layout")
    splits = dict(train=drives[: counts["train"]], val=drives[counts["train"] :])
    write_manifest(out, "waymo", settings, write_pickles(out, splits))


def _write_logs(out: Path, settings: Settings, traffic: str) -> None:
    def write(job: Job) -> list[str]:
        return write_log(out, settings["seed"], *job, settings["frames"], traffic)

    logs = _run(write, _list_jobs(settings), "LiDAR logs")
    write_manifest(out, "logs", settings, [path for paths in logs for path in paths])


def _list_jobs(settings: Settings) -> list[Job]:
    return [(split, i) for split in ("train", "val") for i in range(settings[f"{split}_scenes"])]


def _run[Written](write: Callable[[Job], Written], jobs: list[Job], label: str) -> list[Written]:
    # Threads are sufficient, because Numba, NumPy, zlib and Pillow release the GIL.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        return list(tqdm(pool.map(write, jobs), label, len(jobs), unit="scene"))
    finally:
        pool.shutdown(cancel_futures=True)
