"""A recording stand-in for `cuda.bindings.driver`, under which CPU tensors pass for a GPU's.

Structs and enums are the real ones, so the product builds its arguments as it does on a GPU.
"""

import ctypes
import functools
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from cuda.bindings import driver as real

from cubin_dispatch._artifacts.bundle import loaded_on_a_gpu
from cubin_dispatch._core.cubin import find_kernel
from cubin_dispatch._core.problem import Phase
from cubin_dispatch._runtime import driver
from cubin_dispatch._torch import device as devices
from cubin_dispatch._torch import dispatch, scratch
from cubin_dispatch.selectors._hopper import abi as hopper
from cubin_dispatch.selectors._registry import Family

SUCCESS = real.CUresult.CUDA_SUCCESS
DEFAULT_SHARED_LIMIT = 48 << 10
LARGE_TENSOR_BIT = 1 << 21  # of a tensor map's second word; this driver always sets it

_Word, _Words = ctypes.c_uint32, ctypes.POINTER(ctypes.c_uint64)
_EncodeTiled = ctypes.CFUNCTYPE(
    ctypes.c_int, _Words, _Word, _Word, ctypes.c_uint64, _Words, _Words,
    *[ctypes.POINTER(_Word)] * 2, *[_Word] * 4,
)  # fmt: skip
# The functions that the product calls through ctypes.
_PROTOTYPES = {
    "cuTensorMapEncodeTiled": _EncodeTiled,
    "cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4),
}


@dataclass
class Function:
    name: str
    cubin: bytes
    context: int
    attributes: dict = field(default_factory=dict)

    @functools.cached_property
    def declaration(self):
        return find_kernel(self.cubin, "the module", self.name)

    def __int__(self):
        return id(self)


@dataclass
class Launched:
    function: Function
    context: int
    stream: int
    grid: tuple
    block: tuple
    shared_bytes: int
    attributes: dict
    arguments: list  # the bytes of each

    @property
    def raw_params(self):
        return b"".join(self.arguments)

    @property
    def params(self) -> Any:
        name = self.function.name
        phase = Phase.MLA if "mla" in name else Phase[name.split("_")[0].upper()]
        return hopper.PARAMS[phase].from_buffer_copy(self.raw_params)


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.stream = [], 0
        self.capture_mode = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class _Refused(Exception):
    pass


def _attributes_of(config):
    """Copies of them, read from memory as the driver reads them."""
    start = ctypes.c_void_p.from_address(config.getPtr() + 40).value
    attributes = [real.CUlaunchAttribute() for _ in range(config.numAttrs)]
    for number, attribute in enumerate(attributes):
        ctypes.memmove(attribute.getPtr(), start + 72 * number, 72)
    return attributes


def context_of(ordinal):
    return 0x1000 + ordinal


H100_MEMORY, H200_MEMORY = (2_619_000, 5120), (3_201_000, 6016)  # the clock in kHz, and the bits


