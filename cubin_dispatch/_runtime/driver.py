"""The only module that talks to CUDA: describe a GPU, load cubins, encode tensor maps, launch."""

import ctypes
import functools
import string
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cuda

from cubin_dispatch._core.cubin import check_one_struct, find_kernel
from cubin_dispatch._core.errors import DriverError
from cubin_dispatch._core.launch import Kernel, LaunchSpec, TensorMap
from cubin_dispatch._core.problem import Device
from cubin_dispatch._runtime.limits import check_arch
from cubin_dispatch._runtime.target import (
    MAP_ADDRESS_BYTES,
    MAP_BYTES,
    Launcher,
    MapEncoder,
    Stages,
)

_DEFAULT_SHARED_LIMIT = 48 << 10
_PORTABLE_CLUSTER_LIMIT = 8
_LAUNCH_CONFIG_BYTES = 56
_LEGACY_STREAM = 1  # stream 0 means what it does to torch
_ARENA_BYTES = 2 << 20  # the least that the driver maps
_MAP_ALIGNMENT = 64
_PLACEHOLDER_ADDRESS = 0x7F55_5555_5500
_BLACKWELL_ARCHS = range(100, 130)
_SMALL_TENSOR_BYTES = 128 << 10
_LARGE_TENSOR_BIT = 64 + 21


def _failure(action: str, status: Any) -> DriverError:
    return DriverError(f"{action} failed with {getattr(status, 'name', status)}.")


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(cuda, name)(*arguments)
    if status:
        raise _failure(name, status)
    return results[0] if results else None


@functools.cache
def _start_driver() -> None:
    try:
        _call("cuInit", 0)
    except (RuntimeError, OSError) as error:
        raise DriverError(f"No usable NVIDIA driver was found: {error}") from error


