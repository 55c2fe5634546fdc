"""Measuring time, memory and arithmetic."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils import flop_counter
from tqdm import trange

from occ4d.engine.allocator import release_freed_memory
from occ4d.ops import direct_convolution, matrix_product

Job = Callable[[], Any]


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def measure_seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_median_ms(jobs: Mapping[str, Job], repeats: int) -> dict[str, float]:
    """Interleave the warmed-up `jobs`, so that a change in machine load affects all equally."""
    rounds = [list(map(measure_seconds, jobs.values())) for _ in trange(repeats, desc="Timing")]
    columns = zip(*rounds, strict=True)
    return {
        name: 1000 * statistics.median(column) for name, column in zip(jobs, columns, strict=True)
    }


def measure_peak_mb(job: Job, device: torch.device) -> float:
    """The most memory that a job adds: to a GPU's tensors, or else to the process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    release_freed_memory()
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def poll_memory() -> None:
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=poll_memory).start()
    try:
        job()
    finally:
        done.set()
    return (max(*resident, process.memory_info().rss) - resident[0]) / 1e6


def count_macs(model: nn.Module, run: Callable[[Any], Any]) -> tuple[int, Any]:
    """Multiply-accumulates in convolutions and linear layers during `run(model)`, and its result.

    A convolution counts as a direct one, whichever kernel computes it.
    """
    macs = []

    def count(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.Linear):
            macs.append(output.numel() * module.weight[0].numel())
        elif isinstance(module, nn.ConvTranspose2d):
            macs.append(inputs[0].numel() * module.weight[0].numel())

    handles = [module.register_forward_hook(count) for module in model.modules()]
    result = run(model)
    for handle in handles:
        handle.remove()
    return sum(macs), result


def count_executed_macs(job: Job) -> int:
    """Multiply-accumulates in the matrix products that really run, attention's included."""

    def count_attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_flop_count(query, key, value)

    unknown = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention_flops}
    matrix_product.executed.clear()
    with flop_counter.FlopCounterMode(display=False, custom_mapping=unknown) as counter:
        job()
    return counter.get_total_flops() // 2 + matrix_product.executed["macs"]


def measure_peak_mac_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a large square matrix product, by PyTorch or by occ4d's CPU kernel."""
    side = 8192 if device.type == "cuda" else 1536
    matrix, out = torch.randn(2, side, side, device=device, dtype=dtype)
    jobs: list[Job] = [lambda: torch.mm(matrix, matrix, out=out)]
    if device.type == "cpu" and dtype == torch.float32:
        panels = matrix_product.pack_panels(matrix)
        jobs.append(lambda: direct_convolution.multiply(matrix, panels, side))
    return side**3 / min(map(measure_seconds, 5 * jobs))
