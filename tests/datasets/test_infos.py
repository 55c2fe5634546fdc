"""Info pickles, against `annotations.json` and the nuScenes tables."""

import pickle
import shutil

import numpy as np
import pytest

from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers import nuscenes_tables
from occ4d.datasets.readers.occ3d import read_split
from occ4d.errors import Occ4dError
from tests.support.small import (
    GRID,
    build_pose_record,
    edit_annotations,
    generate_drive,
    write_root,
)

DRIVES = dict(a=generate_drive(10, 1), b=generate_drive(12, 2), c=generate_drive(11, 3))
FORMATS = ("occworld", "i2world", "bevdet", "v1", "v2")


def build_info(kind, scene, frame):
    token, matrix = f"{scene}{frame}", DRIVES[scene][1][frame]
    info = dict(token=token, timestamp=1_530_000_000_000_000 + 500_000 * frame)
    if kind == "v2":
        return dict(info, timestamp=info["timestamp"] / 1e6, ego2global=matrix.tolist())
    info |= {
        f"ego2global_{key}": np.array(value) for key, value in build_pose_record(matrix).items()
    }
    paths = dict(i2world=f"/home/me/gts/{scene}/{token}/", bevdet=rf".\data\gts\{scene}\{token}")
    return dict(info, occ_path=paths[kind]) if kind in paths else info


def write_infos(root, kind, scenes="bc", change=lambda records: None):
    by_scene = {s: [build_info(kind, s, f) for f in range(len(DRIVES[s][1]))] for s in scenes}
    flat = [info for infos in by_scene.values() for info in infos]
    change(flat)
    np.random.default_rng(0).shuffle(flat)
    content = {"data_list" if kind == "v2" else "infos": by_scene if kind == "occworld" else flat}
    (root / "infos.pkl").write_bytes(pickle.dumps(content))
    return root


def build_dataset(root, ann_file="infos.pkl", **options):
    return Occ3DDataset(root, ann_file=ann_file, metainfo=dict(grid=GRID), **options)


@pytest.fixture
def root(tmp_path):
    return write_root(tmp_path / "root", dict(a=DRIVES["a"]), {s: DRIVES[s] for s in "bc"})


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_scenes_of_the_annotations(root, kind):
    plain, dataset = build_dataset(root, None), build_dataset(write_infos(root, kind))
    for actual, expected in zip(dataset.scenes, plain.scenes, strict=True):
        assert (actual.tokens, actual.label_paths) == (expected.tokens, expected.label_paths)
        np.testing.assert_allclose(actual.times, expected.times, rtol=0, atol=1e-6)
        np.testing.assert_allclose(actual.world_from_ego, DRIVES[actual.name][1], atol=1e-12)
    assert dataset.describe() == dict(plain.describe(), ann_file="infos.pkl")


def test_the_pickle_is_enough_and_may_lie_anywhere(root, tmp_path):
    (root / "annotations.json").unlink()
    dataset = build_dataset(root, write_infos(tmp_path, "v1", "ab") / "infos.pkl", split=None)
    assert (dataset.split.name, len(dataset)) == ("infos", 4)


def test_only_a_split_with_all_its_frames_is_complete(root):
    def describe_split(scenes, **options):
        return build_dataset(write_infos(root, "i2world", scenes, **options)).describe()

    assert not describe_split("bc")["whole"]  # two scenes are not the official 150
    edit_annotations(root, lambda index: index.update(synthetic={}, release="v1.0-demo"))
    expected = dict(whole=True, synthetic=True, dataset="demo-world", release="v1.0-demo")
    assert describe_split("bc").items() >= expected.items()
    for scenes in ("a", "b", "ab", "abc"):
        assert not describe_split(scenes)["whole"]
    assert not describe_split("bc", change=list.pop)["whole"]


def test_official_counts_do_not_make_other_scenes_the_val_split(root, monkeypatch):
    (root / "annotations.json").unlink()
    monkeypatch.setattr(Occ3DDataset, "OFFICIAL", dict(val=(2, 23)))
    assert not build_dataset(write_infos(root, "bevdet")).describe()["whole"]
    monkeypatch.setattr(nuscenes_tables, "read_splits", lambda _: dict(val=["b", "c"]))
    assert build_dataset(root).describe()["whole"]


