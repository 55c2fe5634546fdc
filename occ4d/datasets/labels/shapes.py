"""Solid shapes of each class, which complete sparse labels once scaled to an object's box."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from occ4d.datasets.labels.mesh_shapes import SUFFIXES, find_meshes, read_axes, voxelise_mesh
from occ4d.datasets.labels.procedural_shapes import PARTS, voxelise_parts
from occ4d.errors import Occ4dError

CELLS = (64, 32, 32)
CLASSES = tuple(PARTS)
MAX_MESHES = 1000
PROCEDURAL = "procedural"

Shape = tuple[str, NDArray[np.bool_], NDArray[np.float64]]  # class, volume and natural size


class ShapeSet:
    """The built-in shapes, or those of a directory of meshes (docs/reference/labels.md).

    Args:
        source: "procedural", or a directory with a subdirectory of meshes for each class.

    Attributes:
        volumes: (S, 64, 32, 32) over the unit cube of a box, with axes towards its front, left
            and top. A cell is true if its centre is inside the solid.
        classes: (S,) class name of each.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        shapes = (
            _iter_procedural_shapes()
            if source == PROCEDURAL
            else _iter_mesh_shapes(Path(source).expanduser())
        )
        self.classes, volumes, sizes = zip(*shapes, strict=True)
        self.volumes: NDArray[np.bool_] = np.stack(volumes)
        self._proportions = _compute_proportions(sizes)
        self._members = {c: np.flatnonzero(np.array(self.classes) == c) for c in set(self.classes)}

    def choose(self, class_name: str, size: Sequence[float] | NDArray[Any]) -> int:
        """Return the index of the class's shape that (length, width, height) distorts least."""
        self.require([class_name])
        members = self._members[class_name]
        distortion = np.square(self._proportions[members] - _compute_proportions(size)).sum(1)
        return int(members[distortion.argmin()])

    def require(self, class_names: Iterable[str]) -> None:
        """Raise unless each of the classes has a shape."""
        for name in class_names:
            if name not in CLASSES:
                raise Occ4dError(f"There are no shapes of {name!r}. Use {', '.join(CLASSES)}.")
            if name not in self._members:
                raise Occ4dError(
                    f"There are no shapes of {name!r}. Put a mesh in {Path(self.source, name)}, "
                    f"or use the {PROCEDURAL!r} shapes."
                )

    def describe(self) -> dict[str, Any]:
        """Return what a result records.

        The hash covers all inputs of a label, but no file names.
        """
        digest = hashlib.sha256(" ".join(self.classes).encode())
        digest.update(np.packbits(self.volumes).tobytes())
        digest.update(np.rint(1e4 * self._proportions).astype("<i8").tobytes())
        if self.source == PROCEDURAL:
            return dict(name=PROCEDURAL, sha256=digest.hexdigest())
        name = Path(self.source).expanduser().resolve().name
        return dict(name=name, meshes=len(self.volumes), sha256=digest.hexdigest())


def _compute_proportions(sizes: ArrayLike) -> NDArray[np.float64]:
    """Return (..., 3) log sizes with their mean subtracted, which makes them scale-invariant."""
    logs = np.log(np.maximum(np.asarray(sizes, np.float64), 1e-30))
    return logs - logs.mean(-1, keepdims=True)


def _iter_procedural_shapes() -> Iterator[Shape]:
    for name, variants in PARTS.items():
        for parts in variants.values():
            yield name, *voxelise_parts(parts, CELLS)


def _iter_mesh_shapes(root: Path) -> Iterator[Shape]:
    if not root.is_dir():
        raise Occ4dError(
            f"{root} is not a directory. Name a directory of meshes, or {PROCEDURAL!r}."
        )
    directories = sorted(path for path in root.iterdir() if path.is_dir() and path.name[0] != ".")
    if unknown := [directory for directory in directories if directory.name not in CLASSES]:
        raise Occ4dError(
            f"{unknown[0]} is not named after a class. "
            f"Move it away, or rename it to one of {', '.join(CLASSES)}."
        )
    meshes = {directory: find_meshes(directory) for directory in directories}
    count = sum(map(len, meshes.values()))
    if not count:
        raise Occ4dError(
            f"{root} contains no meshes. Put {', '.join(SUFFIXES)} files in a directory for each "
            f"class, such as {root / 'car'}."
        )
    if count > MAX_MESHES:
        raise Occ4dError(f"{root} contains {count} meshes. Keep at most {MAX_MESHES}.")
    axes = {directory: read_axes(directory) for directory in directories}
    for directory, paths in meshes.items():
        for path in paths:
            yield directory.name, *voxelise_mesh(path, axes[directory], CELLS)