class FakeDriver:
    """Like the real driver, it refuses work in the wrong context or beyond a kernel's limits."""

    def __init__(self):
        self.capability, self.sm_count, self.version = (9, 0), 132, 13000
        self.memory = H100_MEMORY
        self.failures = {}  # function name to a CUresult's name, or to an exception
        self.calls = Counter()
        self.modules, self.functions, self.tensor_maps, self.launches = [], [], [], []
        self._maps_by_digest, self._by_handle = {}, {}
        self.map_modes = ()  # the last map's dtype, interleave, swizzle, L2 promotion and fill
        self.capturing = set()
        self.ordinals = {}  # of the GPUs of contexts other than the primary ones
        self.max_active_clusters, self.occupancy_queries = 0, []
        self.thread = _Thread()
        self._entry_points = {
            name: prototype(lambda *given, name=name: getattr(self, name)(*given)[0])
            for name, prototype in _PROTOTYPES.items()
        }

    def __getattr__(self, name):
        if not name.startswith("cu") or not name[2].isupper():
            return getattr(real, name)
        implementation = object.__getattribute__(self, f"_{name}")

        def call(*arguments):
            self.calls[name] += 1
            try:
                if failure := self.failures.get(name):
                    raise failure if isinstance(failure, Exception) else _Refused(failure)
                status, result = SUCCESS, implementation(*arguments)
            except _Refused as refusal:
                status, result = getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), None
            return (status,) if name in _WITHOUT_RESULT else (status, result)

        return call

    def _current(self):
        if not self.thread.contexts:
            raise _Refused("INVALID_CONTEXT")
        return self.thread.contexts[-1]

    def _cuInit(self, flags):
        pass

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, which, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.capability[1],
            "MULTIPROCESSOR_COUNT": self.sm_count,
            "L2_CACHE_SIZE": 50 << 20,
            "MEMORY_CLOCK_RATE": self.memory[0],
            "GLOBAL_MEMORY_BUS_WIDTH": self.memory[1],
        }[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(context_of(int(device)))

    def _cuCtxGetCurrent(self):
        return real.CUcontext(self.thread.contexts[-1] if self.thread.contexts else 0)

    def _cuCtxPushCurrent(self, context):
        self.thread.contexts.append(int(context))

    def _cuCtxPopCurrent(self):
        return real.CUcontext(self.thread.contexts.pop())

    def _cuStreamIsCapturing(self, stream):
        self._current()
        return real.CUstreamCaptureStatus(int(int(stream) in self.capturing))

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        self.thread.capture_mode, previous = mode, self.thread.capture_mode
        return previous

    def _cuMemAlloc(self, size):
        self._current()
        if self.capturing and not self.thread.capture_mode.name.endswith("RELAXED"):
            raise _Refused("STREAM_CAPTURE_UNSUPPORTED")
        return real.CUdeviceptr(self.calls["cuMemAlloc"] << 32)

    def _cuCtxGetDevice(self):
        return self.ordinals.get(self._current(), self._current() - context_of(0))

    def _cuGetProcAddress(self, name, version, flags):
        return ctypes.cast(self._entry_points[name.decode()], ctypes.c_void_p).value

    def _cuTensorMapEncodeTiled(self, words, dtype, rank, address, dims, strides, box, _, *modes):
        """Equal arguments give equal bytes."""
        self._current()
        arguments = {"dims": dims[:rank], "strides": strides[: rank - 1], "box": box[:rank]}
        self.tensor_maps.append(arguments)
        self.map_modes = (dtype, *modes)
        digest = hash((dtype, *modes, *(tuple(values) for values in arguments.values())))
        self._maps_by_digest[digest % (1 << 64)] = arguments
        for index, word in enumerate((address, LARGE_TENSOR_BIT | 1, digest, *[0] * 13)):
            words[index] = word

    def arguments_of(self, tensor_map):
        """What a map in some launch's params was encoded from."""
        return {**self._maps_by_digest[tensor_map.opaque[2]], "address": tensor_map.opaque[0]}

    def _cuModuleLoadData(self, cubin):
        self.modules.append(cubin)
        return cubin, self._current()

    def _cuModuleGetFunction(self, module, name):
        self.functions.append(Function(name.decode(), *module))
        return self._by_handle.setdefault(int(self.functions[-1]), self.functions[-1])

    def _cuFuncSetAttribute(self, function, which, value):
        function.attributes[which.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value

    def _cuOccupancyMaxActiveClusters(self, function, config):
        self._current()
        shape = config.attrs[0].value.clusterDim
        if shape.x > 8 and not function.attributes.get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"):
            raise _Refused("INVALID_CLUSTER_SIZE")
        grid = [config.gridDimX, config.gridDimY, config.gridDimZ]
        query = {"kernel": function.name, "grid": grid, "cluster": [shape.x, shape.y, shape.z]}
        self.occupancy_queries.append({**query, "answer": self.max_active_clusters})
        return self.max_active_clusters

    def _cuLaunchKernelEx(self, config, handle, arguments, extra):
        config, function = real.CUlaunchConfig(_ptr=config), self._by_handle[handle]
        if function.context != context_of(self._cuCtxGetDevice()):
            raise _Refused("INVALID_HANDLE")
        default_limit = DEFAULT_SHARED_LIMIT - function.declaration.static_shared_bytes
        limit = function.attributes.get("MAX_DYNAMIC_SHARED_SIZE_BYTES", default_limit)
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        if config.sharedMemBytes > limit or 0 in grid:
            raise _Refused("INVALID_VALUE")
        sizes = function.declaration.sizes
        pointers = (ctypes.c_void_p * len(sizes)).from_address(arguments)
        attributes = _attributes_of(config)
        self.launches.append(
            Launched(
                function,
                self._current(),
                ctypes.c_uint64.from_address(config.getPtr() + 32).value,
                grid,
                (config.blockDimX, config.blockDimY, config.blockDimZ),
                config.sharedMemBytes,
                {a.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): a for a in attributes},
                list(map(ctypes.string_at, pointers, sizes)),
            )
        )


_WITHOUT_RESULT = {
    "cuInit",
    "cuCtxPushCurrent",
    "cuFuncSetAttribute",
    "cuLaunchKernelEx",
    "cuTensorMapEncodeTiled",
}


def _product_globals():
    modules = [module for name, module in sys.modules.items() if name.startswith("cubin_dispatch")]
    return [(module, *item) for module in modules for item in vars(module).items()]


def forget_everything():
    """Makes the next call as cold as a new process's first."""
    for _, _, value in _product_globals():
        if hasattr(type(value), "cache_clear"):  # vLLM's platform object has every attribute
            value.cache_clear()
    Family.open.cache_clear()
    dispatch.plans.clear()
    loaded_on_a_gpu.clear()
    for buffers in (scratch.default_buffers, scratch.stream_buffers, scratch.tiny_buffers):
        buffers.clear()


def install(patch):
    """A CPU tensor then claims to be on cuda:0, or on the GPU that its `ordinal` names."""
    fake, true_device, true_empty = FakeDriver(), torch.Tensor.device, torch.empty

    def device(tensor):
        if not tensor.is_cpu:
            return true_device.__get__(tensor)
        return torch.device("cuda", getattr(tensor, "ordinal", 0))

    def empty(*shape, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return true_empty(*shape, device=device, **options)
        tensor = true_empty(*shape, **options)
        tensor.ordinal = torch.device(device).index or 0
        return tensor

    patch.setattr(torch.Tensor, "device", property(device), raising=False)
    patch.setattr(torch, "empty", empty)
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "current_device", lambda: 0)
    patch.delattr(torch._C, "_cuda_getDevice", raising=False)  # a CUDA build would look for one
    patch.setattr(driver, "cuda", fake)
    raw_stream = devices.raw_stream
    for module, name, value in _product_globals():
        if value is raw_stream:
            patch.setattr(module, name, lambda ordinal: fake.thread.stream)
    fake.thread.contexts.append(context_of(0))
    return fake
