"""Runs that differ in their data, masks or initial weights are not averaged or ranked alike."""

import csv
import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest

from occ4d.apis.loading import build_windows
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.checkpoints import read_checkpoint
from occ4d.provenance import hashes, settings
from occ4d.registry import DATASETS, METRICS
from occ4d.reporting.tables import format_seed_table
from tests.commands.test_commands import read, run_occ4d
from tests.support.small import write_config
from tests.support.small_cameras import get_small_camera_overrides

pytestmark = pytest.mark.usefixtures("quick_runner")
SHORT = "--cfg-options", "train_cfg.max_epochs=1", "train_dataloader.dataset.indices=1"


def edit_labels(root, scene, save=np.savez_compressed, label=None, mask=1):
    for path in Path(root, "gts", scene).glob("*/labels.npz"):
        labels = np.load(path)["semantics"]
        if label is not None:
            labels[0, 0] = label
        masks = np.ones_like(labels)
        masks[:4] = mask
        save(path, semantics=labels, mask_camera=masks)


def read_leaderboard(*results):
    run_occ4d("leaderboard", *results, "--no-published", "--out", "board.csv")
    rows = csv.DictReader(Path("board.csv").read_text("utf-8-sig").splitlines())
    return [(row["table"], row["seeds"]) for row in rows if row["protocol"] == "strict"]


def test_only_seeds_of_the_same_data_and_initial_weights_are_averaged(root, config):
    def train(name, seed, *options, data_root=root):
        arguments = "--data-root", data_root, "--work-dir", name
        run_occ4d("train", config, *arguments, *SHORT, f"randomness.seed={seed}", *options)
        run_occ4d(
            "test", config, f"{name}/epoch_1.pth", "--data-root", root, "--out", f"{name}.json"
        )
        return f"{name}.json"

    edit_labels(root, "a")
    edit_labels(shutil.copytree(root, "moved"), "a", np.savez)  # the same arrays in other bytes
    edit_labels(shutil.copytree(root, "edited"), "a", label=3)
    first = train("first", 1)
    assert [
        seeds for _, seeds in read_leaderboard(first, train("second", 2, data_root="moved"))
    ] == ["2"]
    edited = train("other_data", 2, data_root="edited")
    tuned = [
        train(f"from_{name}", 3, f"load_from={name}/epoch_1.pth") for name in ("first", "second")
    ]
    assert [seeds for _, seeds in read_leaderboard(first, edited, *tuned)] == ["1"] * 4
    assert "(provenance 2)" in format_seed_table(dict(run=[read(first), read(edited)]))
    assert "provenance" not in format_seed_table(dict(run=[read(first), read("second.json")]))

    # A resumed run keeps its record, unless its data has changed.
    for name, data_root, is_same in ("from_first", root, True), ("from_second", "edited", False):
        arguments = "--data-root", data_root, "--work-dir", name, "--resume"
        run_occ4d("train", config, *arguments, *SHORT, "train_cfg.max_epochs=2")
        before, after = (read_checkpoint(f"{name}/epoch_{n}.pth")["meta"]["occ4d"] for n in (1, 2))
        for key in "initial_weights_hash", "data_hash":
            assert (before["training"][key] == after["training"][key]) == is_same


def test_results_on_other_labels_or_masks_get_other_tables(root):
    baseline, results = write_config(root.parent / "warp.py", "rigid-warp"), []
    for name, changes in dict(a={}, b=dict(save=np.savez), c=dict(label=3), d=dict(mask=0)).items():
        edit_labels(shutil.copytree(root, name), "b", **changes)
        run_occ4d(
            "test", baseline, "--data-root", name, "--mask", "camera", "--out", f"{name}.json"
        )
        results.append(f"{name}.json")
    assert len(read_leaderboard(*results[:2])) == 1
    assert len({table for table, _ in read_leaderboard(*results)}) == 3


def test_a_cached_hash_changes_with_an_image(camera_world, monkeypatch):
    def hash_content():
        dataset = build_windows(
            resolve_config("lightrocc-tiny", get_small_camera_overrides("lightrocc-tiny"), "world")
        )
        return hashes.combine_hashes(hashes.hash_scenes(dataset))

    shutil.copytree(camera_world, "world")
    uncached = hash_content()
    monkeypatch.setattr(hashes, "MIN_CACHED_BYTES", 0)
    assert hash_content() == hash_content() == uncached
    first, second, *_ = sorted(Path("world/samples/CAM_BACK").glob("demo-val*"))
    shutil.copy2(second, first)
    changed = hash_content()
    assert (
        changed.inputs_hash != uncached.inputs_hash and changed.labels_hash == uncached.labels_hash
    )


@pytest.mark.parametrize(
    ("registry", "table"), [(DATASETS, settings.DATASET), (METRICS, settings.METRIC)]
)
def test_every_argument_of_a_data_set_or_a_metric_is_classified(registry, table):
    classes = {base for module in registry.module_dict.values() for base in module.__mro__}
    arguments = {
        name
        for base in classes
        if base.__module__.startswith("occ4d")
        for name, parameter in inspect.signature(base).parameters.items()
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    }
    assert arguments and arguments <= table.keys()


def test_an_ablation_detects_data_that_has_changed(root, config, fails):
    command = "ablate", config, "--data-root", root, "--work-dir", "work", *SHORT
    run_occ4d(*command)
    before = read("work/small/seed_1/result.json")
    edit_labels(root, "b", label=3)
    run_occ4d(*command)
    after = read("work/small/seed_1/result.json")
    assert after["checkpoint"] == before["checkpoint"] and after["scores"] != before["scores"]
    edit_labels(root, "a", label=3)
    fails("trained with other settings, data", *command)
