"""Simulated camera-based predictions: the labels, with errors typical of a camera model."""

from pathlib import Path

import numpy as np
from numpy.random import Generator

from occ4d.datasets.readers.occ3d_classes import CLASSES, GRID
from occ4d.fileio.archives import write_archive
from occ4d.synthetic.records import make_sample_tokens
from occ4d.synthetic.scene import Scene

DIRECTORY = "stc-results"
_FREE = CLASSES.index("free")
_PATCH_SIZE = 10  # voxels across a patch that shares its errors
_DEPTH_ERROR = 0.02  # standard deviation, as a fraction of the range
_MISSED, _CONFUSED = 0.3, 0.25  # fractions of the patches at the grid's edge; 0 at the ego
_CONFUSED_CLASSES = {
    "others": "manmade",
    "barrier": "manmade",
    "bicycle": "motorcycle",
    "bus": "truck",
    "construction_vehicle": "truck",
    "motorcycle": "bicycle",
    "traffic_cone": "barrier",
    "trailer": "truck",
    "truck": "car",
    "other_flat": "driveable_surface",
    "sidewalk": "terrain",
    "terrain": "sidewalk",
    "manmade": "vegetation",
}
_CONFUSED_LABELS = np.array(
    [CLASSES.index(_CONFUSED_CLASSES.get(name, name)) for name in CLASSES], np.uint8
)


def write_history(root: Path, scene: Scene) -> list[str]:
    """Degrade each frame of a scene that is in the root's `gts/`, and return the new paths."""
    rng, paths = np.random.default_rng([scene.seed, *DIRECTORY.encode()]), []
    for token in make_sample_tokens(scene):
        name = f"{scene.name}/{token}/labels.npz"
        with np.load(root / "gts" / name) as truth:
            write_archive(
                root / DIRECTORY / name, dict(semantics=corrupt_labels(rng, truth["semantics"]))
            )
        paths.append(f"{DIRECTORY}/{name}")
    return paths


def corrupt_labels(rng: Generator, semantics: np.ndarray) -> np.ndarray:
    """Return (X, Y, Z) labels with patches shifted radially, misclassified or removed."""
    sides = np.array(semantics.shape[:2])[:, None, None]
    cells = np.indices(semantics.shape[:2])
    ego = -np.array(GRID.origin[:2])[:, None, None] / GRID.voxel_size - 0.5
    distance = np.hypot(*((cells - ego) / (sides / 2)))
    patch = tuple((cells + rng.integers(_PATCH_SIZE, size=(2, 1, 1))) // _PATCH_SIZE)
    patches = tuple(sides.ravel() // _PATCH_SIZE + 2)

    stretch = rng.normal(1, _DEPTH_ERROR, patches)[patch]
    source = np.rint(ego + (cells - ego) * stretch).astype(int).clip(0, sides - 1)
    corrupted = semantics[tuple(source)]
    confused = rng.random(patches)[patch] < _CONFUSED * distance
    corrupted[confused] = _CONFUSED_LABELS[corrupted[confused]]
    corrupted[rng.random(patches)[patch] < _MISSED * distance**2] = _FREE
    return corrupted
