"""Writing new tokens to a paged cache."""

from torch import Tensor

from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._ops.write_cache import WRITE_CACHE, WRITE_MLA_CACHE
from cubin_dispatch._torch.entry import run

_SPELLING = {"out": "kv_cache", "positions": "slots"}
_KV = Signature(
    WRITE_CACHE,
    options="kv_layout pdl",
    operands="key value out value_out positions k_scale v_scale",
    spelling=_SPELLING,
)
_MLA = Signature(
    WRITE_MLA_CACHE,
    options="pdl",
    operands="key value out value_out positions k_scale",
    spelling={**_SPELLING, "key": "latent", "value": "rotary", "k_scale": "kv_scale"},
)


def write_cache(
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor | tuple[Tensor, Tensor],
    slots: Tensor,
    *,
    kv_layout: str = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    pdl: bool = True,
) -> None:
    """Writes each token's K and V to its slot of the cache, in the cache's dtype.

    key, value: [tokens, KV heads, head_dim], in bf16 or fp16, or in the cache's own FP8.
    kv_cache, kv_layout: as for `decode`.
    slots: int64 or int32 [tokens], each page * tokens per page + row. A token whose slot is
        negative, or beyond the cache, is skipped.
    k_scale, v_scale: divide K and V, so give attention the same ones. A tensor is float32, with one
        element or one for each KV head. What is then too large for FP8 becomes its largest value.
    pdl: let the launch overlap the end of the previous kernel.
    """
    k_pool, v_pool = split_cache(kv_cache)
    run(_KV, (kv_layout, pdl), (key, value, k_pool, v_pool, slots, k_scale, v_scale))


def write_mla_cache(
    latent: Tensor,
    rotary: Tensor | None,
    kv_cache: Tensor | tuple[Tensor, Tensor],
    slots: Tensor,
    *,
    kv_scale: float | Tensor | None = None,
    pdl: bool = True,
) -> None:
    """`write_cache` for a latent cache.

    latent, rotary: [tokens, width] each. With `rotary=None`, `latent` is the whole row.
    kv_cache: [pages, tokens per page, both widths], or a pair with a pool for each part.
    kv_scale: divides both parts.
    """
    latent_pool, rotary_pool = split_cache(kv_cache)
    run(_MLA, (pdl,), (latent, rotary, latent_pool, rotary_pool, slots, kv_scale))
