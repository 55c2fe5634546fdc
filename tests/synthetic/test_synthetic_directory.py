"""How writing the demo world changes a directory, and which directories it rejects."""

import os
import shutil

import pytest

from occ4d.cli import main
from occ4d.errors import Occ4dError
from occ4d.synthetic import world, write_world

TINY = {"train_scenes": 1, "val_scenes": 1, "frames": 2, "parts": ["occ3d"]}


def read_contents(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    out = tmp_path_factory.mktemp("tiny")
    write_world(out, **TINY)
    return out


def test_a_scene_depends_only_on_seed_split_and_index(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    write_world(tmp_path / "more", **{**TINY, "train_scenes": 2})
    write_world(tmp_path / "other", seed=1, **TINY)
    labels = read_contents(tiny / "gts")
    assert labels.items() < read_contents(tmp_path / "more/gts").items()
    assert not set(labels.values()) & set(read_contents(tmp_path / "other/gts").values())


def test_a_complete_world_is_not_rewritten(tiny, monkeypatch):
    monkeypatch.setattr(world, "write_scene", None)
    before = read_contents(tiny)
    write_world(tiny, **TINY)
    with pytest.raises(Occ4dError, match="Delete it"):
        write_world(tiny, seed=1, **TINY)
    assert read_contents(tiny) == before


def test_varied_traffic_is_another_world(tiny, tmp_path):
    with pytest.raises(Occ4dError, match="Delete it"):
        write_world(tiny, traffic="varied", **TINY)
    options = ["--train-scenes=1", "--val-scenes=1", "--frames=2", "--parts=occ3d"]
    assert main(["synth", str(tmp_path), "--traffic=varied", *options]) == 0
    assert (tmp_path / "boxes.csv").read_bytes() != (tiny / "boxes.csv").read_bytes()


@pytest.mark.parametrize("name", ["labels.npz", "maps.csv"])
def test_a_missing_file_is_restored(tiny, tmp_path, name):
    out = shutil.copytree(tiny, tmp_path / "copy")
    next(out.rglob(name)).unlink()
    write_world(out, **TINY)
    assert read_contents(out) == read_contents(tiny)


def test_an_interrupted_write_can_be_rerun(tiny, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(world, "write_json", interrupt)
        write_world(tmp_path, seed=5, **TINY)
    assert not (tmp_path / "annotations.json").exists()

    notes = next(tmp_path.rglob("labels.npz")).with_name("notes.txt")
    notes.write_text("user data")
    with pytest.raises(Occ4dError, match=r"notes\.txt"):
        write_world(tmp_path, **TINY)
    notes.unlink()
    write_world(tmp_path, **TINY)
    assert read_contents(tmp_path) == read_contents(tiny)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.txt", "user data"),
        ("gts/scene-0003/token/labels.npz", "real"),
        ("annotations.json", '{"train_split": [], "val_split": [], "scene_infos": {}}'),
        ("annotations.json", "[]"),
        ("annotations.json", "{"),
        ("v1.0-demo/scene.json", "[]"),
        ("v1.0-demo/synthetic.json", "{"),
    ],
)
def test_other_data_is_never_touched(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(Occ4dError, match="new or empty directory"):
        write_world(tmp_path, **TINY)
    with pytest.raises(Occ4dError, match="writable directory"):
        write_world(tmp_path / name, **TINY)
    assert read_contents(tmp_path) == {name: text.encode()}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("seed", -1), ("train_scenes", 0), ("val_scenes", -2), ("frames", 2.5)],
        *[("parts", []), ("parts", ["radar"]), ("parts", "cameras"), ("traffic", "real")],
    ],
)
def test_invalid_settings_are_rejected(tmp_path, name, value):
    with pytest.raises(Occ4dError, match=name):
        write_world(tmp_path / "out", **{name: value})
    assert not (tmp_path / "out").exists()
