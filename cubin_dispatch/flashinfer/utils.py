"""The helpers of `flashinfer.utils` that engines call around decode."""

import torch

from .._arguments import integer
from .._dry_run import stand_in
from .._runtime import gpu_of

__all__ = ["get_device_sm_count", "get_trtllm_gen_multi_ctas_kv_counter_bytes"]


def get_device_sm_count(device: torch.device) -> int:
    target = stand_in.get() or gpu_of(torch.device(device))
    return int(target.device.sm_count)


def get_trtllm_gen_multi_ctas_kv_counter_bytes(
    batch_size: int, num_qo_heads: int, sm_count: int
) -> int:
    """The size of a `multi_ctas_kv_counter_buffer`."""
    rows = integer("batch_size", batch_size, 0) * integer("num_qo_heads", num_qo_heads, 0)
    counters = max(rows, integer("sm_count", sm_count, 0))
    return 4 * (counters + -counters % 8)
