"""CUDA graphs give the results of eager forecasts, whatever changes between calls."""

import copy

import numpy as np
import pytest
import torch

from occ4d.models import cuda_graphs
from tests import FAKE_GPU
from tests.gpu.conftest import requires_real_gpu
from tests.support import fake_cuda
from tests.support.small import build_batch, build_small_model, generate_drive
from tests.support.small_cameras import build_batch as build_camera_batch
from tests.support.small_cameras import build_model_and_windows


@pytest.fixture(autouse=True)
def emulated_graphs(monkeypatch, references_on_fake_gpu):
    if FAKE_GPU:
        fake_cuda.emulate_graphs(FAKE_GPU, monkeypatch)
        monkeypatch.setattr(cuda_graphs, "_get_current_dispatch_mode", lambda: None)


def count_graphs(model):
    return sum(map(bool, model._memos["graphs"][1].graphs.values()))


def run_forecasts(model, count=3):
    return [model.test_step(build_batch(generate_drive(10, seed)))[0] for seed in range(count)]


def assert_equals_eager(model):
    eager = copy.deepcopy(model)
    eager.cuda_graphs = False
    # All forecasts come first, so that one which a later replay overwrote would show.
    for actual, expected in zip(run_forecasts(model), run_forecasts(eager), strict=True):
        assert set(actual.keys()) == set(expected.keys())
        assert (actual.pred_future == expected.pred_future).float().mean() > 0.98


@pytest.mark.parametrize(
    "name",
    ["gast-tiny"]
    + [
        pytest.param(n, marks=requires_real_gpu)
        for n in ("gast", "gast-release", "gast-vp", "occworld")
    ],
)
def test_a_graph_follows_its_inputs_weights_and_settings(name):
    model = build_small_model(name)
    assert_equals_eager(model)
    assert (count := count_graphs(model))
    model.probabilities = True
    assert_equals_eager(model)
    assert count_graphs(model) == 2 * count
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    assert_equals_eager(model)
    assert count_graphs(model) == count


class Offset(torch.nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.factor = compute, 0.0

    def forward(self, maps):
        return maps + self.factor * self.compute(maps)


def build_model_with_offset(compute):
    model = build_small_model("gast-tiny", probabilities=True)
    model.fusion = torch.nn.Sequential(model.fusion, Offset(compute))
    return model


def test_a_submodules_setting_or_a_hook_takes_effect():
    model, calls = build_model_with_offset(torch.sin), []
    before = run_forecasts(model)[0].pred_probabilities
    model.fusion[1].factor = 3.0
    assert not run_forecasts(model, 1)[0].pred_probabilities.allclose(before, atol=1e-3)
    model.fusion[1].factor = 0.0
    model.fusion.register_forward_hook(lambda *_: calls.append(None))
    run_forecasts(model, 1)
    assert len(calls) == 1


def test_a_module_that_waits_for_the_host_runs_without_a_graph():
    model = build_model_with_offset(lambda maps: maps.mean().item())
    run_forecasts(model, 2)
    assert not count_graphs(model)


def test_a_graph_that_differs_from_its_stage_is_dropped():
    offsets = iter(range(0, 1000, 10))
    model = build_model_with_offset(lambda maps: next(offsets) * torch.cos(maps + next(offsets)))
    model.fusion[1].factor = 1.0
    with pytest.warns(UserWarning, match="A CUDA graph differs"):
        run_forecasts(model, 2)
    assert not count_graphs(model)


def test_lightrocc_replays_its_four_stages(camera_world):
    model, windows = build_model_and_windows(camera_world, stream=False, max_instances=1)
    first, _, replayed = (model.test_step(build_camera_batch(windows, n))[0] for n in (0, 1, 0))
    assert count_graphs(model) == 4
    for key, expected in first.pred_queries.items():
        np.testing.assert_allclose(replayed.pred_queries[key], expected, atol=1e-3)


def test_the_oldest_signature_is_evicted_and_the_stream_count_is_ignored(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_SIGNATURES", 1)
    model = build_model_with_offset(torch.sin)
    for factor in 1.0, 2.0:
        model.fusion[1].factor = factor
        for stream_count in 2, 4:
            model.stream_count = stream_count
            run_forecasts(model, 1)
        assert count_graphs(model) == 1
