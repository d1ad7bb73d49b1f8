"""portable-fmha: our own kernels from mma.sync and cp.async, for GPUs other than Hopper."""
