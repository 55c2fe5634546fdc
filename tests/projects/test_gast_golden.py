"""`gast-release` against the outputs of the authors' network."""

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate

from occ4d import Inferencer
from occ4d.apis.loading import build_windows, load_model
from occ4d.cli import main
from occ4d.configuration.resolver import resolve_config
from occ4d.geometry.poses import compose
from occ4d.structures import Forecast
from tests.support.golden import assert_sure_labels_match, draw_weights, record_outputs

MODES = {"gast-release": "true", "gast-release-command": "predicted"}
SCENE, PRESENT = "scene-0268", 4


def compute_sine_code(positions, channels):
    angles = positions[:, None] * 10000.0 ** -(np.arange(channels // 2) / (channels // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])


def scale(key, normals):
    if key == "pos_embed":
        rows, columns = np.divmod(np.arange(2500), 50)
        return np.hstack([compute_sine_code(columns, 64), compute_sine_code(rows, 64)])[None]
    if key == "temp_embed":
        return compute_sine_code(np.arange(10), 128)[None]
    if key == "plan_translation_output.2.bias":
        return 0.1 * normals + np.tile([-4, 2, -20, 0, 0, 0], 18)
    is_embedding = any(part in key for part in ("class_embeds", "level_embeds", "time_embedding"))
    return normals if is_embedding else None


@pytest.fixture(scope="module")
def expected(golden):
    return np.load(golden / "gast/expected.npz")


@pytest.fixture(scope="module")
def checkpoints(golden, tmp_path_factory):
    directory = tmp_path_factory.mktemp("published")
    tensors = draw_weights(golden / "gast", scale)
    torch.save({f"module.{key}": value for key, value in tensors.items()}, directory / "file.pth")
    for name in MODES:
        out = str(directory / f"{name}.pth")
        assert main(["convert-weights", name, str(directory / "file.pth"), "--out", out]) == 0
    return {name: directory / f"{name}.pth" for name in MODES}


def sample_latents(latents):
    return latents.flatten(0, -4)[:, 1::5, ::7, ::7].numpy()


def test_every_stage_matches_the_authors_network(checkpoints, expected, samples):
    """tests/manual/test_published_weights.py runs the other modes, which take minutes."""
    check_every_stage("gast-release-command", "tuned", checkpoints, expected, samples)


def check_every_stage(name, execution, checkpoints, expected, samples):
    options = {"model.execution": execution, "model.precision": "fp32", "model.reconstruct": True}
    config = resolve_config(name, options, samples / "occ3d")
    model, mode = load_model(config, checkpoints[name]), MODES[name]
    assert sum(parameter.numel() for parameter in model.parameters()) == 12_086_972
    stages = dict(
        warp=model.warp,
        modulation=model.modulation,
        refinement=model.refinement,
        coded=model.position_codes,
        gru=model.temporal_context,
        pyramid=model.spatial_context,
        fusion=model.fusion,
        self_attention=model.self_attention,
    )
    outputs = record_outputs(
        stages
        | dict(encoder=model.encoder, shift_scale=model.modulation.mlp, decoder=model.decoder)
        | dict(world=model.spatial_context.merges[-1], branches=model.pose_head.to_steps)
    )
    windows = build_windows(config)
    assert windows.get_window(1)["frame"] == PRESENT
    batch = pseudo_collate([windows[1]])
    (sample,) = model.test_step(batch)

    def check(actual, key, mean_error=None):
        errors = np.abs(np.asarray(actual) - expected[key])
        assert errors.mean() < mean_error if mean_error else errors.max() < 1e-3, key

    check(sample_latents(torch.cat(outputs["encoder"], dim=1)), "both/encoder")
    check(outputs["shift_scale"][0][0], f"{mode}/shift_scale")
    if mode == "predicted":
        check(outputs["branches"][0].view(6, 3, 6), "both/pose_branches")
        world_from_present = batch["inputs"]["world_from_ego"][0][3]
        check(compose(world_from_present, sample.pred_poses.double()), "predicted/poses")
    for index, stage in enumerate(stages):
        follows_bins = index > list(stages).index("gru")  # a cell may cross a bin's edge
        check(sample_latents(outputs[stage][0]), f"{mode}/{stage}", 2e-3 * follows_bins)
    check(outputs["world"][0][0].mT[1::5, 4::10, 4::10], f"{mode}/world", 2e-3)
    features = model.embedding.unfold(torch.cat(outputs["decoder"], dim=1))[
        0, :, 3::19, 5::19, 1::4
    ]
    logits = (features @ model.embedding.weight.detach().T).movedim(-1, 1)
    check(logits[:4], "both/past_logits", 1e-3)
    check(logits[4:], f"{mode}/logits", 5e-3)
    assert_sure_labels_match(
        sample.pred_future, expected[f"{mode}/labels"], expected[f"{mode}/sure"]
    )
    assert_sure_labels_match(
        sample.pred_past, expected["both/past_labels"], expected["both/past_sure"]
    )


def test_a_stream_reads_the_pose_before_its_window(checkpoints, expected, samples, monkeypatch):
    inferencer = Inferencer(checkpoints["gast-release-command"])
    (scene,) = build_windows(resolve_config("gast", data_root=samples / "occ3d")).scenes
    model, statuses = inferencer.model, []

    def record_status(observation):
        statuses.append(model.pose_head.compute_status(model.axes(observation))[0])
        return Forecast(observation.occupancy[:, [0] * 6])

    monkeypatch.setattr(model, "forecast", record_status)
    stream, labels = inferencer.stream(), np.full((200, 200, 16), 17, np.uint8)
    for time, pose in zip(scene.times[: PRESENT + 1], scene.world_from_ego, strict=False):
        stream(time=time, pose=pose, occupancy=labels, commands=[2] * 6)
    np.testing.assert_allclose(statuses[-1], expected["input/ego_status"], atol=1e-4)
    # A drive's first frame takes its differences towards the second.
    first, second = statuses[-2][:2]
    np.testing.assert_allclose(first[:2].norm(), second[:2].norm(), rtol=1e-5)
    np.testing.assert_allclose(first[2], second[2], atol=1e-6)
