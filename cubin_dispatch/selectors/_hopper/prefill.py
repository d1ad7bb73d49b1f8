"""Lays a prefill out over a Hopper GPU. The kernel orders and shares out the work itself."""

import functools
import math

from cubin_dispatch._core.errors import BatchTooLargeError, UnsupportedProblemError
from cubin_dispatch._core.launch import (
    Address,
    FieldValue,
    Kernel,
    LaunchSpec,
    Selection,
    TensorMap,
)
from cubin_dispatch._core.problem import AttentionProblem, Device, Operand, Phase, Workspace
from cubin_dispatch._core.sizes import larger, smaller
from cubin_dispatch.selectors._hopper.abi import KEY, PrefillParams
from cubin_dispatch.selectors._hopper.index import (
    HEAD_DIM_STEP,
    HopperIndex,
    has_custom_mask,
    splits_columns,
)
from cubin_dispatch.selectors._hopper.operands import (
    GQA_FEATURES,
    box_tokens_for,
    check_features,
    check_layouts,
    fits_tensor_map,
    pool_tensor_map,
    uses_tma,
)
from cubin_dispatch.selectors._own.fields import (
    MAX_TOKENS,
    addresses,
    gqa_fields,
    kv_capacity,
    mask_fields,
    with_scratch,
)

HONOURS = GQA_FEATURES | {
    *("kv_offsets", "chunk_size", "softmax_stats", "key_ranges"),
    *("mask_bits", "mask_offsets", "prefix_lens", "item_positions"),
}

_TILES_FOR_PAIRS = 8  # a request, on average
_CHUNK_TILES_FOR_PAIRS = 32  # beside decode rows, where L2's bandwidth would be the limit
# Scratch is laid out in kernels/hopper/prefill/scratch.cuh.
_COUNTER_BYTES, RECORDS_START = 80, 33 << 10
_LEAST_SCRATCH_BYTES, _MOST_SCRATCH_BYTES, SCRATCH_ALIGNMENT = 1 << 19, 31 << 20, 128
_MOST_UNSPLIT_KEYS = 512  # with no more, neither cutting nor sharing can gain
_SATURATING_SHARE = 0.55  # of the SMs
_THIN_COST = {2: 0.85, 1: 0.68}  # by the bytes in an element of the query
_MIXED_BATCH_TOKENS = 256  # with fewer in a request on average, some are likely to be decoded
# L2 has two halves, and holds data that every SM reads in both. The rest is left to Q and O.
_L2_BYTES_FOR_KV, _L2_BYTES_BESIDE_DECODES = 20 << 20, 5 << 20


