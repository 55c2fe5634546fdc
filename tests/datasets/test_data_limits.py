"""Numbers in data files that would make a reader allocate far more than the file's size."""

import json
import os
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from occ4d.datasets.labels.mesh_shapes import voxelise_mesh
from occ4d.datasets.labels.observed import read_occupancy, read_sweep
from occ4d.datasets.readers.images import read_image_size
from occ4d.datasets.readers.occ3d import read_split
from occ4d.datasets.recordings import RecordingWriter, read_csv_poses, read_kitti_poses
from occ4d.datasets.recordings.datasets import RecordingCameraDataset
from occ4d.datasets.recordings.description import read_description
from occ4d.geometry.grid import Grid
from tests.commands.test_check import edit_table
from tests.datasets.test_limits import raises_within_memory_limit as raises_within_memory_limit
from tests.support import small_nuscenes
from tests.support.small import build_pose, edit_annotations

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

GRID = dict(shape=(512, 512, 40), voxel_size=0.2, origin=(-51.2, -51.2, -5.0))
CAMERA = dict(
    size=(64, 32), intrinsics=np.diag([32, 32, 1]).tolist(), ego_from_camera=build_pose().tolist()
)
DESCRIPTION = dict(grid=GRID, classes=["van", "free"], frame_rate=2, cameras=dict(front=CAMERA))


def replace_camera(**changes):
    return dict(cameras=dict(front=CAMERA | changes))


def parse_description(changes):
    Path("recording.json").write_text(json.dumps(DESCRIPTION | changes))
    return read_description(".")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (replace_camera(size=(64, 10**8)), "cameras.front.size.1: .*16384"),
        (replace_camera(size=(16000, 16000)), "67 megapixels"),
        (replace_camera(size=(1, 4000)), "aspect ratio"),
        (replace_camera(intrinsics=np.diag([1e30, 32, 1]).tolist()), "intrinsics"),
        (replace_camera(ego_from_camera=build_pose(1500).tolist()), "ego_from_camera.0.3"),
        (dict(cameras=dict.fromkeys(map(str, range(65)), CAMERA)), "cameras: .*at most 64"),
        (dict(frame_rate=1e300), "frame_rate: .*1000"),
        (dict(frame_rate=1e-300), "frame_rate: .*0.01"),
        (dict(lidar=(0, 0, 1e30)), "lidar.2"),
        (dict(grid=GRID | dict(shape=(2**26, 1, 1))), "16,384 voxels a side"),
        (dict(grid=GRID | dict(voxel_size=1e-30)), "voxel_size from"),
        (dict(grid=GRID | dict(origin=(1e30, 0, 0))), "origin within"),
        (dict(grid=GRID | dict(voxel_size=(1, 1, 0.5))), "voxels must be cubes"),
    ],
)
def test_a_recording_description_is_bounded(changes, message):
    with raises_within_memory_limit(f"recording.json: .*{message}"):
        parse_description(changes)


def test_large_real_values_are_accepted():
    cameras = dict.fromkeys(map(str, range(24)), CAMERA | dict(size=(9504, 6336)))
    grid = GRID | dict(voxel_size=[0.2] * 3)
    assert parse_description(dict(cameras=cameras, frame_rate=240, grid=grid)).grid == Grid(**GRID)


def open_recording(box_rows):
    with RecordingWriter("root", **DESCRIPTION).scene("a", "val") as scene:
        for _ in range(7):
            scene.add(build_pose())
    header = "frame,track,class,x,y,z,length,width,height,yaw"
    Path("root/val/a/boxes.csv").write_text("\n".join([header, *box_rows]))
    return lambda: RecordingCameraDataset("root", serialize_data=False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,1,van,0,0,0,1e30,1,1,0", "length '1e30'.*at most 1000"),
        ("0,1,van,1e300,0,0,1,1,1,0", "x '1e300'"),
        (f"{'9' * 5000},1,van,0,0,0,1,1,1,0", "at most 20 digits"),
    ],
    ids=["length", "position", "frame"],
)
def test_a_box_is_bounded(row, message):
    build_dataset = open_recording([row])
    with raises_within_memory_limit(f"boxes.csv has .*{message}"):
        build_dataset()


