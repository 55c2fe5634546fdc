"""Tokens and poses, as both the Occ3D and the nuScenes layout write them."""

import hashlib

import numpy as np
from scipy.spatial.transform import Rotation

from occ4d.synthetic.scene import Scene

SCENE_PREFIX = "0cc4d000"  # distinguishes the demo world's occupancy directories from real ones


def make_token(*key: object) -> str:
    """Return 32 hexadecimal digits that depend only on `key`."""
    return hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=16).hexdigest()


def make_scene_token(scene: Scene) -> str:
    return SCENE_PREFIX + make_token(scene.seed, "scene")[len(SCENE_PREFIX) :]


def make_sample_tokens(scene: Scene) -> list[str]:
    return [make_token(scene.seed, frame) for frame in range(len(scene.timestamps))]


def serialise_poses(poses: np.ndarray, decimals: int | None = None) -> list[dict[str, list[float]]]:
    """Return the `translation` and the w, x, y, z `rotation` of each of (n, 4, 4) poses."""
    quaternions = np.roll(Rotation.from_matrix(poses[:, :3, :3]).as_quat(), 1, axis=1)
    rows = np.hstack([poses[:, :3, 3], quaternions])
    rows = rows if decimals is None else rows.round(decimals)
    return [{"translation": row[:3], "rotation": row[3:]} for row in rows.tolist()]
