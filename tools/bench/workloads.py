"""What a workload is, and how much work any implementation has to do for it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from tools.cases.scaled_rows import ROW_BYTES

E4M3 = torch.float8_e4m3fn

# Eight times an H100's L2, so that a cache has left L2 before its turn comes again.
ROTATION_BYTES = 400 << 20
MAX_CACHE_COPIES = 64
# A block-sparse mask keeps one in so many blocks of tokens and keys, which cover whole tiles.
BLOCK_SPARSITY, MASK_BLOCK = 4, (256, 512)


@dataclass(frozen=True)
class Workload:
    """One attention call. The defaults are a causal layer of Llama-3-8B; the output is bf16."""

    name: str
    kind: Literal["decode", "prefill", "mla"]
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    num_q_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    head_dim_v: int = 128
    page_size: int | None = 16
    q_dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16
    kv_layout: str = "NHD"
    causal: bool = True
    window_left: int | None = None
    masked: bool = False  # by a random boolean mask that keeps half of the pairs
    block_sparse: bool = False  # the mask also hides most of its blocks whole
    top_k: int | None = None  # MLA: each request's one token sees this many keys, drawn at random
    scaled_rows: bool = False  # MLA: an e4m3 cache in the fp8_ds_mla format
    shared_prefix: int = 0  # tokens whose pages all requests of a group have in common
    num_groups: int = 1
    interleaved: bool = False  # the groups take turns in the batch

    @property
    def is_serving_step(self) -> bool:
        return self.name.startswith(("serving-", "shared-"))

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def visible_lens(self) -> tuple[int, ...]:
        """How many keys of each request some query token sees."""
        most = self._most_keys_a_token_sees
        lengths = zip(self.q_lens, self.kv_lens, strict=True)
        return tuple(min(kv_len, most + q_len - 1) for q_len, kv_len in lengths)

    @cached_property
    def kv_bytes(self) -> int:
        """What has to be read. MLA's V is a part of its K."""
        width = self.head_dim + (0 if self.kind == "mla" else self.head_dim_v)
        repeats = self.shared_prefix * (len(self.kv_lens) - self.num_groups)
        tokens = sum(self.visible_lens) - repeats
        row_bytes = ROW_BYTES if self.scaled_rows else width * self.kv_dtype.itemsize
        return tokens * self.num_kv_heads * row_bytes

    @cached_property
    def flops(self) -> int:
        """Of both products, over the pairs that are left by everything but a mask's random bits."""
        most = self._most_keys_a_token_sees
        pairs = sum(
            min(kv_len - back if self.causal else kv_len, most)
            for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True)
            for back in range(q_len)
        )
        pairs //= BLOCK_SPARSITY if self.block_sparse else 1
        return 2 * pairs * self.num_q_heads * (self.head_dim + self.head_dim_v)

    @property
    def num_cache_copies(self) -> int:
        if self.kind == "prefill" and not self.is_serving_step:
            return 2  # one call sweeps L2, and more would lengthen the timed burst
        return min(MAX_CACHE_COPIES, max(2, ROTATION_BYTES // self.kv_bytes))

    @property
    def _most_keys_a_token_sees(self) -> int:
        if self.window_left is not None:
            return self.window_left + 1
        return self.top_k or max(self.kv_lens)
