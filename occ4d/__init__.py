"""4D occupancy forecasting on OpenMMLab."""

from typing import TYPE_CHECKING, Any

from occ4d import compatibility  # noqa: F401
from occ4d.configuration.catalogue import config_path
from occ4d.errors import ArgumentError, Occ4dError
from occ4d.startup import import_without_collection

if TYPE_CHECKING:
    from occ4d.apis.inferencer import Inferencer
    from occ4d.apis.prediction import Prediction
    from occ4d.datasets.lidar.mounting import Mounting
    from occ4d.datasets.recordings import RecordingWriter
    from occ4d.structures.raster_map import RasterMap

__all__ = [
    "ArgumentError",
    "Inferencer",
    "Mounting",
    "Occ4dError",
    "Prediction",
    "RasterMap",
    "RecordingWriter",
    "config_path",
]
__version__ = "0.7.0"

# Imported on first use, so that `occ4d --help` doesn't wait for PyTorch.
_MODULES = dict(
    Inferencer="apis.inferencer",
    Mounting="datasets.lidar.mounting",
    Prediction="apis.prediction",
    RasterMap="structures.raster_map",
    RecordingWriter="datasets.recordings",
)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'occ4d' has no attribute {name!r}")
    return getattr(import_without_collection(f"occ4d.{_MODULES[name]}"), name)
