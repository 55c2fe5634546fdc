"""A CUDA device made of host memory, for a CUDA build of torch on a machine with no GPU.

A tensor on it is host memory that DLPack labels as `cuda`, so torch takes its real CUDA branches,
autocast and errors. A dispatch mode runs each kernel on the CPU, refuses mixed devices, and counts
kernels, host waits and bytes. It shows nothing about NCCL or speed. Its graphs repeat the captured
kernels on the captured buffers, as CUDA's do, but know no streams and no memory pools.

`install` changes the process for good, and must precede the import of mmengine.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import types
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

CPU, DLPACK_CPU, DLPACK_CUDA = torch.device("cpu"), 1, 2
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
WAITS = {"_local_scalar_dense", "nonzero", "_unique2", "unique_dim", "unique_consecutive"}
WAITS |= {"bincount", "masked_select", "equal", "is_nonzero"}
PRODUCTS = {"convolution", "convolution_backward", "mm", "addmm", "bmm"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
TAKE_HOST_SCALARS = ("_foreach", "fill", "masked_fill", "where", "floor_div")
KEEP_CHANNELS_LAST = ("convolution", "native_group_norm", "upsample", "max_pool")
MAX_SHARED_MEMORY = 99 * 1024  # bytes for a block on sm_86 and sm_89, the least since sm_80

_get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
_get_pointer.restype, _get_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


def relabel(tensor, device_type):
    """Return the memory of `tensor` as a tensor of a DLPack device type."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    capsule = torch._C._to_dlpack(tensor.as_strided([count], [1], 0).detach())
    address = _get_pointer(capsule, b"dltensor") + 8  # the device follows the data pointer
    (ctypes.c_int32 * 2).from_address(address)[:] = device_type, 0
    storage = torch._C._from_dlpack(capsule)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def recompute(compute, out):
    for buffer, value in zip(list_tensors(out), list_tensors(compute()), strict=True):
        buffer.copy_(value)


def find_call_site():
    frame = sys._getframe()
    while (name := frame.f_code.co_filename) == __file__ or "/torch/" in name or "<" in name:
        frame = frame.f_back
    return f"{name.rsplit('/', 1)[-1]}:{frame.f_lineno}"


@dataclass
class Counts:
    """Kernels, host waits and bytes read or written, each by call site."""

    kernels: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    traffic: Counter = field(default_factory=Counter)

    def add_kernel(self, tensors):
        site, distinct = find_call_site(), {id(tensor): tensor for tensor in tensors}.values()
        self.kernels[site] += 1
        self.traffic[site] += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in distinct)