def _choose_heads_per_tile(problem: AttentionProblem, tile_rows: int) -> int:
    """Heads that share a tile fill it when queries are short, and shorten the causal diagonal."""

    group_size = problem.group_size
    divisors = [h for h in range(min(tile_rows, group_size), 0, -1) if group_size % h == 0]
    if tile_rows % divisors[0] == 0:
        return divisors[0]
    # A decode row's keys are read again for each tile of heads, so that is worth some idle rows.
    most = next(h for h in divisors if tile_rows % h <= tile_rows // 16)
    if problem.batch_invariant:
        return most

    def tiles(heads: int) -> int:
        return -(-problem.max_q_len // (tile_rows // heads)) * (group_size // heads)

    fewest = functools.reduce(smaller, map(tiles, divisors))
    best = next(heads for heads in divisors if tiles(heads) <= 1.03 * fewest)
    is_mixed = best < most and problem.query.shape[0] < _MIXED_BATCH_TOKENS * problem.batch_size
    return most if is_mixed else best


def _can_pair_heads(problem: AttentionProblem, heads_per_tile: int) -> bool:
    is_even = problem.query.shape[1] // heads_per_tile % 2 == 0
    return is_even and problem.page_table is not None and not has_custom_mask(problem)


def _is_chunk_among_decodes(problem: AttentionProblem, tokens_per_tile: int) -> bool:
    others = problem.batch_size - 1
    return 1 < others <= problem.query.shape[0] - problem.max_q_len < others * tokens_per_tile // 2


def _choose_cluster_size(
    problem: AttentionProblem, device: Device, tokens_per_tile: int, pairs_heads: bool
) -> int:
    """A pair of CTAs reads K and V once, which saves 3 to 7%, but one idles on a short request."""
    if not uses_tma(problem) or device.sm_count == 1:
        return 1
    tokens, longest = problem.query.shape[0], problem.max_q_len
    if _is_chunk_among_decodes(problem, tokens_per_tile):
        return 2 if pairs_heads and longest >= _CHUNK_TILES_FOR_PAIRS * tokens_per_tile else 1
    if tokens >= _TILES_FOR_PAIRS * tokens_per_tile * problem.batch_size:
        return 2
    is_even = tokens == longest * problem.batch_size and -(-longest // tokens_per_tile) % 2 == 0
    return 2 if is_even and kv_capacity(problem) > _MOST_UNSPLIT_KEYS else 1


def _column_parts(problem: AttentionProblem, device: Device, kernel: Kernel) -> int:
    if not splits_columns(kernel):
        return 1
    if device.sm_count == 1:
        raise UnsupportedProblemError(
            f"sm_90 prefill needs two SMs for the head_dim of {problem.key.name} and "
            f"{problem.value.name}, and this context has one. Give it more."
        )
    return 2


def _query_map(query: Operand, kernel_head_dim: int, heads: int, tokens: int) -> TensorMap:
    tokens_by_heads = query._replace(shape=(1, *query.shape), strides=(0, *query.strides))
    if any(stride % 16 for stride in query.stride_bytes[:-1]) or not fits_tensor_map(query):
        raise UnsupportedProblemError(
            f"{query.name} has token and head strides of {query.stride_bytes[:-1]} bytes, but "
            "sm_90 prefill needs positive multiples of 16. Pass a contiguous tensor."
        )
    tensor_map = pool_tensor_map(tokens_by_heads, kernel_head_dim, heads)
    return tensor_map._replace(box=(tensor_map.box[0], heads, tokens, 1))


def _loader_fields(
    problem: AttentionProblem, key: dict[str, int], ctas: int
) -> dict[str, FieldValue]:
    tile_keys = 16 * key["tile_kv_by_16"]
    # Tiles that start at multiples of their length give a row the same bits in any company.
    alignment = tile_keys if problem.batch_invariant else 1
    if not uses_tma(problem):
        return {"box_tokens": 0, "key_alignment": alignment}
    box_tokens = box_tokens_for(problem, tile_keys // ctas)
    return {
        "box_tokens": box_tokens,
        "key_alignment": max(alignment, box_tokens if problem.page_table else 1),
        "k_map": pool_tensor_map(problem.key, HEAD_DIM_STEP * key["head_dim_by_16"], box_tokens),
        "v_map": pool_tensor_map(problem.value, HEAD_DIM_STEP * key["value_dim_by_16"], box_tokens),
    }


def _option_fields(problem: AttentionProblem) -> dict[str, FieldValue]:
    fields: dict[str, FieldValue] = {
        "kv_dtype": problem.key.dtype,
        # ALiBi raises the maximum in every tile, and statistics name the true one.
        "finds_every_max": int(problem.alibi or problem.softmax_stats is not None),
        "chunk_mask": -min(problem.chunk_size or 0, MAX_TOKENS),
        **addresses(problem, "kv_offsets", "softmax_stats"),
    }
    if (stats := problem.softmax_stats) is not None:
        fields["stats_token_stride"], fields["stats_head_stride"] = stats.strides[:2]
    return fields


def _scratch_bytes(space: Workspace) -> int:
    """A smaller workspace only leaves room for fewer cuts."""
    if space.given_bytes is None:
        return _MOST_SCRATCH_BYTES
    room = space.given_bytes - space.reserved_bytes - SCRATCH_ALIGNMENT
    return smaller(room, _MOST_SCRATCH_BYTES)


def _may_split(problem: AttentionProblem) -> bool:
    """A cut changes a result's last bits."""
    if problem.batch_invariant or problem.softmax_stats is not None:
        return False
    has_room = _scratch_bytes(problem.workspace) >= _LEAST_SCRATCH_BYTES
    return has_room and kv_capacity(problem) > _MOST_UNSPLIT_KEYS


def is_short_of_scratch(problem: AttentionProblem) -> bool:
    is_small = _scratch_bytes(problem.workspace) < _MOST_SCRATCH_BYTES
    return is_small and kv_capacity(problem) > _MOST_UNSPLIT_KEYS


def _may_share_pages(problem: AttentionProblem) -> bool:
    """A group's tokens must all see the whole prefix alike, wherever they stand after it."""
    table = problem.page_table
    if table is None or table.strides[1] or problem.alibi or has_custom_mask(problem):
        return False
    return problem.window_left is None and problem.chunk_size is None


def finds_prefixes(problem: AttentionProblem) -> bool:
    return _may_share_pages(problem) and _may_split(problem)


def _split_fields(problem: AttentionProblem, kernel_value_dim: int) -> dict[str, FieldValue]:
    query = problem.query
    record_bytes = query.shape[1] * (4 * kernel_value_dim + 8)
    fields: dict[str, FieldValue] = {
        "num_records": (_scratch_bytes(problem.workspace) - RECORDS_START) // record_bytes
    }
    if finds_prefixes(problem):
        fields["query"] = Address.of(query, 16)
        fields["q_token_bytes"], fields["q_head_bytes"] = query.stride_bytes[:2]
    return fields


def select(problem: AttentionProblem, device: Device, index: HopperIndex) -> Selection:
    check_features(problem, HONOURS, "prefill")
    kernel = index.find(problem, Phase.PREFILL, problem.max_q_len * problem.group_size)
    check_layouts(problem)
    tokens, num_heads, _ = problem.query.shape
    if problem.batch_size == 0 or num_heads == 0:
        return Selection(launches=())

    key = KEY.unpack(kernel.key)
    tile_rows = 8 * key["tile_q_by_8"]
    heads = _choose_heads_per_tile(problem, tile_rows)
    tokens_per_tile = tile_rows // heads
    # A cluster's CTAs divide either the columns or the tokens.
    column_parts = _column_parts(problem, device, kernel)
    pairs_heads = column_parts == 1 and _can_pair_heads(problem, heads)
    ctas = (
        1
        if column_parts > 1
        else _choose_cluster_size(problem, device, tokens_per_tile, pairs_heads)
    )
    thin_ctas = ctas if pairs_heads else 1
    is_mixed = _is_chunk_among_decodes(problem, tokens_per_tile)
    most_tiles = (tokens // (ctas * tokens_per_tile) + problem.batch_size) * (num_heads // heads)
    if larger(2 * most_tiles, tokens) >= 1 << 30:
        raise BatchTooLargeError(
            f"{problem.query.name} of shape {problem.query.shape} is too large for one launch. "
            "Split the batch."
        )
    key_bytes = (problem.key.shape[-1] + problem.value.shape[-1]) * problem.key.dtype.itemsize
    may_split = _may_split(problem)
    fields = {
        **gqa_fields(problem),
        **(_split_fields(problem, HEAD_DIM_STEP * key["value_dim_by_16"]) if may_split else {}),
        **_option_fields(problem),
        **mask_fields(problem),
        **_loader_fields(problem, key, ctas),
        "q_map": _query_map(
            problem.query, HEAD_DIM_STEP * key["head_dim_by_16"], heads, tokens_per_tile
        ),
        "heads_per_tile": heads,
        "inverse_heads_per_tile": -(-(1 << 16) // heads),
        "tokens_per_tile": tokens_per_tile,
        "head_tiles": num_heads // heads,
        "head_tiles_per_kv_head": problem.group_size // heads,
        "l2_keys": (_L2_BYTES_BESIDE_DECODES if is_mixed else _L2_BYTES_FOR_KV) // key_bytes,
        "saturating_clusters": math.ceil(
            _SATURATING_SHARE * device.sm_count / (thin_ctas * column_parts)
        ),
        "thin_cost": _THIN_COST[problem.query.dtype.itemsize],
        "pairs_heads": thin_ctas - 1,
        "finds_prefixes": smaller(problem.batch_size - 1, 1) if _may_share_pages(problem) else 0,
        "schedule": int(bool(problem.window_left or problem.chunk_size or not problem.causal)),
    }
    # Each address costs host time. V's ends are gathered even beside TMA.
    if uses_tma(problem):
        del fields["key"]
    if problem.kv_offsets is not None:
        fields.pop("kv_lens", None)
    ctas *= column_parts
    clusters = device.sm_count // ctas
    grid = (ctas * (clusters if may_split else smaller(most_tiles, clusters)), 1, 1)
    launch = LaunchSpec(kernel, grid, PrefillParams, fields, problem.pdl, (ctas, 1, 1))
    if not may_split:
        return with_scratch(problem, [launch], _COUNTER_BYTES, may_outgrow=True)
    return with_scratch(problem, [launch], _scratch_bytes(problem.workspace), SCRATCH_ALIGNMENT)
