import math

import numpy as np
import pytest
import torch

from occ4d.geometry.grid import Grid
from occ4d.geometry.poses import build_pose_matrix
from occ4d.ops.rasteriser import Gaussians, rasterise, rasterise_dense, rasterise_masks

GRID = Grid((37, 29, 13), 0.3, (-5.0, -4.0, -2.0))


def make_mixtures(count, gaussians=12, dtype=torch.float32):
    """Return tilted, anisotropic mixtures, some of which cross the grid's edge."""
    shape = count, gaussians
    means = torch.randn(count, 1, 3) * torch.tensor([4, 3, 1]) + 0.5 * torch.randn(*shape, 3)
    rotations = build_pose_matrix(means, torch.randn(*shape, 4))[..., :3, :3]
    parts = means, 0.1 + 0.6 * torch.rand(*shape, 3), rotations, torch.rand(shape)
    return Gaussians(*(part.to(dtype) for part in parts))


def to_dense(columns, count, cells):
    values = columns.occupancy.new_zeros(count, cells)
    return values.index_put((columns.mixture[:, None], columns.voxels), columns.occupancy)


def test_two_gaussians_by_hand():
    """One is turned a quarter about z, so its long axis lies along y."""
    quarter = torch.tensor([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
    pair = Gaussians(
        torch.tensor([[[0.5, 0.5, 0.5], [1.5, 0.5, 0.5]]]),
        torch.tensor([[[2.0, 1, 1], [1, 1, 1]]]),
        torch.stack([quarter, torch.eye(3)])[None],
        torch.tensor([[0.8, 0.5]]),
    )
    grid = Grid((4, 5, 2), 1.0, (0, 0, 0))
    expected = 1 - (1 - 0.8 * math.exp(-0.5)) * (1 - 0.5 * math.exp(-2.5))
    windowed = to_dense(rasterise(pair, grid, 0.01), 1, 40).view(grid.shape)
    for values in (windowed, rasterise_dense(pair[0], grid)):
        assert values[0, 0, 0] == pytest.approx(1 - 0.2 * (1 - 0.5 * math.exp(-0.5)))
        assert values[0, 2, 0] == pytest.approx(expected)


@pytest.mark.parametrize("threshold", [0.05, 0.5, 0.75, 0.85])
@pytest.mark.parametrize("voxel_size", [0.3, 0.17])
def test_masks_equal_the_dense_reference(threshold, voxel_size):
    grid = Grid(GRID.shape, voxel_size, GRID.origin)
    shapes, centres = (
        make_mixtures(8, dtype=torch.float64),
        torch.randn(8, 3, 3, dtype=torch.float64),
    )
    centres[0, 1] = 100  # outside altogether
    masks, moved = rasterise_masks(shapes, centres, grid, threshold), shapes.translate(centres)
    assert masks.counts.sum() > 20 and masks.counts[0, 1] == 0
    for n, t in np.ndindex(8, 3):
        dense = rasterise_dense(moved[3 * n + t], grid) > threshold
        assert masks.get_voxels(n, t).tolist() == dense.flatten().nonzero()[:, 0].tolist()


def test_many_low_opacity_gaussians_accumulate_beyond_the_radius_of_each():
    low_opacity = Gaussians(
        torch.zeros(1, 48, 3),
        torch.ones(1, 48, 3),
        torch.eye(3).expand(1, 48, 3, 3),
        torch.full((1, 48), 0.1),
    )
    masks = rasterise_masks(low_opacity, torch.zeros(1, 1, 3), GRID, 0.5)
    assert masks.counts.item() == (rasterise_dense(low_opacity[0], GRID) > 0.5).sum() > 1000


@pytest.mark.parametrize("stride", [(1, 1, 1), (4, 3, 2)])
@pytest.mark.parametrize(("floor", "tolerance"), [(1e-3, 2e-2), (1e-6, 1e-4)])
def test_values_and_gradients_match_the_dense_reference(stride, floor, tolerance):
    shapes = make_mixtures(5)
    inputs = [tensor.requires_grad_() for tensor in shapes.to_dict().values()]
    dense = torch.stack([rasterise_dense(shapes[n], GRID, stride).flatten() for n in range(5)])
    windowed = to_dense(rasterise(shapes, GRID, floor, stride), *dense.shape)
    assert (dense - windowed).abs().max() <= floor + 1e-5

    upstream = torch.randn_like(dense)
    actual_gradients, expected_gradients = (
        list(torch.autograd.grad(v, inputs, upstream)) for v in (windowed, dense)
    )
    # Compare only the component tangent to the rotation group.
    for gradients in (
        actual_gradients,
        expected_gradients,
    ):
        turn = shapes.rotations.mT @ gradients[2]
        gradients[2] = turn - turn.mT
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def test_the_cpu_kernels_equal_their_references():
    shapes = make_mixtures(6)
    shapes.means[2] += 100  # a mixture without columns
    inputs = [tensor.requires_grad_() for tensor in shapes.to_dict().values()]
    fast, plain = (rasterise(shapes, GRID, 1e-3, tuned=tuned) for tuned in (True, False))
    assert fast.voxels.equal(plain.voxels) and "Fused" in fast.occupancy.grad_fn.name()
    torch.testing.assert_close(fast.occupancy, plain.occupancy, atol=2e-5, rtol=0)
    upstream = torch.randn_like(plain.occupancy)
    gradients = (
        torch.autograd.grad(columns.occupancy, inputs, upstream) for columns in (fast, plain)
    )
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_the_work_does_not_grow_with_the_grid():
    shapes = make_mixtures(3)
    small, large = (Grid((n, n, n), 0.25, (-n / 8,) * 3) for n in (256, 2**16))
    assert rasterise(shapes, small, 0.5).voxels.shape == rasterise(shapes, large, 0.5).voxels.shape


def test_empty_and_nan_inputs_give_empty_masks():
    assert rasterise_masks(
        make_mixtures(0), torch.zeros(0, 5, 3), GRID, 0.5, True
    ).counts.shape == (
        0,
        5,
    )
    nan_centres = torch.full((2, 1, 3), torch.nan)
    assert rasterise_masks(make_mixtures(2), nan_centres, GRID, 0.5).counts.tolist() == [[0], [0]]


@pytest.mark.parametrize("threshold", [0.01, 0.5, 0.85])
@pytest.mark.parametrize("count", [0, 8])
def test_the_cpu_kernel_lists_the_voxels_of_the_reference(count, threshold):
    shapes, centres = make_mixtures(8, dtype=torch.float32)[:count], torch.randn(count, 3, 3)
    centres[:1, 1], centres[1:2, 2] = 100, torch.nan  # outside altogether, and invalid
    actual, expected = (
        rasterise_masks(shapes, centres, GRID, threshold, tuned) for tuned in (True, False)
    )
    assert expected.counts.sum() >= count
    np.testing.assert_array_equal(actual.counts, expected.counts)
    np.testing.assert_array_equal(actual.voxels, expected.voxels)
