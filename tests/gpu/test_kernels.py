"""Each Triton kernel against its reference on the CPU, in values and gradients."""

import copy

import numpy as np
import pytest
import torch

from occ4d.geometry.grid import Grid
from occ4d.models.layers import ResBlock
from occ4d.models.losses import OccupancyLoss
from occ4d.ops import convolution, gpu, rasteriser, voxel_classes
from occ4d.structures import Layout
from occ4d.tracking.objects import MAX_OBJECTS
from occ4d.tracking.padded import PaddedTracker
from occ4d.tracking.tracks import Tracker
from tests import FAKE_GPU
from tests.gpu.conftest import DEVICE, assert_near, requires_real_gpu
from tests.projects.test_gast_vp import perturb_weights
from tests.support.small import (
    FREE,
    LAYOUT,
    build_batch,
    build_pose,
    build_small_model,
    generate_drive,
)
from tests.support.small_cameras import build_batch as build_camera_batch
from tests.support.small_cameras import build_model_and_windows, compute_losses
from tests.support.street import CAR, PEDESTRIAN, STREET, draw_street

# The interpreter's bf16 differs from a GPU's.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=requires_real_gpu)]


@pytest.mark.parametrize("kernel", gpu.KERNELS, ids=lambda kernel: kernel.name)
def test_the_check_on_first_use_passes(kernel):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cuda"):
        assert kernel.measure_error(DEVICE) < 1e-4
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("fault", ["differs", "does not run"])
def test_a_faulty_kernel_is_replaced_by_its_reference(fault, monkeypatch):
    def classify(features, embedding, labels, probabilities):
        assert fault == "differs"
        (labels if probabilities is None else probabilities).zero_()

    monkeypatch.setattr("occ4d.ops.triton_kernels.voxel_classes.classify", classify)
    voxel_classes.ARGMAX.faults.clear()
    features, embedding = torch.randn(50, 8).cuda(), torch.randn(18, 8).cuda()
    with pytest.warns(UserWarning, match=f"logits and arg-max {fault}"):
        labels = voxel_classes.classify_voxels(features, embedding, tuned=True)
    assert labels.equal((features @ embedding.T).argmax(1).byte())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("upsample", [False, True])
def test_a_residual_block(upsample, dtype):
    plain, maps = perturb_weights(ResBlock(96, 40, upsample=upsample)), torch.randn(2, 96, 9, 11)
    tuned = copy.deepcopy(plain).cuda()
    tuned.first.conv.tuned = tuned.second.conv.tuned = tuned.skip.tuned = True
    results, tolerance = [], max(1e-4, 5 * torch.finfo(dtype).eps)
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        for block, inputs in (tuned, maps.to(DEVICE, dtype)), (plain, maps):
            torch.manual_seed(1)
            out = block(inputs.requires_grad_())
            results.append(gpu.append_gradients(out, [inputs, *block.parameters()]))
        with torch.no_grad():
            assert_near([tuned(maps.to(DEVICE, dtype))], results[1][:1], tolerance)
    assert_near(*results, tolerance)


def test_a_norm_whose_programs_each_sum_several_blocks(monkeypatch):
    monkeypatch.setattr("occ4d.ops.triton_kernels.group_norm.MAX_SPLITS", 2)
    monkeypatch.setattr("occ4d.ops.triton_kernels.group_norm.TILE", 2048)
    assert convolution.GROUP_NORM.measure_error(DEVICE) < 1e-4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("classes", "width"), [(18, 8), (5, 3), (70, 20)])
