"""Running on a GPU: Triton kernels that are checked against their references, and transfers."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from numpy.typing import NDArray
from torch import Tensor

CPU = torch.device("cpu")
KERNELS: list["Kernel"] = []

# Maps a device and `tuned` to the outputs and gradients of an operator, on fixed small inputs.
Example = Callable[[torch.device, bool], Sequence[Tensor]]


class Kernel:
    """The Triton implementation of an operator.

    GPUs, drivers and Triton releases vary more than tests can cover, so each process compares the
    kernel with its reference once, and uses the reference if they differ.

    Args:
        tolerance: of the error's norm, relative to the reference's.
    """

    def __init__(self, name: str, run_example: Example, tolerance: float = 1e-3) -> None:
        self.name, self.run_example, self.tolerance = name, run_example, tolerance
        self.faults: dict[torch.device, str | None] = {}
        KERNELS.append(self)

    def supports(self, tensor: Tensor) -> bool:
        """Return whether to run the kernel on `tensor`. `torch.compile` fuses the reference."""
        if not tensor.is_cuda or torch.compiler.is_compiling():
            return False
        if tensor.device.index != torch.cuda.current_device():  # Triton launches on that one
            return False
        if tensor.device not in self.faults and (fault := self.find_fault(tensor.device)):
            message = f"The GPU kernel for {self.name} {fault}. Its slower reference runs instead."
            warnings.warn(message, stacklevel=2)
        return self.faults[tensor.device] is None

    def find_fault(self, device: torch.device) -> str | None:
        """Run the example on `device` and on the CPU. Describe how it fails, if it does."""
        self.faults[device] = None  # the example itself calls `supports`
        try:
            if not (error := self.measure_error(device)) <= self.tolerance:
                self.faults[device] = f"differs from its reference by {error:.1e}"
        except Exception as exception:  # Triton's compiler and launcher raise many types
            reason = " ".join(str(exception).split())
            self.faults[device] = f"does not run ({type(exception).__name__}: {reason:.200})"
        return self.faults[device]

    def measure_error(self, device: torch.device) -> float:
        """Return the largest relative error among the example's results."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast("cuda", enabled=False),
            torch.autocast("cpu", enabled=False),
            # The first use may be inside activation checkpointing, which counts saved tensors.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
            torch.random.fork_rng(devices=[]),
        ):
            results = []
            for target, tuned in (device, True), (CPU, False):
                torch.default_generator.manual_seed(0)
                results.append(self.run_example(target, tuned))
            return measure_relative_error(*results)


def measure_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest ratio of an error's norm to its expected tensor's; infinite for NaN."""
    errors = [0.0]
    for pair in zip(actual, expected, strict=True):
        first, second = (tensor.detach().to(pair[0].device).float() for tensor in pair)
        if first.shape != second.shape:
            return math.inf
        ratio = (first - second).norm() / second.norm().clamp(min=1e-30)
        errors.append(ratio.nan_to_num(math.inf, math.inf).item())
    return max(errors)


def append_gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return `output`, and the gradients of a random linear function of it, for an `Example`."""
    upstream = torch.randn(output.shape).to(output)
    return [output, *torch.autograd.grad(output, inputs, upstream)]


def upload(values: NDArray | Tensor, device: torch.device) -> Tensor:
    """Copy host values to `device`, without waiting for the kernels that it has queued."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[NDArray]:
    """Copy tensors of one type to the host, in one transfer."""
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]
