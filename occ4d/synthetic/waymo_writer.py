"""Drives at 10 Hz, in the Occ3D-Waymo layout."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from occ4d.datasets.readers.occ3d_classes import CLASSES, FRAME_PERIOD
from occ4d.datasets.readers.waymo import CLASS_MAP, RATE, SPLITS, WAYMO
from occ4d.fileio.archives import write_archive
from occ4d.fileio.files import atomic_path
from occ4d.synthetic.generator import generate_scene
from occ4d.synthetic.labels import iter_label_frames

# Each has five times the frames, and the papers use Waymo only for testing.
MAX_SCENES = dict(train=1, val=4)
MAX_FRAMES = 1000  # a frame's number has three digits
_CAMERAS = 5
# Classes that Waymo lacks, mapped to the class that Waymo would assign.
_MERGED = {
    **dict.fromkeys(("bus", "construction_vehicle", "trailer", "truck"), "car"),
    **dict.fromkeys(("other_flat", "terrain"), "sidewalk"),
    "barrier": "others",
}
_LABELS = {name: labels[0] for name, labels in CLASS_MAP.items()} | dict(bicycle=8, manmade=10)
_WAYMO_LABEL = np.array([_LABELS[_MERGED.get(name, name)] for name in CLASSES], np.uint8)


@dataclass(frozen=True)
class Drive:
    """A written scene's (frames,) timestamps in microseconds, and its (frames, 4, 4) poses."""

    timestamps: np.ndarray
    world_from_ego: np.ndarray


def write_drive(
    root: Path, seed: int, split: str, index: int, keyframes: int, traffic: str
) -> Drive:
    """Write the labels of a scene that lasts as long as `keyframes` at 2 Hz."""
    frames = min(round(keyframes * FRAME_PERIOD * RATE), MAX_FRAMES)
    scene = generate_scene(seed, f"waymo-{split}", index, frames, 1 / RATE, traffic)
    for frame, arrays in enumerate(iter_label_frames(scene)):
        content = {
            WAYMO.labels: _WAYMO_LABEL[arrays["semantics"]],
            **{name: arrays[f"mask_{sensor}"] for sensor, name in WAYMO.masks.items()},
            "infov": np.ones_like(arrays["semantics"]),  # the demo cameras cover 360°
        }
        write_archive(root / SPLITS[split].get_label_path(index, frame), content)
    return Drive(scene.timestamps, scene.world_from_town @ scene.town_from_ego)


def write_pickles(root: Path, drives: Mapping[str, Sequence[Drive]]) -> list[str]:
    """Write each split's list of frames and its poses, and return the paths of all its files."""
    paths = []
    for number, (split, files) in enumerate(SPLITS.items()):
        infos, poses = [], {}
        for scene, drive in enumerate(drives[split]):
            poses[scene] = {
                frame: {camera: dict(ego2global=pose) for camera in range(_CAMERAS)}
                for frame, pose in enumerate(drive.world_from_ego)
            }
            for frame, timestamp in enumerate(drive.timestamps.tolist()):
                image = dict(image_idx=int(f"{number}{scene:03d}{frame:03d}"))
                infos.append(dict(timestamp=timestamp, image=image, synthetic=True))
                paths.append(files.get_label_path(scene, frame))
        for name, content in (files.infos, infos), (files.poses, poses):
            with atomic_path(root / name) as temporary_path:
                temporary_path.write_bytes(pickle.dumps(content, protocol=4))
            paths.append(name)
    return paths
