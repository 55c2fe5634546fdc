"""Other tools' pose files, against poses that are computed by hand."""

from pathlib import Path

import numpy as np
import pytest

from occ4d.datasets.recordings import (
    read_csv_poses,
    read_euroc_poses,
    read_kitti360_poses,
    read_kitti_poses,
    read_tum_poses,
)
from occ4d.errors import Occ4dError
from tests.support.small import build_pose

EXPECTED = [
    build_pose(),
    build_pose(2, 1, 0, yaw=60),
]  # the half angle has sine 0.5 and cosine 0.8660254
TUM = "# truth\n# time tx ty tz qx qy qz qw\n10.5 2 1 0 0 0 .5 .8660254\n10 0 0 0 0 0 0 1\n"
EUROC = (
    "#timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], "
    "q_RS_z [], v_RS_R_x [m s^-1]\n"
    "1403636580000000000,0,0,0,1,0,0,0,9\n1403636580500000000,2,1,0,0.8660254,0,0,0.5,9\n"
)
W_FIRST = "# time x y z qw qx qy qz\n10 0 0 0 1 0 0 0\n10.5 2 1 0 .8660254 0 0 .5\n"


def write_file(text):
    Path("poses.txt").write_bytes(text.encode())
    return "poses.txt"


@pytest.mark.parametrize(
    ("read", "text", "start"),
    [
        (read_tum_poses, TUM, 10),
        (read_tum_poses, "\ufeff" + TUM.replace(" ", "\t").replace("\n", "\r\n\r\n"), 10),
        (read_tum_poses, W_FIRST, 10),
        (read_euroc_poses, EUROC, 1403636580),
        (read_euroc_poses, EUROC[1:], 1403636580),
        (read_csv_poses, TUM, 10),
        (read_csv_poses, EUROC.replace(",9", "").replace(",", "\t"), 1403636580),
        (read_csv_poses, EUROC.replace(",", ";"), 1403636580),
        (read_csv_poses, EUROC, 1403636580),
    ],
)
def test_tum_and_euroc(read, text, start):
    times, poses = read(write_file(text))
    np.testing.assert_allclose(times - start, [0, 0.5], atol=1e-6)
    np.testing.assert_allclose(poses, EXPECTED, atol=1e-6)


def test_a_tum_file_in_camera_axes():
    # The camera moves 2 m along its z and 1 m to its left, and turns left, about its -y.
    path = write_file("0 0 0 0 0 0 0 1\n1 -1 0 2 0 -.5 0 .8660254\n")
    np.testing.assert_allclose(read_tum_poses(path, axes="camera")[1], EXPECTED, atol=1e-6)


@pytest.mark.parametrize(
    "matrix",
    ["0 1 0 5  1 0 0 6  0 0 -1 7", "1 0 0 5  0 0 1 6  0 -1 0 7  0 0 0 1"],
    ids=["poses.txt", "cam0_to_world.txt"],
)
def test_kitti360(matrix):
    # The vehicle faces the world's y, so its right is the world's x.
    frames, poses = read_kitti360_poses(write_file(f"1 {matrix}\n9 {matrix}\n"))
    assert frames.tolist() == [1, 9]
    np.testing.assert_allclose(poses, [build_pose(5, 6, 7, yaw=90)] * 2, atol=1e-12)


@pytest.mark.parametrize("direction", [(0, 0, 1), (1, 0, 0), (0, 1, 0)])
def test_the_direction_of_travel_selects_the_axes_of_a_kitti_file(direction):
    np.savetxt(
        "poses.txt", [build_pose(*np.multiply(direction, 2 * n))[:3].ravel() for n in range(4)]
    )
    np.testing.assert_allclose(read_kitti_poses("poses.txt")[1], build_pose(2), atol=1e-12)
    x, y, z = direction
    explicit = read_kitti_poses("poses.txt", axes="camera")
    np.testing.assert_allclose(explicit[1], build_pose(2 * z, -2 * x, -2 * y), atol=1e-12)


def test_a_parked_or_reversing_camera_keeps_its_axes():
    for position, expected in ((0.1, 0, 0), (0, -0.1, 0)), ((0, 0, -5), (-5, 0, 0)):
        np.savetxt("poses.txt", [build_pose()[:3].ravel(), build_pose(*position)[:3].ravel()])
        np.testing.assert_allclose(
            read_kitti_poses("poses.txt")[1], build_pose(*expected), atol=1e-12
        )


@pytest.mark.parametrize("name", ["lidar_log/scene-0103", "semantic_kitti/sequences/08"])
def test_real_logs_drive_forward(samples, name):
    forward, left, up = read_kitti_poses(samples / name / "poses.txt")[1, :3, 3]
    assert forward > 10 * max(abs(left), abs(up))


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_kitti_poses, TUM, "Line 3 .*use read_tum_poses"),
        (read_kitti_poses, "1 1 0 0 0 0 1 0 0 0 0 1 0", "use read_kitti360_poses"),
        (read_tum_poses, EUROC.replace(",9\n", "\n"), "Use read_euroc_poses"),
        (read_tum_poses, TUM.replace(".5 .8", ".9 .8"), "unit quaternion"),
        (read_tum_poses, TUM.replace("10.5", "10"), "share a timestamp"),
        (read_tum_poses, TUM.replace("10.5", "nan"), "Line 3"),
        (read_tum_poses, "# nothing\n", "is empty"),
        (read_csv_poses, "1403636580000000000 0 0 0 1 0 0 0", "Give seconds"),
        (read_euroc_poses, TUM, "Line 3 .*nanoseconds"),
        (read_kitti360_poses, "1.5 1 0 0 0 0 1 0 0 0 0 1 0", "a frame number"),
        (read_kitti360_poses, "1 2 0 0 0 0 1 0 0 0 0 1 0", "rigid"),
        (read_csv_poses, "0,0,0,0,0,0,0,1\n", "must name each"),  # its order is ambiguous
    ],
)
def test_an_invalid_file_is_rejected(read, text, message):
    with pytest.raises(Occ4dError, match=message):
        read(write_file(text))
