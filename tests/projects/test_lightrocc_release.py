"""The fork's additions to LighTROcc, and the configs of the paper's experiments."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from pytest import approx
from torch import nn

from occ4d.apis.loading import build_model, load_model
from occ4d.commands.train import train
from occ4d.configuration.catalogue import CONFIG_ROOT, list_shipped_configs
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.labels.tracks import CLASS_OF_CATEGORY
from occ4d.errors import Occ4dError
from occ4d_lightrocc.extra_losses import ExtraLosses, compute_squared_cosine, compute_width_loss
from occ4d_lightrocc.heads import GaussianHead
from occ4d_lightrocc.path_edits import PathRefinement, StaticMode
from occ4d_lightrocc.rescoring import Rescoring
from occ4d_lightrocc.targets import Queries
from occ4d_lightrocc.teacher_forcing import TeacherForcingHook
from tests.projects.test_lightrocc import LOSSES, compute_queries
from tests.projects.test_lightrocc_losses import AHEAD, BEHIND, make_targets
from tests.support.small_cameras import (
    build_batch,
    build_model_and_windows,
    compute_losses,
    get_small_camera_overrides,
)

SWITCHES = dict(
    extra_losses=dict(type="ExtraLosses"),
    refinement=dict(type="PathRefinement"),
    static_mode=dict(type="StaticMode"),
    rescoring=dict(type="Rescoring"),
)


def test_every_config_has_a_name():
    assert set((CONFIG_ROOT / "lightrocc").glob("*.py")) <= set(list_shipped_configs().values())


def test_the_configs_have_the_papers_and_the_forks_settings():
    for name, expected in {"release": (0.25, 0.9, 0.4), "release-704": (0, 0.7, 0.5)}.items():
        model = resolve_config(f"lightrocc-{name}").model
        assert (model.extra_losses.width, *model.rescoring.weights) == expected
        assert model.keys() >= SWITCHES.keys() and model.min_occupancy == 0.85
    sparse = resolve_config("lightrocc-sparse").test_dataloader.dataset.labels
    assert (sparse.source, sparse.shapes, sparse.bbox_aware) == ("occupancy", None, True)
    inflated = resolve_config("lightrocc-inflated").test_dataloader.dataset.labels
    assert set(inflated.classes) == set(CLASS_OF_CATEGORY.values())


@pytest.fixture(scope="module")
def published_model():
    return build_model(resolve_config("lightrocc-release"))


def test_the_backbone_starts_from_torchvisions_weights(published_model, monkeypatch):
    backbone, requested_names = published_model.encoder.backbone, []
    monkeypatch.setattr(
        timm, "create_model", lambda name, **_: requested_names.append(name) or backbone.net
    )
    backbone.init_weights()
    assert requested_names == ["resnet18.tv_in1k"]


def test_the_neck_normalises_16_groups_of_each_stage_in_each_image(published_model):
    maps = torch.randn(2, 4 * 128, 3, 5) + torch.randn(2, 4 * 128, 1, 1)
    groups = maps.view(2, 4, 16, -1).numpy()
    expected = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
    actual = published_model.encoder.merge[0](maps).detach().view(expected.shape)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_initial_weights_have_the_deviations_of_pytorchs_modules(published_model):
    def assert_same_deviation(actual, expected):
        assert actual.std().item() == approx(expected.std().item(), rel=0.15)

    for codes in (published_model.embedding.camera, published_model.embedding.time):
        assert_same_deviation(codes, nn.Embedding(64, 128).weight)
    attention = published_model.decoder.layers[0].cross_attention
    for projection in (attention.to_queries, attention.to_keys, attention.to_values):
        assert_same_deviation(projection.weight, nn.MultiheadAttention(128, 4).in_proj_weight)
    for mlp in published_model.shape_head.mlps:
        assert_same_deviation(mlp[-1].weight, nn.Linear(128, 128).weight)


def test_each_gaussian_field_has_its_own_mlp():
    head = GaussianHead(4, gaussians=1, separate_mlps=True)
    fields = [math.atanh(0.5), 0, 0], [0.0] * 3, [0.0, 0, 0, 1], [math.log(4)]
    for mlp, outputs in zip(head.mlps, fields, strict=True):
        set_constant_output(SimpleNamespace(mlp=mlp), *outputs)
    actual = [t.flatten().tolist() for t in head(torch.randn(4)).to_dict().values()]
    quarter_turn = [0, -1, 0, 1, 0, 0, 0, 0, 1]
    expected = [6, 0, 0], [1.7, 1.7, 0.4], quarter_turn, [0.8]
    assert actual == [approx(values, abs=1e-6) for values in expected]


def test_squared_cosines_by_hand():
    queries = torch.tensor([[[2.0, 0], [0, 3], [1, 1]], [[1, 0], [-4, 0], [5, 0]]])
    assert compute_squared_cosine(queries) == approx(((0 + 0.5 + 0.5) / 3 + 1) / 2)


def test_widths_by_hand():
    """The cameras have: 3 silhouette cells; 4 % of the attention; and enough of both, twice."""
    attention, silhouette = torch.zeros(2, 1, 4, 4, 8)
    attention[0, :, 1, 2], attention[0, 2, 1, 6] = torch.tensor([0.5, 0.04, 0.1, 0.06]), 0.3
    silhouette[0, 0, 0, :3] = silhouette[0, 1:3, :2, :3] = silhouette[0, 3, 0, :4] = 1
    # A run of n cells has the variance n² / 12, and the third camera's two cells 3 + 1 / 12.
    third, fourth = math.log(1 / 2) ** 2 + math.log(math.sqrt(37) / 3) ** 2, math.log(1 / 4) ** 2
    assert compute_width_loss(attention, silhouette).item() == approx((third + fourth) / 2)


def test_off_target_attention_and_the_weight_schedule_by_hand():
    targets = make_targets([AHEAD] * 7, [BEHIND] * 7, [AHEAD] * 7)  # the third shares its cell
    attention = torch.zeros(2, 2, 4, 8)
    attention[1, 0, 1, 5], attention[1, 1, 3, 3], attention[1, 1, 0, 0] = 0.5, 0.2, 0.3
    queries = Queries(None, attention, None, None, None, torch.ones(1, 2, 4))
    match = torch.tensor([1]), torch.tensor([0])
    for epoch, weight in {1: 0.05, 4: 0.05, 5: 0.15, 7: 0.15, 8: 0.25, 11: 0.5, 20: 0.5}.items():
        losses = ExtraLosses()(dict(loss_trajectory=2.0), queries, targets, match, epoch, 0)
        assert losses["loss_trajectory"] == approx(2 * 3 * weight)
    assert (losses["loss_stray"], losses["loss_diversity"]) == (approx(0.3 * 0.2), approx(1))


def test_the_width_loss_starts_at_iteration_500():
    targets, attention = make_targets([AHEAD] * 7), torch.zeros(1, 2, 4, 8)
    targets.silhouettes[0, 0, 1, 2:6] = attention[0, 0, 1, 5] = 1
    queries = Queries(None, attention, None, None, None, torch.ones(1, 2, 4))
    match = torch.tensor([0]), torch.tensor([0])
    for iteration, expected in {499: 0, 500: 0.25 * math.log(4) ** 2}.items():
        losses = ExtraLosses()(dict(loss_trajectory=0), queries, targets, match, 1, iteration)
        assert losses["loss_width"].item() == approx(expected)


def set_constant_output(edit, *outputs):
    edit.mlp[-1].weight.data.zero_()
    edit.mlp[-1].bias.data = torch.tensor(outputs)
    return edit


def test_the_static_loss_by_hand():
    """The objects are moving; returning to the start; static in the known steps; and unknown."""
    truth = torch.tensor([[0.5, 0.4], [0.5, -0.5], [0.1, 30], [9, 9]])[..., None] * torch.eye(2)[0]
    known = torch.tensor([[1, 1], [1, 1], [1, 0], [0, 0]]).bool()
    mode = set_constant_output(StaticMode(4, 3, 2), math.log(0.8), math.log(0.2))
    assert mode.compute_labels(truth, known).tolist() == [True, False, False, False]
    loss = mode.loss(torch.randn(4, 3), truth, known)
    assert loss.item() == approx(-0.2 * (2 * math.log(0.8) + 4 * math.log(0.2)) / 6)


def test_refinement_by_hand():
    features, steps = torch.randn(1, 3), torch.ones(1, 4, 2)
    refinement = PathRefinement(4, 3, 4)
    assert torch.equal(refinement(features, steps), steps)
    set_constant_output(refinement, *[2.0, -4, 0] * 4)  # a gate of one half
    assert refinement(features, steps).tolist() == [[[2, -1]] * 4]
    # The position errors are (3, -1) and (5, -2), and the third step is unknown.
    errors = refinement(features, steps), torch.tensor([[1.0, 0]])
    for epoch, weight in {4: 0, 5: 0.02, 8: 0.05, 11: 0.1}.items():
        loss = refinement.loss(*errors, torch.tensor([[5.0, 1, 0, 1]]), epoch)
        assert loss.item() == approx(weight * (5 * 4 + 7) / 6)


def make_uncertain_queries(spreads, bends):
    """Return queries of confidence 0.5 with these depth and path uncertainties, in metres."""
    far = (1 - torch.tensor(spreads).div(10).square().neg().add(1).sqrt()) / 2  # of 10 and 30 m
    centres = torch.arange(3.0)[:, None].repeat(len(bends), 1, 3)
    centres[:, 2, 1] += torch.tensor(bends)
    depth_logits = torch.stack([1 - far, far], -1).log()
    return Queries(None, None, centres, depth_logits, torch.zeros(len(bends), 2))


def test_rescoring_equals_a_numpy_reference():
    rescoring, rng = Rescoring(torch.tensor([10.0, 30])), np.random.default_rng(0)
    test_values = np.array([[0.0, 1.5, 9.9, 1.7], [1.2, 50, 1.9, 1.1]])
    assert not rescoring(make_uncertain_queries(*test_values.tolist())).any()
    # The middle query is never matched.
    training_values = rng.uniform(1, 2, (300, 2, 3)) * [1, 4, 1]
    for window in training_values:
        rescoring.track(make_uncertain_queries(*window.tolist()), torch.tensor([0, 2]))
    rescoring.track(make_uncertain_queries([1.0], [math.inf]), torch.tensor([0]))

    values = np.log1p(training_values[..., [0, 2]]).swapaxes(0, 1).reshape(2, -1)
    decay = (0.998 ** np.arange(300))[::-1].repeat(2)
    mean = np.average(values, 1, decay)[:, None]
    std = np.sqrt(np.average((values - mean) ** 2, 1, decay))[:, None]
    z = np.clip((np.log1p(test_values) - mean) / std, -3, 3)
    found = rescoring(make_uncertain_queries(*test_values.tolist())).softmax(-1)[:, 1]
    assert found.tolist() == approx(1 / (1 + np.exp(0.9 * z[0] + 0.4 * z[1])), abs=1e-3)


@pytest.fixture
def release(camera_world):
    options = dict(SWITCHES, type="SeededLighTROcc", criterion__moving_weight=5.0)
    return build_model_and_windows(camera_world, "lightrocc-tiny", **options)


@pytest.mark.parametrize("objects", [None, 0], ids=["objects", "empty"])
def test_every_weight_gets_a_gradient_while_the_refinement_weighs_nothing(release, objects):
    model, windows = release
    batch = build_batch(windows, 0)
    sample = batch["data_samples"][0]
    sample.gt_instances = sample.gt_instances.select(slice(objects))
    losses = compute_losses(model.train(), batch)
    added = {key.removeprefix("loss_") for key in losses if "vote" not in key} - LOSSES
    assert added == {"diversity", "width", "stray", "static", "refinement"}
    assert losses["loss_refinement"] == 0 and sum(losses.values()).isfinite()
    sum(losses.values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    assert model.rescoring.moments.any() == (objects is None)


def test_the_motion_losses_of_a_static_and_a_moving_object_by_hand(release):
    """Each centre is 1 m off along y, and each predicted step is (3, 0)."""
    model, windows = release
    model.epoch, batch = 11, model.data_preprocessor(build_batch(windows, 0), training=True)
    views, (sample,) = batch["inputs"], batch["data_samples"]
    truth = sample.gt_instances.select(sample.gt_instances.masks.counts[:, 2].nonzero()[0][:2])
    paths = np.float32([[0.1, 0, 0], [2, 0, 0]])[:, None] * np.arange(7, dtype="f4")[:, None]
    sample.gt_instances = replace(truth, centres=paths)
    centres = torch.from_numpy(paths[:, :3] + np.float32([0, 1, 0])).repeat(12, 1, 1)[None]
    queries = replace(model.compute_queries(views), centres=centres.requires_grad_())
    model.matcher = lambda _: [(torch.arange(2), torch.arange(2))]
    head = set_constant_output(model.trajectory_head, *[math.atanh(3 / 15), 0] * 4)

    losses = model.match_losses(queries, views, [sample])
    # The static object's steps are 0 and weigh 1; the other's weigh 5.
    assert losses["loss_trajectory"].item() == approx(1.5 * (0.1 + 5 * 1) / 6)
    assert losses["loss_refinement"].item() == approx(0.1 * (1.25 + 5 * 3.5) / 6)
    (gradient,) = torch.autograd.grad(losses["loss_trajectory"], head.mlp[-1].bias)
    step_derivative = 15 * (1 - (3 / 15) ** 2)
    assert gradient[::2].tolist() == approx([1.5 * 5 / 24 * step_derivative] * 4)
    losses = model.match_losses(queries, views, [sample])
    (gradient,) = torch.autograd.grad(losses["loss_refinement"], centres)
    assert gradient[0, :2, -1, 1].tolist() == approx([0.1 / 6, 0.1 * 5 / 6])


def test_a_forecast_is_refined_then_stopped_and_rescored(release):
    model, windows = release
    batch = build_batch(windows, 0)
    queries = replace(compute_queries(model, batch), confidence_logits=torch.zeros(1, 24, 2))
    set_constant_output(model.trajectory_head, *[0.0] * 8)
    set_constant_output(model.path_edits.refinement, *[2.0, -4, 0] * 4)
    # All uncertainties are then huge.
    model.rescoring.moments += torch.tensor([[1.0], [-10], [101]])
    for moving, step in ((1.0, [1, -2, 0]), (-1.0, [0, 0, 0])):
        set_constant_output(model.path_edits.static_mode, 0.0, moving)
        with torch.no_grad():
            forecast = model.rasterise(model.predict(queries))[0].instances
        np.testing.assert_allclose(np.diff(forecast.centres, axis=1), [[step] * 4] * 24, atol=1e-4)
        assert forecast.scores == approx(1 / (1 + math.exp(3 * 1.3)))


def test_the_hook_counts_epochs_from_one():
    runner = SimpleNamespace(model=SimpleNamespace(), epoch=4, iter=250)
    for hook, epoch in ((TeacherForcingHook(), 5), (TeacherForcingHook(interval=100), 3)):
        hook.before_train_iter(runner, 0)
        assert (runner.model.epoch, runner.model.iteration) == (epoch, 250)


def test_a_checkpoint_keeps_the_statistics_and_leaves_their_weights_free(camera_world):
    options = get_small_camera_overrides("lightrocc-tiny-soft") | {
        f"model.{k}": v for k, v in SWITCHES.items()
    }
    config = resolve_config("lightrocc-tiny-soft", options, camera_world, work_dir="run")
    config.train_cfg.max_iters = 2
    trained = train(config).model
    config.merge_from_dict({"model.rescoring.weights": (0, 0), "model.extra_losses": None})
    loaded = load_model(config, "run/iter_2.pth")
    assert torch.equal(loaded.rescoring.moments, trained.rescoring.moments)
    assert trained.tuned_on_val and not loaded.tuned_on_val and loaded.rescoring.moments.all()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (dict(static_mode=True), "model.static_mode is True"),
        (dict(rescoring=dict(weights=(1, 1))), "model.rescoring.type"),
        (dict(rescoring=dict(type="Rescoring", weights=1)), "model.rescoring.weights"),
        (dict(rescoring=dict(type="Rescoring")), "ForwardLifting"),
    ],
)
def test_an_invalid_switch_is_named(options, named):
    name = "lightrocc-tiny-direct" if named == "ForwardLifting" else "lightrocc-tiny"
    with pytest.raises(Occ4dError, match=named):
        build_model(resolve_config(name, {f"model.{key}": value for key, value in options.items()}))
