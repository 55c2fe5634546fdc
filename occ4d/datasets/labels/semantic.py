"""Read one frame's semantic grid."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from occ4d.fileio.archives import FLAGS, open_archive
from occ4d.structures import UNKNOWN_LABEL, Layout, describe_invalid_labels


@dataclass(frozen=True)
class LabelFormat:
    """The array names and class numbering of a data set's label files.

    Attributes:
        masks: sensor → the array that is 1 where that sensor observed a voxel.
        classes: a label in the files → the class index in occ4d, if they differ.
        hint: appended to the error message for a file that can't be read.
    """

    labels: str
    masks: Mapping[str, str]
    classes: Mapping[int, int] | None = None
    hint: str = "Restore it from the download, or use a config of its grid and classes."


OCC3D = LabelFormat("semantics", dict(camera="mask_camera", lidar="mask_lidar"))
_UNMAPPED = 254
_OPEN_OCC_FREE = 16


def read_labels(path: str, layout: Layout, label_format: LabelFormat = OCC3D) -> NDArray[np.uint8]:
    """Return the (X, Y, Z) labels of an archive, with `UNKNOWN_LABEL` where they are unknown."""
    free = layout.free if label_format.classes is None else max(label_format.classes)
    with open_archive(path, label_format.hint) as archive:
        labels = archive.read(label_format.labels, layout.grid.shape)
        if problem := describe_invalid_labels(labels, free):
            if "flow" in archive and labels.max() == _OPEN_OCC_FREE:
                raise archive.build_error(
                    "seems to be OpenOcc's, with other classes: it contains `flow` and has "
                    f"{problem}"
                )
            raise archive.build_error(f"has {problem}")
        labels = np.ascontiguousarray(labels, dtype=np.uint8)
        if label_format.classes is None:
            return labels
        classes = {UNKNOWN_LABEL: UNKNOWN_LABEL, **label_format.classes}
        table = np.array([classes.get(label, _UNMAPPED) for label in range(256)], np.uint8)
        if (is_unmapped := (mapped := table[labels]) == _UNMAPPED).any():
            raise archive.build_error(
                f"has label {labels.flat[is_unmapped.argmax()]}, which is no class"
            )
        return mapped


def read_mask(
    path: str, layout: Layout, label_format: LabelFormat, sensor: str
) -> NDArray[np.bool_]:
    """Return (X, Y, Z) whether `sensor`, `camera` or `lidar`, observed each voxel."""
    with open_archive(path, "Score without --mask, or use labels that have masks.") as archive:
        return archive.read(label_format.masks[sensor], layout.grid.shape, FLAGS) != 0
