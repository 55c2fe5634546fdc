import copy
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from occ4d.apis.loading import build_model
from occ4d.commands.meters import count_macs
from occ4d.configuration.resolver import resolve_config
from occ4d.errors import Occ4dError
from occ4d.models.class_embedding import ClassEmbedding
from occ4d.models.layers import DeformableLayer
from occ4d.models.patch_codec import PatchEncoder
from occ4d.structures import Observation
from occ4d_gast.axes import EgoAxes
from occ4d_gast.context import ConvGRU, WorldPyramid
from occ4d_gast.pose_head import SceneAttention
from tests.support.small import FREE, build_batch, build_pose, build_small_model, generate_drive

STAGES = ["warp", "modulation", "refinement", "position_codes", "spatial_context"]
STAGES += ["temporal_context", "self_attention", "pose_head"]
VARIANTS = ["gast", "gast-predicted", "gast-3d", "gast-tiny", "gast-row1"]
VARIANTS += ["gast-release-command"]


def forecast(model, *drives):
    """Return the labels and their latents, which are sensitive to much smaller changes."""
    latents = []
    with model.decoder.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0])):
        samples = model.test_step(build_batch(*drives))
    return torch.stack([s.pred_future for s in samples]), torch.cat(latents, dim=1)[:, -6:]


def assert_same_forecast(first, second):
    torch.testing.assert_close(first[1], second[1], atol=1e-3, rtol=0)
    assert (first[0] != second[0]).float().mean() < 1e-3  # near ties may round either way
    assert len(first[0].unique()) > 3


def train_step(model):
    batch = model.data_preprocessor(
        build_batch(generate_drive(10, 0), generate_drive(10, 1)), training=True
    )
    losses = model.train()(**batch, mode="loss")
    sum(losses.values()).backward()
    return losses


def test_published_size():
    model = build_model(resolve_config("gast", {"model.execution": "plain"}))
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(12.09e6, rel=0.001)
    published = dict(encoder=6_481_536, refinement=177_760, position_codes=321_280)
    published |= dict(temporal_context=1_803_264, spatial_context=1_395_328, fusion=640_384)
    published |= dict(self_attention=177_760, decoder=886_784, embedding=144)
    sizes = {name: sum(p.numel() for p in getattr(model, name).parameters()) for name in published}
    assert sizes == published

    with torch.device("meta"):  # shapes only
        poses = torch.eye(4).expand(1, 10, 4, 4)
        observation = Observation(
            torch.zeros(1, 4, 200, 200, 16).byte(), poses[:, :4], poses[:, 4:]
        )

    def run(model):
        return model.decoder(model.compute_latents(observation, list(range(10)))[0])

    macs, features = count_macs(model.to("meta"), run)
    assert features.shape == (1, 10, 128, 200, 200)
    assert macs == pytest.approx(416.27e9, rel=0.005)


@pytest.mark.parametrize("name", ["gast", "gast-predicted", "gast-tiny"])
@pytest.mark.parametrize(
    "new_from_old",
    [
        build_pose(100, -50),
        build_pose(yaw=137),
        build_pose(690_000, 5_330_000, 520, yaw=-71, pitch=3, roll=2),
    ],
    ids=["moved", "turned", "utm"],
)
def test_the_worlds_origin_does_not_matter(name, new_from_old):
    model, (labels, poses) = build_small_model(name), generate_drive(10, 0)
    moved = forecast(model, (labels, new_from_old @ poses))
    assert_same_forecast(moved, forecast(model, (labels, poses)))


@pytest.mark.parametrize("trajectory", ["predicted", "true"])
def test_the_only_future_input_is_the_true_trajectory(trajectory):
    model = build_small_model(trajectory=trajectory)
    (labels, poses), (other_labels, other_poses) = generate_drive(10, 0), generate_drive(10, 1)
    expected = forecast(model, (labels, poses))
    scrambled = np.concatenate([labels[:4], other_labels[4:]])
    assert all(map(torch.equal, forecast(model, (scrambled, poses)), expected))
    result = forecast(model, (scrambled, np.concatenate([poses[:4], other_poses[:3:-1]])))
    assert all(map(torch.equal, result, expected)) == (trajectory == "predicted")


@pytest.mark.parametrize("name", VARIANTS)
def test_a_batch_equals_its_samples(name):
    model, drives = build_small_model(name), [generate_drive(10, seed) for seed in range(3)]
    singly = [torch.cat(parts) for parts in zip(*(forecast(model, d) for d in drives), strict=True)]
    assert_same_forecast(forecast(model, *drives), singly)


