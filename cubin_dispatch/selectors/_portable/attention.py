"""Lays decode, prefill and MLA out over any GPU. The kernel cuts the keys by the real lengths.

Requests with few query rows are bound by memory, and go to the *thin* tile. The others go to the
*full* tile. A batch that may hold both gets a launch of each.
"""

from typing import NamedTuple

from cubin_dispatch._core.errors import BatchTooLargeError
from cubin_dispatch._core.launch import Address, FieldValue, LaunchSpec, Selection
from cubin_dispatch._core.problem import AttentionProblem, Device, DType, Operand, Phase, Scale
from cubin_dispatch._core.sizes import larger, smaller
from cubin_dispatch.selectors._own.fields import (
    MAX_TOKENS,
    addresses,
    gqa_fields,
    kv_capacity,
    mask_fields,
    reciprocal_of,
    with_scratch,
)
from cubin_dispatch.selectors._portable import abi, checks
from cubin_dispatch.selectors._portable.index import THIN_ROWS, PortableIndex, Tile
from cubin_dispatch.selectors._portable.mla import key_width, mla_fields

_MOST_THIN_ROWS = 2 * THIN_ROWS
_LEAST_L2_BYTES = 4 << 20  # assumed where the device is not there to ask
# The factor, mask and carry of widen_two, in kernels/portable/attention/products.cuh.
_WIDENING = {DType.E4M3: (1 << 7, 0xBF80BF80, 0x00800080), DType.E5M2: (1 << 8, 0xFF00FF00, 0)}
_WIDENED_E4M3_UNIT = 256
# Scratch is laid out in kernels/portable/schedule.cuh.
_HEADER_BYTES, _MOST_SCRATCH_BYTES, _MOST_RECORDS = 16, 31 << 20, 1 << 25
_MOST_SPLITS, _MOST_UNCUT_KEYS = 512, 256
# With invariance: the keys in a chunk, and how many chunks, which is fewer for large records.
_CHUNK_KEYS, _FEWEST_CHUNKS, _MOST_CHUNKS, _CHUNK_COLUMNS = 512, 4, 16, 1 << 17
_UNSPLIT_WAVES = 8  # with so many, the last one's idle SMs cost less than a second launch


class _Part(NamedTuple):
    """A launch, and the requests that it serves."""

    tile: Tile
    least_q_len: int = 0
    most_q_len: int = MAX_TOKENS


def _divide_batch(problem: AttentionProblem, thin: Tile, full: Tile) -> list[_Part]:
    thin_q_len = _MOST_THIN_ROWS // problem.group_size
    if problem.batch_invariant:  # the tiles round differently, so the model alone chooses
        is_thin = problem.phase == Phase.DECODE or (problem.phase == Phase.MLA and thin_q_len > 0)
        return [_Part(thin if is_thin else full)]
    if problem.max_q_len <= thin_q_len:
        return [_Part(thin)]
    is_even = problem.query.shape[0] >= problem.max_q_len * problem.batch_size
    if thin_q_len == 0 or problem.q_offsets is None or is_even:
        return [_Part(full)]
    return [_Part(full, least_q_len=thin_q_len + 1), _Part(thin, most_q_len=thin_q_len)]


