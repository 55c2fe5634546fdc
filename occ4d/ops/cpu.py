"""Running Numba kernels on CPU tensors."""

import math
from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor

from occ4d.ops import buffer_pool
from occ4d.ops.simd import Vector

# Sums may be reordered and fused, but NaN and infinity still propagate.
_OPTIONS: dict[str, Any] = dict(
    fastmath={"reassoc", "contract", "nsz", "arcp"}, error_model="numpy", cache=True, nogil=True
)

helper = numba.njit(**_OPTIONS)
# Without reference counts, a view in an inner loop is free. Such a function cannot allocate.
# Only kernels call it, and their cache entries contain its code.
nonallocating = numba.njit(
    _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS | dict(cache=False)
)
inlined = numba.njit(inline="always", **_OPTIONS)


def supports(tensor: Tensor) -> bool:
    """Return whether Numba kernels can run on `tensor`. `torch.compile` cannot trace them."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def supports_float32(tensor: Tensor) -> bool:
    """Return whether kernels that need non-empty float32 input can replace PyTorch's operators."""
    return (
        supports(tensor)
        and tensor.numel() > 0
        and tensor.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def get_job_count() -> int:
    """Return into how many jobs to split a kernel that needs a buffer for each thread."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a parallel loop that takes contiguous tensors and uses PyTorch's thread count."""
    compiled = numba.njit(parallel=True, **_OPTIONS)(function)

    def launch(*arguments: Any) -> None:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        compiled(*(a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments))
        if torch.get_num_threads() != threads:  # Numba's start-up resets the shared OpenMP pool
            torch.set_num_threads(threads)

    return launch


def allocate(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate an uninitialised tensor that starts on a cache line, with few page faults."""
    array = buffer_pool.acquire(math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(array.view(f"i{dtype.itemsize}").reshape(shape)).view(dtype)


@helper
def add(total: Any, term: Any) -> None:
    """Compute `total += term` for vectors, without the temporary that Numba would allocate."""
    for index in range(len(total)):
        total[index] += term[index]


@numba.extending.intrinsic
def exp(_context: Any, x: Any) -> Any:
    """Compute `Vector.exp` of a float32 scalar, in code that LLVM can vectorise."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return Vector(builder, arguments[0]).exp().value

    return numba.float32(numba.float32), generate
