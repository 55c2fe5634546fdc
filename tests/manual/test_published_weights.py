"""GAST's regenerated weights in every mode, through the commands that the README shows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from occ4d.cli import main
from tests.manual.pages import PageRunner, read_blocks
from tests.projects import test_gast_golden as gast
from tests.support.golden import assert_sure_labels_match

checkpoints, expected = gast.checkpoints, gast.expected


@pytest.mark.parametrize("execution", ["plain", "tuned"])
@pytest.mark.parametrize("name", gast.MODES)
def test_stages_and_forecast_files(name, execution, checkpoints, expected, samples):
    gast.check_every_stage(name, execution, checkpoints, expected, samples)
    arguments = ["forecast", name, checkpoints[name], "--data-root", samples / "occ3d"]
    arguments += ["--scene", gast.SCENE, "--frame", gast.PRESENT, "--out", "out"]
    assert main([*map(str, arguments), "--cfg-options", f"model.execution={execution}"]) == 0
    (path,), mode = Path("out", gast.SCENE).glob("*.npz"), gast.MODES[name]
    labels = np.load(path)["semantics"]
    assert_sure_labels_match(labels, expected[f"{mode}/labels"], expected[f"{mode}/sure"])


def test_the_two_commands(checkpoints, samples, capsys):
    pages = "README.md", "docs/how-to/published-weights.md"
    first, second = (b for page in pages for b in read_blocks(page) if "convert-weights" in b.text)
    assert first.text == second.text
    Path("gast_gtocc_gttraj.pth").symlink_to(checkpoints["gast-release"].with_name("file.pth"))
    root = f"{samples / 'occ3d'} --cfg-options test_dataloader.dataset.indices=1"
    PageRunner().run_bash(replace(first, text=first.text.replace("/path/to/occ3d", root)))
    assert "true trajectory" in capsys.readouterr().out
