"""The types that pass between data sets, models and metrics.

Shapes use B for the batch, H for history frames (the present is the last), F for future frames
and X, Y, Z for the grid. Every semantic grid is in its own frame's ego coordinates; cameras and
instances are all in the present LiDAR frame.
"""

from occ4d.structures.forecast import Forecast
from occ4d.structures.layout import UNKNOWN_LABEL, Layout, describe_invalid_labels
from occ4d.structures.observations import COMMANDS, LEFT, RIGHT, STRAIGHT, Observation, Views
from occ4d.structures.samples import InstanceSample, OccupancySample

__all__ = [
    "COMMANDS",
    "LEFT",
    "RIGHT",
    "STRAIGHT",
    "UNKNOWN_LABEL",
    "Forecast",
    "InstanceSample",
    "Layout",
    "Observation",
    "OccupancySample",
    "Views",
    "describe_invalid_labels",
]
