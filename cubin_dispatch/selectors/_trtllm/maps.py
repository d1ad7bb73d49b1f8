"""The tensor maps that a trtllm-gen kernel expects. Axes run from the innermost."""

from collections.abc import Sequence

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import Address, FieldValue, TensorMap, tensor_map_dtype
from cubin_dispatch._core.problem import AttentionProblem, DType, Operand
from cubin_dispatch.selectors._trtllm.abi import Kind
from cubin_dispatch.selectors._trtllm.choice import Choice

ALIGNMENT = 16
_PANEL_BYTES = 128  # the widest swizzle
_UNPACKING = "16U4_ALIGN16B"  # spreads 4-bit values out to a byte each
_ANY_ROW = (1 << 31) - 1


def _bits(dtype: DType) -> int:
    return 4 if dtype == DType.NVFP4 else 8 * dtype.itemsize


def _panel_columns(dtype: DType) -> int:
    return 8 * _PANEL_BYTES // _bits(dtype)


def require_aligned(operand: Operand, stride_bytes: Sequence[int]) -> None:
    if any(stride % ALIGNMENT for stride in stride_bytes):
        raise UnsupportedProblemError(
            f"{operand.name} has strides of {operand.stride_bytes[:-1]} bytes, but Blackwell "
            f"kernels need multiples of {ALIGNMENT}. Pass a tensor with aligned rows."
        )


def _tensor_map(
    operand: Operand,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    *,
    swizzled: bool = True,
    unpacks: bool = False,
    typed_as: DType | None = None,
) -> TensorMap:
    """`strides` count stored elements."""
    dtype = operand.dtype if typed_as is None else typed_as
    stride_bytes = tuple(stride * dtype.itemsize for stride in strides)
    require_aligned(operand, stride_bytes)
    width = next(size for size in (128, 64, 32, 1) if box[0] * dtype.itemsize % size == 0)
    return TensorMap(
        address=Address.of(operand, ALIGNMENT),
        dtype=_UNPACKING if unpacks else tensor_map_dtype(dtype),
        dims=tuple(dims),
        strides=stride_bytes,
        box=tuple(box),
        swizzle=f"{width}B" if swizzled or unpacks else "NONE",
        tensor_bytes=operand.tensor_bytes,
    )


def pool_pages(problem: AttentionProblem) -> int:
    """Where V is apart from K, a table with a row for each may count both kinds of page."""
    pages = problem.key.shape[0]
    if problem.window_cache:
        return pages * problem.tokens_per_page
    return pages if problem.v_starts_at_k else 2 * pages


def page_stride(pool: Operand) -> int:
    """A pool of one page is mapped as two, so even its stride is passed on."""
    return pool.strides[0] or (0 if pool.outer_stride % ALIGNMENT else pool.outer_stride)


