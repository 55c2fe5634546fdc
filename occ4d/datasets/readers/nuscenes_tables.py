"""Keyframes and splits from the nuScenes JSON tables."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from occ4d.datasets.checks.issues import report_missing_files
from occ4d.datasets.checks.limits import MAX_NAME_LENGTH, MAX_PATH_LENGTH
from occ4d.errors import Occ4dError
from occ4d.fileio.files import RESTORE, read_json

Row = dict[str, Any]
POSE_TABLES = ("sensor", "calibrated_sensor", "sample_data", "ego_pose", "scene", "sample")
BOX_TABLES = ("category", "instance", "sample_annotation")
OFFICIAL_SPLITS = dict(train=(700, 28_130), val=(150, 6_019))  # scenes and keyframes
_MAX_LENGTHS = dict(token=MAX_NAME_LENGTH, name=MAX_NAME_LENGTH, filename=MAX_PATH_LENGTH)


def list_releases(root: Path) -> list[str]:
    """Return the names of the table directories in a data root, such as `v1.0-mini`."""
    tables = [*root.glob("*/scene.json"), *root.glob("*/sample.json")]  # either may be missing
    return sorted({table.parent.name for table in tables})


def is_test_release(release: str) -> bool:
    """Return whether `release` is a test release, which has neither boxes nor occupancy labels."""
    return release.endswith("-test")


def choose_release(root: Path, requested: str | None, split: str | None = None) -> str:
    """Return `requested`, or else the only release that can contain `split`."""
    releases = list_releases(root)
    if not releases:
        raise Occ4dError(
            f"{root} has no nuScenes tables. Point --data-root at the directory that contains "
            f"{requested or 'v1.0-trainval or v1.0-mini'}, or write the demo world with "
            "`occ4d synth`."
        )
    candidates = [name for name in releases if is_test_release(name) == (split == "test")]
    if requested is None and len(candidates := candidates or releases) == 1:
        return candidates[0]
    if requested is None or requested not in releases:
        raise Occ4dError(f"{root} contains {', '.join(releases)}. Choose one with --release.")
    return requested


def require_tables(tables: Path, names: Sequence[str]) -> None:
    paths = [tables / f"{name}.json" for name in names]
    report_missing_files([str(path) for path in paths if not path.exists()], RESTORE)


class KeyframeRows(NamedTuple):
    """The table rows that describe some sensors' keyframes, each by token."""

    sensors: dict[str, Row]
    calibrations: dict[str, Row]
    sample_data: dict[str, Row]
    ego_poses: dict[str, Row]


def read_keyframe_rows(tables: Path, keep_sensor: Callable[[Row], bool]) -> KeyframeRows:
    """Read the keyframe rows of the sensors for which `keep_sensor` returns True."""
    sensors = read_rows(tables, "sensor", keep_sensor)
    calibrations = read_rows(
        tables, "calibrated_sensor", lambda row: row["sensor_token"] in sensors
    )
    sample_data = read_rows(
        tables,
        "sample_data",
        lambda row: row["is_key_frame"] and row["calibrated_sensor_token"] in calibrations,
    )
    pose_tokens = {row["ego_pose_token"] for row in sample_data.values()}
    ego_poses = read_rows(tables, "ego_pose", lambda row: row["token"] in pose_tokens)
    return KeyframeRows(sensors, calibrations, sample_data, ego_poses)


def read_keyframes(tables: Path) -> dict[str, dict[str, Row]]:
    """Map scene name → sample token → `timestamp` and `ego_pose`, at the LiDAR sweep's time."""
    require_tables(tables, POSE_TABLES)
    rows = read_keyframe_rows(tables, lambda sensor: sensor["channel"] == "LIDAR_TOP")
    pose_tokens = {row["sample_token"]: row["ego_pose_token"] for row in rows.sample_data.values()}
    scenes = read_rows(tables, "scene")
    keyframes: dict[str, dict[str, Row]] = defaultdict(dict)
    for token, sample in read_rows(tables, "sample").items():
        keyframes[scenes[sample["scene_token"]]["name"]][token] = dict(
            timestamp=sample["timestamp"], ego_pose=rows.ego_poses[pose_tokens[token]]
        )
    return dict(keyframes)


def read_splits(tables: Path) -> dict[str, list[str]]:
    """Map split names to scene names. The release's `splits.json` overrides the official lists."""
    from nuscenes.utils.splits import create_splits_scenes  # slow to import, and rarely needed

    splits = create_splits_scenes()
    if tables.name.endswith("mini"):
        splits.update(train=splits["mini_train"], val=splits["mini_val"])
    custom_path = tables / "splits.json"
    return splits | read_json(custom_path) if custom_path.exists() else splits


def read_rows(tables: Path, name: str, keep: Callable[[Row], bool] = bool) -> dict[str, Row]:
    # Filter rows while parsing: the largest tables have millions, of which about 1 % are needed.
    rows = read_json(
        tables / f"{name}.json",
        object_hook=lambda row: None if "token" in row and not keep(row) else row,
    )
    rows = [row for row in rows if row is not None]
    for key, limit in _MAX_LENGTHS.items():
        if any(len(str(row.get(key))) > limit for row in rows):
            raise Occ4dError(
                f"{tables / name}.json has a {key} of more than {limit} characters. {RESTORE}"
            )
    return {row["token"]: row for row in rows}
