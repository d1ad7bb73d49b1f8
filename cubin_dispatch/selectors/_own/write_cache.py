"""Lays a cache write out over a GPU. Every family calls this with its own build of the kernel."""

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import Address, FieldValue, Kernel, LaunchSpec, Number, Selection
from cubin_dispatch._core.problem import CachePart, DType, Operand, Scalar, WriteProblem
from cubin_dispatch.selectors._own.write_cache_abi import WriteCacheParams

_CHUNK_VALUES = 8  # a thread's
_MOST = 1 << 31  # the kernel counts in 32 bits, and takes larger indices for negative ones
_WIDE, _NARROW = (DType.BF16, DType.FP16), (DType.E4M3, DType.E5M2)


def _check_dtypes(part: CachePart) -> None:
    source, pool = part.source, part.pool
    for x in (source, pool):
        if x.dtype not in _WIDE + _NARROW:
            is_bytes = x.dtype == DType.NVFP4
            raise UnsupportedProblemError(
                f"A cache write cannot take {x.name} in {'uint8' if is_bytes else x.dtype}. It can "
                "be bf16, fp16, e4m3 or e5m2."
                + " If those bytes hold FP8, view them as that; NVFP4 is not written."
                * is_bytes
            )
    if source.dtype in _NARROW and source.dtype != pool.dtype:
        raise UnsupportedProblemError(
            f"{source.name} is {source.dtype}, and {pool.name} is {pool.dtype}, but 8-bit values "
            "are only copied. Pass them in the cache's dtype, or in bf16 or fp16."
        )
    if source.dtype in _NARROW and part.scale and part.scale.source:
        raise UnsupportedProblemError(
            f"{source.name} is {source.dtype} already, and 8-bit values are only copied. Leave "
            f"{part.scale.source.name} out, or pass the values in bf16 or fp16."
        )


def _aligned(rows: Operand) -> Address:
    if rows.width % _CHUNK_VALUES or any(x % _CHUNK_VALUES for x in rows.strides[:-1]):
        raise UnsupportedProblemError(
            f"{rows.name} has rows of {rows.width} values and strides {rows.whole[1]}, but a cache "
            f"write needs multiples of {_CHUNK_VALUES}. Pad its rows."
        )
    return Address.of(rows, _CHUNK_VALUES * rows.dtype.itemsize)


def _part_fields(part: CachePart) -> dict[str, FieldValue]:
    _check_dtypes(part)
    source, pool, scale = part.source, part.pool, part.scale and part.scale.source
    fields: dict[str, FieldValue] = {
        "source": _aligned(source),
        "source_token_bytes": source.stride_bytes[0],
        "source_head_bytes": source.stride_bytes[1],
        "source_dtype": source.dtype,
        "pool": _aligned(pool),
        "page_bytes": pool.stride_bytes[0],
        "head_bytes": pool.stride_bytes[1],
        "token_bytes": pool.stride_bytes[2],
        "pool_dtype": pool.dtype,
        "row_chunks": source.width // _CHUNK_VALUES,
        "converts": int(scale is not None or source.dtype != pool.dtype),
        "scale": Number(scale.name, scale.slot) if isinstance(scale, Scalar) else 1.0,
    }
    if isinstance(scale, Operand):
        fields |= {"scale_tensor": Address.of(scale), "scale_stride": scale.strides[0]}
    return fields


def _within_reach(count: int, what: str, operand: Operand) -> int:
    if count >= _MOST:
        raise UnsupportedProblemError(
            f"{operand.name} has {count} {what}, but a cache write takes fewer than 2 ** 31. "
            "Split it."
        )
    return count


def _index_fields(problem: WriteProblem) -> dict[str, FieldValue]:
    fields: dict[str, FieldValue] = {}
    for name in ("positions", "requests", "page_offsets", "page_table"):
        if indices := getattr(problem, name):
            _within_reach(indices.shape[0], "entries", indices)
            fields |= {name: Address.of(indices), f"{name}_dtype": indices.dtype}
    if problem.page_offsets and problem.page_table:
        fields["num_requests"] = problem.page_offsets.shape[0] - 1
        fields["table_width"] = problem.page_table.shape[0]
    return fields


def select(problem: WriteProblem, kernel: Kernel, *, pdl: bool) -> Selection:
    first = problem.parts[0]
    tokens, (pages, heads, tokens_per_page, _) = first.source.shape[0], first.pool.shape
    _within_reach(pages * tokens_per_page, "slots", first.pool)
    fields, blocks = _index_fields(problem), []
    for prefix, part in zip("kv", problem.parts, strict=False):
        fields |= {f"{prefix}_{name}": value for name, value in _part_fields(part).items()}
        chunks = tokens * heads * (part.source.width // _CHUNK_VALUES)
        blocks.append(-(-_within_reach(chunks, "runs of 8 values", part.source) // kernel.threads))
    if 0 in (tokens, pages):
        return Selection(launches=())
    fields |= {
        "k_blocks": blocks[0],
        "num_tokens": tokens,
        "num_heads": heads,
        "num_pages": pages,
        "tokens_per_page": tokens_per_page,
    }
    return Selection((LaunchSpec(kernel, (sum(blocks), 1, 1), WriteCacheParams, fields, pdl),))
