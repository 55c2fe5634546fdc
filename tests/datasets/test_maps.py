"""Raster maps on disk: the recording writer and `occ4d check`."""

import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from occ4d.commands.check import check_datasets
from occ4d.datasets.readers.maps import read_map
from occ4d.datasets.recordings import RecordingWriter
from occ4d.datasets.recordings.map_writer import write_map
from occ4d.errors import Occ4dError
from occ4d.structures.raster_map import RasterMap
from tests.commands.test_check import check
from tests.support.small import GRID, build_pose

VALUES = np.zeros((40, 30), np.uint8)
VALUES[:, 20:] = 1  # a road along x, from y = 204 to 209
VALUES[0, :6] = range(6)
MAP = RasterMap(VALUES, x=95.25, y=194.0, pixels_per_metre=2)


def write_scene(root, name, raster_map=MAP, frame_count=2):
    writer = RecordingWriter(root, GRID, ["ground", "free"], frame_rate=2)
    with writer.scene(name, "val", raster_map) as scene:
        for frame in range(frame_count):
            scene.add(build_pose(100 + frame, 206), labels=np.ones(GRID["shape"], int))


def read_rows(root):
    with (root / "maps/maps.csv").open() as file:
        return list(csv.reader(file))


@pytest.fixture
def recording(tmp_path):
    for name in "ab":
        write_scene(tmp_path / "recording", name)
    return tmp_path / "recording"


def test_the_writer_keeps_the_other_scenes_and_columns_of_a_spreadsheet(recording):
    text = "\ufeffNote;Scene;x;y;pixels_per_metre\r\nwet, dark;a;1;2;3\r\n;b;4;5;6\r\n;;;;\r\n"
    (recording / "maps/maps.csv").write_text(text)
    write_scene(recording, "c")
    assert read_rows(recording) == [
        ["Note", "Scene", "x", "y", "pixels_per_metre"],
        ["wet, dark", "a", "1", "2", "3"],
        ["", "b", "4", "5", "6"],
        ["", "c", "95.25", "194.0", "2.0"],
    ]
    assert np.array_equal(Image.open(recording / "maps/c.png"), VALUES)
    assert read_map(recording, "a").pixels_per_metre == 3


def test_concurrent_writers_lose_no_row(tmp_path):
    names = [f"{number:02d}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write_map(tmp_path, name, MAP), names))
    assert [row[0] for row in read_rows(tmp_path)[1:]] == names


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("c", dict(frame_count=0), "no frame"),
        ("c", dict(raster_map=VALUES), "as occ4d.RasterMap"),
        ("c", dict(raster_map=RasterMap(VALUES[:1], 0, 0, 1)), r"shape \(1, 30\)"),
        ("c  d", {}, "spaces"),
        ("a", dict(raster_map=RasterMap(VALUES.T, 0, 0, 1)), "exists"),
    ],
)
def test_a_rejected_scene_changes_no_file(recording, name, options, message):
    def read_files():
        return {path: path.read_bytes() for path in recording.rglob("*") if path.is_file()}

    before = read_files()
    with pytest.raises(Occ4dError, match=message):
        write_scene(recording, name, **options)
    assert read_files() == before


def save_image(values):
    return lambda maps: Image.fromarray(values).save(maps / "a.png")


def edit_index(old, new):
    def edit(maps):
        (maps / "maps.csv").write_text((maps / "maps.csv").read_text().replace(old, new, 1))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (save_image(VALUES * 50), "values from 0 to 250"),
        (save_image(np.dstack([VALUES, VALUES, VALUES * 0])), "has colours"),
        (lambda maps: (maps / "a.png").write_text("text"), "corrupt"),
        (lambda maps: (maps / "a.png").unlink(), "a.png is missing"),
        (lambda maps: (maps / "maps.csv").unlink(), "maps.csv is missing"),
        (edit_index("a,95", "c,95"), "no row for a"),
        (edit_index("b,95", "a,95"), "a second time"),
        (edit_index("95.25", "95 m"), "has x '95 m'"),
        (edit_index("pixels_per_metre", "scale"), "first row"),
        (edit_index("95.25,194.0", "194.0,95.25"), "contains no pose"),
    ],
)
def test_check_reports_a_bad_map(recording, damage, message):
    damage(recording / "maps")
    status, errors, _ = check("--data-root", recording)
    assert status == 1 and len(errors) == 1 and message in errors.popitem()[1]


def test_check_warns_of_transposed_and_absent_maps(recording):
    assert check("--data-root", recording) == (0, {}, {})
    save_image(VALUES.T)(recording / "maps")
    write_scene(recording, "c", raster_map=None)
    status, _, warnings = check("--data-root", recording)
    assert status == 0 and len(warnings) == 2
    assert "at 0 of 2 poses" in warnings[str(recording / "maps/a.png")]
    assert "is missing" in warnings[str(recording / "maps/c.png")]

    dataset = dict(type="RecordingDataset", data_root=recording, history=1, future=1)
    (error,) = check_datasets([dict(dataset, pipeline=[dict(type="LoadMap")])]).errors
    assert "no row for c" in error.message
