"""Scratch memory for calls whose caller gives no workspace.

Calls on one stream run in turn, so a few streams each keep a buffer that all threads share. Any
other call borrows from torch's allocator, which knows about streams, CUDA graphs and memory pools.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from cubin_dispatch._core.cache import Cache
from cubin_dispatch._torch.device import allocator

if TYPE_CHECKING:
    from cubin_dispatch._runtime.driver import Gpu

_MAX_KEPT_BYTES = 32 << 20
_GRANULE = 1 << 20
# An unsplit prefill's; so little can come from the driver, outside all of torch's pools.
_TINY_BYTES = 128

Scratch = tuple[int, int, torch.Tensor | None]  # the address, the size, and what a launch must hold

default_buffers = Cache[int, Scratch](16)  # by context: stream 0 is another stream in each
stream_buffers = Cache[int, Scratch](4)
tiny_buffers = Cache[int, Scratch](1024)


def _may_be_in_a_graphs_pool() -> bool:
    """CUDA-graph trees run code in their pool even before they capture it, and let nothing stay."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def scratch_provider(device: torch.device, gpu: "Gpu | None") -> Callable[[int, int], Scratch]:
    """The function takes a stream and a size."""
    allocate = allocator(device)

    def borrow(stream: int, size: int) -> Scratch:
        buffer = allocate((size,), (1,), torch.uint8)
        return buffer.data_ptr(), size, buffer

    if gpu is None:
        return borrow
    query_context, primary, find_default = (
        gpu.query_context,
        gpu.primary_context,
        default_buffers.get,
    )

    def provide(stream: int, size: int) -> Scratch:
        if not stream:  # which no graph is ever captured or warmed up on
            status, context = query_context()
            is_usual = not status and int(context) == primary
            if is_usual and (kept := find_default(primary)) and kept[1] >= size:
                return kept
            buffers, key = default_buffers, gpu.current_context()
        elif gpu.is_capturing(stream):  # a graph may be replayed on any stream, beside anything
            if size > _TINY_BYTES:
                return borrow(stream, size)
            return gpu.reserve_forever(_TINY_BYTES), size, None
        else:
            buffers, key = tiny_buffers if size <= _TINY_BYTES else stream_buffers, stream
        if (kept := buffers.get(key)) and kept[1] >= size:
            return kept
        if buffers is tiny_buffers:
            return buffers.put(key, (gpu.reserve_forever(_TINY_BYTES), _TINY_BYTES, None))
        if not key or size > _MAX_KEPT_BYTES or (stream and _may_be_in_a_graphs_pool()):
            return borrow(stream, size)
        return buffers.put(key, borrow(stream, size + -size % _GRANULE))

    return provide
