"""Lays an MLA decode out over a Hopper GPU.

Nothing here depends on the lengths or on a bound for them: the kernel divides the keys itself.
"""

from cubin_dispatch._core.errors import BatchTooLargeError, UnsupportedProblemError
from cubin_dispatch._core.launch import (
    Address,
    FieldValue,
    LaunchSpec,
    Selection,
    TensorMap,
    tensor_map_dtype,
)
from cubin_dispatch._core.problem import AttentionProblem, Device, DType, Operand, Phase
from cubin_dispatch._core.sizes import larger, smaller
from cubin_dispatch.selectors._hopper.abi import MlaParams
from cubin_dispatch.selectors._hopper.index import HopperIndex
from cubin_dispatch.selectors._hopper.mla_kernels import (
    BOX_ROWS,
    ROTARY_DIM,
    TILE_KEYS,
    TILE_ROWS,
    MlaKind,
    choose_kind,
    find_kernel,
)
from cubin_dispatch.selectors._hopper.operands import (
    ATTENTION_FEATURES,
    check_features,
    check_layouts,
)
from cubin_dispatch.selectors._own.checks import check_mla_table
from cubin_dispatch.selectors._own.fields import (
    COPY_BYTES,
    addresses,
    attention_fields,
    kv_capacity,
    with_scratch,
)

HONOURS = ATTENTION_FEATURES | {
    *("sparse_rows", "top_k_lens", "page_offsets", "causal", "draft_mask"),
    *("query_rotary", "key_rotary", "latent_scales"),
}

PANEL_COLUMNS = ROTARY_DIM
MAX_RANKS = 160  # a merger holds a row of each in shared memory

_ATOM_ROWS = 8
_LINE_BYTES = 128
_FLAG_BYTES = _SUMMARY_BYTES = 8
_MAX_UNITS = 1 << 30
_PREFETCH_TILES = 2  # about what DRAM delivers to an SM between two launches
_MERGE_TILES = 3  # what a merge adds to a launch, about 4 us, in tiles
_MAX_GRID_Y = 65535
_MAX_INT32 = (1 << 31) - 1
# Of batch-invariant calls. A chunk's query, record and merge grow with the heads; its keys do not.
MOST_CHUNKS = 64
_FEWEST_CHUNKS, _CHUNK_ROWS = 8, 1024


def _check_rows(problem: AttentionProblem) -> None:
    if problem.out.dtype not in (DType.BF16, DType.FP16):
        raise UnsupportedProblemError(
            f"{problem.out.name} is {problem.out.dtype}, but sm_90 MLA kernels write bf16 or fp16. "
            "Pass such a tensor, or none."
        )
    for rows in filter(None, (problem.query, problem.query_rotary, problem.out)):
        if any(stride % COPY_BYTES for stride in rows.stride_bytes[:-1]):
            raise UnsupportedProblemError(
                f"{rows.name} has token and head strides of {rows.stride_bytes[:-1]} bytes, but "
                f"sm_90 MLA kernels need multiples of {COPY_BYTES}. Pass a contiguous tensor."
            )
    check_layouts(problem)
    if (rotary := problem.key_rotary) is not None:
        check_layouts(problem._replace(key=rotary, value=rotary))


