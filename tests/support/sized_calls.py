"""A call of each entry point at any sizes, as a server makes them. No data is ever read."""

from dataclasses import dataclass

import torch

import cubin_dispatch
from cubin_dispatch import flashinfer

BF16, E4M3, INT32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32
WORKSPACE = torch.empty(256 << 20, dtype=torch.uint8)
_MEMORY = torch.empty(1 << 30, dtype=torch.uint8)  # never touched, and so never really allocated


@dataclass(frozen=True)
class Model:
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 128
    page_size: int = 16
    dtype: torch.dtype = BF16
    window_left: int = -1
    batch_invariant: bool = False
    has_lse: bool = False
    slices_buffers: bool = False  # otherwise each table is a fresh, contiguous tensor


@dataclass(frozen=True)
class Step:
    batch: int = 4
    q_len: int = 1
    tokens: int = 4  # of a ragged batch
    width: int = 8  # of the page table
    max_kv_len: int = 100
    spare_rows: int = 0  # in the table and the lengths. Below 0, the call is wrong
    start: int = 0  # moves every tensor
    pages: int = 9  # in the cache


class Tensors:
    def __init__(self, model, step):
        self.model, self.step, self._next = model, step, 256 * step.start

    def new(self, *shape, dtype=None):
        dtype, self._next = dtype or self.model.dtype, self._next + 4096
        return _MEMORY[self._next :].view(dtype)[: torch.Size(shape).numel()].view(shape)

    def ints(self, *shape):
        return self.new(*shape, dtype=INT32)

    def rows(self, tokens, heads=None):
        return self.new(tokens, heads or self.model.heads, self.model.head_dim)

    def cache(self):
        model = self.model
        return self.new(self.step.pages, 2, model.kv_heads, model.page_size, model.head_dim)

    def keys(self):
        return [self.rows(self.step.max_kv_len, self.model.kv_heads) for _ in "kv"]

    def pages(self):
        rows, width = max(self.step.batch + self.step.spare_rows, 0), self.step.width
        table = self.ints(rows, 4096)[:, :width] if self.model.slices_buffers else None
        return self.ints(rows, width) if table is None else table, self.ints(rows)

    def offsets(self):
        return self.ints(self.step.batch + 1)

    def results(self, *shape):
        """The LSE is transposed, as FlashAttention's is."""
        lse = self.new(shape[-2], torch.Size(shape[:-2]).numel(), dtype=torch.float32).t()
        lse = {"lse": lse, "return_lse": True} if self.model.has_lse else {}
        return {"out": self.new(*shape, dtype=BF16), **lse}


def _native_options(model):
    return {"window_left": model.window_left, "batch_invariant": model.batch_invariant}


def decode(model, step, new):
    query = new.rows(step.batch * step.q_len)
    options = {"kv_layout": "HND", **_native_options(model), **new.results(*query.shape)}
    return cubin_dispatch.decode(query, new.cache(), *new.pages(), q_len=step.q_len, **options)


def prefill(model, step, new):
    query = new.rows(step.tokens)
    options = {"kv_layout": "HND", **_native_options(model), **new.results(*query.shape)}
    pages = (*new.pages(), new.offsets(), step.q_len)
    return cubin_dispatch.prefill(query, new.cache(), *pages, **options)


def ragged(model, step, new):
    query = new.rows(step.tokens)
    options = {**_native_options(model), **new.results(*query.shape)}
    offsets = (new.offsets(), new.offsets(), step.q_len)
    return cubin_dispatch.prefill_ragged(query, *new.keys(), *offsets, **options)


def _mla(model, step, new, table, **options):
    rows = (step.batch, step.q_len, min(4 * model.heads, 128))
    options |= {"batch_invariant": model.batch_invariant, **new.results(*rows, 512)}
    query, cache = new.new(*rows, 576), new.new(step.pages, 64, 576)
    return cubin_dispatch.mla_decode(
        query, cache, table, new.pages()[1], softmax_scale=0.1, **options
    )


def mla(model, step, new):
    return _mla(model, step, new, new.pages()[0])


def sparse_mla(model, step, new):
    return _mla(model, step, new, new.ints(step.batch * step.q_len, 256), top_k=256)


def mla_in_parts(model, step, new):
    """Half of the models have fp8_ds_mla rows, whose kernel changes with `q_len`."""
    rows = (step.batch, step.q_len, min(model.heads, 128))
    cache = (
        new.new(step.pages, 3, 656, dtype=torch.uint8)
        if model.has_lse
        else new.new(step.pages, 64, 576)
    )
    return cubin_dispatch.mla_decode(
        (new.new(*rows, 512), new.new(*rows, 64)), cache, *new.pages(), softmax_scale=0.1,
        batch_invariant=model.batch_invariant, **new.results(*rows, 512),
    )  # fmt: skip


def trtllm_decode(model, step, new):
    query = new.rows(step.batch * step.q_len)
    return flashinfer.decode.trtllm_batch_decode_with_kv_cache(
        query, new.cache(), WORKSPACE, *new.pages(), step.max_kv_len, 0.1,
        window_left=model.window_left, q_len_per_req=step.q_len, **new.results(*query.shape),
    )  # fmt: skip


def trtllm_context(model, step, new):
    query = new.rows(step.tokens)
    return flashinfer.prefill.trtllm_batch_context_with_kv_cache(
        query, new.cache(), WORKSPACE, *new.pages(), step.q_len, step.max_kv_len, 0.1, 1.0,
        step.batch, new.offsets(), new.offsets(), model.window_left, **new.results(*query.shape),
    )  # fmt: skip


def trtllm_mla(model, step, new):
    rows = (step.batch, step.q_len, min(16 * model.heads, 128))
    return flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla(
        new.new(*rows, 576), new.new(step.pages, 64, 576), WORKSPACE, 128, 512, 64, *new.pages(),
        step.max_kv_len, **new.results(*rows, 512),
    )  # fmt: skip


def fmha_v2(model, step, new):
    return flashinfer.trtllm_fmha_v2_prefill(
        new.new(step.tokens, 3, model.heads, model.head_dim), "PACKED_QKV", WORKSPACE, None,
        step.q_len, step.max_kv_len, 0.1, 1.0, step.batch, new.offsets(), new.offsets(),
        save_softmax_stats=model.has_lse,
    )  # fmt: skip


def single(model, step, new):
    k, v = (new.new(model.kv_heads, step.max_kv_len, model.head_dim) for _ in "kv")
    return flashinfer.single_prefill_with_kv_cache(
        new.rows(step.tokens), k, v, causal=True, kv_layout="HND", return_lse=model.has_lse
    )


def merge(model, step, new):
    states = new.new(step.tokens, 3, model.heads, model.head_dim, dtype=BF16)
    return flashinfer.merge_states(states, new.new(*states.shape[:-1], dtype=torch.float32))


def append(model, step, new):
    k, v = (new.rows(step.tokens, model.kv_heads) for _ in "kv")
    places, cache = (new.ints(step.tokens) for _ in range(2)), new.cache()
    table = new.ints(step.width), new.offsets(), new.pages()[1]
    flashinfer.append_paged_kv_cache(k, v, *places, cache, *table, "HND")
    return cache


ENTRY_POINTS = (
    decode, prefill, ragged, mla, sparse_mla, trtllm_decode, trtllm_context, trtllm_mla, fmha_v2,
    single, merge, append, mla_in_parts,
)  # fmt: skip


def call(entry_point, model, step):
    return entry_point(model, step, Tensors(model, step))