def test_a_partial_download(root):
    shutil.rmtree(root / "gts/c")
    description = build_dataset(write_infos(root, "occworld")).describe()
    assert description.items() >= dict(scenes=1, scenes_listed=2, whole=False).items()
    with pytest.raises(Occ4dError, match="lacks 11 of the 23 frames"):
        build_dataset(write_infos(root, "v2"))
    with pytest.raises(Occ4dError, match="labels for no scene"):
        build_dataset(write_infos(root, "bevdet", "c"))
    shutil.rmtree(root / "gts/b/b4")
    with pytest.raises(Occ4dError, match=r"b4/labels.npz is missing"):
        build_dataset(write_infos(root, "bevdet"))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("v1", lambda r: r[5].pop("ego2global_rotation"), "b5 of b: .*'ego2global_rotation'"),
        ("v1", lambda r: r[5].update(ego2global_rotation=[2, 0, 0, 0]), "b5 of b.*unit quat"),
        ("v1", lambda r: r.append(r[5]), "b5 of b twice"),
        ("v1", lambda r: r[5].pop("token"), "another format.*token"),
        ("v2", lambda r: r[5].update(ego2global=np.eye(3)), "b5 of b.*4 x 4"),
        ("v2", lambda r: r[5].update(ego2global=np.diag([1, -1, 1, 1])), "b5 of b.*rotation"),
        ("v2", lambda r: r[5].update(ego2global=DRIVES["b"][1][5].T), "b5 of b.*rotation"),
        ("bevdet", lambda r: r[5].update(token="../b5"), "can't be paths"),
    ],
)
def test_a_bad_record_is_named(root, kind, change, message):
    with pytest.raises(Occ4dError, match=f"infos.pkl.*{message}"):
        build_dataset(write_infos(root, kind, change=change))


def test_another_file_is_named(root):
    with pytest.raises(Occ4dError, match=r"root/infos.pkl is missing"):
        build_dataset(root)
    (root / "infos.pkl").write_bytes(pickle.dumps([1]))
    with pytest.raises(Occ4dError, match="neither `infos` nor `data_list`"):
        build_dataset(root)


def test_a_real_i2world_pickle_agrees_with_the_tables(samples, tmp_path):
    (tmp_path / "v1.0-mini").symlink_to(samples / "nuscenes/v1.0-mini")
    (expected,) = read_split(tmp_path, "val").scenes
    for token in expected.tokens:
        (directory := tmp_path / "gts/scene-0916" / token).mkdir(parents=True)
        (directory / "labels.npz").touch()
    dataset = build_dataset(
        tmp_path, samples / "infos/world-nuscenes_mini_infos_val.pkl", test_mode=True
    )
    (actual,) = dataset.scenes
    assert actual.tokens == expected.tokens and actual.label_paths == expected.label_paths
    np.testing.assert_allclose(actual.times, expected.times, rtol=0, atol=1e-6)
    np.testing.assert_allclose(actual.world_from_ego, expected.world_from_ego, atol=1e-6)
    assert dataset.describe().items() >= dict(scenes=1, scenes_listed=2, whole=False).items()
    assert len(dataset.get_data_info(0)["footprints"])


def test_a_real_v2_pickle_is_read(samples, tmp_path):
    path = samples / "infos/mmdet3d_v2_one_sample.pkl"
    (info,) = pickle.loads(path.read_bytes())["data_list"]
    (directory := tmp_path / "gts/scene-0061" / info["token"]).mkdir(parents=True)
    (directory / "labels.npz").touch()
    (scene,) = build_dataset(tmp_path, path, pad_edges=True).scenes
    assert scene.name == "scene-0061" and abs(scene.times[0] - 1532402927.647951) < 1e-6
    np.testing.assert_allclose(scene.world_from_ego[0], info["ego2global"], atol=1e-6)
