"""Every shipped config, narrowed, under the runner."""

import pickle
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from occ4d import Inferencer
from occ4d.apis.loading import build_model
from occ4d.commands.test import evaluate
from occ4d.commands.train import train
from occ4d.configuration.accessors import iter_dataset_configs
from occ4d.configuration.catalogue import CONFIG_ROOT, list_shipped_configs
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.saving import find_last_checkpoint
from occ4d.registry import DATASETS
from occ4d.reporting.tables import format_score_table
from occ4d.tasks import STAGES
from tests.datasets.test_waymo import write_split
from tests.support.small import GRID, generate_drive, get_small_model_overrides, write_root
from tests.support.small_cameras import get_small_camera_overrides

EXPECTED = {  # what the results of some must say
    "gast-predicted": dict(input="occupancy", trajectory="predicted"),
    "gast-release-command": dict(trajectory="command", tuned_on_val=False),
    "gast-stc": dict(input="camera-occupancy", trajectory="true"),
    "gast-stc-command": dict(input="camera-occupancy", trajectory="command"),
    "gast-vp-traffic-map": dict(input="occupancy-and-map"),
    "occworld": dict(trajectory="predicted"),
    "lightrocc": dict(input="cameras", tuned_on_val=False),
    "lightrocc-release": dict(tuned_on_val=True),
}
LAST_HORIZON = {"gast": "3s", "gast-8s": "8s", "gast-waymo-2hz": "3s", "gast-waymo-10hz": "0.6s"}


@pytest.fixture(scope="module")
def grids(tmp_path_factory):
    """One root in the layouts of Occ3D-nuScenes, STC and Occ3D-Waymo."""
    root = tmp_path_factory.mktemp("grids")
    write_root(root, train={"a": generate_drive(21, 1)}, val={"b": generate_drive(20, 2)})
    shutil.copytree(root / "gts", root / "stc-results")
    (root / "maps").mkdir()
    for scene in "ab":
        Image.fromarray(np.ones((200, 200), np.uint8)).save(root / f"maps/{scene}.png")
    (root / "maps/maps.csv").write_text("scene,x,y,pixels_per_metre\na,0,-50,2\nb,0,-50,2\n")
    write_split(root, "validation", "waymo_infos_val.pkl", "cam_infos_vali.pkl", 1_000_000)
    return root


def get_small_grid_overrides(config):
    options = {"model.layout.grid": GRID, "model.precision": "fp32"} | get_small_model_overrides(
        config
    )
    for stage in (stage for stage in STAGES if config[f"{stage}_dataloader"]):
        options[f"{stage}_dataloader.dataset.metainfo.grid"] = GRID
    return options


def build_one_step_config(name, grids, camera_world, ranks=1):
    """A shipped config, narrowed, with one batch for each rank and the last window to test."""
    full = resolve_config(name)
    cameras, learns = "labels" in full.test_dataloader.dataset, "train_cfg" in full
    options = (
        (get_small_camera_overrides(name) if learns else {})
        if cameras
        else get_small_grid_overrides(full)
    )
    for stage in (stage for stage in STAGES if full[f"{stage}_dataloader"]):
        windows = ranks * full.train_dataloader.batch_size if stage == "train" else -1
        options[f"{stage}_dataloader.dataset.indices"] = windows
        options[f"{stage}_dataloader.num_workers"] = 0
    if learns:
        length = "max_epochs" if "max_epochs" in full.train_cfg else "max_iters"
        options |= {f"train_cfg.{length}": 1, "default_hooks.checkpoint.save_optimizer": False}
        options["load_from"] = None  # a second stage then starts from random weights
    return resolve_config(name, options, camera_world if cameras else grids)


@pytest.mark.parametrize("name", list_shipped_configs())
def test_it_builds_and_takes_a_training_and_a_test_step(name, grids, camera_world, quick_runner):
    build_model(resolve_config(name))
    config = build_one_step_config(name, grids, camera_world)
    for dataset in map(
        DATASETS.build, iter_dataset_configs(config)
    ):  # as a loader's worker receives it
        assert pickle.loads(pickle.dumps(dataset)).get_window(0) == dataset.get_window(0)
    if "train_cfg" in config:
        runner = train(config)
        assert runner.iter == 1 and np.isfinite(
            runner.message_hub.get_scalar("train/loss").current()
        )
        assert all(p.isfinite().all() for p in runner.model.parameters())
        # A weight without a gradient gets no moments, and would stall DistributedDataParallel.
        moments = runner.optim_wrapper.optimizer.state
        assert not [
            n for n, p in runner.model.named_parameters() if p.requires_grad > (p in moments)
        ]

        restored_model = Inferencer(find_last_checkpoint(config.work_dir)).model
        assert repr(restored_model) == repr(runner.model)

    result = evaluate(config, find_last_checkpoint(config.work_dir))
    headline = next(iter(result["scores"].values()))
    assert headline["windows"] == 1 and "PARTIAL" in format_score_table({name: result})
    assert result | EXPECTED.get(name, {}) == result
    if name in LAST_HORIZON:
        assert list(headline["IoU"])[-2] == LAST_HORIZON[name]


def test_the_index_lists_every_config():
    assert set(list_shipped_configs().values()) == set(CONFIG_ROOT.glob("[!_]*/*.py"))
    imported = yaml.safe_load((CONFIG_ROOT.parent / "model-index.yml").read_text())["Import"]
    assert {CONFIG_ROOT.parent / path for path in imported} == set(CONFIG_ROOT.glob("*/*.yml"))


@pytest.mark.parametrize("family", ["gast-row", "gast-tiny-row"])
def test_each_ablation_row_adds_the_papers_stage(family):
    added = ["warp", "modulation", "refinement", "spatial_context", "temporal_context"]
    for row in range(1, 7):
        model = resolve_config(f"{family}{row}").model
        assert [stage for stage in added if model[stage]] == added[: row - 1]
        assert ("convolutions" in model) == (row == 1)
