"""SemanticKITTI's point labels, as Occ3D's classes."""

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.errors import Occ4dError
from occ4d.structures import UNKNOWN_LABEL

# The ids from 252 on are those of moving objects. A rider counts as part of the vehicle.
CLASS_IDS = dict(
    others=(99,),
    bicycle=(11, 31, 253),
    bus=(13, 16, 256, 257),  # with trams
    car=(10, 252),
    motorcycle=(15, 32, 255),
    pedestrian=(30, 254),
    truck=(18, 20, 258, 259),  # with other vehicles
    driveable_surface=(40, 44, 60),
    other_flat=(49,),
    sidewalk=(48,),
    terrain=(72,),
    manmade=(50, 51, 52, 80, 81),
    vegetation=(70, 71),
)
_UNLABELLED_IDS, _INVALID = [0, 1], 254
_TABLE = np.full(2**16, _INVALID, np.uint8)
_TABLE[_UNLABELLED_IDS] = UNKNOWN_LABEL
for _name, _ids in CLASS_IDS.items():
    _TABLE[list(_ids)] = CLASSES.index(_name)


def convert_labels(values: NDArray, source: str) -> NDArray[np.uint8]:
    """Convert (P,) labels, whose upper 16 bits are an instance, to those of `Scan`."""
    ids = values.astype(np.uint16)
    if (is_invalid := (labels := _TABLE[ids]) == _INVALID).any():
        raise Occ4dError(
            f"{source} has the label {ids[is_invalid][0]}, which SemanticKITTI does not define. "
            "Convert the labels to its ids, or pass --no-labels."
        )
    return labels
