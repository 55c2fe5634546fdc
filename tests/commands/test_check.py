"""`occ4d check` on damaged roots, and equivalent variants of a valid root."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from occ4d.cli import main
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.transforms.cameras import LoadImages, LoadInstances, PackCameraInputs
from occ4d.errors import Occ4dError
from tests.support import small, small_nuscenes
from tests.support.small import GRID, edit_annotations, generate_drive
from tests.support.small_nuscenes import RELEASE, build_parked_object, build_pose, open_root

PAIR = ("CAM_FRONT", "CAM_BACK")
UNRELATED_FILES = (".DS_Store", "Thumbs.db", "._labels.npz", "._sample.json", "._a0.jpg")


def check(*arguments):
    """The exit status, and each error's and warning's message by its subject."""
    status = main(["check", *map(str, arguments), "--out", "found.json"])
    found = json.loads(Path("found.json").read_text())
    by_subject = ({f["subject"]: f["message"] for f in found[k]} for k in ("errors", "warnings"))
    return status, *by_subject


def edit_table(root, table, change):
    path = root / RELEASE / f"{table}.json"
    rows = json.loads(path.read_text())
    change(rows)
    path.write_text(json.dumps(rows))


@pytest.fixture(scope="module")
def small_config(tmp_path_factory):
    return small.write_config(tmp_path_factory.mktemp("config") / "copy.py", "copy-last")


@pytest.fixture(scope="module")
def complete_root(tmp_path_factory):
    """nuScenes tables with images, sweeps, nuScenes-Occupancy beside them, and Occ3D's labels."""
    root = tmp_path_factory.mktemp("whole") / "root"
    egos = [build_pose(0.3 * t, 0.1 * t, 0, 0.1 * t, 0.02) for t in range(7)]
    files = dict(points=[[2, 0, 0]] * 7, voxels=[[[25, 256, 266, 4]]] * 7, cameras=PAIR)
    small_nuscenes.write_root(
        root, [build_parked_object(2, 0, 0, 0.3), build_parked_object(-3, 2)], egos, **files
    )
    (root / "nuScenes-Occupancy").rename(root.parent / "nuScenes-Occupancy")
    for frame, labels in enumerate(generate_drive(7, 0)[0]):
        (root / f"gts/a/a{frame}").mkdir(parents=True)
        masks = dict(mask_camera=labels % 2, mask_lidar=labels % 2)
        np.savez_compressed(root / f"gts/a/a{frame}/labels.npz", semantics=labels, **masks)
    return root


@pytest.fixture
def tables(complete_root, tmp_path):
    return shutil.copytree(complete_root.parent, tmp_path / "copy") / "root"


def test_every_fault_of_an_occ3d_root_is_listed(tmp_path, small_config, capsys):
    root = small.write_root(
        tmp_path / "root", {}, dict(a=generate_drive(30, 0), b=generate_drive(14, 1))
    )
    assert check(small_config, "--data-root", root) == (0, {}, {})

    def get_label_path(token):
        return root / f"gts/{token[0]}/{token}/labels.npz"

    def damage(index):
        a, b = index["scene_infos"].values()
        a["a3"]["ego_pose"]["rotation"] = [0, 0, 0, 0]
        a["a4"]["ego_pose"]["translation"][0] = float("nan")
        b["b0"]["timestamp"] = "soon"
        del b["b12"]
        index["val_split"].append("absent")

    edit_annotations(root, damage)
    for frame in range(10, 30):
        get_label_path(f"a{frame}").unlink()
    get_label_path("a3").write_bytes(get_label_path("a3").read_bytes()[:-30])
    np.savez(get_label_path("b1"), semantics=np.zeros((3, 3, 3), int))
    np.savez(get_label_path("b2"), semantics=np.full(GRID["shape"], 16), flow=[0])
    capsys.readouterr()
    status, errors, warnings = check(small_config, "--data-root", root)
    expected = {str(get_label_path(f"a{frame}")): "is missing. Unpack" for frame in range(10, 30)}
    expected |= {str(get_label_path("a3")): "corrupt", str(get_label_path("b1")): "shape (3, 3, 3)"}
    expected |= {str(get_label_path("b2")): "OpenOcc", "frame b0 of b": "soon"}
    expected |= {"frame a3 of a": "unit quaternion", "frame a4 of a": "not finite"}
    assert status == 1 and errors.keys() == expected.keys()
    assert all(expected[subject] in message for subject, message in errors.items())
    assert warnings.keys() == {"frame b11 of b", "val"} and "1 s" in warnings["frame b11 of b"]
    printed = capsys.readouterr().out
    assert printed.count("is missing") == 1 and "and 17 more" in printed
    assert printed.endswith("26 errors, 2 warnings\n")


