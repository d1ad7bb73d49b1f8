"""`flashinfer.page`."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.checks import integer, require_tensor
from cubin_dispatch.flashinfer._append import append_paged_kv_cache, append_paged_mla_kv_cache
from cubin_dispatch.flashinfer._indices import index_tensor

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
]


def _result(name: str, given: Any, nnz: int, device: torch.device) -> Tensor:
    if given is None:
        return torch.zeros(nnz, dtype=torch.int32, device=device)
    tensor = require_tensor(name, given)
    if (tensor.shape, tensor.dtype, tensor.device) != ((nnz,), torch.int32, device):
        raise InvalidArgumentError(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}, but must "
            f"be torch.int32 of shape [{nnz}] on {device}."
        )
    return tensor


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each of `nnz` new tokens' request, and its position there. `seq_lens` includes those tokens.

    A token of no request gets -1, and its position is left as given, or 0. Nothing is waited for.
    """
    offsets = index_tensor("append_indptr", append_indptr).long().contiguous()
    device, requests, nnz = offsets.device, len(offsets) - 1, integer("nnz", nnz, least=0)
    if not 0 <= requests <= len(index_tensor("seq_lens", seq_lens)):
        raise InvalidArgumentError(
            f"append_indptr has {len(offsets)} entries and seq_lens has {len(seq_lens)}, but each "
            "request needs a length, and there is one more offset than requests."
        )
    batch_indices = _result("batch_indices", batch_indices, nnz, device)
    positions = _result("positions", positions, nnz, device)
    if not requests:
        return batch_indices.fill_(-1), positions
    tokens = torch.arange(nnz, device=device)
    owners = torch.searchsorted(offsets, tokens, right=True) - 1
    nearest = owners.clamp(0, requests - 1)
    shifts = seq_lens[:requests].to(device, torch.int64) - offsets[1:]
    is_owned = owners == nearest
    positions.copy_(torch.where(is_owned, tokens + shifts[nearest], positions))
    return batch_indices.copy_(torch.where(is_owned, owners, -1)), positions


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each request's KV length, from offsets that count pages, on the tensors' own device."""
    full_pages = (kv_indptr.diff() - 1).clamp_(min=0)
    return kv_last_page_len.add(full_pages, alpha=page_size)
