"""One resolver builds every config, and the names of earlier releases keep working."""

import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

import occ4d as api
from occ4d.configuration import resolver
from occ4d.configuration.accessors import get_test_task
from occ4d.configuration.catalogue import list_shipped_configs
from occ4d.configuration.resolver import resolve_config
from occ4d.errors import Occ4dError
from occ4d.registry import MODELS
from tests.commands.test_commands import run_occ4d

DOCUMENTED_NAMES = {
    "occ4d": "Inferencer Prediction RecordingWriter ArgumentError Occ4dError config_path",
    "occ4d.build_ops": "__name__",
    "occ4d.datasets.recordings": "RecordingWriter read_csv_poses read_kitti_poses",
    "occ4d.evaluation.protocols": "Protocol",
    "occ4d.geometry.warp": "warp_voxels",
    "occ4d.instances": "Instances Masks",
    "occ4d.models.forecaster": "Forecaster.encode_history Forecaster.run OccupancyForecaster.graph",
    "occ4d.ops.rasteriser": "__name__",
    "occ4d.plugin": "__name__",
    "occ4d.registry": "MODELS",
    "occ4d.structures": "Forecast Layout Observation Views OccupancySample InstanceSample",
    "occ4d.synthetic": "write_world generate_scene",
}


@pytest.mark.parametrize("module", DOCUMENTED_NAMES)
def test_a_documented_import_path_resolves(module):
    assert attrgetter(*DOCUMENTED_NAMES[module].split())(import_module(module))


def test_no_command_edits_a_resolved_config(root, config, monkeypatch, quick_runner):
    def record_config(*arguments, **options):
        resolved = resolve_config(*arguments, **options)
        if sys._getframe(1).f_code.co_name != "resolve_runner_config":  # which mmengine then owns
            snapshots.append((resolved, resolved.to_dict()))
        return resolved

    snapshots = []
    for name in "ablate", "test", "train", "score", "forecast", "options":
        import_module(f"occ4d.commands.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith("occ4d") and vars(module).get("resolve_config") is resolve_config:
            monkeypatch.setattr(module, "resolve_config", record_config)
    data = "--data-root", root
    run_occ4d("ablate", config, *data, "--seeds", 3, "--cfg-options", "train_cfg.max_epochs=1")
    checkpoint = next(Path().rglob("epoch_1.pth"))
    options = "--calibration", "--pose-noise", 0.1, "--protocols", "strict", "--split", "train"
    run_occ4d("test", config, checkpoint, *data, *options, "--save-predictions", "saved")
    run_occ4d("score", "saved", *data)
    assert len(snapshots) > 8 and resolver.resolve_config is record_config
    assert all(resolved.to_dict() == snapshot for resolved, snapshot in snapshots)


def test_a_variant_is_validated_and_leaves_its_source_unchanged():
    config = resolve_config("gast-tiny")
    before = config.to_dict()
    assert resolve_config(config).to_dict() == before
    variant = resolve_config(
        config, {"randomness.seed": 7}, dataset_overrides=dict(test=dict(split="x"))
    )
    assert (variant.randomness.seed, variant.test_dataloader.dataset.split) == (7, "x")
    assert variant.val_dataloader.dataset.split == "val" and config.to_dict() == before
    with pytest.raises(Occ4dError, match=r"test_dataloader\.dataset\.spilt"):
        resolve_config(config, dataset_overrides=dict(test=dict(spilt="x")))


def test_a_shipped_model_and_its_data_declare_the_same_task():
    for name in "gast", "gast-vp", "gast-waymo-2hz", "rigid-warp", "lightrocc", "static-boxes":
        config = resolve_config(name)
        assert MODELS.get(config.model.type).TASK is get_test_task(config)


def test_the_former_path_of_a_gast_vp_config_resolves():
    path = api.config_path("gast/gast-vp_4xb2-30e_occ3d-nus.py")
    assert Path(path) == list_shipped_configs()["gast-vp"]