def _call_fields(problem: AttentionProblem, device: Device) -> dict[str, FieldValue]:
    query, key, group = problem.query, problem.key, problem.group_size
    if key.dtype == DType.E4M3:
        q_scale, *kv_scales = problem.input_scales
        k_scale, v_scale = (
            Scale(x and x.source, (x.factor if x else 1.0) * _WIDENED_E4M3_UNIT) for x in kv_scales
        )
        problem = problem._replace(input_scales=(q_scale, k_scale, v_scale))
    group_reciprocal, group_log2 = reciprocal_of(group)
    fields: dict[str, FieldValue] = {
        **(mla_fields if problem.phase == Phase.MLA else gqa_fields)(problem),
        **mask_fields(problem),
        **addresses(problem, "kv_offsets", "draft_mask"),
        "query": Address.of(query, 4),
        "q_token_stride": query.strides[0],
        "q_head_stride": query.strides[1],
        "q_dtype": query.dtype,
        "num_kv_heads": problem.num_kv_heads,
        "group_size": group,
        "group_size_log2": group_log2,
        "group_reciprocal": group_reciprocal,
        "chunk_mask": -min(problem.chunk_size or 0, MAX_TOKENS),
        "l2_keys": max(device.l2_bytes, _LEAST_L2_BYTES) // 3 // _key_bytes(problem),
    }
    if problem.phase == Phase.PREFILL and problem.q_offsets is not None:
        fields["max_q_len"] = MAX_TOKENS  # prefill takes it as a hint
    if problem.draft_mask is not None:
        fields["draft_mask_token_stride"] = problem.draft_mask.strides[0]
    names = ("widening_factor", "widening_mask", "widening_carry")
    fields.update(zip(names, _WIDENING.get(key.dtype, ()), strict=False))
    return fields


def _key_bytes(problem: AttentionProblem) -> int:
    """Of one key of one head, with its value."""
    width = key_width(problem) + problem.value.width * (problem.phase != Phase.MLA)
    return width * problem.key.dtype.itemsize


def _record_bytes(problem: AttentionProblem) -> int:
    return 16 + 4 * problem.value.width