def test_the_fused_losses_equal_the_sorted_ones(classes, width, dtype, monkeypatch):
    monkeypatch.setattr("occ4d.ops.triton_kernels.voxel_classes.MAX_PROGRAMS", 3)
    layout = Layout.from_config(dict(LAYOUT, num_classes=classes))
    loss = OccupancyLoss(layout, list(range(1, classes + 1)), lovasz_bins=4096)
    features, embedding = (2 * torch.randn(700, width)).to(dtype), torch.randn(classes, width)
    likeliest = (features.float() @ embedding.T).argmax(1)  # so that many errors have level 0
    labels = likeliest.where(torch.rand(700) < 0.6, torch.randint(classes, (700,))).byte()
    labels[::5], results = 255, []
    for device, values in (DEVICE, features), ("cpu", features.float()):
        inputs = [tensor.detach().to(device).requires_grad_() for tensor in (values, embedding)]
        loss.to(device).tuned = device == DEVICE
        terms = list(loss(*inputs, labels.to(device)).values())
        results.append([*terms, *torch.autograd.grad(sum(terms), inputs)])
    assert_near(*results, tolerance=0.01)
    found = voxel_classes.classify_voxels(features.cuda(), embedding.cuda(), tuned=True)
    assert found.cpu().equal(likeliest.byte())


def test_the_rasteriser_equals_the_dense_formula(monkeypatch):
    monkeypatch.setattr("occ4d.ops.triton_kernels.rasteriser.MAX_PROGRAMS", 2)
    grid, rotations = (
        Grid((5, 37, 7), 0.3, (-1, -5, -1)),
        torch.linalg.qr(torch.randn(3, 6, 3, 3)).Q,
    )
    fields = torch.randn(3, 6, 3), 0.3 + torch.rand(3, 6, 3), rotations, torch.rand(3, 6)
    fields[0][1] += 100  # outside the grid
    shapes, centres = rasteriser.Gaussians(*fields), torch.zeros(3, 1, 3).cuda()
    on_gpu = rasteriser.Gaussians(*(field.cuda() for field in fields))
    masks = rasteriser.rasterise_masks(on_gpu, centres, grid, 0.5, tuned=True)
    for index in range(3):
        expected = (rasteriser.rasterise_dense(shapes[index], grid) > 0.5).flatten().nonzero()
        assert masks.get_voxels(index, 0).tolist() == expected[:, 0].tolist()
    assert masks.counts[:, 0].astype(bool).tolist() == [True, False, True]


def test_the_tracker_at_the_grids_edge_and_among_identical_objects():
    boxes = [(CAR, 45, 4, 9, 4, 11), (PEDESTRIAN, 40, 20, 2, 2, -1), (CAR, 88, 24, 30, 5, 2)]
    labels, poses = draw_street([*boxes, (CAR, 30, 10, 9, 4, 0), (CAR, 41, 10, 9, 4, 0)], 5)
    labels[np.random.default_rng(0).random(labels.shape) < 0.1] = FREE
    poses = poses @ build_pose(x=0.07, y=0.03, yaw=0.4)
    inputs = [labels[3], labels[2::-1].copy(), np.float32(poses[2::-1]), np.float32([1, 2, 3.5])]
    results = []
    for kind, device in (PaddedTracker, DEVICE), (Tracker, "cpu"):
        present, *history = (torch.from_numpy(array).to(device) for array in inputs)
        tracker = kind(present, Grid(**STREET["grid"]), [CAR, PEDESTRIAN], 8)
        tracks, standing = tracker.track_history(*history)
        assert tracker.objects.count_real() == 5
        results.append([field[:5] for field in (*tracker.objects[4:], *tracks, standing)])
    assert_near(*results, tolerance=1e-3)


@requires_real_gpu  # whose programs race; the interpreter's would also take a minute
@pytest.mark.parametrize("density", [0.1, 0.3])
def test_the_tracker_keeps_the_largest_of_many_objects(density):
    frame = torch.where(torch.rand(200, 200, 1) < density, CAR, FREE).byte()
    grid = Grid((200, 200, 1), 0.4, (-40, -40, -1))
    actual, expected = PaddedTracker(frame.cuda(), grid, [CAR], 8), Tracker(frame, grid, [CAR], 8)
    assert len(expected.objects.areas) == MAX_OBJECTS
    assert_near(actual.objects[5:7], expected.objects[5:7])


