"""Replaying a stage's kernels as a CUDA graph, which saves the time of launching each."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from occ4d.ops.gpu import measure_relative_error
from occ4d.ops.memo import list_modules, list_weights, memoise

MAX_SIGNATURES = 16  # per model; the least recently used one is dropped
TOLERANCE = 0.05  # of a first replay, since atomic additions in bf16 vary from run to run
_SETTING_TYPES = frozenset({bool, int, float, str, type(None)})
_LAYERS = nn.Conv2d, nn.Linear  # most modules are these, which have no setting to change


def replay_stage(model: nn.Module, function: Callable, arguments: tuple) -> Any:
    """Return `function(model, *arguments)`, from a graph if the same call has been made before."""
    modules = list_modules(model)
    # Hooks and dispatch modes, such as a FLOP counter, must see each call.
    has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    if has_hooks or _get_current_dispatch_mode():
        return function(model, *arguments)
    settings = [
        value
        for module in modules
        if not (isinstance(module, _LAYERS) or type(module).__module__.startswith("torch."))
        for name, value in vars(module).items()
        if type(value) in _SETTING_TYPES and name != "stream_count"  # which only sizes a cache
    ]
    precision = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    graphs = memoise(model, "graphs", GraphCache, list_weights(modules))
    return graphs.run(
        lambda *inputs: function(model, *inputs), arguments, (function, precision, *settings)
    )


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to the tensors in nested dataclasses, dicts, lists and plain tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **map_tensors(function, vars(value)))
    return value


def list_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


@dataclass(frozen=True)
class _Graph:
    kernels: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any

    def replay(self, tensors: list[Tensor]) -> Any:
        for buffer, tensor in zip(self.inputs, tensors, strict=True):
            buffer.copy_(tensor)
        self.kernels.replay()
        return map_tensors(Tensor.clone, self.outputs)  # the next replay overwrites them


class GraphCache:
    """The graphs of one model's stages, by signature. They have one memory pool.

    A signature's first call runs eagerly, so a single forecast pays nothing. Its second is
    captured, unless the stage waits for the host, as one with a user's module may.
    """

    def __init__(self) -> None:
        self.graphs: dict[Hashable, _Graph | None] = {}
        self.signatures: dict[Hashable, None] = {}  # in order of use
        self.lock, self.is_in_stage = threading.RLock(), False
        self.memory: tuple = ()  # a pool, and the one stream within which its blocks are reused

    def __reduce__(self) -> tuple:
        return GraphCache, ()  # a copy of the model has other weights

    def run(self, stage: Callable, arguments: tuple, settings: Hashable) -> Any:
        """Return `stage(*arguments)`. `settings` identifies all else that selects its kernels."""
        with self.lock:
            tensors = list_tensors(arguments)
            if self.is_in_stage or not any(tensor.is_cuda for tensor in tensors):
                return stage(*arguments)
            # A tensor on the host, such as a window's images, may only be passed through.
            tensors = [tensor for tensor in tensors if tensor.is_cuda]
            key = settings, repr(map_tensors(lambda t: (t.shape, t.dtype, t.device), arguments))
            is_repeated = self._mark_used(key)
            self.is_in_stage = True
            try:
                if is_repeated and key not in self.graphs:
                    self.graphs[key] = self._capture(stage, arguments)
                if graph := self.graphs.get(key):
                    return graph.replay(tensors)
                return stage(*arguments)
            finally:
                self.is_in_stage = False

    def _mark_used(self, key: Hashable) -> bool:
        """Return whether `key` was known, and drop the least recently used one beyond the limit."""
        is_known = self.signatures.pop(key, True) is None
        self.signatures[key] = None
        if len(self.signatures) > MAX_SIGNATURES:
            del self.signatures[oldest := next(iter(self.signatures))]
            self.graphs.pop(oldest, None)
        return is_known

    def _capture(self, stage: Callable, arguments: tuple) -> _Graph | None:
        with torch.inference_mode(False):  # a later call may be outside inference mode
            # The graph would freeze a host tensor's values, so a stage that reads them must fail.
            arguments = map_tensors(lambda t: t.clone() if t.is_cuda else t.to("meta"), arguments)
        inputs = [tensor for tensor in list_tensors(arguments) if tensor.is_cuda]
        try:
            with _record_host_waits() as messages:
                expected = list_tensors(stage(*arguments))
        except (RuntimeError, TypeError):  # an error with another cause recurs in the eager call
            return None
        if any("synchroniz" in str(message.message) for message in messages):
            return None
        if not any(self.graphs.values()):  # a pool ends with its last graph
            self.memory = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        try:
            with _capture_kernels(kernels := torch.cuda.CUDAGraph(), *self.memory):
                graph = _Graph(kernels, inputs, stage(*arguments))
            error = measure_relative_error(list_tensors(graph.replay(inputs)), expected)
            if error <= TOLERANCE:
                return graph
            fault = f"differs from its stage by {error:.1e}"
        except RuntimeError as exception:
            fault = f"can't be captured ({' '.join(str(exception).split()):.200})"
        warnings.warn(f"A CUDA graph {fault}. The stage runs without one.", stacklevel=2)
        return None


@contextmanager
def _capture_kernels(kernels: torch.cuda.CUDAGraph, pool: Any, stream: Any) -> Iterator[None]:
    # Autocast's cached weights are freed with its context, so the graph must not read them.
    torch.clear_autocast_cache()
    dtype, is_enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    with (
        torch.autocast("cuda", dtype, is_enabled, cache_enabled=False),
        torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture would not restore it
        # The mode lets a data loader's thread pin memory meanwhile.
        torch.cuda.graph(kernels, pool, stream, capture_error_mode="thread_local"),
    ):
        yield


@contextmanager
def _record_host_waits() -> Iterator[list[warnings.WarningMessage]]:
    """The mode applies to all threads, so it only warns."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as messages:
        torch.cuda.set_sync_debug_mode("warn")
        messages.clear()  # that the mode is a prototype
        try:
            yield messages
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
