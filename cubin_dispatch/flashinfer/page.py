"""`flashinfer.page`."""

from torch import Tensor

__all__ = ["get_seq_lens"]


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each request's KV length, from offsets that count pages, on the tensors' own device."""
    full_pages = (kv_indptr.diff() - 1).clamp_(min=0)
    return kv_last_page_len.add(full_pages, alpha=page_size)
