"""The ego's sensors, mounted much as nuScenes' are, and the poses from which they record."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from occ4d.synthetic.rays import Fan
from occ4d.synthetic.scene import Scene, Vector

WIDTH, HEIGHT = 480, 270  # pixels
_AZIMUTHS = np.linspace(-np.pi, np.pi, 2 * 540 + 1)[1::2]
_ELEVATIONS = np.radians(np.linspace(-30, 10, 32))
_FAN_FROM_CAMERA = np.array([(0, 0, 1, 0), (-1, 0, 0, 0), (0, -1, 0, 0), (0, 0, 0, 1)])


@dataclass(frozen=True)
class Sensor:
    """A level camera or LiDAR.

    Attributes:
        channel: its name in nuScenes.
        position: metres, in the ego frame.
        yaw: degrees from the ego's x axis to that of the fan, along which a camera looks.
        delay: the sensor's timestamp minus the keyframe's, in microseconds.
        field_of_view: horizontal, in degrees; 0 for the LiDAR.
    """

    channel: str
    position: Vector
    yaw: float
    delay: int = 0
    field_of_view: float = 0.0

    @property
    def is_camera(self) -> bool:
        return self.field_of_view > 0

    @cached_property
    def ego_from_fan(self) -> np.ndarray:
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_euler("z", self.yaw, degrees=True).as_matrix()
        pose[:3, 3] = self.position
        return pose

    @property
    def ego_from_sensor(self) -> np.ndarray:
        """The (4, 4) pose. Camera axes are right, down, forward; LiDAR axes right, forward, up."""
        return self.ego_from_fan @ _FAN_FROM_CAMERA if self.is_camera else self.ego_from_fan

    @property
    def intrinsic(self) -> np.ndarray:
        """A camera's (3, 3) matrix; pixel (0, 0) is the centre of the top-left pixel."""
        focal = WIDTH / 2 / np.tan(np.radians(self.field_of_view) / 2)
        return np.array([(focal, 0, (WIDTH - 1) / 2), (0, focal, (HEIGHT - 1) / 2), (0, 0, 1)])

    @cached_property
    def fan(self) -> Fan:
        """The sensor's rays. Those of a camera start at the bottom-right pixel."""
        if self.is_camera:
            (focal, _, column), (_, _, row), _ = self.intrinsic
            x, y = np.ones(WIDTH), (np.arange(WIDTH) - column) / focal
            slopes = (np.arange(HEIGHT) - row) / focal
        else:
            x, y, slopes = np.cos(_AZIMUTHS), np.sin(_AZIMUTHS), np.tan(_ELEVATIONS)
        return Fan(np.stack([x, y], axis=1, dtype=np.float32), slopes.astype(np.float32))

    def interpolate_poses(self, scene: Scene, keyframe_poses: np.ndarray) -> np.ndarray:
        """Shift (frames, ..., 4, 4) keyframe poses to this sensor's timestamps."""
        if self.delay == 0 or len(keyframe_poses) == 1:
            return keyframe_poses
        # Each camera fires before its keyframe. The first frame extends the step that follows it.
        steps = (np.diff(keyframe_poses, axis=0).T / np.diff(scene.timestamps)).T
        poses = keyframe_poses + self.delay * np.concatenate([steps[:1], steps])
        rotation = poses[..., :3, :3]
        for _ in range(2):  # Newton's steps to the nearest rotation
            rotation[:] = 1.5 * rotation - 0.5 * rotation @ rotation.swapaxes(-1, -2) @ rotation
        return poses


LIDAR = Sensor("LIDAR_TOP", (0.95, 0.0, 1.84), -90)
# Each camera fires as the LiDAR's beam sweeps past it.
CAMERAS = (
    Sensor("CAM_FRONT_LEFT", (1.5, 0.5, 1.5), 55, -40_000, 70),
    Sensor("CAM_FRONT", (1.7, 0.0, 1.5), 0, -33_000, 70),
    Sensor("CAM_FRONT_RIGHT", (1.5, -0.5, 1.5), -55, -26_000, 70),
    Sensor("CAM_BACK_LEFT", (1.0, 0.5, 1.55), 110, -1_000, 70),
    Sensor("CAM_BACK", (0.0, 0.0, 1.55), 180, -10_000, 89),
    Sensor("CAM_BACK_RIGHT", (1.0, -0.5, 1.55), -110, -18_000, 70),
)
SENSORS = (LIDAR, *CAMERAS)
