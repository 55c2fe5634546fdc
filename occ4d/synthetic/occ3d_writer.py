"""One scene in the Occ3D-nuScenes layout."""

from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from occ4d.datasets.recordings.map_writer import write_map
from occ4d.fileio.files import atomic_path
from occ4d.synthetic.labels import iter_label_frames
from occ4d.synthetic.rasters import build_raster_map
from occ4d.synthetic.records import make_sample_tokens, serialise_poses
from occ4d.synthetic.scene import Scene
from occ4d.synthetic.tables import BOX_RANGE


def write_scene(root: Path, scene: Scene) -> dict[str, dict[str, Any]]:
    """Write a scene's labels and map under `root`, and return its entry in `scene_infos`."""
    write_map(root, scene.name, build_raster_map(scene))
    tokens = make_sample_tokens(scene)
    linked = ["", *tokens, ""]
    ego_poses = serialise_poses(scene.world_from_town @ scene.town_from_ego)
    infos = {}
    for frame, arrays in enumerate(iter_label_frames(scene)):
        path = f"gts/{scene.name}/{tokens[frame]}/labels.npz"
        _save_arrays(root / path, arrays)
        infos[tokens[frame]] = {
            "timestamp": str(scene.timestamps[frame]),
            "camera_sensor": {},
            "ego_pose": ego_poses[frame],
            "gt_path": path,
            "prev": linked[frame],
            "next": linked[frame + 2],
        }
    return infos


def build_box_rows(scene: Scene) -> list[list[Any]]:
    """Return `ROOT_COLUMNS` for each actor within `BOX_RANGE`, in its frame's ego coordinates."""
    ego_from_town, rows = np.linalg.inv(scene.town_from_ego), []
    for track, actor in enumerate(scene.actors):
        poses, size = ego_from_town @ actor.town_from_actor, actor.body.size
        centres = poses[:, :3] @ (0, 0, size[2] / 2, 1)
        yaws = np.arctan2(poses[:, 1, 0], poses[:, 0, 0])
        values = np.column_stack([centres, np.tile(size, (len(poses), 1)), yaws]).round(3).tolist()
        for frame in np.flatnonzero(np.hypot(*centres[:, :2].T) < BOX_RANGE).tolist():
            rows.append([scene.name, frame, track, actor.body.label, *values[frame]])
    return sorted(rows)


def _save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Save like `np.savez_compressed`, at the fastest compression level."""
    with (
        atomic_path(path) as temporary_path,
        ZipFile(temporary_path, "w", ZIP_DEFLATED, compresslevel=1) as npz,
    ):
        for name, array in arrays.items():
            with npz.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array)
