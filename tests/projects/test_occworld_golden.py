"""`occworld` against the outputs of the authors' network."""

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate

from occ4d.apis.loading import build_windows, load_model
from occ4d.cli import main
from occ4d.configuration.resolver import resolve_config
from tests.support.golden import assert_sure_labels_match, draw_weights, record_outputs


def scale(key, normals):
    if key == "vae.vqvae.embedding.weight":
        return 0.5 * normals
    return normals if "class_embeds" in key or "temporal_embeddings" in key else None


@pytest.fixture(scope="module")
def expected(golden):
    with np.load(golden / "occworld/expected.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


@pytest.fixture(scope="module")
def config(samples):
    options = {"model.precision": "fp32", "model.trajectory": "true"}
    return resolve_config("occworld", options, samples / "occ3d")


@pytest.fixture(scope="module")
def model(config, golden, tmp_path_factory):
    source, out = (tmp_path_factory.mktemp("published") / name for name in ("a.pth", "b.pth"))
    tensors = draw_weights(golden / "occworld", scale)
    torch.save(
        dict(state_dict=tensors, optimizer={}, scheduler={}, epoch=200, global_iter=1), source
    )
    assert main(["convert-weights", "occworld", str(source), "--out", str(out)]) == 0
    return load_model(config, out).requires_grad_(False)


@pytest.fixture(scope="module")
def observation(model, config):
    inputs = model.data_preprocessor(pseudo_collate([build_windows(config)[0]]))["inputs"]
    return model.build_observation(model.graph_inputs(inputs))


def sample_maps(maps):
    """Sample (..., h, w, C) maps as the fixture does."""
    maps = maps.flatten(0, -4).movedim(-1, 1)
    step = {50: 7, 25: 4, 12: 2}[maps.shape[-1]]
    return maps[:, 1 :: maps.shape[1] // 16, ::step, ::step]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0, check_dtype=False)


def test_parameter_count(model):
    assert sum(parameter.numel() for parameter in model.parameters()) == 72_385_578


def test_steps_and_commands_follow_from_the_poses(model, observation, expected):
    steps, commands = model.describe_motion(observation)
    assert_close(steps[0, :10], expected["input/steps"][:10])
    assert commands[0].tolist() == expected["input/commands"].tolist()
    assert_close(model.planner.encode(steps, commands)[0, :5], expected["pose_tokens"])


@torch.no_grad()
def test_tokeniser(model, observation, expected):
    outputs = record_outputs(dict(encoder=model.encoder, before_codes=model.quantiser.to_cells))
    codes = model.encode(observation.occupancy[:, -1:])
    for name, (maps,) in outputs.items():
        assert_close(sample_maps(maps.movedim(-3, -1)), expected[name][-1:])
    is_sure = expected["past_code_gap"][-1] > 1e-3
    assert (codes[0, 0] == expected["past_codes"][-1])[is_sure].all()

    latents = model.quantiser.decode(expected["codes"][None].long())
    assert_close(sample_maps(latents.movedim(2, -1)), expected["after_codes"])
    maps = model.decoder(latents[:, -1:])
    logits = model.embedding.unfold(maps)[0, :, 3::19, 5::19, 1::4] @ model.embedding.weight.T
    assert_close(logits, expected["logits"][-1:])
    labels = model.embedding.classify(maps)[0]
    assert_sure_labels_match(labels, expected["labels"][-1:].numpy(), expected["sure"][-1:].numpy())


@torch.no_grad()
def test_every_stage_of_the_first_two_frames(model, expected):
    transformer = model.transformer
    modules = [*transformer.down, transformer.middle, *transformer.up]
    outputs = record_outputs(
        dict(zip(["down0", "down1", "mid", "up0", "up1"], modules, strict=True))
    )
    parts = (expected[name][None, :2] for name in ("past_codes", "input/steps", "input/commands"))
    codes, steps, commands = parts
    tokens = model.embed(codes.long(), steps, commands.long())
    transformer(tokens, transformer.compute_memories(tokens), codes)
    for name, passes in outputs.items():
        for stream, (maps, poses) in zip(("query", "memory"), reversed(passes), strict=False):
            assert_close(sample_maps(maps), expected[f"first/{stream}/{name}"][:2])
            assert_close(poses[0], expected[f"first/{stream}/pose_{name}"][:2])


@torch.no_grad()
def test_each_step_of_the_cached_roll_out(model, observation, expected):
    """A near tie may flip a code, so each step continues from the fixture's codes."""
    step_indices = iter(range(6))

    def check_and_replace(_, __, output):
        step, (logits, features) = next(step_indices), output
        assert_close(sample_maps(logits)[0], expected["code_logits"][step])
        assert_close(features[0, 0], expected["pose_out"][step])
        codes = expected["codes"][step].long()
        assert (logits[0, 0].argmax(-1) == codes)[expected["code_gap"][step] > 1e-3].all()
        return output._replace(maps=torch.nn.functional.one_hot(codes, 512)[None, None])

    with model.transformer.register_forward_hook(check_and_replace):
        past = expected["past_codes"][None].long()
        _, steps = model.roll_out(past, *model.describe_motion(observation))
    assert_close(steps[0, 1:], expected["steps"])