def test_a_gap_by_itself_is_no_error(root, small_config):
    edit_annotations(root, lambda index: index["scene_infos"]["b"].pop("b10"))
    status, errors, warnings = check(small_config, "--data-root", root)
    assert (status, errors, list(warnings)) == (0, {}, ["frame b9 of b"])


def test_every_fault_of_a_camera_root_is_listed(tables):
    shutil.rmtree(tables / "gts")
    assert check("--data-root", tables) == (0, {}, {})
    edit_table(tables, "ego_pose", lambda rows: [rows[n].update(rotation=[2] * 4) for n in (1, 4)])
    edit_table(tables, "ego_pose", lambda rows: rows[5].update(translation=[1, 2]))
    edit_table(tables, "sample_annotation", lambda rows: rows[2].update(size=[0, 1, 1]))
    skewed = [[1200, 40, 800], [0, 1200, 450], [0, 0, 1]]
    edit_table(tables, "calibrated_sensor", lambda rows: rows[0].update(camera_intrinsic=skewed))
    cut = [tables / "samples/CAM_BACK/a1.jpg", tables / "samples/LIDAR_TOP/a2.bin"]
    cut += [tables.parent / "nuScenes-Occupancy/scene_a/occupancy/LIDAR_TOP-a3.npy"]
    for path in cut:
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    (link := tables / "samples/CAM_FRONT/a6.jpg").unlink()
    link.symlink_to("nowhere")
    status, errors, _ = check("--data-root", tables)
    assert status == 1
    assert set(errors) == {"a1", "a4", "a5", "a-0-2", "CAM_FRONT", *map(str, [*cut, link])}
    with pytest.raises(Occ4dError, match=r"a1 in ego_pose\.json"):  # the check cached nothing
        open_root(tables)

    broken = [tables / RELEASE / f"{name}.json" for name in ("scene", "instance", "sensor")]
    broken[0].write_text("[{")
    broken[1].write_text("")
    broken[2].unlink()
    assert set(check("--data-root", tables)[1]) == set(map(str, broken))


def test_keyframes_with_equal_timestamps_are_rejected(tables):
    edit_table(tables, "sample", lambda rows: rows[3].update(timestamp=rows[2]["timestamp"]))
    with pytest.raises(Occ4dError, match=r"a3 in sample\.json needs a finite, unique timestamp"):
        open_root(tables)


def test_nothing_to_check_is_explained(tmp_path, fails):
    fails("holds no data set", "check", "--data-root", tmp_path)
    fails("Name one", "check", "--cfg-options", "mask=camera")


def test_the_real_samples_are_valid_and_a_similar_format_is_not(samples, tmp_path):
    assert check("--data-root", samples / "occ3d", "--split", "val")[:2] == (0, {})
    root = shutil.copytree(samples / "occ3d", tmp_path / "root", copy_function=os.symlink)
    path = next(root.glob("gts/scene-0268/*/labels.npz"))
    path.parent.chmod(0o755)
    path.unlink()
    path.symlink_to(samples / "occ3d_frames/openocc_flow.npz")
    ((subject, message),) = check("--data-root", root, "--split", "val")[1].items()
    assert subject == str(path) and "seems to be OpenOcc's" in message


def iter_records(root):
    """Each row of the index files, to change in place."""
    for path in [*root.glob("annotations.json"), *root.glob(f"{RELEASE}/[!.]*.json")]:
        rows = []
        content = json.loads(path.read_text(), object_hook=lambda r, to=rows: to.append(r) or r)
        yield from rows
        path.write_text(json.dumps(content))


