"""The CPU's fp32 convolutions, matrix products and attention, against PyTorch's operators."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from occ4d.commands.meters import count_executed_macs
from occ4d.models.layers import Conv, Linear, build_group_norm
from occ4d.ops import buffer_pool, cpu, cpu_attention, direct_convolution, winograd
from occ4d.ops.convolution import convolve, convolve_folded
from occ4d.ops.memo import clear_memos
from occ4d_lightrocc import stem
from occ4d_lightrocc.pooling import relu_max_pool_phases


@pytest.fixture(autouse=True)
def direct_kernels(monkeypatch):
    """Use the direct kernels on every CPU, and for small inputs."""
    monkeypatch.setattr(direct_convolution, "IS_FASTER", True)
    monkeypatch.setattr(direct_convolution, "MIN_CELLS", 0)
    monkeypatch.setattr(direct_convolution, "MIN_MACS", 0)


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fill uninitialised memory with NaN, so that no result can depend on it unnoticed."""
    acquire = buffer_pool.acquire

    def acquire_poisoned(byte_count):
        (buffer := acquire(byte_count)).fill(255)
        return buffer

    monkeypatch.setattr(buffer_pool, "acquire", acquire_poisoned)


def assert_close_with_gradients(actual, expected, inputs):
    upstream = torch.randn_like(actual)
    results = (
        [out, *torch.autograd.grad(out.float(), inputs, upstream)] for out in (actual, expected)
    )
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert (actual_tensor - expected_tensor).norm() < 2e-5 * expected_tensor.norm()


def build_frozen_norm(channels):
    norm = nn.BatchNorm2d(channels).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return norm


@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(
    ("shape", "outputs", "tile_size"),
    [
        ((1, 32, 9, 14), 80, 4),
        ((3, 72, 5, 1), 80, 4),
        ((2, 128, 30, 23), 80, 5),
        ((1, 38, 49, 50), 35, 5),
        ((1, 264, 6, 5), 32, 4),
        ((1, 32, 35, 65), 48, 6),
    ],
)
def test_winograd_equals_direct_convolution(shape, outputs, tile_size, normalise, upsample):
    maps, conv, norm = (
        2 * torch.randn(shape) + 3,
        Conv(shape[1], outputs),
        build_group_norm(shape[1]),
    )
    with torch.no_grad():
        norm.weight.normal_(), norm.bias.normal_()
    skip = torch.randn(shape[0], outputs, *shape[2:], requires_grad=True)
    inputs = [maps.requires_grad_(), *conv.parameters()]
    if normalise:
        inputs += [*norm.parameters(), skip]
    fused = dict(norm=norm, residual=skip) if normalise else {}
    assert winograd.supports(maps, conv) and winograd.select_tiling(maps).size == tile_size
    fast = convolve(maps, conv, True, upsample=upsample, **fused)
    exact = F.interpolate(maps.double(), scale_factor=1 + upsample)
    if normalise:
        exact = F.group_norm(exact, norm.num_groups, norm.weight.double(), norm.bias.double(), 1e-6)
    exact = F.conv2d(
        F.silu(exact) if normalise else exact, *(p.double() for p in conv.parameters()), padding=1
    )
    exact = exact + F.interpolate(skip, scale_factor=1 + upsample) if normalise else exact
    torch.testing.assert_close(fast, exact.float(), atol=2e-4, rtol=0)
    assert_close_with_gradients(fast, exact, inputs)


@pytest.mark.parametrize(
    ("inputs", "size", "stride", "padding"),
    [(32, 3, 1, 1), (35, 3, 2, 1), (3, 7, 2, 3), (20, 4, 4, 0), (270, 1, 1, 0), (16, 1, 2, 0)],
)
def test_a_folded_block_has_the_gradients_of_its_parts(inputs, size, stride, padding):
    conv, norm = nn.Conv2d(inputs, 70, size, stride, padding, bias=False), build_frozen_norm(70)
    maps = torch.randn(2, inputs, 17, 22, requires_grad=True)
    normed = norm(conv(maps))
    skip = torch.randn_like(normed)
    skip = torch.where(
        (normed + skip).abs() < 1e-3, skip + 1, skip
    ).requires_grad_()  # off the kink
    fast = convolve_folded(maps, conv, norm, True, skip)
    assert "_Convolve" in fast.grad_fn.next_functions[0][0].name()
    assert_close_with_gradients(
        fast, (normed + skip).relu(), [maps, skip, conv.weight, *norm.parameters()]
    )


def test_linear_layer_equals_pytorchs():
    layer, inputs = Linear(50, 70), torch.randn(3, 101, 50, requires_grad=True)
    expected, layer.tuned = layer(inputs), True
    actual = layer(inputs)
    assert "_Convolve" in actual.grad_fn.next_functions[0][0].name()
    assert_close_with_gradients(actual, expected, [inputs, *layer.parameters()])


