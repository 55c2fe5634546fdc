import pytest
import torch

from occ4d.ops import gpu
from tests import FAKE_GPU

DEVICE = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def forced_kernels(monkeypatch):
    """A failed check would select the reference, and so hide a fault from these tests."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for kernel in gpu.KERNELS:
        monkeypatch.setattr(kernel, "faults", {DEVICE: None})


def assert_near(actual, expected, tolerance=1e-4):
    """Compare sequences of tensors by the norm of each one's error."""
    errors = [gpu.measure_relative_error([a], [e]) for a, e in zip(actual, expected, strict=True)]
    assert max(errors) <= tolerance, errors


requires_real_gpu = pytest.mark.skipif(FAKE_GPU is not None, reason="needs a real GPU")


@pytest.fixture
def references_on_fake_gpu(forced_kernels):
    """The interpreter is slow, and `test_kernels` covers the kernels' values."""
    for kernel in gpu.KERNELS if FAKE_GPU else ():
        kernel.faults[DEVICE] = "is too slow"