@pytest.mark.parametrize("name", VARIANTS)
def test_tuned_equals_plain(name):
    tuned = build_small_model(name, reconstruct=True)
    plain = copy.deepcopy(tuned)
    plain.set_execution("plain")
    assert_same_forecast(
        forecast(tuned, generate_drive(10, 0)), forecast(plain, generate_drive(10, 0))
    )
    pasts = [
        model.test_step(build_batch(generate_drive(10, 0)))[0].pred_past for model in (tuned, plain)
    ]
    assert pasts[0].shape == (4, 24, 16, 4) and (pasts[0] != pasts[1]).float().mean() < 1e-3


def test_tuned_decodes_only_the_future_one_frame_at_a_time():
    model, decoded = build_small_model(), []
    model.decoder.register_forward_hook(lambda _, __, out: decoded.append(out.shape[1]))
    model.test_step(build_batch(generate_drive(10, 0)))
    assert decoded == [1] * 6
    model.set_execution("plain")
    model.test_step(build_batch(generate_drive(10, 0)))
    assert decoded[6:] == [10]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["gast-predicted", "gast-3d", "gast-tiny"])
def test_reduced_precision_stays_close(name, precision):
    model = build_small_model(name)
    exact = forecast(model, generate_drive(10, 0))
    model.requested_precision = precision
    reduced = forecast(model, generate_drive(10, 0))
    assert 0 < (reduced[1] - exact[1]).norm() / exact[1].norm() < 0.05
    assert (reduced[0] == exact[0]).float().mean() > 0.9


@pytest.mark.parametrize("execution", ["tuned", "plain"])
@pytest.mark.parametrize("name", VARIANTS)
def test_every_trainable_parameter_gets_a_gradient(name, execution):
    model = build_small_model(name, execution=execution)
    assert set(train_step(model)) == {"loss_ce", "loss_lovasz", "loss_translation", "loss_rotation"}
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad.isfinite().all() and parameter.grad.any(), key


def test_training_runs_under_autocast():
    model = build_small_model("gast-predicted")
    with torch.autocast("cpu", torch.bfloat16):
        losses = train_step(model)
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())


@pytest.mark.parametrize("dropped", [*([stage] for stage in STAGES), [*STAGES, "fusion"]], ids=str)
def test_any_stage_can_be_dropped(dropped):
    model = build_small_model(**dict.fromkeys(dropped))
    assert forecast(model, generate_drive(10, 0))[0].shape == (1, 6, 24, 16, 4)
    train_step(model)
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_with_only_the_warp_a_future_latent_is_the_present_one_moved():
    model = build_small_model(**dict.fromkeys([*STAGES[1:], "fusion"]), warp__padding="zeros")
    labels = generate_drive(10, 0)[0]
    poses = np.stack([build_pose(x=2.0 * step) for step in range(10)])  # one latent cell a step
    with torch.no_grad():
        present = model.encoder(torch.tensor(labels[None, 3:4]), model.embedding)[0, 0]
    latents = forecast(model, (labels, poses))[1][0]
    for step, latent in enumerate(latents, start=1):
        expected = F.pad(present[:, step:], (0, 0, 0, step))
        torch.testing.assert_close(latent, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(trajectory="predicted", pose_head=None), "needs model.pose_head"),
        (dict(loss_trajectory=None), "needs model.loss_trajectory"),
        (dict(trajectory="planned"), "model.trajectory"),
        (dict(fusion=None), "need model.fusion"),
        (dict(warp__sampling="cubic"), "warp.sampling"),
        (dict(execution="fast"), "model.execution"),
        (dict(precision="fp8"), "model.precision"),
        (dict(supervised_frames=(2, 0)), "supervised_frames"),
        (dict(supervised_frames=(0, 2), decoder__type="VolumeDecoder"), "supervised_frames"),
        (dict(encoder__widths=(8,) * 5), "stride, 16, must divide"),
    ],
)
def test_contradictory_settings_are_named(options, message):
    with pytest.raises(Occ4dError, match=message):
        build_small_model(**options)


def test_each_step_takes_the_branch_of_its_command():
    def predict_path(name, commands):
        torch.manual_seed(0)
        batch = build_batch(generate_drive(10, 0))
        batch["inputs"]["commands"] = [torch.tensor(commands)]
        return build_small_model(name).test_step(batch)[0].pred_poses

    straight, turning = [2] * 6, [2, 2, 2, 0, 2, 2]
    same = (
        (predict_path("gast-command", straight) == predict_path("gast-command", turning))
        .all(2)
        .all(1)
    )
    assert same.tolist() == [True] * 3 + [False] * 3
    assert predict_path("gast-predicted", straight).equal(predict_path("gast-predicted", turning))