def build_field_editor(key, change):
    def apply(root):
        for row in iter_records(root):
            row.update({name: change(row[name]) for name in key.split() if name in row})

    return apply


def build_array_editor(change):
    def apply(root):
        for path in root.glob("gts/*/*/labels.npz"):
            np.savez(path, **change(dict(np.load(path))))

    return apply


def reverse_order(root):
    build_field_editor("a", lambda frames: dict(reversed(frames.items())))(root)
    for table in ("sample", "sample_data", "ego_pose") * (root / RELEASE).exists():
        edit_table(root, table, list.reverse)


def link_files(root):
    farm = root.with_name("farm")
    return shutil.copytree(root, farm, copy_function=os.symlink)


def link_root(root):
    (link := root.parent.with_name("link")).symlink_to(root)
    return link


def link_directories(root):
    for number, directory in enumerate([root / "gts/a", *filter(Path.is_dir, root.iterdir())]):
        directory.symlink_to(directory.rename(root.with_name(str(number))))


def read_only(root):
    for path in [*root.rglob("*"), root]:
        path.chmod(0o555 if path.is_dir() else 0o444)


def add_unrelated_files(root):
    for directory in [root, *filter(Path.is_dir, root.rglob("*"))]:
        for name in UNRELATED_FILES:
            (directory / name).write_bytes(b"\0\5\26\7")


ROOT_VARIANTS = dict(
    link_files=link_files,
    link_root=link_root,
    link_directories=link_directories,
    read_only=read_only,
    odd_names=lambda root: root.parent.rename(root.parent.with_name("my données [数据]")) / "root",
    windows_separators=build_field_editor("gt_path filename", lambda path: path.replace("/", "\\")),
    text_times=build_field_editor("timestamp", str),
    float_times=build_field_editor("timestamp", float),
    reverse_order=reverse_order,
    int32=build_array_editor(lambda arrays: {key: a.astype(np.int32) for key, a in arrays.items()}),
    int64=build_array_editor(lambda arrays: {key: a.astype(np.int64) for key, a in arrays.items()}),
    extra_arrays=build_array_editor(
        lambda arrays: dict(arrays, flow=np.ones(3), notes=np.array([None]))
    ),
    no_masks=build_array_editor(lambda arrays: dict(semantics=arrays["semantics"])),
    add_unrelated_files=add_unrelated_files,
    negative_quaternions=build_field_editor("rotation", lambda q: [-part for part in q]),
)


def read_all_data(root):
    steps = [dict(type="LoadOccupancy"), dict(type="PackOccupancyInputs")]
    options = dict(metainfo=dict(grid=GRID), pipeline=steps, future=3, serialize_data=False)
    grids = Occ3DDataset(root, test_mode=True, **options)
    read = [grids[0]["inputs"], grids[0]["data_samples"].gt_future]
    described = [grids.describe()]
    if (root / RELEASE).exists():
        steps = [LoadImages((64, 32)), LoadInstances(), PackCameraInputs()]
        views = open_root(root, cameras=PAIR, pipeline=steps, labels=dict(source="occupancy"))
        inputs, sample = views[0].values()
        read += [inputs, sample.gt_instances.masks.voxels, sample.gt_instances.centres]
        read.append(grids[0]["data_samples"].gt_footprints)
        described.append(views.describe())
    return read, described


@pytest.mark.parametrize("index", ["annotations", "tables"])
@pytest.mark.parametrize("change", ROOT_VARIANTS)
def test_a_root_variant_reads_as_the_original(change, index, tmp_path, request):
    if index == "tables":
        root = request.getfixturevalue("tables")
    else:
        root = small.write_root(tmp_path / "copy/root", {}, dict(a=generate_drive(7, 0)))
    clean, described = read_all_data(root)
    root = ROOT_VARIANTS[change](root) or root
    before = sorted(root.rglob("*"))
    read, again = read_all_data(root)
    torch.testing.assert_close(read, clean, rtol=0, atol=0, equal_nan=True)
    assert again == described and sorted(root.rglob("*")) == before
