"""The shortcuts that speed up start-up leave no trace."""

import gc
import sys
from importlib.metadata import version

import numpy as np
import pytest
from torch import nn

from occ4d.engine.runner import Runner
from occ4d.startup import import_without_collection
from occ4d.visualization.visualizer import ForecastVisualizer


def test_the_collector_is_paused_only_during_an_import(tmp_path, monkeypatch):
    (tmp_path / "paused.py").write_text("import gc\nraise ValueError(gc.isenabled())")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="False"):
        import_without_collection("paused")
    assert gc.isenabled() and gc.get_freeze_count() == 0


def test_torchvisions_version_is_logged_without_importing_it(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torchvision", raising=False)
    env_cfg = dict(mp_cfg=dict(mp_start_method="forkserver"))  # the runner sets it globally
    Runner(nn.Identity(), work_dir=str(tmp_path), env_cfg=env_cfg)
    (log_file,) = tmp_path.glob("*/*.log")
    assert f"TorchVision: {version('torchvision')}" in log_file.read_text()
    assert "torchvision" not in sys.modules


def test_the_visualizer_creates_its_figure_for_mmengines_drawing_methods():
    visualizer = ForecastVisualizer()
    assert visualizer.fig_save_canvas is None
    visualizer.set_image(np.zeros((20, 30, 3), np.uint8))
    image = visualizer.draw_points(np.array([[15, 10]]), colors="red").get_image()
    assert image.shape == (20, 30, 3) and image[10, 15].tolist() == [255, 0, 0]
