import os
import re
from pathlib import Path

import mmengine.runner.runner
import pytest
import torch
from mmengine.config import Config
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer

import occ4d_gast  # noqa: F401
import occ4d_gastvp  # noqa: F401
import occ4d_lightrocc  # noqa: F401
import occ4d_occworld  # noqa: F401
from occ4d.cli import main
from occ4d.synthetic import write_world
from tests import GPU_MODE
from tests.support.small import generate_drive, write_config, write_root

collect_ignore = ["cluster", "manual"]  # half an hour, and minutes; run them by name
collect_ignore += [] if GPU_MODE else ["gpu"]


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["OCC4D_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("occ4d"):
        yield
    # Runs of one second share these by name, and a logger keeps its test's closed stream.
    for manager in (MMLogger, MessageHub, Visualizer):
        manager._instance_dict.clear()


@pytest.fixture
def quick_runner(monkeypatch):
    """Logging the config and the machine takes longer than a few steps."""
    monkeypatch.setattr(Config, "pretty_text", "")
    monkeypatch.setattr(mmengine.runner.runner, "collect_env", dict)


@pytest.fixture(scope="session")
def samples():
    directory = os.environ.get("OCC4D_SAMPLE_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("OCC4D_SAMPLE_DATA does not name a directory of real samples")
    return Path(directory)


@pytest.fixture(scope="session")
def golden(samples):
    """The outputs of the peers' networks on the real samples, beside them."""
    if not (directory := samples.parent / "golden").is_dir():
        pytest.skip("the directory beside OCC4D_SAMPLE_DATA has no golden outputs")
    return directory


@pytest.fixture
def root(tmp_path):
    """A small data root that a test may damage."""
    return write_root(
        tmp_path / "root", train={"a": generate_drive(12, 1)}, val={"b": generate_drive(12, 2)}
    )


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    """The published GAST, narrowed, on the small grid."""
    return write_config(tmp_path_factory.mktemp("config") / "small.py")


@pytest.fixture(scope="session")
def camera_world(tmp_path_factory):
    """Two windows to train on and two to test, with cameras and LiDAR. Tests leave it as it is."""
    directory = tmp_path_factory.mktemp("cameras") / "world"
    write_world(directory, train_scenes=1, val_scenes=1, frames=8, parts=["cameras", "lidar"])
    return directory


@pytest.fixture
def fails(capsys):
    """Run a command that must end in one short line which matches `message`."""

    def run(message, *arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        errors = capsys.readouterr().err
        last_line = errors.splitlines()[-1]
        assert re.search(f"^occ4d: error: .*{message}", last_line), errors
        assert "Traceback" not in errors and len(last_line) < 400

    return run