def _query_fields(problem: AttentionProblem, choice: Choice) -> dict[str, FieldValue]:
    query, row, group = problem.query, choice.row, problem.group_size
    (tokens, heads, width), (token_stride, head_stride, _) = query.shape, query.strides
    columns, out_width = min(width, _panel_columns(query.dtype)), problem.value.width
    tile_heads = min(group, row.tile_q) if row.groups_heads else 1
    tile_tokens = row.tile_q // tile_heads
    if row.groups_heads and not row.groups_tokens:
        box = (columns, row.tile_q, 1, 1)
    else:
        box = (columns, tile_heads, 1, tile_tokens)
    return {
        "mNumTokensPerCtaQ": box[-1],
        "tmaQ_": _tensor_map(
            query,
            (width, tile_heads, heads // tile_heads, tokens),
            (head_stride, tile_heads * head_stride, token_stride),
            box,
        ),
        "tmaO_": _tensor_map(
            problem.out,
            (out_width, tokens, problem.num_kv_heads, group, 1),
            (heads * out_width, out_width, problem.num_kv_heads * out_width, 0),
            (columns, row.tile_q, 1, 1, 1),
            typed_as=query.dtype,
        ),
    }


def _ragged_fields(
    problem: AttentionProblem, choice: Choice, columns: int
) -> dict[str, FieldValue]:
    fields: dict[str, FieldValue] = {"mReshapeFactorKv": 1}
    for name, pool in (("tmaK_", problem.key), ("tmaV_", problem.value)):
        (_, heads, tokens, width), (_, head_stride, token_stride, _) = pool.shape, pool.strides
        fields[name] = _tensor_map(
            pool,
            (width, tokens, heads, 1),
            (token_stride, head_stride, 0),
            (columns * _bits(problem.key.dtype) // _bits(pool.dtype), choice.row.tile_kv, 1, 1),
            swizzled=problem.query.dtype == problem.key.dtype,
        )
    return fields


def _sparse_fields(problem: AttentionProblem, columns: int) -> dict[str, FieldValue]:
    key, width = problem.key, problem.key.width
    page = 1 if problem.window_cache else problem.tokens_per_page
    dims, strides = (width, page, 1, pool_pages(problem)), (width, 0, page * width)
    fields: dict[str, FieldValue] = {
        "mReshapeFactorKv": 1,
        "tmaV_": _tensor_map(key, dims, strides, (columns, 1, 1, 1)),
    }
    for name, pool in (("tmaK_", key), ("tmaKSlidingWindowKvPool_", problem.window_cache)):
        if pool is not None:
            fields[name] = _tensor_map(pool, (width, _ANY_ROW), (width,), (columns, 1))
    return fields


def _scale_map(problem: AttentionProblem, scales: Operand, box_tokens: int) -> TensorMap:
    """A token has too few scales to be a row of a map, so several tokens make one."""
    _, heads, page, blocks = scales.shape
    tokens = min(_PANEL_BYTES // blocks, box_tokens)
    return _tensor_map(
        scales,
        (tokens * blocks, page // tokens, heads, pool_pages(problem)),
        (tokens * blocks, scales.strides[1], page_stride(scales)),
        (tokens * blocks, box_tokens // tokens, 1, 1),
        swizzled=False,
    )


def _paged_fields(problem: AttentionProblem, choice: Choice, columns: int) -> dict[str, FieldValue]:
    key, width, page = problem.key, problem.key.width, problem.tokens_per_page
    box_tokens, is_nvfp4 = min(page, choice.row.tile_kv), key.dtype == DType.NVFP4
    unpacks = is_nvfp4 and width >= 128 and choice.kind == Kind.SWAP
    swizzled, per_element = problem.query.dtype == key.dtype, 2 if is_nvfp4 and not unpacks else 1
    fold = 1  # narrow rows that follow one another are read as fewer, longer ones
    if not (swizzled or unpacks) and key.strides[2] == problem.value.strides[2] == key.shape[-1]:
        fold = max(min(128 // width, box_tokens, 8 * _PANEL_BYTES // (width * _bits(key.dtype))), 1)
    fields: dict[str, FieldValue] = {"mReshapeFactorKv": fold}
    for name, pool in (("tmaK_", key), ("tmaV_", problem.value)):
        fields[name] = _tensor_map(
            pool,
            (fold * width // per_element, page // fold, problem.num_kv_heads, pool_pages(problem)),
            (fold * pool.strides[2], pool.strides[1], page_stride(pool)),
            (fold * columns // per_element, box_tokens // fold, 1, 1),
            swizzled=swizzled,
            unpacks=unpacks,
        )
    for name, scales in zip(("tmaKSf_", "tmaVSf_"), problem.kv_scales or (), strict=False):
        fields[name] = _scale_map(problem, scales, box_tokens)
    return fields


def map_fields(problem: AttentionProblem, choice: Choice) -> dict[str, FieldValue]:
    """The maps, and the two params fields that tell the kernel how they are cut."""
    columns = min(problem.key.width, 128, _panel_columns(problem.key.dtype))
    if problem.sparse_rows:
        keys = _sparse_fields(problem, columns)
    elif problem.page_table:
        keys = _paged_fields(problem, choice, columns)
    else:
        keys = _ragged_fields(problem, choice, columns)
    return {**_query_fields(problem, choice), **keys}
