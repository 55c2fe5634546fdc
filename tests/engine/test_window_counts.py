"""No sampler, batch size or process count changes a score."""

import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from occ4d.commands.test import evaluate
from occ4d.configuration.resolver import resolve_config
from tests.commands.test_commands import read, run_occ4d
from tests.support.small import generate_drive, write_config, write_root

SAMPLERS = dict(type="ContiguousSampler"), dict(type="DefaultSampler", shuffle=False)


def score_each_loader(launcher):
    """Write `<launcher>-<n>.json` for both samplers, with and without `drop_last`."""
    for index, (sampler, drop_last) in enumerate(product(SAMPLERS, [False, True])):
        config = resolve_config("warp.py", data_root="root")
        config.test_dataloader.update(sampler=sampler, batch_size=2, drop_last=drop_last)
        config.update(launcher=launcher, log_level="ERROR")
        evaluate(config, out=f"{launcher}-{index}.json")


@pytest.fixture
def seven_windows():
    write_root(
        Path("root"),
        train={"a": generate_drive(12, 1)},
        val={"b": generate_drive(13, 2), "c": generate_drive(12, 3)},
    )
    run_occ4d(
        "test",
        write_config(Path("warp.py"), "rigid-warp"),
        "--data-root",
        "root",
        "--out",
        "r.json",
    )
    return read("r.json")


@pytest.mark.parametrize("process_count", [1, 2, 3])
def test_each_window_counts_once(process_count, seven_windows):
    if process_count == 1:
        score_each_loader("none")
    else:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
        script += f"from {__name__} import score_each_loader; score_each_loader('pytorch')"
        command = [f"--nproc-per-node={process_count}", "--no-python", sys.executable, "-c", script]
        subprocess.run([*launcher, *command], check=True, timeout=300)
    results = list(map(read, Path().glob("*-?.json")))
    assert (
        seven_windows["scores"]["strict"]["windows"] == 7 and seven_windows["data"]["every_window"]
    )
    assert results == [seven_windows] * 4


def test_a_loader_that_leaves_windows_out_gives_a_partial_result(seven_windows):
    config = resolve_config("warp.py", data_root="root")
    config.test_cfg.type = "mmengine.TestLoop"
    config.test_dataloader.update(batch_size=2, drop_last=True)
    result = evaluate(config)
    assert result["scores"]["strict"]["windows"] == 6
    assert not result["data"]["whole"] and not result["data"]["every_window"]
