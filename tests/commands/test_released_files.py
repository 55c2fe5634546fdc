"""Checkpoints, saved forecasts and recordings of earlier releases give their stored scores."""

import os
from pathlib import Path

import pytest

from tests.commands.test_commands import read, run_occ4d
from tests.support.upgrades import UPGRADE_OVERRIDES

pytestmark = [
    pytest.mark.usefixtures("quick_runner"),
    pytest.mark.parametrize("name", ["gast-tiny", "gast-vp-tiny", "lightrocc-tiny"]),
]


@pytest.fixture(params=["0.3.0"])
def release_directory(request):
    directory = Path(os.environ.get("OCC4D_RELEASED_FILES", ""), request.param)
    if not directory.is_dir():
        pytest.skip(f"OCC4D_RELEASED_FILES has no directory {request.param}")
    return directory


def flatten_scores(scores, prefix=""):
    if not isinstance(scores, dict | list):
        return {prefix: scores}
    items = scores.items() if isinstance(scores, dict) else enumerate(scores)
    return {k: v for key, item in items for k, v in flatten_scores(item, f"{prefix}/{key}").items()}


def assert_stored_scores(stored_path):
    actual, expected = (flatten_scores(read(p)["scores"]) for p in ("result.json", stored_path))
    actual = {key: actual.get(key, "missing") for key in expected}  # later versions add scores
    assert expected and actual == pytest.approx(expected, abs=1e-3)


def test_released_forecasts_give_their_stored_scores(name, release_directory):
    run_occ4d(
        *("score", release_directory / f"{name}-forecasts", "--out", "result.json"),
        *("--data-root", release_directory / "recording"),
    )
    assert_stored_scores(release_directory / f"{name}.json")


@pytest.mark.parametrize("has_config", [True, False])
def test_a_released_checkpoint_gives_its_stored_result_also_without_its_config(
    name, has_config, release_directory, capsys
):
    overrides = UPGRADE_OVERRIDES.get(name, {}) if has_config else {}
    run_occ4d(
        *("test", *([name] if has_config else []), release_directory / f"{name}.pth"),
        *("--data-root", release_directory / "recording", "--out", "result.json"),
        *("--cfg-options", "model.precision=fp32", "test_dataloader.num_workers=0"),
        *(f"{key}={value}" for key, value in overrides.items()),
    )
    assert_stored_scores(release_directory / f"{name}.json")
    actual, expected = read("result.json"), read(release_directory / f"{name}.json")
    assert actual["data"]["fingerprint"] == expected["data"]["fingerprint"]
    assert actual["method"] == expected["method"]
    output = capsys.readouterr()
    assert len((output.out + output.err).splitlines()) <= 30 and "result.json" in output.out