def test_many_boxes_that_each_fill_the_grid_are_rejected():
    rows = [f"{frame},{n},van,0,0,0,450,200,150,0" for frame in range(7) for n in range(50)]
    dataset = open_recording(rows)()
    for build_labels in dataset.labels, dataset.labels.build_box_masks:
        with raises_within_memory_limit("boxes of scene a .*sizes in metres"):
            build_labels(*small_nuscenes.get_window_arguments(dataset))


def add_cameras(rows):
    rows.extend(dict(token=f"{n}", channel=f"CAM_{n}", modality="camera") for n in range(99))


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("sample_data", dict(height=10**8), "its image's size"),
        ("sample_data", dict(filename="x" * 10**5), "filename of more than 1024"),
        ("sample", dict(token="x" * 10**5), "token of more than 255"),
        ("scene", dict(name="x" * 10**5), "name of more than 255"),
        ("sample_annotation", dict(size=[1, 1e9, 1]), "at most 1000 m"),
        ("ego_pose", dict(translation=[1e300, 0, 0]), "position within"),
        ("calibrated_sensor", dict(translation=[1e4, 0, 0]), "position within 1000 m"),
        ("sensor", add_cameras, "more than 64 cameras"),
        ("category", lambda rows: rows.extend(dict(token=n) for n in range(2**15)), "32,767"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nuscenes_tables_are_bounded(table, change, message):
    root = small_nuscenes.write_root(
        Path("root"), [small_nuscenes.build_parked_object(2)], cameras=["CAM"]
    )
    edit_table(root, table, change if callable(change) else lambda rows: rows[0].update(change))
    with raises_within_memory_limit(message):
        small_nuscenes.open_root(root)


def test_a_position_is_bounded(root):
    far = dict(translation=[1e300, 0, 0])
    edit_annotations(root, lambda index: index["scene_infos"]["b"]["b0"]["ego_pose"].update(far))
    with raises_within_memory_limit("frame b0 of b: its translation exceeds"):
        read_split(root, "val")


@pytest.mark.parametrize("size", [(64, 10**8), (9000, 9000), (1, 4000)])
def test_an_image_header_is_bounded(size):
    chunks = b"IHDR" + struct.pack(">2I5B", *size, 8, 2, 0, 0, 0), b"IDAT"
    content = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    Path("image.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(content))
    with raises_within_memory_limit("image.png .*67 megapixels"):
        read_image_size("image.png")


@pytest.mark.parametrize("read", [read_csv_poses, read_kitti_poses, read_sweep])
def test_a_file_size_is_bounded(read):
    Path("file").touch()
    os.truncate("file", 20 * 2**30)  # sparse
    with raises_within_memory_limit("file is larger than"):
        read("file")


def test_a_voxel_list_is_bounded_by_its_grid():
    np.lib.format.open_memmap("file.npy", "w+", np.uint8, (512 * 512 * 40 + 1, 4))
    with raises_within_memory_limit("does not list voxels"):
        read_occupancy("file.npy", [4])


@pytest.mark.parametrize(("vertex_count", "primitive_count"), [(10**9, 1), (10**6, 1000)])
def test_glb_accessors_are_bounded(vertex_count, primitive_count):
    pytest.importorskip("trimesh")
    header = dict(
        asset=dict(version="2.0"),
        bufferViews=[],
        accessors=[dict(count=vertex_count, componentType=5126, type="VEC3")],
        meshes=[dict(primitives=[dict(attributes=dict(POSITION=0))] * primitive_count)],
    )
    text = json.dumps(header).encode()
    start = b"glTF" + struct.pack("<3I", 2, 20 + len(text), len(text)) + b"JSON"
    Path("mesh.glb").write_bytes(start + text)
    with raises_within_memory_limit("mesh.glb declares over"):
        voxelise_mesh(Path("mesh.glb"), np.eye(3), (4, 4, 4))
