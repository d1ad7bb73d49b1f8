"""Lays a paged decode out over a Hopper GPU.

The kernel divides the keys itself, so no result depends on a bound for the lengths.
"""

from typing import NamedTuple

from cubin_dispatch._core.errors import BatchTooLargeError
from cubin_dispatch._core.launch import (
    Address,
    Dim3,
    FieldValue,
    Kernel,
    LaunchSpec,
    Selection,
)
from cubin_dispatch._core.problem import AttentionProblem, Device, Phase
from cubin_dispatch._core.sizes import larger, smaller
from cubin_dispatch.selectors._hopper.abi import KEY, DecodeParams
from cubin_dispatch.selectors._hopper.index import (
    HEAD_DIM_STEP,
    HopperIndex,
    splits_columns,
)
from cubin_dispatch.selectors._hopper.operands import (
    GQA_FEATURES,
    box_tokens_for,
    check_features,
    check_layouts,
    pool_tensor_map,
    uses_tma,
)
from cubin_dispatch.selectors._own.fields import gqa_fields, kv_capacity, with_scratch

HONOURS = GQA_FEATURES | {"draft_mask"}

MATH_WARPS = 4
_GATHER_WARPS = 4
_LINE_BYTES = 128
_SM_SHARED_BYTES = 228 << 10
_CTA_RESERVED_BYTES = 1 << 10
# Below this much K and V, latency matters more than bandwidth.
_BRIEF_LAUNCH_BYTES = 16 << 20
# A deep prefetch delays the first load, which only a launch of more than this makes up for.
_LONG_LAUNCH_BYTES = 100 << 20
_DEEP_PREFETCH_TILES = 4
# Two CTAs on an SM hide each other's pauses between requests, but start later. That pays from so
# many KV heads of requests for each SM, and from fewer with more to compute for each byte.
_HEADS_FOR_TWO_CTAS, _HEAVY_HEADS_FOR_TWO_CTAS = 12, 1.5
# One CTA keeps up with so many bytes a second: an H100's DRAM gives an SM 25e9, and an H200's 36e9.
_CTA_BANDWIDTH = 33e9
# A request's last box is read whole, but smaller boxes than these would keep the loader too busy.
_BOX_BYTES, _FEWEST_BOX_TOKENS = 8 << 10, 16
_MAX_GRID_YZ = 65535
_MOST_WARP_ROWS = 16
# Of batch-invariant calls. Shorter chunks balance better, and each costs a record and its merge.
_CHUNK_TILES = 8
_FEWEST_CHUNKS, _MOST_CHUNKS, _CHUNK_ROWS = 8, 64, 512


class _Tiling(NamedTuple):
    """How a CTA's math warps are dealt out: over KV heads, row tiles, and the rest over keys."""

    head_dim: int
    warp_rows: int
    tile_rows: int  # of K and of V in one stage
    heads: int
    row_tiles: int

    @property
    def tile_tokens(self) -> int:
        return self.tile_rows // self.heads


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def _choose_heads_per_cta(problem: AttentionProblem, device: Device, free_warps: int) -> int:
    """One is fastest, unless heads share cache lines or are too many to split evenly."""
    row_bytes = problem.key.shape[-1] * problem.key.dtype.itemsize
    shares_lines = row_bytes % _LINE_BYTES and problem.key.stride_bytes[1] == row_bytes
    heads = free_warps if shares_lines or 2 * problem.num_kv_heads > device.sm_count else 1
    while heads > 1 and (
        problem.num_kv_heads % heads
        # Few requests mean many splits, whose merge grows with the heads.
        or 2 * problem.batch_size * problem.num_kv_heads < heads * device.sm_count
    ):
        heads //= 2
    return heads


def fits_twice(shared_bytes: int) -> bool:
    return 2 * (shared_bytes + _CTA_RESERVED_BYTES) <= _SM_SHARED_BYTES


def _most_kv_bytes(problem: AttentionProblem, tiling: _Tiling) -> int:
    token_bytes = 2 * problem.num_kv_heads * tiling.head_dim * problem.key.dtype.itemsize
    table_rows = 1 if problem.page_offsets else problem.batch_size
    return table_rows * kv_capacity(problem) * token_bytes


