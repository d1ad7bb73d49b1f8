"""What a selector is asked: a call without its data, and a description of the GPU."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class DType(enum.IntEnum):
    """Element types of attention operands. The numbers appear in keys and in kernels."""

    BF16 = 0
    FP16 = 1
    E4M3 = 2
    E5M2 = 3
    NVFP4 = 4  # two values a byte
    FP32 = 5
    INT32 = 6
    UINT16 = 7
    INT8 = 8
    UINT8 = 9
    INT64 = 10

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def itemsize(self) -> int:
        """Bytes in one stored element."""
        return (2, 2, 1, 1, 1, 4, 4, 2, 1, 1, 8)[self]


# The parts of a row in vLLM's fp8_ds_mla format, in order, and their widths.
SCALED_ROW = (
    ("key", DType.E4M3, 512),
    ("latent_scales", DType.FP32, 4),
    ("key_rotary", DType.BF16, 64),
)
SCALED_ROW_BYTES = sum(dtype.itemsize * width for _, dtype, width in SCALED_ROW)


class Phase(enum.IntEnum):
    """The numbers appear in hopper-fmha's keys."""

    DECODE = 0
    PREFILL = 1
    MLA = 2  # decode with one KV head, whose V is the first columns of K
    MERGE = 3  # of partial results
    WRITE_CACHE = 4


class Scalar(NamedTuple):
    """A number that may change from call to call without a new selection.

    Here and below, `slot` is our name for the argument, and `name` is the caller's.
    """

    name: str
    slot: str


