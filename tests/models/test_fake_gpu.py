"""The GPU paths without a GPU. The fake device changes its process, so each test starts one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


@pytest.mark.parametrize(
    ("mode", "path"), [("interpret", "gpu"), ("compile", "gpu/test_budgets.py")]
)
def test_the_gpu_tests_pass_on_the_fake_device(mode, path, tmp_path):
    command = [sys.executable, "-m", "pytest", f"tests/{path}", f"--basetemp={tmp_path}/gpu"]
    variables = os.environ | dict(OCC4D_TEST_GPU=mode)
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr
