"""The card's read bandwidth, from a kernel that does nothing but read."""

import ctypes
from functools import partial
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from tools.bench.timing import gpu_microseconds

BUFFER_BYTES = 2 << 30
THREADS = 256
# The best depth differs between cards, so the fastest of these counts.
LOADS_PER_THREAD = (2, 4, 8, 16)
LOAD_BYTES = 16

SOURCE = b"""
extern "C" __global__ void read_all(const uint4* data, unsigned* sink) {
  data += size_t(blockIdx.x) * blockDim.x * LOADS + threadIdx.x;
  unsigned folded = 0;
#pragma unroll
  for (int load = 0; load < LOADS; ++load) {
    const uint4 words = __ldg(data + load * blockDim.x);
    folded ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (folded == 0) *sink = 1;  // almost never true, but it keeps the loads alive
}
"""


def read_gb_per_s() -> float:
    major, minor = torch.cuda.get_device_capability()
    buffer = torch.randn(BUFFER_BYTES // 4, device="cuda")
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")
    times = []
    for loads in LOADS_PER_THREAD:
        module = _checked(driver.cuModuleLoadData(compile_reader(f"sm_{major}{minor}", loads)))
        kernel = _checked(driver.cuModuleGetFunction(module, b"read_all"))
        read = partial(_launch, kernel, BUFFER_BYTES // (THREADS * loads * LOAD_BYTES), sink)
        read(buffer)
        times.append(gpu_microseconds(read, [buffer, buffer]))
    return BUFFER_BYTES / min(times) / 1e3


def compile_reader(arch: str, loads_per_thread: int) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(SOURCE, b"read_all.cu", 0, [], []))
    options = [f"-arch={arch}".encode(), f"-DLOADS={loads_per_thread}".encode()]
    _checked(nvrtc.nvrtcCompileProgram(program, len(options), options))
    cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return bytes(cubin)


def _launch(kernel: Any, num_blocks: int, sink: torch.Tensor, buffer: torch.Tensor) -> None:
    arguments = ((buffer.data_ptr(), sink.data_ptr()), (ctypes.c_void_p, ctypes.c_void_p))
    stream = torch.cuda.current_stream().cuda_stream
    grid, block = (num_blocks, 1, 1), (THREADS, 1, 1)
    _checked(driver.cuLaunchKernel(kernel, *grid, *block, 0, stream, arguments, 0))


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda-python returns a status, then the value if there is one."""
    if int(result[0]) != 0:
        raise RuntimeError(f"the read kernel failed with {result[0]!r}")
    return result[-1]
