"""Turns a batch into a call of the public API. All memory that must not matter holds NaN."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cubin_dispatch
from cubin_dispatch import flashinfer
from tools.cases.batch import ITEM_LEN, Batch
from tools.cases.pages import owners_and_places, shuffled_pages

Call = Callable[..., object]  # takes `out` and `lse`
_SPARE_ROWS = 5
_WORKSPACE_BYTES = 16 << 20


def poison(tensor: Tensor) -> Tensor:
    """All ones is a NaN in every float type."""
    tensor.view(torch.uint8).fill_(0xFF)
    return tensor


def poisoned_outputs(batch: Batch, *count: int) -> tuple[Tensor, Tensor]:
    rows, spec = (*count, *batch.query.shape[:2]), batch.spec
    out = torch.empty((*rows, spec.widths[1]), dtype=spec.out_dtype, device=batch.device)
    return poison(out), poison(torch.empty(rows, device=batch.device))


def packed_words(mask: Tensor) -> Tensor:
    """[..., n] booleans as the uint16 words of a `draft_mask`."""
    padded = torch.nn.functional.pad(mask.int(), (0, -mask.shape[-1] % 32))
    words = (padded.unflatten(-1, (-1, 16)) << torch.arange(16, device=mask.device)).sum(-1)
    return words.to(torch.int16).view(torch.uint16)


def latent_and_rotary(rows: Tensor, latent_dim: int) -> tuple[Tensor, Tensor]:
    """MLA's rows as two tensors that share no memory."""
    return rows[..., :latent_dim].contiguous(), rows[..., latent_dim:].contiguous()


def bind(batch: Batch, device: str | None = None) -> Call:
    """The call runs on `device`, by default the batch's, and makes no launch but its own."""
    operands = _Operands(batch, device or batch.device)
    if batch.spec.mask == "tree":
        return operands.tree_decode()
    if batch.spec.mask not in (None, "ranges") or batch.spec.has_flat_table:
        return operands.planned_prefill()
    return getattr(operands, batch.spec.kind)()


