"""`occ4d ablate`."""

import shutil
from pathlib import Path

import numpy as np
import torch

from occ4d.reporting.tables import format_seed_table
from tests.commands.test_commands import launch, read, run_occ4d
from tests.support.small import write_config


def get_modification_times():
    return {p: p.stat().st_mtime_ns for s in ("pth", "json") for p in Path("runs").rglob(f"*.{s}")}


def test_runs_are_tabled_skipped_resumed_and_never_mixed_up(config, root, tmp_path, capsys, fails):
    baseline = write_config(tmp_path / "copy.py", "copy-last")
    Path("masked.py").write_text(f"{config.read_text()}\ntest_evaluator = dict(protocols=['gast'])")
    command = ["ablate", config, "masked.py", baseline, "--data-root", root, "--work-dir", "runs"]
    command += ["--seeds", 1, 2]
    fails("no scene of split 'vall'", *command, "--split", "vall")
    assert not Path("runs").exists()
    run_occ4d(*command)
    table = capsys.readouterr().out.rpartition("\nocc3d-nuscenes, split val")[0]
    results = [read(f"runs/small/seed_{seed}/result.json") for seed in (1, 2)]
    ious = [result["scores"]["strict"]["IoU"]["avg"] for result in results]
    assert ious[0] != ious[1] and f"{np.mean(ious):.2f} ± {np.std(ious, ddof=1):.2f}" in table
    first, second = (result["checkpoint"]["training"] for result in results)
    assert first | dict(seed=2) == second and second["iterations"] == 4
    assert read("runs/copy/result.json")["method"] == "copy"
    # A config that only tests in another way takes the same weights.
    assert not list(Path("runs/masked").rglob("*.pth"))
    assert read("runs/masked/seed_2/result.json")["checkpoint"] == results[1]["checkpoint"]

    before = get_modification_times()
    run_occ4d(*command)
    assert get_modification_times() == before and table.splitlines()[-2] in capsys.readouterr().out
    fails(
        "seed_1 was trained with other settings",
        *command,
        "--cfg-options",
        "model.precision=fp32",
        "model.stream=False",
    )
    assert get_modification_times() == before

    # As if the run had been killed after its first epoch.
    run = Path("runs/small/seed_2")
    for name in ("epoch_2.pth", "result.json"):
        (run / name).unlink()
    (run / "last_checkpoint").write_text("epoch_1.pth")
    (run / "run.json").write_text((run / "run.json").read_text().replace("true", "false"))
    run_occ4d(*command)
    assert torch.load(run / "epoch_2.pth")["meta"]["epoch"] == 2
    assert get_modification_times()[run / "epoch_1.pth"] == before[run / "epoch_1.pth"]


def test_a_key_can_be_varied_and_a_changed_test_is_run_again(root, tmp_path, fails):
    baseline = write_config(tmp_path / "warp.py", "rigid-warp")
    command = ["ablate", baseline, "--data-root", root, "--work-dir", "runs"]
    command += ["--vary", "model.trajectory", "true", "predicted"]
    run_occ4d(*command)
    result = "runs/warp,model.trajectory=predicted/result.json"
    assert read(result)["trajectory"] == "predicted" and read(result)["data"]["split"] == "val"
    run_occ4d(*command, "--split", "train")
    assert read(result)["data"]["split"] == "train"
    fails("Unknown config key maks. Did you mean mask", *command[:-4], "--vary", "maks", 1, 2)
    fails(
        "come to the same settings",
        *command[:-2],
        "true",
        "--vary",
        "env_cfg.resource_limit",
        4096,
        8192,
    )
    shutil.copy(baseline, "root")
    fails("Two configs are called warp", "ablate", baseline, "root/warp.py")


def test_the_table_keeps_different_data_apart():
    def build_result(iou, **data):
        scores = dict(strict=dict(windows=3, IoU=dict(avg=iou)))
        data = dict(dataset="d", synthetic=False, split="val", every_window=True) | data
        data |= dict(scenes=1, scenes_listed=1)
        return dict(method="m", input="occupancy", trajectory="true", scores=scores, data=data)

    runs = dict(
        a=[build_result(10), build_result(14)],
        b=[build_result(20)],
        c=[build_result(30, mask="camera")],
    )
    runs["d"] = [build_result(40, fingerprint="other")]
    plain, masked, other = format_seed_table(runs).split("\n\nd, split")
    assert "12.00 ± 2.83" in plain and "20.00" in plain and "30.00" in masked and "40.00" in other


def test_it_runs_under_the_launcher(config, root):
    options = ["--seeds", 1, 2, "--cfg-options", "train_cfg.max_epochs=1"]
    launch("dist_ablate.sh", 2, config, "--data-root", root, "--work-dir", "runs", *options)
    for seed in (1, 2):
        assert read(f"runs/small/seed_{seed}/result.json")["scores"]["strict"]["windows"] == 3
        assert torch.load(f"runs/small/seed_{seed}/epoch_1.pth")["meta"]["iter"] == 1