class FakeGpu(TorchDispatchMode):
    max_elements = None  # if set, a kernel on larger tensors is counted, and returns zeros
    skips_triton = False  # if set, a Triton kernel is counted, and changes nothing

    def __init__(self):
        super().__init__()
        self.counts, self.captured_kernels, self.warns_on_wait = Counts(), None, False

    @contextlib.contextmanager
    def count(self):
        self.counts = Counts()
        yield self.counts
        self.counts = Counts()

    def is_too_large(self, tensors, factor=1):
        return self.max_elements and any(factor * t.numel() > self.max_elements for t in tensors)

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        options, name = dict(options or {}), operator.overloadpacket.__name__
        if name in ("is_pinned", "_pin_memory", "record_stream"):
            return arguments[0].clone() if name == "_pin_memory" else None
        if options.get("pin_memory"):
            options["pin_memory"] = False
        tensors, device = list_tensors(arguments, options), options.get("device")
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
        is_to_gpu = bool(on_gpu) if device is None else device.type == "cuda"
        is_view = operator.is_view or name == "_unsafe_view"
        is_view |= torch.Tag.inplace_view in operator.tags and name != "resize_"
        if is_view or not (on_gpu or is_to_gpu):
            return operator(*arguments, **options)
        self.check_devices(operator, name, arguments, options, tensors, is_to_gpu)

        twins = {id(tensor): relabel(tensor, DLPACK_CPU) for tensor in on_gpu}
        inputs = tree_map_only(Tensor, lambda t: twins.get(id(t), t), (arguments, options))
        compute = partial(
            self.compute, operator, name, *tree_map_only(torch.device, lambda _: CPU, inputs)
        )
        out = compute()
        if self.captured_kernels is not None and name not in NO_KERNEL:
            self.captured_kernels.append(partial(recompute, compute, out))
        originals = {id(twins.get(id(tensor), tensor)): tensor for tensor in tensors}

        def restore(tensor):
            if id(tensor) in originals:
                return originals[id(tensor)]
            return relabel(tensor, DLPACK_CUDA) if is_to_gpu else tensor

        out = tree_map_only(Tensor, restore, out)
        if self.skips_triton and name in NO_KERNEL:
            relabel(out, DLPACK_CPU).zero_()
        is_factory = name.startswith("new_") or name.endswith("_like")
        touched = list_tensors(out, [] if is_factory else tensors)
        if name not in NO_KERNEL | {"_local_scalar_dense"} and any(t.numel() for t in touched):
            self.counts.add_kernel(touched)
        return out

    def compute(self, operator, name, arguments, options):
        tensors = list_tensors(arguments, options)
        if name in ("_softmax", "_log_softmax") and arguments[2]:  # only CUDA has half_to_float
            arguments = arguments[0].float(), arguments[1], False
        if name.endswith("softmax_backward_data") and arguments[3] != arguments[0].dtype:
            return operator(*arguments[:3], arguments[0].dtype).to(arguments[3])
        is_needed = name in WAITS or "foreach" in name or "fused" in name
        if self.is_too_large(tensors, 30 if "conv" in name else 1) and not is_needed:
            return self.skip(operator, name, arguments, options)
        if name in PRODUCTS and {tensor.element_size() for tensor in tensors} == {2}:
            out = operator(*tree_map_only(Tensor, Tensor.float, arguments), **options)  # quicker
            return tree_map_only(Tensor, lambda tensor: tensor.to(tensors[0].dtype), out)
        out = operator(*arguments, **options)
        divides_zeros = self.max_elements and name in ("div", "log") and out.is_floating_point()
        return out.nan_to_num(0, 0, 0) if divides_zeros else out

    def skip(self, operator, name, arguments, options):
        if operator._schema.is_mutable:
            return arguments[0]
        is_channels_last = name.startswith(KEEP_CHANNELS_LAST) and any(
            t.ndim == 4 and t.stride(1) == 1 < t.shape[1] for t in list_tensors(arguments)
        )

        def create_meta(tensor):
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )

        def create_zeros(meta):
            if is_channels_last and meta.ndim == 4:
                meta = meta.contiguous(memory_format=torch.channels_last)
            pages = mmap.mmap(-1, max(8, meta.untyped_storage().nbytes()), mmap.MAP_PRIVATE)
            return torch.frombuffer(pages, dtype=meta.dtype).as_strided(meta.shape, meta.stride())

        options |= dict(device="meta") if "device" in options else {}
        out = operator(*tree_map_only(Tensor, create_meta, arguments), **options)
        return tree_map_only(Tensor, create_zeros, out)

    def check_devices(self, operator, name, arguments, options, tensors, is_to_gpu):
        """Raise the errors that CUDA would, and count the waits for the host."""
        on_host, wait_count = [tensor for tensor in tensors if not tensor.is_cuda], name in WAITS
        if (generator := options.get("generator")) is not None and generator.device == CPU:
            raise RuntimeError(f"{operator} has a CPU generator")
        if name in ("_to_copy", "copy_"):
            source = arguments[name == "copy_"]
            is_upload = arguments[0].is_cuda if name == "copy_" else is_to_gpu
            is_blocking = not (options.get("non_blocking") or arguments[2:] == (True,))
            wait_count = source.is_cuda != is_upload and source.numel() > 0 and is_blocking
        elif name in INDEXING:
            has_host_values = arguments[2:] and arguments[2].is_cpu and arguments[2].ndim
            if arguments[0].is_cpu or has_host_values:
                raise RuntimeError(f"{operator} mixes devices")
            indices = list_tensors(arguments[1])
            wait_count = sum(index.is_cuda == (index.dtype == torch.bool) for index in indices)
        elif on_host and options.get("device") is None:
            takes_scalars = torch.Tag.pointwise in operator.tags or name.startswith(
                TAKE_HOST_SCALARS
            )
            writes_host = operator._schema.is_mutable and tensors[0].is_cpu
            if writes_host or not takes_scalars or any(tensor.ndim for tensor in on_host):
                raise RuntimeError(f"{operator} mixes devices")
        wait_count += name == "repeat_interleave" and options.get("output_size") is None
        if wait_count and self.warns_on_wait:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if wait_count and self.captured_kernels is not None:
            raise RuntimeError(f"{operator} waits for the host")
        if wait_count:
            self.counts.waits[find_call_site()] += int(wait_count)


def _attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    """The real function asks the driver which kernel to take."""
    if query.is_cuda and torch.is_autocast_enabled("cuda"):
        query, key, value, attn_mask = tree_map_only(
            Tensor, lambda t: t.to(torch.get_autocast_dtype("cuda")), (query, key, value, attn_mask)
        )
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _claim_context():
    """Autograd calls CUDAHooks::hasPrimaryContext, which only its vtable can replace."""
    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    affirm = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
    table = (ctypes.c_void_p * 96).from_buffer_copy(ctypes.string_at(hooks[0] - 16, 96 * 8))
    table[2 + 4] = ctypes.cast(affirm, ctypes.c_void_p)  # fifth in AcceleratorHooksInterface.h
    hooks[0] = ctypes.addressof(table) + 16
    for reference in table, affirm:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference))