class _Operands:
    def __init__(self, batch: Batch, device: str) -> None:
        self.batch, self.spec, self.device = batch, batch.spec, device
        spec = batch.spec
        if spec.page_size:
            self.table, rows, pages = shuffled_pages(
                spec.kv_lens, spec.page_size, batch.seed, forks=spec.forks
            )
            self.pool_shape: tuple[int, ...] = (pages, spec.page_size)
        else:
            rows = torch.arange(batch.kv_starts[-1])
            self.pool_shape = (len(rows) + _SPARE_ROWS,)
        self.rows, self.expired = rows.to(batch.device), self._expired(rows).to(batch.device)
        stored = (batch.stored_keys, batch.values)
        self.cache = tuple(self._pool(x) for x in stored if x is not None)
        self.query = batch.query.to(device)
        self.sinks = None if batch.sinks is None else batch.sinks.to(device)
        self.kv_lens, self.q_offsets = self.int32(spec.kv_lens), self.int32(batch.q_starts)
        self.q_len = max(spec.q_lens)
        self.ragged_offsets = self.q_offsets if min(spec.q_lens) < self.q_len else None
        self.options = {"softmax_scale": spec.softmax_scale, "sinks": self.sinks, **spec.options}
        for name in ("alibi_slopes", "key_ranges"):
            if (tensor := getattr(batch, name)) is not None:
                self.options[name] = tensor.to(device)

    def int32(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device)

    def _expired(self, rows: Tensor) -> Tensor:
        """Those of the pool's `rows` that lie before every query token's window."""
        if (window := self.spec.options.get("window_left")) is None:
            return rows[:0]
        owners, places = owners_and_places(self.spec.kv_lens)
        cached = torch.tensor(self.spec.kv_lens) - torch.tensor(self.spec.q_lens)
        is_expired = places < cached[owners] - window
        if self.spec.forks:  # another request may still see the row
            is_expired &= ~torch.isin(rows, rows[~is_expired])
        return rows[is_expired]

    def _pool(self, tokens: Tensor) -> Tensor:
        words = tokens.contiguous().view(torch.int64)  # torch cannot index 8-bit floats everywhere
        pool = words.new_full((*self.pool_shape, *words.shape[1:]), -1)
        pool.flatten(0, -3)[self.rows] = words
        pool.flatten(0, -3)[self.expired] = -1
        if self.spec.kv_layout == "HND":
            pool = pool.transpose(1, 2).contiguous()
        return pool.view(tokens.dtype).to(self.device)

    def _paged(self) -> tuple[Any, ...]:
        return self.query, self.cache, self.table.to(self.device), self.kv_lens

    def decode(self) -> Call:
        return partial(
            cubin_dispatch.decode, *self._paged(), kv_layout=self.spec.kv_layout, q_len=self.q_len,
            q_offsets=self.ragged_offsets, **self.options,
        )  # fmt: skip

    def tree_decode(self) -> Call:
        call = getattr(self, self.spec.kind)()
        return partial(call, draft_mask=packed_words(self.batch.ancestors).to(self.device))

    def prefill(self) -> Call:
        if self.spec.page_size:
            return partial(
                cubin_dispatch.prefill, *self._paged(), self.q_offsets, self.q_len,
                kv_layout=self.spec.kv_layout, **self.options,
            )  # fmt: skip
        return partial(
            cubin_dispatch.prefill_ragged, self.query, *self.cache, self.q_offsets,
            self.int32(self.batch.kv_starts), self.q_len, **self.options,
        )  # fmt: skip

    def planned_prefill(self) -> Call:
        """Only the wrappers take bits, items and flat page tables."""
        batch, spec, int32 = self.batch, self.spec, partial(torch.tensor, dtype=torch.int32)
        workspace = poison(torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=batch.device))
        plan = {
            "num_qo_heads": spec.heads, "num_kv_heads": spec.kv_heads,
            "head_dim_qk": spec.widths[0], "head_dim_vo": spec.widths[1],
            "q_data_type": spec.dtypes[0], "kv_data_type": spec.dtypes[1],
            "o_data_type": spec.out_dtype, "sm_scale": spec.softmax_scale, "causal": True,
            **spec.options,
        }  # fmt: skip
        if spec.mask in ("bits", "blocks"):
            plan["custom_mask"] = batch.bits
        elif spec.mask == "items":
            positions = torch.arange(max(spec.kv_lens), dtype=torch.int32) % ITEM_LEN
            plan["prefix_len_ptr"] = batch.prefix_lens.int()
            plan["token_pos_in_items_ptr"] = positions.repeat(len(spec.kv_lens))
            plan["token_pos_in_items_len"] = len(positions)
        if not spec.page_size:
            ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace.to(self.device))
            ragged.plan(int32(batch.q_starts), int32(batch.kv_starts), **plan)
            return partial(ragged.run, self.query, *self.cache)
        paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace.to(self.device), spec.kv_layout
        )
        held = self.table >= 0
        paged.plan(
            int32(batch.q_starts), int32([0, *held.sum(1).cumsum(0).tolist()]), self.table[held],
            (int32(spec.kv_lens) - 1) % spec.page_size + 1, page_size=spec.page_size, **plan,
        )  # fmt: skip
        return partial(paged.run, self.query, self.cache)

    def mla(self) -> Call:
        spec, table, counts = self.spec, self.table, None
        if spec.top_k:
            listed = self.batch.listed
            table = torch.where(listed < 0, -1, self.rows[listed]).int()
            counts = (listed >= 0).sum(1).int().to(self.device) if spec.has_top_k_lens else None
        rows = {"query": self.query, "cache": self.cache[0][:, :, 0]}
        parts = {name: latent_and_rotary(rows[name], spec.widths[1]) for name in spec.apart}
        return partial(
            cubin_dispatch.mla_decode, *(rows | parts).values(), table.to(self.device),
            self.kv_lens, latent_dim=spec.widths[1], q_len=self.q_len,
            q_offsets=self.ragged_offsets, top_k=spec.top_k, top_k_lens=counts, **self.options,
        )  # fmt: skip