def dotted(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"


def driver_cuda_version() -> int:
    """The newest CUDA release that the driver supports, as 13000 for 13.0."""
    _start_driver()
    return int(_call("cuDriverGetVersion"))


def gpu_count() -> int:
    _start_driver()
    return int(_call("cuDeviceGetCount"))


def _launch_attributes(spec: LaunchSpec) -> list[Any]:
    ids, attributes = cuda.CUlaunchAttributeID, []
    cluster, policy = tuple(map(int, spec.cluster)), spec.cluster_policy
    if policy or cluster != (1, 1, 1):
        attributes.append(shape := cuda.CUlaunchAttribute())
        shape.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = cluster
    if policy:
        attributes.append(placement := cuda.CUlaunchAttribute())
        placement.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
        placement.value.clusterSchedulingPolicyPreference = getattr(
            cuda.CUclusterSchedulingPolicy, "CU_CLUSTER_SCHEDULING_POLICY_" + policy
        )
    if policy or spec.pdl:
        attributes.append(overlap := cuda.CUlaunchAttribute())
        overlap.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = int(spec.pdl)
    return attributes


def _launch_config(spec: LaunchSpec) -> Any:
    """But for the grid and the stream."""
    config, attributes = cuda.CUlaunchConfig(), _launch_attributes(spec)
    config.blockDimX, config.blockDimY, config.blockDimZ = map(int, spec.block)
    config.sharedMemBytes = int(spec.kernel.shared_bytes)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@functools.cache
def _entry_point(name: str) -> Any:
    """For two functions whose arguments the bindings are slow to convert."""
    if not (address := _call("cuGetProcAddress", name.encode(), 12000, _LEGACY_STREAM)):
        raise DriverError(f"This driver has no {name}. Install one for CUDA 12 or later.")
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


@functools.lru_cache(64)
def _stream_object(stream: int) -> Any:
    """The bindings take longer to convert an integer."""
    return cuda.CUstream(stream)


def _extent_bytes(element_bits: int, dims: tuple[int, ...], strides: tuple[int, ...]) -> int:
    outer = sum((size - 1) * stride for size, stride in zip(dims[1:], strides, strict=True))
    return dims[0] * element_bits // 8 + outer


class Gpu:
    """One device. Kernels are loaded in its primary context, which is also torch's."""

    def __init__(self, ordinal: int) -> None:
        _start_driver()
        self._handle = _call("cuDeviceGet", ordinal)
        major, minor, sm_count = map(
            self._attribute,
            ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"),
        )
        l2_bytes = self._attribute("L2_CACHE_SIZE")
        self.device = Device(
            10 * major + minor, sm_count, self._count_clusters, l2_bytes, lambda: self._bandwidth
        )
        # Nothing is unloaded, since a graph may hold it.
        self._modules: dict[tuple[str, str], Any] = {}
        self._functions: dict[tuple[str, str, str, int | None], tuple[Any, int]] = {}
        self._shared_limits: dict[int, int] = {}  # by a function's handle, if it was raised
        self._loading = threading.Lock()
        self._arena, self._carving = range(0), threading.Lock()
        self.stages, self.query_context = Stages(), cuda.cuCtxGetCurrent

    @property
    def name(self) -> str:
        return str(_call("cuDeviceGetName", 128, self._handle).split(b"\0")[0].decode())

    def _attribute(self, name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name)
        return int(_call("cuDeviceGetAttribute", which, self._handle))

    @functools.cached_property
    def _bandwidth(self) -> int:
        kilohertz, bits = map(self._attribute, ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
        return 2 * 1000 * kilohertz * bits // 8  # both edges of the clock carry data

    @functools.cached_property
    def primary_context(self) -> int:
        return int(_call("cuDevicePrimaryCtxRetain", self._handle))

    @contextmanager
    def _made_current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", cuda.CUcontext(self.primary_context))
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def is_capturing(self, stream: int) -> bool:
        status, capture = cuda.cuStreamIsCapturing(_stream_object(stream))
        if status:  # as in a thread that has no context yet
            with self._made_current():
                capture = _call("cuStreamIsCapturing", stream)
        return bool(capture)

    def reserve_forever(self, size: int) -> int:
        """The address of a few bytes that nothing else will ever be given."""
        with self._carving:
            if len(self._arena) < size:
                with self._made_current():
                    # Any other mode forbids allocation while some stream is being captured.
                    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
                    mode = _call("cuThreadExchangeStreamCaptureMode", relaxed)
                    try:
                        start = int(_call("cuMemAlloc", _ARENA_BYTES))
                    finally:
                        _call("cuThreadExchangeStreamCaptureMode", mode)
                self._arena = range(start, start + _ARENA_BYTES)
            address, self._arena = self._arena.start, self._arena[size:]
            return address

    def map_encoder(self, spec: TensorMap) -> MapEncoder:
        """A map starts with its address, which is all that PTX's `tensormap.replace` rewrites.

        So it is encoded once for any address, and each launch packs its own before the rest.
        """
        dtype, swizzle, promotion = (
            int(getattr(enum, "CU_TENSOR_MAP_" + name))
            for enum, name in (
                (cuda.CUtensorMapDataType, "DATA_TYPE_" + spec.dtype),
                (cuda.CUtensorMapSwizzle, "SWIZZLE_" + spec.swizzle),
                (cuda.CUtensorMapL2promotion, "L2_PROMOTION_" + spec.l2_promotion),
            )
        )
        rank, encode_tiled, lock = (
            len(spec.dims),
            _entry_point("cuTensorMapEncodeTiled"),
            threading.Lock(),
        )
        pack_dims, pack_strides, pack_box = (
            struct.Struct(layout).pack for layout in (f"{rank}Q", f"{rank - 1}Q", f"{rank}I")
        )
        memory = memoryview(bytearray(MAP_BYTES + _MAP_ALIGNMENT))
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        memory, start = (
            memory[-start % _MAP_ALIGNMENT :][:MAP_BYTES],
            start + -start % _MAP_ALIGNMENT,
        )
        words, rest = memory.cast("Q"), memory[MAP_ADDRESS_BYTES:]
        result, address = map(ctypes.c_void_p.from_param, (start, _PLACEHOLDER_ADDRESS))
        unit_steps, is_blackwell = pack_box(*[1] * rank), self.device.arch in _BLACKWELL_ARCHS
        element_bits = 4 if "U4" in spec.dtype else int(spec.dtype.lstrip(string.ascii_uppercase))

        def encode(
            dims: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], tensor_bytes: int
        ) -> bytes:
            arguments = (
                result, dtype, rank, address, pack_dims(*dims), pack_strides(*strides),
                pack_box(*box), unit_steps, 0, swizzle, promotion, 0,
            )  # fmt: skip
            with lock:
                if encode_tiled(*arguments):  # as in a thread that has no context yet
                    with self._made_current():
                        if status := encode_tiled(*arguments):
                            raise _failure("cuTensorMapEncodeTiled", cuda.CUresult(status))
                if words[0] != _PLACEHOLDER_ADDRESS:
                    raise DriverError("This driver lays tensor maps out in an unknown way.")
                # A known issue of NVIDIA's drivers: with this bit, small strided tensors can fault.
                if is_blackwell:
                    extent = _extent_bytes(element_bits, dims, strides)
                    if min(extent, tensor_bytes or extent) < _SMALL_TENSOR_BYTES:
                        words[_LARGE_TENSOR_BIT // 64] &= ~(1 << _LARGE_TENSOR_BIT % 64)
                return rest.tobytes()

        return encode

    def _load_module(self, cubin: bytes, file_name: str) -> Any:
        status, module = cuda.cuModuleLoadData(cubin)
        if not status:
            return module
        error = _failure(f"Loading {file_name}", status)
        if (version := driver_cuda_version()) < 13000:
            raise DriverError(
                f"{error} This driver supports CUDA {dotted(version)}, "
                "which may be too old for that cubin. Those built by CUDA 13, as NVIDIA's "
                "Blackwell kernels may be, need driver 580 or later, or cuda-compat-13-0."
            )
        raise error

    def _set_attribute(self, function: Any, name: str, value: int) -> None:
        which = getattr(cuda.CUfunction_attribute, "CU_FUNC_ATTRIBUTE_" + name)
        _call("cuFuncSetAttribute", function, which, value)

    def load(self, kernel: Kernel, struct_bytes: int | None) -> Any:
        """Loads once. The driver gets the very bytes that the bundle hashed, and no others.

        `struct_bytes` is the size of the kernel's one argument, unless the caller has checked.
        """
        file = (kernel.bundle.sha256, kernel.file)
        identity = (*file, kernel.name, struct_bytes)
        with self._loading:
            if identity not in self._functions:
                cubin = kernel.bundle._load(kernel.file)
                declared = find_kernel(cubin, kernel.file, kernel.name)
                check_arch(declared, kernel.file, self.device.arch)
                if struct_bytes is not None:
                    check_one_struct(declared, struct_bytes)
                with self._made_current():
                    if file not in self._modules:  # its kernels may share __device__ variables
                        self._modules[file] = self._load_module(cubin, kernel.file)
                    function = _call(
                        "cuModuleGetFunction", self._modules[file], declared.name.encode()
                    )
                self._functions[identity] = (function, declared.static_shared_bytes)
            function, static = self._functions[identity]
            # The limit only ever rises, since earlier launches may be repeated.
            granted = self._shared_limits.get(int(function), _DEFAULT_SHARED_LIMIT - static - 1)
            if (shared := kernel.shared_bytes) > max(granted, 0):
                with self._made_current():
                    self._set_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", shared)
                self._shared_limits[int(function)] = shared
            return function

    def _function_for(self, spec: LaunchSpec) -> Any:
        struct_bytes = None if spec.declaration else ctypes.sizeof(spec.params_type)
        function = self.load(spec.kernel, struct_bytes)
        if spec.cluster[0] * spec.cluster[1] * spec.cluster[2] > _PORTABLE_CLUSTER_LIMIT:
            with self._made_current():
                self._set_attribute(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return function

    def _count_clusters(self, spec: LaunchSpec) -> int:
        function, config = self._function_for(spec), _launch_config(spec)
        config.gridDimX, config.gridDimY, config.gridDimZ = spec.grid
        with self._made_current():
            return int(_call("cuOccupancyMaxActiveClusters", function, config))

    def launcher(self, spec: LaunchSpec) -> Launcher:
        function = ctypes.c_void_p.from_param(int(self._function_for(spec)))
        launch, config, name = (
            _entry_point("cuLaunchKernelEx"),
            _launch_config(spec),
            spec.kernel.name,
        )

        def recover(status: int, *arguments: Any, owner_of_the_attributes: object = config) -> None:
            """The driver refuses a kernel in another GPU's context, or in none."""
            if not self.current_context():
                with self._made_current():
                    status = launch(*arguments)
            if status:
                raise _failure(f"Launching {name}", cuda.CUresult(status))

        packed = ctypes.string_at(config.getPtr(), _LAUNCH_CONFIG_BYTES)
        return Launcher(function, packed, launch, recover)

    def current_context(self) -> int:
        """The thread's, such as a green context, if it is on this GPU. Otherwise 0."""
        status, handle = cuda.cuCtxGetCurrent()
        if status:
            raise _failure("cuCtxGetCurrent", status)
        if (context := int(handle)) == self.primary_context or not context:
            return context
        return context if int(_call("cuCtxGetDevice")) == int(self._handle) else 0


@functools.cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)
