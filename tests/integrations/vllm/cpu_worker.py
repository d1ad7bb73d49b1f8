"""vLLM's worker for CPUs, without the library that only its CPU wheel has."""

import contextlib

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.integrations.vllm import kernels


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        kernels.install()
        super().__init__(*args, **kwargs)

    def discard(self, tags):
        """The CPU's memory stays."""

    def wake_up(self, tags=None):
        """Nothing was given up."""

    def let_the_next_start(self):
        """The speed tool's own worker has this."""

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()