def test_ego_status_is_each_frames_speed_and_roll():
    steps = [build_pose(x=3, y=4), build_pose(x=1, roll=2), build_pose(x=2, roll=-1)]
    poses = torch.tensor(np.stack([*accumulate(steps, np.matmul, initial=build_pose())])).float()
    head, recorded = build_small_model("gast", pose_head__ego_status=True).pose_head, []
    head.embed_step.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0]))
    head(torch.zeros(1, 4, 32, 1, 1), EgoAxes(Observation(None, poses[None])))
    expected = [[5, 5, 1, 2], np.radians([0, 0, 2, -1])]
    np.testing.assert_allclose(recorded[0][0, :, 7:].T, expected, atol=1e-4)


def test_the_ablations_baseline_tells_frames_apart_and_reads_no_future_pose():
    model, (labels, poses) = build_small_model("gast-row1"), generate_drive(10, 0)
    result, other = (
        forecast(model, (labels, poses)),
        forecast(model, (labels, generate_drive(10, 1)[1])),
    )
    assert result[1].equal(other[1]) and not result[1][:, 0].equal(result[1][:, 1])


def test_deformable_offsets_are_in_cells():
    layer = DeformableLayer(4, heads=1, points=1, dropout=0)
    found = []
    layer.to_output.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0]))
    with torch.no_grad():
        layer.value_code.zero_(), layer.to_values.weight.copy_(torch.eye(4))
        layer.to_offsets.weight.zero_(), layer.to_offsets.bias.copy_(torch.tensor([2.0, -1.0]))
    maps, at_cell_1_2 = torch.randn(1, 4, 6, 3), torch.tensor([1.5 / 6, 2.5 / 3])
    layer(torch.randn(1, 1, 4, 1, 1), maps, at_cell_1_2.view(1, 1, 1, 1, 2))
    torch.testing.assert_close(found[0][0, 0], maps[0, :, 3, 1])


def test_the_pyramid_joins_frames_where_they_overlap():
    # Two 4 x 2 maps, the second two cells further on, fill a 6 x 2 world.
    pyramid = WorldPyramid(channels=1, scales=[1.5])
    with torch.no_grad():
        torch.nn.init.dirac_(pyramid.levels[0].weight), pyramid.levels[0].bias.zero_()
    first = torch.cartesian_prod(torch.arange(4.0), torch.arange(2.0)).view(4, 2, 2)
    cells = torch.stack([first, first + torch.tensor([2, 0])])[None]
    latents = torch.tensor([10.0, 20.0]).view(1, 2, 1, 1, 1).expand(1, 2, 1, 4, 2)
    # The world's rows contain 10, 10, 15, 15, 20, 20, centred at x = 5/12, 15/12, …; the second
    # frame reads them at x = 2, 3, 4 and 5.
    expected = torch.tensor([14.5, 15.5, 20, 20])[:, None].expand(4, 2)
    torch.testing.assert_close(pyramid(latents, cells, [1])[0, 0, 0], expected)


def test_scene_attention_equals_pytorchs():
    attention, reference = (
        SceneAttention(12, heads=3),
        torch.nn.MultiheadAttention(12, 3, batch_first=True),
    )
    reference.in_proj_weight.data = torch.cat(
        [attention.to_query.weight, attention.keys, attention.values]
    )
    reference.out_proj.weight = attention.to_output.weight
    query, cells = torch.randn(2, 12), torch.randn(2, 9, 12)
    torch.testing.assert_close(
        attention(query, cells), reference(query[:, None], cells, cells)[0][:, 0]
    )


def test_the_gru_is_causal_and_remembers():
    gru, latents = ConvGRU(4), torch.randn(1, 5, 4, 3, 2, requires_grad=True)
    gru(latents, [2, 4])[:, 0].sum().backward()
    assert latents.grad.flatten(2).any(-1)[0].tolist() == [True, True, True, False, False]


def test_patch_encoder_is_a_strided_convolution_of_the_embedding():
    embedding, encoder = ClassEmbedding(18, 3), PatchEncoder(4 * 3, 5, stride=2, blocks=0)
    torch.nn.init.normal_(encoder.project.bias)
    labels = torch.tensor(generate_drive(2, 0)[0])[None]
    maps = (embedding(labels) * (labels != FREE).repeat_interleave(3, -1).movedim(-1, 2))[0]
    kernel = encoder.project.weight.view(5, 2, 2, 12).permute(0, 3, 1, 2)
    expected = F.conv2d(maps, kernel, encoder.project.bias, stride=2)
    torch.testing.assert_close(encoder(labels, embedding)[0], expected)