@pytest.mark.parametrize(
    "options",
    [
        dict(trajectory="predicted", reads_map=True),
        pytest.param(dict(trust__expected_iou=False), marks=requires_real_gpu),
        pytest.param(dict(motion=None, trust__min_probability=0.4), marks=requires_real_gpu),
        pytest.param(dict(encoder=None, context=None), marks=requires_real_gpu),
    ],
    ids=str,
)
def test_gast_vp_equals_its_plain_self_and_grows_its_buffers(options):
    future = 2 if FAKE_GPU else 6
    model = perturb_weights(build_small_model("gast-vp", probabilities=True, **options))
    plain = copy.deepcopy(model).cpu()
    plain.set_execution("plain")
    labels, poses = generate_drive(10, 1)
    labels = np.where(labels < 11, FREE, labels)
    for time, frame in enumerate(labels):
        frame[3 + 2 * time : 10 + 2 * time, 5:8, 1:3] = CAR
    batch = build_batch((labels, poses[: 4 + future]))
    pixel_from_world = np.diag([2.0, 2, 1, 1]) @ build_pose(x=-15, y=35)
    batch["inputs"] |= dict(
        times=[torch.arange(-3, future + 1) / 2],
        raster_map=[(torch.arange(60 * 60).view(60, 60) // 600).byte()],
        pixel_from_world=[torch.from_numpy(pixel_from_world)],
    )
    capacity, (expected,) = model.capacity, plain.test_step(copy.deepcopy(batch))
    for _ in range(1 if FAKE_GPU else 4):  # the later ones replay a graph
        (actual,) = model.test_step(copy.deepcopy(batch))
        assert (actual.pred_future.cpu() != expected.pred_future).sum() <= 2
        assert_near([actual.pred_probabilities], [expected.pred_probabilities], 1e-3)
    assert model.capacity > capacity


def test_lightrocc_equals_its_plain_self(camera_world, monkeypatch, references_on_fake_gpu):
    rasteriser.RASTERISER.faults[DEVICE] = None
    monkeypatch.setattr("occ4d.ops.triton_kernels.rasteriser.MAX_PROGRAMS", 1)
    compact = dict(least_scale=(0.2, 0.2, 0.2), most_scale=(0.6, 0.6, 0.4), reach=(0.5, 0.5, 0.2))
    options = {f"shape_head__{key}": value for key, value in compact.items()}
    model, windows = build_model_and_windows(
        camera_world, max_instances=1, decoder__queries=2, **options
    )
    plain = copy.deepcopy(model).cpu()
    plain.set_execution("plain")
    actual, expected = (m.test_step(build_camera_batch(windows, 0))[0] for m in (model, plain))
    first, second = (sample.pred_instances.masks for sample in (actual, expected))
    assert len(np.setxor1d(first.voxels, second.voxels)) <= 0.02 * len(second.voxels) > 0
    results = []
    for m in model, plain:
        losses = compute_losses(m.train(), build_camera_batch(windows, 0))
        gradients = torch.autograd.grad(losses["loss_occupancy"], list(m.shape_head.parameters()))
        results.append([*losses.values(), torch.cat([g.flatten() for g in gradients])])
    assert_near(*results, tolerance=2e-3)


def test_images_are_normalised_in_one_pass_under_autocast(camera_world, references_on_fake_gpu):
    encoder, inputs = build_model_and_windows(camera_world)[0].encoder, []
    encoder.backbone.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    images = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8).cuda()
    with torch.no_grad(), torch.autocast("cuda", torch.float16):
        encoder._encode_stages(images)
    assert inputs[0].dtype == torch.float16
    assert_near(inputs, [((images - encoder.mean) / encoder.std).movedim(-1, 1)], 1e-3)
