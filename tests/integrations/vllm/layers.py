"""One of vLLM's own attention layers, with a cache, outside an engine."""

import contextlib
import itertools
import math

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (gives the CPU streams and events)
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

from tests.integrations.vllm import kernels

NAME = "model.layers.0.attn"
PAGES, TABLE_WIDTH = 24, 6
ROOMY_WIDTH = 40  # a table with room for fewer keys never gets the decode kernel


@contextlib.contextmanager
def configured(model, backend="CUBIN_DISPATCH", **options):
    kernels.install()
    kernels.launched.clear()
    config = EngineArgs(
        model, attention_backend=backend, skip_tokenizer_init=True, max_model_len=256,
        max_num_seqs=8, max_num_batched_tokens=256, enforce_eager=True,
        compilation_config={"custom_ops": ["none"]}, kernel_config={"enable_jit_warmup": False},
        **options,
    ).create_engine_config()  # fmt: skip
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        yield config


class Requests:
    """Three requests on shuffled pages, of a pool that has another layer's pages in between."""

    def __init__(self, layer, config, spec=None):
        self.layer, self.config, self.lens = layer, config, [0, 0, 0]
        self.spec = spec = spec or layer.get_kv_cache_config(config).spec
        width = getattr(spec, "state_content_bytes", None) or spec.head_size + spec.head_size_v
        pool = torch.full((PAGES, 2, spec.block_size, spec.num_kv_heads, width), math.nan)
        if spec.dtype.itemsize == 1:
            pool = pool.to(torch.float8_e4m3fn).view(spec.dtype)
        layer.bind_kv_cache(pool[:, 1].transpose(1, 2))
        table = torch.randperm(PAGES, dtype=torch.int32)[: 3 * TABLE_WIDTH].view(3, -1)
        self.table = torch.nn.functional.pad(table, (0, ROOMY_WIDTH - TABLE_WIDTH))
        builder = layer.get_attn_backend().get_builder_cls()
        self.builder = builder(spec, [NAME], config, torch.device("cpu"))

    def batch(self, q_lens, **fields):
        """Adds that many tokens to each request."""
        size, slots = self.spec.block_size, []
        for request, count in enumerate(q_lens):
            positions = torch.arange(self.lens[request], self.lens[request] + count)
            slots.append(self.table[request, positions // size] * size + positions % size)
            self.lens[request] += count
        offsets = torch.tensor([0, *itertools.accumulate(q_lens)], dtype=torch.int32)
        lens = torch.tensor(self.lens, dtype=torch.int32)
        return CommonAttentionMetadata(
            offsets, offsets, lens, 3, sum(q_lens), max(q_lens), max(self.lens), self.table,
            torch.cat(slots), seq_lens_cpu_upper_bound=lens, **fields,
        )  # fmt: skip

    def step(self, q_lens, **fields):
        batch = self.batch(q_lens, **fields)
        self.metadata = self.builder.build(0, batch)
        slots = {NAME: batch.slot_mapping}
        return set_forward_context({NAME: self.metadata}, self.config, slot_mapping=slots)


def realistic(*shape):
    """Each channel has a mean, so that a wrong weight or scale moves the result."""
    return torch.randn(shape) + torch.linspace(-1, 1, shape[-1])