class Operand(NamedTuple):
    """A strided view of one of the call's tensors."""

    name: str
    slot: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 for an axis of size 1, whatever torch says
    offset_bytes: int = 0
    outer_stride: int = 0  # of the tensor's first axis, even if that has size 1
    # The shape and strides of the caller's whole tensor.
    whole: tuple[tuple[int, ...], ...] = ((), ())

    @property
    def stride_bytes(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def tensor_bytes(self) -> int:
        """From the first byte of the caller's tensor to its last."""
        last = sum((size - 1) * stride for size, stride in zip(*self.whole, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def width(self) -> int:
        """Values in a row."""
        return self.shape[-1] * (2 if self.dtype == DType.NVFP4 else 1)


class Scale(NamedTuple):
    """`factor`, times a number given with each call or a float32 that the kernel reads."""

    source: Scalar | Operand | None
    factor: float = 1.0


class Workspace(NamedTuple):
    """Scratch memory. The first `reserved_bytes` belong to other kernels' counters."""

    name: str
    slot: str
    reserved_bytes: int = 0
    given_bytes: int | None = None  # None: allocated for the caller, as large as needed

    def holds(self, needed_bytes: int) -> bool:
        return self.given_bytes is None or needed_bytes <= self.given_bytes


class OutScales(NamedTuple):
    """Where an NVFP4 output's block scales go."""

    scales: Operand
    factor: Scalar
    start_row: int


class SageScales(NamedTuple):
    """SageAttention's float32 scales and block sizes, for Q, K, P and V. Unused: None and 0."""

    scales: tuple[Operand | None, ...]
    block_sizes: tuple[int, ...]


class AttentionProblem(NamedTuple):
    """One attention call, checked for consistency. A family refuses what it cannot honour.

    Keys are found through `page_table` or `sparse_rows`. Without either they are unpaged, and
    `kv_offsets` parts them; without that too, they all belong to the only request.
    """

    phase: Phase
    query: Operand  # [tokens, heads, width]
    key: Operand  # [pages, KV heads, tokens per page, width]; unpaged tokens are one long page
    value: Operand
    out: Operand  # [tokens, heads, width]
    page_table: Operand | None  # [requests, 1 or 2, pages]; of two rows, the second is V's
    kv_lens: Operand | None  # may be absent beside kv_offsets
    workspace: Workspace
    batch_size: int
    max_q_len: int
    qk_scale: Scale
    out_scale: Scale
    lse: Operand | None = None  # [tokens, heads]
    returns_lse: bool = False
    natural_log_lse: bool = False  # instead of base 2
    q_offsets: Operand | None = None  # None: every request has max_q_len tokens
    kv_offsets: Operand | None = None  # in tokens
    page_offsets: Operand | None = None  # where each request starts in a table of one row
    sparse_rows: Operand | None = None  # [tokens, top-k] of page * tokens per page + slot, or -1
    top_k_lens: Operand | None = None  # [tokens]: how many of those count
    window_cache: Operand | None = None  # the pool that the first 128 sparse rows name
    # Of MLA. Beside its rotary part, `query` or `key` has only the latent columns.
    latent_scales: Operand | None = None  # float32, for each 128 columns of `key`; they follow them
    query_rotary: Operand | None = None
    key_rotary: Operand | None = None
    sinks: Operand | None = None
    causal: bool = True
    draft_mask: Operand | None = None  # [tokens, 16-bit words]
    # [requests or 1, query tokens of one or 1, bytes], low bit first; it narrows the other masks.
    mask_bits: Operand | None = None
    mask_offsets: Operand | None = None  # the bit where a request's [q_len, kv_len] mask starts
    # A token past its request's prefix sees that prefix and, from itself back, this many keys.
    prefix_lens: Operand | None = None
    item_positions: Operand | None = None  # [requests, tokens past the prefix]
    key_ranges: Operand | None = None  # [tokens, 2]: the first key that each sees, and the end
    window_left: int | None = None
    window_right: int | None = None  # only without `causal`
    soft_cap: float | None = None
    chunk_size: int | None = None  # a power of two; a token sees no key of an earlier chunk
    alibi: bool = False  # adds the head's slope * (key - position) to the scaled, capped logit
    alibi_slopes: Operand | None = None  # [heads], beside `alibi`; None: the standard ones
    softmax_stats: Operand | None = None  # [tokens, heads, 2]: FMHAv2's maximum and sum
    # Of Q, K and V, on top of qk_scale and out_scale. An Operand is [1] or [heads].
    input_scales: tuple[Scale | None, Scale | None, Scale | None] = (None, None, None)
    kv_scales: tuple[Operand, Operand] | None = None  # of an NVFP4 cache, with its axes
    out_scales: OutScales | None = None
    sage: SageScales | None = None
    pdl: bool = True
    batch_invariant: bool = False  # a request's output is bitwise the same in any batch

    # A family that is exact and balances its own work can ignore the rest.
    max_kv_len: int | None = None  # a bound on the lengths
    skip_softmax: float | None = None  # permission to drop tiles below this / the KV length
    shared_prefixes: bool = False  # requests' page tables may begin alike
    has_empty_rows: bool = False  # the caller relies on 0 and -inf where there are no keys
    counters: Workspace | None = None  # zeroed, and to be left so
    paged_kv_offsets: Operand | None = None  # callers count pages or tokens: never rely on it
    o_sf_scale_passthrough: float | None = None
    follows_flashinfer: bool = False  # the call came under one of its names
    # As the call that was planned for had it. Later ones may differ, and must still be right.
    v_starts_at_k: bool = False
    # The caller's words for these fields, where they differ.
    spelling: Mapping[str, str] = {}

    def argument_name(self, native_name: str) -> str:
        return self.spelling.get(native_name, native_name)

    @property
    def num_kv_heads(self) -> int:
        return self.key.shape[1]

    @property
    def group_size(self) -> int:
        return self.query.shape[1] // self.num_kv_heads

    @property
    def tokens_per_page(self) -> int:
        return self.key.shape[2]


class MergeProblem(NamedTuple):
    """Merges partial attention results, each an output with its LSE."""

    num_parts: int
    first: Operand  # [tokens, heads, width]
    first_lse: Operand
    rest: Operand  # [tokens, parts, heads, width]
    rest_lse: Operand
    out: Operand
    lse: Operand
    token_mask: Operand | None = None  # a byte each; 0: write nothing
    natural_log_lse: bool = False  # all three, instead of base 2


class CachePart(NamedTuple):
    """K or V, or MLA's latent or rotary part."""

    source: Operand  # [tokens, KV heads, width]
    pool: Operand  # [pages, KV heads, tokens per page, width]
    scale: Scale | None  # divides the source. An Operand is [1] or [heads]


class WriteProblem(NamedTuple):
    """Writes new tokens to a paged cache. One with an index out of range is skipped."""

    parts: tuple[CachePart, ...]  # one or two
    positions: Operand  # [tokens]: in the token's request, or without `requests` in the cache
    requests: Operand | None = None  # [tokens]
    page_offsets: Operand | None = None  # where each request starts in the table
    page_table: Operand | None = None  # [pages]
    pdl: bool = True


Problem = AttentionProblem | MergeProblem | WriteProblem


class Device(NamedTuple):
    arch: int  # 90 for sm_90
    sm_count: int
    # How many of a launch's clusters can run at once. None: there is no driver to ask.
    count_clusters: Callable[[Any], int] | None = None
    l2_bytes: int = 0  # 0: there is no driver to ask
    # DRAM's peak in bytes a second, which the driver can be slow to tell. None: there is no driver.
    bandwidth: Callable[[], int] | None = None
