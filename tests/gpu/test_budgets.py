"""Kernels, host waits and memory traffic of the published sizes, on the fake device in bf16.

Each Triton kernel is compiled as they launch it. Run with `-s` to print the counts.
"""

import re
from pathlib import Path

import pytest
from mmengine.optim import build_optim_wrapper

from occ4d.apis.loading import build_model
from occ4d.commands.benchmark import load_batches
from occ4d.configuration.resolver import resolve_config
from tests import FAKE_GPU, GPU_MODE

pytestmark = pytest.mark.skipif(GPU_MODE != "compile", reason="needs OCC4D_TEST_GPU=compile")

# Kernels, waits and gigabytes. A forecast includes the upload of its inputs.
BUDGETS = {
    "gast": dict(forecast=(900, 0, 6), step=(2400, 0, 36)),
    "gast-vp": dict(forecast=(800, 1, 3), predicted=(800, 1, 3), step=(5200, 130, 7)),
    "lightrocc": dict(forecast=(700, 2, 20), step=(3300, 2, 45)),
}


@pytest.mark.parametrize("name", BUDGETS)
def test_counts_are_within_their_budgets(name, monkeypatch, camera_world):
    config = resolve_config(name, data_root=camera_world)
    model = build_model(config)
    model.stream, is_camera_model = False, model.INPUT == "cameras"
    window, batch = load_batches(config, model, use_test_split=is_camera_model, train=True)
    wrapper = dict(config.optim_wrapper, type="AmpOptimWrapper", dtype="bfloat16")
    wrapper, excesses = build_optim_wrapper(model, wrapper), {}

    def run_job(job):
        if job == "step":
            samples = [sample.clone() for sample in batch["data_samples"]]
            return model.train().train_step(batch | dict(data_samples=samples), wrapper)
        if job == "predicted":
            monkeypatch.setattr(model, "trajectory", "predicted")
        return model.test_step(window)

    monkeypatch.setattr(FAKE_GPU, "max_elements", 100_000)
    for job, budget in BUDGETS[name].items():
        run_job(job)  # creates the constants and the optimiser's state
        with FAKE_GPU.count() as counts:
            run_job(job)
        totals = (
            counts.kernels.total(),
            counts.waits.total(),
            round(counts.traffic.total() / 1e9, 1),
        )
        print(name, job, totals, counts.waits.most_common(8))
        if any(total > limit for total, limit in zip(totals, budget, strict=True)):
            excesses[job] = totals, [counter.most_common(5) for counter in vars(counts).values()]
    assert not excesses


def test_those_jobs_compiled_every_kernel():
    root = Path(__file__).parents[2]
    paths = [*root.glob("occ4d/**/*.py"), *root.glob("projects/**/*.py")]
    entry_point = re.compile(r"^@(?:jit_for_any_size|triton\.jit\(.*)\ndef (\w+)", re.MULTILINE)
    expected = [name for path in paths for name in entry_point.findall(path.read_text())]
    assert sorted(kernel.__name__ for kernel in FAKE_GPU.compiled_kernels) == sorted(expected)