def _most_items(problem: AttentionProblem, tile: Tile, q_len: int) -> int:
    """Before any keys are cut."""
    rows = problem.query.shape[0] * problem.group_size
    each = -(-q_len * problem.group_size // tile.rows)
    tiles = smaller(rows // tile.rows + problem.batch_size, each * problem.batch_size)
    return larger(tiles, 1) * problem.num_kv_heads


def _chunk_fields(problem: AttentionProblem, tile: Tile) -> dict[str, int]:
    """See kernels/common/kv_chunks.cuh. Prefill is not cut, since its chunks may be any."""
    tokens, heads, _ = problem.query.shape
    most = min(max(_CHUNK_COLUMNS // (heads * problem.value.width), _FEWEST_CHUNKS), _MOST_CHUNKS)
    # A limit that no length reaches changes no result, and would only take memory.
    chunks = smaller(most, (kv_capacity(problem) + tile.keys + _CHUNK_KEYS // 2) // _CHUNK_KEYS)
    if problem.phase == Phase.PREFILL or chunks <= 1:
        return {}
    if tokens * heads * chunks >= _MOST_RECORDS:
        raise BatchTooLargeError(
            f"{problem.query.name} of shape {problem.query.shape} is too large for one "
            "batch-invariant launch. Split the batch."
        )
    return {
        "chunk_tiles": _CHUNK_KEYS // tile.keys,
        "most_chunks": chunks,
        "num_records": tokens * heads * chunks,
    }


def _split_fields(problem: AttentionProblem, tile: Tile, resident: int) -> dict[str, int]:
    """A smaller workspace only leaves room for fewer cuts."""
    is_thin, space = tile.rows == THIN_ROWS, problem.workspace
    least_tiles = 2 if is_thin else _MOST_UNCUT_KEYS // tile.keys
    uncut_tiles = max(least_tiles, _MOST_UNCUT_KEYS // tile.keys)
    capacity = kv_capacity(problem)
    if problem.window_left is not None and problem.causal and problem.draft_mask is None:
        capacity = smaller(capacity, problem.window_left + tile.rows + 1)
    if capacity <= uncut_tiles * tile.keys:
        return {}
    tokens, heads, _ = problem.query.shape
    if not is_thin and tokens * heads >= _UNSPLIT_WAVES * resident * tile.rows:
        return {}
    room = _MOST_SCRATCH_BYTES
    if space.given_bytes is not None:
        room = smaller(room, space.given_bytes - space.reserved_bytes - 2 * _HEADER_BYTES)
    if room < 2 * heads * _record_bytes(problem):
        return {}
    # More than any length in the table can use, so that the table's width changes no result.
    most = smaller(_MOST_SPLITS, capacity // (least_tiles * tile.keys) + 2)
    return {
        "most_uncut_tiles": uncut_tiles,
        "least_split_tiles": least_tiles,
        "most_chunks": most,
        "num_records": smaller(room // _record_bytes(problem), larger(tokens, 1) * heads * most),
    }


def _has_plain_tiles(problem: AttentionProblem, tile: Tile) -> bool:
    """See RunLoader, in kernels/portable/attention/loader.cuh."""
    if problem.soft_cap or problem.alibi or tile.rows == THIN_ROWS:
        return False
    if (q_scale := problem.input_scales[0]) and isinstance(q_scale.source, Operand):
        return False  # the heads may differ
    table, warp_rows = problem.page_table, 32 * tile.keys // tile.kernel.threads
    if table and (table.shape[1] > 1 or problem.tokens_per_page % warp_rows):
        return False
    for pool, width in zip((problem.key, problem.value), tile.widths, strict=True):
        page_bytes, _, token_bytes, _ = pool.stride_bytes
        if token_bytes * (problem.tokens_per_page + 1) >= 1 << 32 or (
            table and page_bytes >= 1 << 32
        ):
            return False
        if pool.shape[0] == 0 or 2 * pool.width < width:
            return False
    return True


def _lay_out(
    problem: AttentionProblem,
    device: Device,
    index: PortableIndex,
    part: _Part,
    call_fields: dict[str, FieldValue],
) -> tuple[list[LaunchSpec], int]:
    """A part's launches, and their number of records."""
    tile, q_len = part.tile, smaller(problem.max_q_len, part.most_q_len)
    resident, items = device.sm_count * tile.ctas_per_sm, _most_items(problem, tile, q_len)
    if problem.batch_invariant:
        cuts = _chunk_fields(problem, tile)
    else:
        cuts = _split_fields(problem, tile, resident)
    tile_bytes = tile.keys * _key_bytes(problem)
    rows = smaller(q_len * problem.group_size, tile.rows)
    fields: dict[str, FieldValue] = {
        **call_fields,
        **cuts,
        "least_q_len": part.least_q_len,
        "most_q_len": part.most_q_len,
        "tile_rows_log2": tile.rows.bit_length() - 1,
        "tile_keys_log2": tile.keys.bit_length() - 1,
        "has_plain_tiles": int(_has_plain_tiles(problem, tile)),
        "resident_ctas": resident,
        "start_cost": (32 << 10) / tile_bytes,
        "record_cost": (rows * _record_bytes(problem) * 2 + (16 << 10)) / tile_bytes,
    }
    # More CTAs than fit let the GPU balance the items, but each CTA reads all the lengths.
    reads, least_waves = (512, 1) if tile.rows == THIN_ROWS else (2048, 4)
    most_ctas = resident * larger(reads // problem.batch_size, least_waves)
    ctas = smaller(larger(2 * items, resident) if cuts else items, most_ctas)
    launches = [LaunchSpec(tile.kernel, (ctas, 1, 1), abi.AttentionParams, fields, pdl=False)]
    if cuts:
        tokens, heads, _ = problem.query.shape
        combine = index.kernels[abi.COMBINE_KEY]
        grid = (2 * smaller(device.sm_count, larger(tokens, 1) * heads), 1, 1)
        launches.append(LaunchSpec(combine, grid, abi.AttentionParams, fields, pdl=False))
    return launches, cuts.get("num_records", 0)


def select(problem: AttentionProblem, device: Device, index: PortableIndex) -> Selection:
    checks.check_features(problem)
    thin, full = index.tiles_for(problem)
    checks.check_operands(problem)
    if problem.batch_size == 0 or problem.group_size == 0:
        return Selection(launches=())

    fields, launches, records = _call_fields(problem, device), [], 0
    for part in _divide_batch(problem, thin, full):
        its_launches, its_records = _lay_out(problem, device, index, part, fields)
        launches += its_launches
        records = larger(records, its_records)
    if not any("num_records" in launch.fields for launch in launches):
        return Selection(tuple(launches))
    return with_scratch(problem, launches, _HEADER_BYTES + records * _record_bytes(problem))
