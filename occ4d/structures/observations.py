"""The inputs of forecasters."""

from dataclasses import dataclass

from torch import Tensor

from occ4d.geometry.cameras import Cameras

COMMANDS = RIGHT, LEFT, STRAIGHT = range(3)  # driving commands


@dataclass(frozen=True)
class Observation:
    """All that a forecaster may see.

    Attributes:
        occupancy: (B, H, X, Y, Z) uint8 labels.
        present_from_past: (B, H, 4, 4) ego poses, in metres; the last is the identity.
        present_from_future: (B, F, 4, 4) true ego poses, or None if the model must predict them.
        commands: (B, F) the driving command of each future frame, if the model may have them.
        times: (B, H + F) seconds from the present.
        present_from_previous: (B, 4, 4) the ego pose of the frame before the history.
        world_from_present: (B, 4, 4) the present ego's rotation in the data's world frame, with no
            translation.
        raster_map: (B, rows, columns) uint8 values of a `RasterMap` around the ego.
        pixel_from_present: (B, 4, 4) the affine map from metres to its rows and columns.
    """

    occupancy: Tensor
    present_from_past: Tensor
    present_from_future: Tensor | None = None
    commands: Tensor | None = None
    times: Tensor | None = None
    present_from_previous: Tensor | None = None
    world_from_present: Tensor | None = None
    raster_map: Tensor | None = None
    pixel_from_present: Tensor | None = None


@dataclass(frozen=True)
class Views:
    """All that a camera model may see.

    Attributes:
        images: (B, H, C, rows, columns, 3) uint8 RGB from C cameras. They stay on the host, so that
            a stream sends only its new ones to the device.
        cameras: (B, H, C).
        present_from_past: (B, H, 4, 4) poses of the LiDAR frame; the last is the identity.
    """

    images: Tensor
    cameras: Cameras
    present_from_past: Tensor
    complete: bool = False  # known on the host to have no missing camera

    def __getitem__(self, frames: tuple[slice, slice]) -> "Views":
        parts = self.images[frames], self.cameras[frames], self.present_from_past[frames]
        return Views(*parts, self.complete)