def _panel_map(
    operand: Operand, dims: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> TensorMap:
    """The innermost axis is a panel's columns, and is left out of the arguments."""
    return TensorMap(
        address=Address.of(operand, COPY_BYTES),
        dtype=tensor_map_dtype(operand.dtype),
        dims=(PANEL_COLUMNS, *dims),
        strides=tuple(
            stride if size != 1 else COPY_BYTES for size, stride in zip(dims, strides, strict=True)
        ),
        box=(PANEL_COLUMNS, *box),
        swizzle=f"{PANEL_COLUMNS * operand.dtype.itemsize}B",
    )


def _query_map(query: Operand, spans_tokens: bool, box_panels: int) -> TensorMap:
    """Axes in the order of a QueryBox, in kernels/hopper/mla/config.cuh.

    Here and in a cache's maps, a rotary panel that is missing is out of bounds, and so zeros.
    """
    (tokens, heads, width), (token_bytes, head_bytes, _) = query.shape, query.stride_bytes
    if spans_tokens:  # a box may hold rows of several tokens
        if 1 not in (tokens, heads) and token_bytes != heads * head_bytes:
            raise UnsupportedProblemError(
                f"{query.name} has token and head strides {query.strides[:-1]}. With several "
                f"tokens a request and heads that are no multiple of {BOX_ROWS}, sm_90 MLA "
                "kernels need evenly spaced rows. Pass a contiguous tensor."
            )
        tokens, heads, head_bytes = 1, tokens * heads, head_bytes or token_bytes
    panels, panel_bytes = width // PANEL_COLUMNS, PANEL_COLUMNS * query.dtype.itemsize
    strides = (head_bytes, panel_bytes, token_bytes)
    return _panel_map(query, (heads, panels, tokens), strides, (BOX_ROWS, box_panels, 1))


def _half_map(pool: Operand, box_panels: int) -> TensorMap:
    """Axes in the order of a Stage, in kernels/hopper/mla/config.cuh."""
    pages, _, tokens, width = pool.shape
    page_bytes, _, token_bytes, _ = pool.stride_bytes
    return _panel_map(
        pool,
        dims=(_ATOM_ROWS, width // PANEL_COLUMNS, tokens // _ATOM_ROWS, pages),
        strides=(
            token_bytes, PANEL_COLUMNS * pool.dtype.itemsize, _ATOM_ROWS * token_bytes, page_bytes
        ),
        box=(_ATOM_ROWS, box_panels, BOX_ROWS // _ATOM_ROWS, 1),
    )  # fmt: skip


def _rotary_part(rows: Operand, apart: Operand | None, latent_dim: int) -> Operand | None:
    if apart is not None or rows.width == latent_dim:
        return apart
    return rows._replace(offset_bytes=rows.offset_bytes + latent_dim * rows.dtype.itemsize)


def _query_fields(problem: AttentionProblem, kind: MlaKind, rows: int) -> dict[str, FieldValue]:
    query, rotary = problem.query, problem.query_rotary
    fields: dict[str, FieldValue]
    if kind.widens:
        fields = {"q_dtype": query.dtype, "query": Address.of(query, COPY_BYTES)}
        fields["q_token_bytes"], fields["q_head_bytes"], _ = query.stride_bytes
        if (rotary := _rotary_part(query, rotary, kind.latent_dim)) is not None:
            fields["q_rotary"] = Address.of(rotary, COPY_BYTES)
            fields["q_rotary_token_bytes"], fields["q_rotary_head_bytes"], _ = rotary.stride_bytes
        return fields
    spans_tokens = problem.group_size % BOX_ROWS != 0 and rows > problem.group_size
    panels = kind.latent_dim // PANEL_COLUMNS + (rotary is None)
    fields = {"query_spans_tokens": int(spans_tokens)}
    fields["q_map"] = _query_map(query, spans_tokens, panels)
    if rotary is not None:
        fields |= {"has_q_rotary_map": 1, "q_rotary_map": _query_map(rotary, spans_tokens, 1)}
    return fields


def _cache_fields(problem: AttentionProblem, kind: MlaKind) -> dict[str, FieldValue]:
    pool = problem.key
    if not kind.gathers:
        panels = kind.latent_dim // PANEL_COLUMNS // 2
        return {"k_map": _half_map(pool, panels), "v_map": _half_map(pool, panels + 1)}
    if (rotary := _rotary_part(pool, problem.key_rotary, kind.latent_dim)) is None:
        return {}
    return {
        "k_rotary": Address.of(rotary, COPY_BYTES),
        "k_rotary_page_bytes": rotary.stride_bytes[0],
        "k_rotary_token_bytes": rotary.stride_bytes[2],
    }


def _dense_fields(problem: AttentionProblem, table: Operand) -> dict[str, FieldValue]:
    check_mla_table(table, "sm_90 MLA kernels")
    fields = addresses(problem, "draft_mask", "page_offsets")
    if problem.draft_mask is not None:
        fields["draft_mask_token_stride"] = problem.draft_mask.strides[0]
    if problem.page_offsets is not None:
        fields |= {"table_request_stride": 1, "table_width": smaller(table.shape[-1], _MAX_INT32)}
    return fields


def _sparse_fields(rows: Operand) -> dict[str, FieldValue]:
    return {
        "lists_rows": 1,
        "page_table": Address.of(rows),
        "table_request_stride": rows.strides[0],
        "kv_capacity": rows.shape[1],
    }


def _with_counts_as_lengths(problem: AttentionProblem) -> AttentionProblem:
    """Given its own count, each query token is a request that needs nothing else."""
    if problem.top_k_lens is None:
        return problem
    tokens, counts = problem.query.shape[0], problem.top_k_lens
    return problem._replace(batch_size=tokens, max_q_len=1, q_offsets=None, kv_lens=counts)


def _check_size(problem: AttentionProblem, requests: int, keys: int) -> None:
    if requests * (keys // TILE_KEYS + 3) >= _MAX_UNITS:
        raise BatchTooLargeError(
            f"{problem.query.name} of shape {problem.query.shape}, with up to {keys} keys for each "
            "token, is too large for one launch. Split the batch."
        )


def _chunking(problem: AttentionProblem, keys: int) -> tuple[int, int]:
    """The tiles of a usual chunk, and the most chunks. See kernels/common/kv_chunks.cuh."""
    # These keep that cost near a tenth of a chunk's time. Shorter ones suit small batches better.
    tiles = 16 if problem.group_size <= BOX_ROWS else 32 if problem.group_size <= TILE_ROWS else 64
    most = min(max(_CHUNK_ROWS // problem.group_size, _FEWEST_CHUNKS), MOST_CHUNKS)
    # A limit that no length reaches changes no result, and would only take memory.
    return tiles, smaller(most, larger((-(-keys // TILE_KEYS) + tiles // 2) // tiles, 1))


def _in_fixed_chunks(
    problem: AttentionProblem,
    index: HopperIndex,
    kind: MlaKind,
    attend: LaunchSpec,
    requests: int,
    keys: int,
    rows: int,
) -> Selection:
    """Every chunk leaves a record for a second launch to merge: see ChunkRecords in the kernel."""
    chunk_tiles, most_chunks = _chunking(problem, keys)
    fields = {**attend.fields, "chunk_tiles": chunk_tiles, "most_chunks": most_chunks}
    row_tiles, ranks, _ = attend.grid
    attend = attend._replace(fields=fields, grid=(row_tiles, ranks, 1))
    if most_chunks == 1:
        return with_scratch(problem, [attend], 0)
    kernel = find_kernel(problem, index, kind.merging(), Phase.MERGE)
    grid = (
        row_tiles,
        smaller(requests, _MAX_GRID_Y),
        -(-32 * smaller(rows, TILE_ROWS) // kernel.threads),
    )
    fields = {name: value for name, value in fields.items() if not isinstance(value, TensorMap)}
    merge = LaunchSpec(kernel, grid, MlaParams, fields, problem.pdl)
    records = problem.query.shape[0] * problem.group_size * most_chunks
    size = records * (2 * problem.value.width + _SUMMARY_BYTES)
    return with_scratch(problem, [attend, merge], size, _LINE_BYTES)


def select(problem: AttentionProblem, device: Device, index: HopperIndex) -> Selection:
    check_features(problem, HONOURS, "MLA")
    is_sparse = problem.sparse_rows is not None
    query_rows = problem.group_size * (1 if is_sparse else problem.max_q_len)
    kind = choose_kind(problem, query_rows)
    kernel = find_kernel(problem, index, kind)
    _check_rows(problem)
    if problem.batch_size == 0 or problem.group_size == 0:
        return Selection(launches=())

    problem = _with_counts_as_lengths(problem)
    if (listed := problem.sparse_rows) is not None:
        key_fields = _sparse_fields(listed)
        requests, keys = listed.shape
    elif (table := problem.page_table) is not None:
        key_fields = _dense_fields(problem, table)
        requests, keys = problem.batch_size, kv_capacity(problem)
    else:
        raise UnsupportedProblemError("sm_90 MLA kernels need a page table or a list of rows.")
    _check_size(problem, requests, keys)

    row_tiles = -(-query_rows // kind.tile_rows)
    # Two row tiles share their loads. Larger clusters would leave some SMs unused.
    cluster = 2 if not kind.gathers and row_tiles % 2 == 0 else 1
    ranks = smaller(larger(device.sm_count // row_tiles, 1), MAX_RANKS)
    # The format is that of SegmentRecords, in kernels/hopper/mla/partials.cuh.
    record_bytes = smaller(query_rows, TILE_ROWS) * (2 * problem.value.width + _SUMMARY_BYTES)
    record_bytes += -record_bytes % _LINE_BYTES
    scratch_bytes = row_tiles * (ranks - 1) * (2 * record_bytes + ranks * _FLAG_BYTES)

    fields = {
        **attention_fields(problem),
        "group_size": problem.group_size,
        **key_fields,
        **_cache_fields(problem, kind),
        **_query_fields(problem, kind, query_rows),
        "out": Address.of(problem.out, COPY_BYTES),
        "record_bytes": record_bytes,
        "prefetch_tiles": _PREFETCH_TILES if problem.pdl else 0,
        "merge_cost": _MERGE_TILES,
    }
    grid = (row_tiles, ranks, 2 if ranks > 1 else 1)
    launch = LaunchSpec(kernel, grid, MlaParams, fields, problem.pdl, (cluster, 1, 1))
    if problem.batch_invariant:
        return _in_fixed_chunks(problem, index, kind, launch, requests, keys, query_rows)
    return with_scratch(problem, [launch], scratch_bytes, _LINE_BYTES)
