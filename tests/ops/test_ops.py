"""Each kernel against its reference implementation."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.models.layers import Conv, ResBlock
from occ4d.models.losses import compute_lovasz_softmax
from occ4d.ops import mmcv_op, sampling
from occ4d.ops.convolution import convolve
from occ4d.ops.label_convolution import convolve_labels
from occ4d.ops.voxel_classes import classify_voxels, compute_fused_losses
from occ4d_lightrocc.pooling import relu_max_pool


def assert_same_with_gradients(fast, plain, inputs, **tolerance):
    torch.testing.assert_close(fast, plain, **tolerance)
    upstream = torch.randn_like(plain)
    gradients = (torch.autograd.grad(out, inputs, upstream) for out in (fast, plain))
    torch.testing.assert_close(*gradients, **tolerance)


def make_sampling_inputs(batch, device="cpu"):
    values = torch.randn(batch, 7, 5, 2, 11, device=device)
    positions = 1.6 * torch.rand(batch, 41, 2, 3, 2, device=device) - 0.3  # some fall outside
    weights = torch.rand(batch, 41, 2, 3, device=device)
    return [tensor.requires_grad_() for tensor in (values, positions, weights)]


@pytest.mark.parametrize("batch", [1, 3])
def test_cpu_sampling_equals_grid_sample(batch):
    inputs = make_sampling_inputs(batch)
    fast, plain = (sampling.sample(*inputs, tuned=tuned) for tuned in (True, False))
    assert "SampleOnCpu" in fast.grad_fn.name()
    assert_same_with_gradients(fast, plain, inputs, atol=1e-4, rtol=1e-4)


def test_cpu_sampling_handles_non_finite_positions():
    values, positions, weights = make_sampling_inputs(1)
    positions.data[0, :3, 0, 0, 0] = torch.tensor([math.nan, math.inf, -1e30])
    summed = sampling.sample(values, positions, weights, tuned=True)
    summed.sum().backward()
    assert summed.isfinite().all()


def test_arguments_for_mmcvs_op_match_mmcvs_reference(monkeypatch):
    """mmcv-lite ships the op's Python source, though it can't import it."""
    import ast
    from pathlib import Path

    import mmcv

    source = Path(mmcv.__file__).with_name("ops") / "multi_scale_deform_attn.py"
    name = "multi_scale_deformable_attn_pytorch"
    (function,) = (n for n in ast.parse(source.read_text()).body if getattr(n, "name", "") == name)
    scope = dict(torch=torch, F=F)
    exec(ast.unparse(function), scope)

    def forward(values, shapes, starts, positions, weights, im2col_step):
        assert len(values) % im2col_step == 0 and starts.tolist() == [0]
        assert all(t.is_contiguous() for t in (values, positions, weights))
        return scope[name](values, shapes, positions, weights)

    def backward(values, shapes, starts, positions, weights, upstream, *gradients, im2col_step):
        # torch.autograd is disabled inside a custom operator.
        _, vjp = torch.func.vjp(
            lambda v, p, w: forward(v, shapes, starts, p, w, im2col_step),
            values,
            positions,
            weights,
        )
        for total, term in zip(gradients, vjp(upstream), strict=True):
            total += term

    extension = SimpleNamespace(ms_deform_attn_forward=forward, ms_deform_attn_backward=backward)
    monkeypatch.setattr(mmcv_op, "EXTENSION", extension)
    inputs = make_sampling_inputs(6)
    plain = sampling.sample(*inputs, tuned=False)
    assert_same_with_gradients(mmcv_op.sample(*inputs), plain, inputs, atol=1e-4, rtol=1e-4)
    compiled = torch.compile(lambda *t: mmcv_op.sample(*t) * 1, fullgraph=True, backend="aot_eager")
    plain = sampling.sample(*inputs, tuned=False)
    assert_same_with_gradients(compiled(*inputs), plain, inputs, atol=1e-4, rtol=1e-4)


def test_a_cuda_kernel_that_cannot_launch_is_detected(monkeypatch):
    silent = SimpleNamespace(ms_deform_attn_forward=lambda *_, **__: torch.zeros(1, 1, 1))
    monkeypatch.setattr(mmcv_op, "EXTENSION", silent)
    mmcv_op._check_launch.cache_clear()
    with pytest.raises(Occ4dError, match=r"not built for this GPU.*make ops"):
        mmcv_op.sample(*make_sampling_inputs(1))


@torch.no_grad()
def test_convolving_labels_equals_convolving_their_embedding():
    labels, embedding = torch.randint(5, (2, 6, 7, 4), dtype=torch.uint8), torch.randn(5, 3)
    conv, maps = Conv(12, 10), embedding[labels.long()].flatten(-2).movedim(-1, 1)
    torch.testing.assert_close(convolve_labels(labels, embedding, conv), conv(maps))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pooling_in_half_precision(dtype):
    maps = torch.randn(2, 5, 9, 8).to(dtype)
    assert relu_max_pool(maps, True).equal(relu_max_pool(maps.float(), False).to(dtype))


def test_upsampling_kernel_equals_upsampling_then_convolving():
    maps, conv = torch.randn(2, 4, 5, 3, requires_grad=True), Conv(4, 6)
    plain = F.conv2d(F.interpolate(maps, scale_factor=2), conv.weight, conv.bias, padding=1)
    fast = convolve(maps, conv, tuned=True, upsample=True)
    assert_same_with_gradients(fast, plain, [maps, conv.weight, conv.bias])


@pytest.mark.parametrize("tuned", [False, True])
def test_upsampling_block_is_repetition_then_a_block(tuned):
    block, maps = ResBlock(32, 40, upsample=True), torch.randn(2, 32, 5, 3)
    expected = copy.deepcopy(block)
    expected.upsample = False
    block.first.conv.tuned = block.second.conv.tuned = tuned
    with torch.no_grad():
        fused, plain = block(maps), expected(F.interpolate(maps, scale_factor=2))
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("classes", "width"), [(18, 8), (5, 3)])
def test_argmax_kernel(classes, width):
    features, embedding = torch.randn(3, 1777, width), torch.randn(classes, width)
    expected = (features.double() @ embedding.double().T).argmax(-1)
    assert torch.equal(classify_voxels(features, embedding, tuned=True).long(), expected)


@pytest.mark.parametrize("skill", [0.0, 1.0, 3.0], ids=["untrained", "learning", "confident"])
def test_fused_losses_equal_sorting(skill):
    labels = torch.where(torch.rand(20_011) < 0.1, torch.randint(2, 17, (20_011,)), 17)
    embedding, weights = F.normalize(torch.randn(18, 8)) * 2.5, torch.rand(18) + 0.1
    features = (torch.randn(len(labels), 8) + skill * embedding[labels]).requires_grad_()
    logits = features @ embedding.requires_grad_().T
    plain = (
        F.cross_entropy(logits, labels, weights),
        compute_lovasz_softmax(logits.softmax(1), labels),
    )
    fast = compute_fused_losses(features, embedding, labels.byte(), weights, bins=4096)
    torch.testing.assert_close(fast[0], plain[0], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(fast[1], plain[1], rtol=0, atol=1 / 8192)
    for fused_loss, sorted_loss, tolerance in zip(fast, plain, (1e-4, 0.02), strict=True):
        gradients = (
            torch.autograd.grad(3 * loss, [features, embedding], retain_graph=True)
            for loss in (fused_loss, sorted_loss)
        )
        for actual, expected in zip(*gradients, strict=True):
            assert (actual - expected).norm() < tolerance * expected.norm()


def test_fused_losses_propagate_nan():
    features = torch.randn(300, 8)
    features[7, 1] = math.nan
    labels = torch.randint(18, (300,), dtype=torch.uint8)
    entropy, _ = compute_fused_losses(features, torch.randn(18, 8), labels, torch.ones(18), bins=64)
    assert entropy.isnan()


@pytest.mark.parametrize("size", [(8, 6), (7, 9)])
def test_the_stems_pooling(size):
    maps = torch.randn(2, 11, *size)
    expected = F.max_pool2d(maps.relu(), 3, 2, 1)
    assert all(torch.equal(relu_max_pool(maps, tuned), expected) for tuned in (False, True))