def _gains_from_two_ctas(problem: AttentionProblem, device: Device, tiling: _Tiling) -> bool:
    row_bytes = problem.key.shape[-1] * problem.key.dtype.itemsize
    is_heavy = tiling.warp_rows == _MOST_WARP_ROWS or row_bytes < 2 * _LINE_BYTES
    least = _HEAVY_HEADS_FOR_TWO_CTAS if is_heavy else _HEADS_FOR_TWO_CTAS
    if problem.batch_size * problem.num_kv_heads < int(least * device.sm_count):
        return False
    return device.bandwidth is not None and device.bandwidth() > _CTA_BANDWIDTH * device.sm_count


def _place(
    problem: AttentionProblem, kernel: Kernel, tiling: _Tiling, kv_bytes: int, wants_two: bool
) -> tuple[Kernel, int]:
    """The kernel's block and shared memory for this launch, and its CTAs for each SM."""
    if not uses_tma(problem):
        return kernel._replace(threads=32 * (MATH_WARPS + _GATHER_WARPS)), 1
    # With a tile of rows each, four warps cannot keep up with any batch.
    if (wants_two or tiling.row_tiles == MATH_WARPS) and fits_twice(kernel.shared_bytes):
        return kernel, 2
    if kv_bytes <= _BRIEF_LAUNCH_BYTES:
        return kernel, 1  # leaves room for the next launch to get ready
    # With no such room, the next launch starts on each SM as that one finishes, and so prefetches
    # just when DRAM has time to spare: up to 4% faster.
    return kernel._replace(shared_bytes=max(kernel.shared_bytes, _SM_SHARED_BYTES // 2)), 1


def _choose_cluster(problem: AttentionProblem, device: Device, head_groups: int) -> Dim3:
    """Neighbouring heads of one cache line each read up to 4% faster from neighbouring SMs."""
    has_line_rows = problem.key.stride_bytes[1] == _LINE_BYTES
    can_pair = head_groups % 2 == 0 and device.sm_count > 1 and uses_tma(problem)
    return (1, 2, 1) if has_line_rows and can_pair else (1, 1, 1)


def _choose_tiling(
    problem: AttentionProblem, device: Device, kernel: Kernel, query_rows: int
) -> _Tiling:
    key = KEY.unpack(kernel.key)
    head_dim = key["head_dim_by_16"] * HEAD_DIM_STEP
    warp_rows, tile_rows = 8 * key["tile_q_by_8"], 16 * key["tile_kv_by_16"]
    if splits_columns(kernel):  # that takes all the warps
        return _Tiling(head_dim, warp_rows, tile_rows, heads=1, row_tiles=1)
    # How the warps share the keys decides the bits, so with invariance the model alone sets it.
    is_fixed = problem.batch_invariant
    needed = -(-problem.group_size // _MOST_WARP_ROWS) if is_fixed else -(-query_rows // warp_rows)
    row_tiles = next((tiles for tiles in (1, 2) if needed <= tiles), MATH_WARPS)
    heads = 1 if is_fixed else _choose_heads_per_cta(problem, device, MATH_WARPS // row_tiles)
    return _Tiling(head_dim, warp_rows, tile_rows, heads, row_tiles)


def _query_fields(problem: AttentionProblem) -> dict[str, FieldValue]:
    query = problem.query
    fields: dict[str, FieldValue] = {
        "query": Address.of(query, 2 * query.dtype.itemsize),
        "q_token_stride": query.strides[0],
        "q_head_stride": query.strides[1],
        "q_dtype": query.dtype,
        "group_size": problem.group_size,
    }
    if (mask := problem.draft_mask) is not None:
        fields |= {"draft_mask": Address.of(mask), "draft_mask_token_stride": mask.strides[0]}
    return fields


def _loader_fields(
    problem: AttentionProblem, tiling: _Tiling, kv_bytes: int
) -> dict[str, FieldValue]:
    if not uses_tma(problem):
        return {"box_tokens_log2": -1}
    most = max(_BOX_BYTES // (tiling.head_dim * problem.key.dtype.itemsize), _FEWEST_BOX_TOKENS)
    box_tokens = box_tokens_for(problem, min(tiling.tile_tokens, most))
    is_long = kv_bytes > _LONG_LAUNCH_BYTES
    return {
        "box_tokens_log2": _log2(box_tokens),
        "k_map": pool_tensor_map(problem.key, tiling.head_dim, box_tokens),
        "v_map": pool_tensor_map(problem.value, tiling.head_dim, box_tokens),
        "prefetch_tiles": (_DEEP_PREFETCH_TILES if is_long else 1) if problem.pdl else 0,
    }


def _checked_capacity(problem: AttentionProblem, tiling: _Tiling, grid_rows: int) -> int:
    """The scheduler counts all requests' tiles in 31 bits."""
    capacity = kv_capacity(problem)
    countable = (((1 << 31) - 1) // problem.batch_size - 2) * tiling.tile_tokens
    if problem.page_offsets:  # any one request might have the whole table, but not all of them
        capacity = smaller(capacity, countable)
    if not 0 <= capacity <= countable or grid_rows > _MAX_GRID_YZ:
        raise BatchTooLargeError(
            f"{problem.query.name} of shape {problem.query.shape} and a page table "
            f"for {kv_capacity(problem)} tokens a request are too large for one launch. "
            "Split the batch."
        )
    return capacity


def _most_chunks(problem: AttentionProblem) -> int:
    """0 without batch invariance. More rows make larger records, and so get fewer."""
    if not problem.batch_invariant:
        return 0
    return min(max(_CHUNK_ROWS // problem.group_size, _FEWEST_CHUNKS), _MOST_CHUNKS)


def _lay_out(
    problem: AttentionProblem, device: Device, kernel: Kernel, tiling: _Tiling, wants_two: bool
) -> Selection:
    query_rows = problem.group_size * problem.max_q_len
    cta_rows = tiling.row_tiles * tiling.warp_rows
    head_groups, row_groups = problem.num_kv_heads // tiling.heads, -(-query_rows // cta_rows)
    capacity = _checked_capacity(problem, tiling, larger(head_groups, row_groups))
    kv_bytes = _most_kv_bytes(problem, tiling)
    kernel, ctas_per_sm = _place(problem, kernel, tiling, kv_bytes, wants_two)
    splits = larger(1, ctas_per_sm * device.sm_count // (head_groups * row_groups))

    # The format is that of PartialRecords, in kernels/common/partials.cuh.
    partial_row_bytes = 16 + 4 * tiling.head_dim
    most_chunks = _most_chunks(problem)
    record_rows = smaller(query_rows, cta_rows) if tiling.heads == 1 else tiling.heads * cta_rows
    record_bytes = 16 + (1 + most_chunks) * record_rows * partial_row_bytes
    has_records = splits > 1 or problem.batch_invariant
    scratch_bytes = splits * head_groups * row_groups * record_bytes * has_records
    merged_bytes = tiling.heads * smaller(query_rows, cta_rows) * partial_row_bytes
    stage_bytes = 2 * tiling.tile_rows * tiling.head_dim * problem.key.dtype.itemsize

    fields = {
        **gqa_fields(problem),
        **_query_fields(problem),
        **_loader_fields(problem, tiling, kv_bytes),
        "kv_capacity": capacity,
        "chunk_tiles": _CHUNK_TILES if problem.batch_invariant else 0,
        "most_chunks": most_chunks,
        "records_per_rank": 1 + most_chunks,
        "record_bytes": record_bytes,
        "merge_cost": merged_bytes / stage_bytes,
        "heads_per_cta_log2": _log2(tiling.heads),
        "row_tiles_per_cta_log2": _log2(tiling.row_tiles),
        "tile_tokens_log2": _log2(tiling.tile_tokens),
    }
    grid, cluster = (splits, head_groups, row_groups), _choose_cluster(problem, device, head_groups)
    launch = LaunchSpec(kernel, grid, DecodeParams, fields, problem.pdl, cluster)
    return with_scratch(problem, [launch], scratch_bytes)


def select(problem: AttentionProblem, device: Device, index: HopperIndex) -> Selection:
    check_features(problem, HONOURS, "decode")
    query_rows = problem.group_size * problem.max_q_len
    kernel = index.find(problem, Phase.DECODE, query_rows)
    check_layouts(problem)
    if problem.batch_size == 0 or query_rows == 0:
        return Selection(launches=())

    tiling = _choose_tiling(problem, device, kernel, query_rows)
    # More CTAs need more scratch, of which batch invariance already takes much.
    if not problem.batch_invariant and _gains_from_two_ctas(problem, device, tiling):
        selection = _lay_out(problem, device, kernel, tiling, wants_two=True)
        if problem.workspace.holds(selection.workspace_bytes):
            return selection
    return _lay_out(problem, device, kernel, tiling, wants_two=False)