@pytest.mark.parametrize(("cell_count", "channels"), [(1, 8), (7, 5), (301, 40)])
def test_attention_equals_pytorchs(cell_count, channels):
    packed = (2 * torch.randn(2, 1, cell_count, 3 * channels)).requires_grad_()
    actual = cpu_attention.attend(*packed.chunk(3, dim=-1))
    expected = F.scaled_dot_product_attention(*packed.double().chunk(3, dim=-1))
    assert_close_with_gradients(actual, expected, [packed])


@pytest.mark.parametrize("size", [(4, 8), (28, 44)])
def test_stem_by_phases_equals_convolving_and_pooling(size):
    conv, norm = nn.Conv2d(3, 24, 7, 2, 3, bias=False), build_frozen_norm(24)
    images = torch.randn(2, 3, *size)
    assert not stem.supports(images, conv, norm)
    assert stem.supports(images, conv.requires_grad_(False), norm.requires_grad_(False))
    actual = relu_max_pool_phases(stem.convolve_phases(images, conv, norm))
    expected = F.max_pool2d(norm(conv(images)).relu(), 3, 2, 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def run_kernels(maps, layers):
    """Return the results of Winograd's convolution, the direct one and attention."""
    norm, first, second = layers
    cells = maps.flatten(2).mT
    return [
        convolve(maps, first, True, norm),
        convolve(maps, second, True),
        cpu_attention.attend(cells, cells, cells),
    ]


def build_layers():
    return nn.ModuleList([build_group_norm(40), Conv(40, 100), Conv(40, 70, stride=2)])


def test_results_do_not_depend_on_the_thread_count(monkeypatch):
    maps, layers = torch.randn(2, 40, 21, 18, requires_grad=True), build_layers()
    results = []
    for threads in (1, 3, 64):  # the number of jobs; Numba limits the number of real threads
        monkeypatch.setattr(cpu, "get_job_count", lambda threads=threads: threads)
        outputs = run_kernels(maps, layers)
        results.append(
            [*outputs, *torch.autograd.grad(outputs, [maps, *layers.parameters()], outputs)]
        )
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=0, rtol=0)


def test_nan_propagates_within_its_sample():
    maps, conv = torch.randn(2, 40, 9, 9), nn.Conv2d(40, 40, 3, padding=1)
    maps[1, 3, 4, 4] = math.nan
    with_relu = convolve_folded(maps, conv, build_frozen_norm(40), True)
    for out in [*run_kernels(maps, build_layers()), with_relu]:
        assert out[0].isfinite().all() and out[1].isnan().any()


def test_an_empty_batch_gives_empty_maps():
    norm, *convs = build_layers()
    shapes = [convolve(torch.empty(0, 40, 8, 8), conv, True, norm).shape for conv in convs]
    assert shapes == [(0, 100, 8, 8), (0, 70, 4, 4)]


@pytest.mark.parametrize("stride", [1, 2])
def test_mismatched_shapes_are_rejected(stride):
    conv = Conv(40, 70, stride=stride)
    with pytest.raises(ValueError, match="but received"):
        convolve(torch.randn(1, 33, 8, 8), conv, True)
    with pytest.raises(ValueError, match="skip's shape"):
        convolve(torch.randn(1, 40, 8, 8), conv, True, residual=torch.randn(1, 70, 3, 3))


@torch.no_grad()
def test_executed_multiplications_are_counted():
    maps, layers = torch.randn(1, 40, 8, 8), build_layers()
    expected = 4 * 36 * 40 * 100 + 16 * 9 * 40 * 70 + 2 * 64 * 64 * 40
    assert count_executed_macs(lambda: run_kernels(maps, layers)) == expected


@torch.no_grad()
@pytest.mark.parametrize("stride", [1, 2])
def test_cached_kernels_are_invalidated_when_weights_change(stride):
    maps, conv, norm = torch.randn(1, 32, 6, 5), Conv(32, 64, stride=stride), build_frozen_norm(64)
    folding = nn.Conv2d(32, 64, 3, stride, 1, bias=False)
    folding.weight = conv.weight
    for change in (
        lambda: conv.weight.mul_(2),
        lambda: (conv.weight.data.mul_(2), clear_memos(conv), clear_memos(folding)),
        lambda: norm.running_var.mul_(2),
    ):
        convolve(maps, conv, True), convolve_folded(maps, folding, norm, True)
        change()
        actual = convolve(maps, conv, True), convolve_folded(maps, folding, norm, True)
        expected = conv(maps), norm(folding(maps)).relu()
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_a_buffer_is_reused_only_after_its_last_view():
    tensor = cpu.allocate(1000, 100)
    address, view = tensor.data_ptr(), tensor[3:].numpy()[2:]
    del tensor
    assert address % 64 == 0 and cpu.allocate(1000, 100).data_ptr() != address
    del view
    assert cpu.allocate(1000, 100).data_ptr() == address


def test_idle_buffers_are_limited(monkeypatch):
    monkeypatch.setattr(buffer_pool, "MAX_IDLE_BYTES", 2**20)
    buffer_pool.clear()
    buffers = [buffer_pool.acquire(2**18) for _ in range(9)]
    del buffers
    assert 0 < buffer_pool.count_idle_bytes() <= 2**20