def interpret_triton(gpu):
    """Run launches in Triton's interpreter. Each counts as touching its arguments once."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel, *arguments, **options):
        tensors = list_tensors(arguments, options)
        assert all(tensor.is_cuda for tensor in tensors), f"{kernel.fn} has a CPU tensor"
        gpu.counts.add_kernel(tensors)
        if not gpu.skips_triton:
            with _disable_current_modes():
                arguments = tree_map_only(Tensor, lambda t: relabel(t, DLPACK_CPU), arguments)
                (launch := partial(interpret, kernel, *arguments, **options))()
            if gpu.captured_kernels is not None:
                gpu.captured_kernels.append(launch)

    InterpretedFunction.run = run


def emulate_graphs(gpu, monkeypatch):
    class Graph(list):
        def replay(self):
            with _disable_current_modes():
                for launch in self:
                    launch()

    @contextlib.contextmanager
    def capture(graph, *_, **__):
        gpu.captured_kernels = graph
        try:
            yield
        finally:
            gpu.captured_kernels = None

    replacements = dict(
        CUDAGraph=Graph,
        graph=capture,
        stream=contextlib.nullcontext,
        get_sync_debug_mode=lambda: gpu.warns_on_wait,
        set_sync_debug_mode=lambda mode: setattr(gpu, "warns_on_wait", bool(mode)),
    )
    replacements |= dict.fromkeys(["Stream", "current_stream", "graph_pool_handle"], object)
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)


def compile_triton(gpu, architectures=(80, 90)):
    """Make a launch only compile its kernel, for each of `architectures`."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    launch, gpu.skips_triton = JITFunction.run, True

    def run(kernel, *arguments, warmup, **options):
        gpu.counts.add_kernel(list_tensors(arguments, options))
        for architecture in architectures:
            fake_driver = types.SimpleNamespace(
                get_current_target=partial(GPUTarget, "cuda", architecture, 32),
                get_current_device=partial(int, architecture),  # Triton caches by device
                get_current_stream=int,
            )
            driver.set_active(fake_driver)
            binary = launch(kernel, *arguments, warmup=True, **options)
            assert binary.asm["cubin"] and binary.metadata.target.arch == architecture
            assert binary.metadata.shared <= MAX_SHARED_MEMORY, kernel.fn
        gpu.compiled_kernels.add(kernel.fn)

    gpu.compiled_kernels, JITFunction.run = set(), run


def install(capability=(9, 0)):
    gpu, cuda, load, copy = FakeGpu(), torch.cuda, torch.load, Tensor.__deepcopy__
    torch.autograd.set_multithreading_enabled(False)
    torch.ones(1, requires_grad=True).sum().backward()  # starts the engine while it has no device
    torch._C._ensureCUDADeviceGuardSet()
    _claim_context()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` dispatches its copy
    torch.backends.cudnn.enabled = False
    torch.nn.functional.scaled_dot_product_attention = _attend
    major, minor = capability
    results = dict(
        is_available=True,
        device_count=1,
        current_device=0,
        get_device_capability=capability,
        get_device_name="fake",
        get_device_properties=types.SimpleNamespace(major=major, minor=minor, name="fake"),
        is_bf16_supported=major >= 8,
        is_current_stream_capturing=False,
        memory_allocated=0,
        max_memory_allocated=0,
    )
    procedures = "_lazy_init synchronize set_device empty_cache reset_peak_memory_stats"
    for name, result in (results | dict.fromkeys(procedures.split())).items():
        setattr(cuda, name, lambda *_, result=result, **__: result)
    cuda.get_rng_state, cuda.set_rng_state = lambda *_: torch.get_rng_state(), lambda *_: None
    cuda.device = type("device", (contextlib.nullcontext,), {})
    for name in "_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check":
        setattr(torch.optim.Optimizer, name, lambda _: None)

    # These two would allocate storages with the real allocator.
    def load_to_device(file, map_location=None, **options):
        if not str(map_location).startswith("cuda"):
            return load(file, map_location, **options)
        return tree_map_only(Tensor, Tensor.cuda, load(file, "cpu", **options))

    torch.load = load_to_device
    Tensor.__deepcopy__ = lambda t, memo: (
        t.detach().clone().requires_grad_(t.requires_grad) if t.is_cuda else copy(t, memo)
    )
    gpu.__enter__()
    return gpu
