"""torch's own FlashAttention-2, which is what GPUs without Hopper's kernels run today."""

import torch
from torch import Tensor

from tools.bench.inputs import Cache, Call, Inputs


def _unpaged(x: Inputs, cache: Cache) -> tuple[Tensor, ...]:
    """torch's build reads no page table, so the keys are gathered beforehand, and untimed."""
    w = x.workload
    if not w.page_size:
        return tuple(cache)
    columns = torch.arange(max(w.kv_lens), device=x.device)
    pages = x.page_table[:, columns // w.page_size]
    is_held = columns < x.kv_lens[:, None]
    slots = (columns % w.page_size).expand_as(pages)
    return tuple(cache[pages[is_held], part, slots[is_held]] for part in (0, 1))


def flash_attention_2(x: Inputs) -> Call | None:
    """Requests of one length go in as a dense batch, which alone gets split keys."""
    w = x.workload
    is_plain = w.kv_layout == "NHD" and w.window_left is None and not w.masked
    if w.kv_dtype != torch.bfloat16 or w.head_dim != w.head_dim_v or not is_plain:
        return None
    gathered = {id(cache): _unpaged(x, cache) for cache in x.caches}
    is_dense = len(set(w.q_lens)) == len(set(w.kv_lens)) == 1
    offsets = (None, None) if is_dense else (x.q_offsets, x.kv_offsets)
    options = (*offsets, max(w.q_lens), max(w.kv_lens), 0.0, w.causal, False)

    def call(query: Tensor, cache: Cache) -> None:
        operands = (query, *gathered[id(cache)])
        if is_dense:
            operands = tuple(map(x.by_request, operands))
        x.result = torch.ops.aten._flash_attention_forward(*operands, *options)[0]

    return call
