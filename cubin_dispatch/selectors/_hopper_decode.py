"""Lays a paged decode out over a Hopper GPU.

Nothing here depends on the lengths or on a bound for them: the kernel divides the keys itself.
"""

from dataclasses import dataclass

from .._abi.hopper import KEY, KernelParams, Phase
from .._errors import UnsupportedProblemError
from .._launch import Address, FieldValue, Kernel, LaunchSpec, Selection
from .._problem import Device, Problem
from ._hopper_index import HEAD_DIM_STEP, HopperIndex
from ._hopper_operands import (
    check_layouts,
    fits_tensor_map,
    kv_capacity,
    operand_fields,
    pool_tensor_map,
)

MATH_WARPS = 4
_SMALLEST_TMA_PAGE = 8  # one period of the swizzle
_PREFETCH_TILES = 3
_MERGE_SLOWDOWN = 1.0
_EVICT_FIRST = 1
_EARLY_TRIGGER = 1
_CTAS_PER_SM = 1
_MAX_GRID_YZ = 65535
_SCRATCH_ALIGNMENT = 16


@dataclass(frozen=True)
class _Tiling:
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


def _choose_heads_per_cta(problem: Problem, device: Device, free_warps: int) -> int:
    """Neighbouring heads make longer DRAM reads and fewer pieces of work, but wider merges."""
    heads = free_warps
    while heads > 1 and (
        problem.num_kv_heads % heads
        or 2 * problem.batch_size * problem.num_kv_heads < heads * device.sm_count
    ):
        heads //= 2
    return heads


def _choose_tiling(problem: Problem, device: Device, kernel: Kernel, query_rows: int) -> _Tiling:
    key = KEY.unpack(kernel.key)
    warp_rows = 1 << key["tile_q_log2"]
    row_tiles = min(1 << (-(-query_rows // warp_rows) - 1).bit_length(), MATH_WARPS)
    return _Tiling(
        head_dim=key["head_dim_by_16"] * HEAD_DIM_STEP,
        warp_rows=warp_rows,
        tile_rows=1 << key["tile_kv_log2"],
        heads=_choose_heads_per_cta(problem, device, MATH_WARPS // row_tiles),
        row_tiles=row_tiles,
    )


def _loader_fields(problem: Problem, tiling: _Tiling) -> dict[str, FieldValue]:
    pools = (problem.key, problem.value)
    if problem.tokens_per_page < _SMALLEST_TMA_PAGE or not all(map(fits_tensor_map, pools)):
        return {"box_tokens_log2": -1}
    box_tokens = min(problem.tokens_per_page, tiling.tile_tokens)
    return {
        "box_tokens_log2": _log2(box_tokens),
        "k_map": pool_tensor_map(problem.key, tiling.head_dim, box_tokens),
        "v_map": pool_tensor_map(problem.value, tiling.head_dim, box_tokens),
        "prefetch_tiles": _PREFETCH_TILES if problem.pdl else 0,
        "evict_first": _EVICT_FIRST,
        "early_trigger": _EARLY_TRIGGER,
    }


def _check_size(problem: Problem, tiling: _Tiling, grid_rows: int) -> None:
    units = problem.batch_size * (kv_capacity(problem) // tiling.tile_tokens + 2)
    if units >= 1 << 31 or grid_rows > _MAX_GRID_YZ:
        raise UnsupportedProblemError(
            f"{problem.query.name} of shape {problem.query.shape} and a page table "
            f"for {kv_capacity(problem)} tokens a request are too large for one launch. "
            "Split the batch."
        )


def select(problem: Problem, device: Device, index: HopperIndex) -> Selection:
    query_rows = problem.group_size * problem.max_q_len
    kernel = index.find(problem, Phase.DECODE, query_rows)
    check_layouts(problem)
    if problem.batch_size == 0 or query_rows == 0:
        return Selection(launches=())

    tiling = _choose_tiling(problem, device, kernel, query_rows)
    cta_rows = tiling.row_tiles * tiling.warp_rows
    head_groups, row_groups = problem.num_kv_heads // tiling.heads, -(-query_rows // cta_rows)
    _check_size(problem, tiling, max(head_groups, row_groups))
    splits = max(1, _CTAS_PER_SM * device.sm_count // (head_groups * row_groups))

    # The format is that of Records, in kernels/partials.cuh.
    partial_row_bytes = 16 + 4 * tiling.head_dim
    record_bytes = 16 + tiling.heads * cta_rows * partial_row_bytes
    scratch_bytes = splits * head_groups * row_groups * record_bytes if splits > 1 else 0
    merged_bytes = tiling.heads * min(query_rows, cta_rows) * partial_row_bytes
    stage_bytes = 2 * tiling.tile_rows * tiling.head_dim * problem.key.dtype.itemsize

    workspace = problem.workspace
    fields = {
        **operand_fields(problem),
        **_loader_fields(problem, tiling),
        "scratch": Address(
            workspace.name, workspace.slot, workspace.reserved_bytes, _SCRATCH_ALIGNMENT, True
        ),
        "record_bytes": record_bytes,
        "merge_cost": _MERGE_SLOWDOWN * merged_bytes / stage_bytes,
        "heads_per_cta_log2": _log2(tiling.heads),
        "row_tiles_per_cta_log2": _log2(tiling.row_tiles),
        "tile_tokens_log2": _log2(tiling.tile_tokens),
    }
    grid = (splits, head_groups, row_groups)
    return Selection(
        launches=(LaunchSpec(kernel, grid, KernelParams, fields, problem.pdl),),
        workspace_bytes=workspace.reserved_bytes + _SCRATCH_ALIGNMENT + scratch_bytes,
    )
