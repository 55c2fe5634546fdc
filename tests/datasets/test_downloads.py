"""Data roots as the published archives unpack."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from occ4d.commands.check import list_config_datasets
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.errors import Occ4dError
from occ4d.registry import DATASETS
from tests.commands.test_check import check
from tests.datasets.test_infos import DRIVES, write_infos
from tests.support import small_nuscenes
from tests.support.small import GRID, generate_drive, write_root


def open_grids(root, **options):
    return Occ3DDataset(root, metainfo=dict(grid=GRID), serialize_data=False, **options)


def get_label_directories(dataset):
    paths = [Path(path) for scene in dataset.scenes for path in scene.label_paths]
    return {str(path.parents[2].relative_to(dataset.root)) for path in paths}


@pytest.fixture
def tables_root():
    """`v1.0-trainval` with Occ3D's labels, beside `v1.0-test`, which has no boxes."""
    root = write_root(Path("root"), {}, dict(a=generate_drive(7, 0)))
    (root / "annotations.json").unlink()
    for release, scene, boxes in (
        ("trainval", "a", [small_nuscenes.build_parked_object(2)]),
        ("test", "t", []),
    ):
        small_nuscenes.write_root(root, boxes, scenes=scene)
        (root / small_nuscenes.RELEASE).rename(root / f"v1.0-{release}")
    (root / "v1.0-test/splits.json").write_text(json.dumps(dict(test=["t"])))
    return root


def test_the_test_release_is_selected_only_for_its_split(tables_root):
    for split in "val", None:
        assert open_grids(tables_root, split=split, future=3).split.release == "v1.0-trainval"
        assert small_nuscenes.open_root(tables_root, split=split).split.release == "v1.0-trainval"
    assert small_nuscenes.open_root(tables_root, split="test").split.release == "v1.0-test"
    shutil.copytree(tables_root / "v1.0-trainval", tables_root / "v1.0-mini")
    with pytest.raises(Occ4dError, match="Choose one with --release"):
        open_grids(tables_root)


@pytest.mark.parametrize("directory", ["occ3d", "Occupancy3D-nuScenes-trainval/gts", "gts/gts"])
@pytest.mark.parametrize("index", ["annotations", "tables", "i2world", "v1"])
def test_labels_are_found_in_another_directory(directory, index, request):
    if index == "tables":
        root = request.getfixturevalue("tables_root")
    else:
        root = write_root(Path("root"), {}, {scene: DRIVES[scene] for scene in "bc"})
    is_pickled = index in ("i2world", "v1")
    options = dict(ann_file="infos.pkl") if is_pickled and write_infos(root, index) else {}
    expected = open_grids(root, future=3, **options).describe()
    (root / "gts").rename("labels")
    for name in directory, "stc-results", "openocc_v2":
        shutil.copytree("labels", root / name)
    dataset = open_grids(root, future=3, **options)
    assert get_label_directories(dataset) == {directory}
    assert dataset.describe()["fingerprint"] == expected["fingerprint"]


def test_several_label_directories_need_a_choice(root):
    shutil.copytree(root / "gts", root / "first")
    assert get_label_directories(open_grids(root)) == {"gts"}
    assert get_label_directories(open_grids(root, labels_root="first")) == {"first"}
    (root / "gts").rename(root / "second")
    with pytest.raises(Occ4dError, match=r"labels in first, second.*labels_root=first"):
        open_grids(root)
    assert get_label_directories(open_grids(root, labels_root="second")) == {"second"}
    assert get_label_directories(open_grids(root, history_root="first")) == {"second"}


def test_a_broken_link_to_the_labels_is_not_replaced(root):
    (root / "gts").rename(root / "other")
    (root / "gts").symlink_to("unmounted")
    with pytest.raises(Occ4dError, match=r"gts/b/b0/labels\.npz is missing"):
        open_grids(root)


@pytest.mark.parametrize("name", ["gast-stc", "gast-stc-command", "gast-stc-predicted"])
def test_stc_configs_need_predictions_only_for_val(root, name):
    shutil.copytree(root / "gts/b", root / "stc-results/b")
    history_roots = []
    for config in list_config_datasets(resolve_config(name, data_root=root)):
        dataset = DATASETS.build(config | dict(metainfo=dict(grid=GRID), serialize_data=False))
        history_roots.append((dataset.split.name, dataset.history_root))
    assert sorted(history_roots) == [("train", None), *[("val", "stc-results")] * 2]


def test_check_reads_predictions_only_for_val(root, monkeypatch):
    monkeypatch.setitem(Occ3DDataset.METAINFO, "grid", GRID)
    shutil.copytree(root / "gts/b", root / "stc-results/b")
    assert check("--data-root", root) == (0, {}, {})
    (path := root / "stc-results/b/b3/labels.npz").unlink()
    assert set(check("--data-root", root)[1]) == {str(path)}


def test_show_names_the_sparse_npy_format(fails):
    np.save("labels.npy", [[120, 100, 3, 4], [121, 100, 3, 4]])
    fails(r"labels\.npy .*sparse \(N, 4\) format", "show", "labels.npy", "--out", "x.png")
    np.save("labels.npy", np.zeros((2, 3, 4), int))
    fails(r"\.npy file of shape \(2, 3, 4\)", "show", "labels.npy", "--out", "x.png")
