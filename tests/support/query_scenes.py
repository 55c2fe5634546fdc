"""Continuous worlds on the Occ3D grid, and their exact forecasts."""

from dataclasses import dataclass

import numpy as np

from occ4d import Prediction
from occ4d.apis.prediction import History
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers.occ3d_classes import GRID
from tests.support.small import build_pose

CAR, MOTORCYCLE, ROAD, MANMADE, FREE = 4, 6, 11, 15, 17
TIMES = np.arange(1, 7) / 2
META = dict(Occ3DDataset.METAINFO, history=2, future=6)
CENTRES = [low + (np.arange(n) + 0.5) * 0.4 for low, n in zip(GRID.origin, GRID.shape, strict=True)]


def build_straight_path(speed, y=0.0):
    return [(speed * time, y, 0.0) for time in TIMES]


@dataclass
class Obstacle:
    """A box that stands on the ground and moves along an arc. x, y and yaw are those at time 0."""

    x: float
    y: float
    size: tuple
    label: int
    yaw: float = 0.0
    speed: float = 0.0
    yaw_rate: float = 0.0

    def get_state(self, time):
        turn = self.yaw_rate * time
        chord, direction = self.speed * time * np.sinc(turn / 2 / np.pi), self.yaw + turn / 2
        return (
            self.x + chord * np.cos(direction),
            self.y + chord * np.sin(direction),
            self.yaw + turn,
        )


@dataclass
class World:
    """The ground is level behind the ego, and ahead rises by `grade` along x."""

    obstacles: list = ()
    grade: float = 0.0

    def get_height(self, x):
        return self.grade * np.maximum(x, 0)

    def voxelise(self, time, present_from_grid):
        """A voxel is occupied if its centre is in an obstacle, or it contains an obstacle's."""
        points = np.ix_(*CENTRES)
        x, y, z = (
            (row[0] * points[0] + row[1] * points[1] + row[3]).astype("f4")
            + (row[2] * points[2]).astype("f4")
            for row in present_from_grid[:3]
        )
        height = z - self.get_height(x)
        labels = np.where((height >= -0.2) & (height < 0.2), np.uint8(ROAD), np.uint8(FREE))
        for obstacle in self.obstacles:
            (centre_x, centre_y, yaw), (length, width, top) = (
                obstacle.get_state(time),
                obstacle.size,
            )
            centre = centre_x, centre_y, self.get_height(centre_x) + top / 2, 1
            index = (np.linalg.solve(present_from_grid, centre)[:3] - GRID.origin) // 0.4
            near = tuple(slice(max(n - 20, 0), max(n + 20, 0)) for n in index[:2].astype(int))
            dx, dy, cos, sin = x[near] - centre_x, y[near] - centre_y, np.cos(yaw), np.sin(yaw)
            is_inside = (abs(cos * dx + sin * dy) <= length / 2) & (
                abs(cos * dy - sin * dx) <= width / 2
            )
            labels[near][is_inside & (height[near] >= 0) & (height[near] <= top)] = obstacle.label
            if ((index >= 0) & (index < GRID.shape)).all():
                labels[tuple(index.astype(int))] = obstacle.label
        return labels

    def build_prediction(self, ego_speed=0.0, ego_yaw_rate=0.0):
        """The frames lie on the ego's arc, pitched with the ground."""
        ego, times = Obstacle(0, 0, (), 0, 0, ego_speed, ego_yaw_rate), np.arange(-1, 7) / 2
        poses = []
        for x, y, yaw in map(ego.get_state, times):
            pitch = -np.degrees(np.arctan(self.grade)) * (x > 0)
            poses.append(
                build_pose(x, y, self.get_height(x), pitch=pitch) @ build_pose(yaw=np.degrees(yaw))
            )
        poses, labels = np.stack(poses), np.stack(list(map(self.voxelise, times, poses)))
        history = History(times[:2], poses[:2], labels[:2])
        return Prediction(META, TIMES, poses[2:], np.eye(4), labels[2:], history=history)
