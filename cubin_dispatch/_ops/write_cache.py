"""From new tokens, a cache and their places in it to a WriteProblem.

The cache is `out`, or the pair of `out` and `value_out`, which every signature lists side by side.
An MLA cache's latent part takes K's place, and its rotary part V's.
"""

import torch

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._core.problem import CachePart, DType, Operand, WriteProblem
from cubin_dispatch._ops.call import Call
from cubin_dispatch._ops.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    one_of,
    require_distinct_elements,
    require_shape,
    with_unit_axis,
)
from cubin_dispatch._ops.input_scales import describe_input_scales
from cubin_dispatch._ops.paged import describe_cache
from cubin_dispatch._ops.signature import Arguments, Operation, Result

_INDICES = {torch.int64: DType.INT64, **INDEX_DTYPES}
_SIZED = ("key", "value", "positions", "requests", "page_table", "page_offsets", "kv_lens")


def _for_each_token(call: Call, slot: str, source: Operand) -> Operand:
    indices = call.operand(slot, _INDICES)
    require_shape(indices, source.shape[:1], f"one for each token of {source.name}")
    return indices


def _problem(call: Call, *parts: CachePart) -> WriteProblem:
    for part in parts:
        require_distinct_elements(part.pool)
    one_of("pdl", call.given.pdl, (False, True))
    positions = _for_each_token(call, "positions", parts[0].source)
    if "requests" not in call.given.signature.operands:
        return WriteProblem(parts, positions, pdl=bool(call.given.pdl))
    requests = _for_each_token(call, "requests", parts[0].source)
    table = call.operand("page_table", _INDICES, "pages")
    offsets = call.operand("page_offsets", _INDICES)
    lengths = call.operand("kv_lens", _INDICES, "requests")
    require_shape(offsets, (lengths.shape[0] + 1,), f"one more than {lengths.name} has")
    return WriteProblem(parts, positions, requests, offsets, table, bool(call.given.pdl))


def _describe_kv(given: Arguments) -> WriteProblem:
    call, axes = Call(given), "tokens, KV heads, head_dim"
    key, value = (call.operand(slot, FLOAT_DTYPES, axes) for slot in ("key", "value"))
    pools = describe_cache(call, call.name("out"), "out", "value_out")
    if given.value_out is ... and given.out.shape[1] == 1:
        raise InvalidArgumentError(
            f"{pools[0].name} has shape {list(given.out.shape)}, so K and V would overwrite each "
            "other. Its axis 1 must have size 2."
        )
    for source, pool in zip((key, value), pools, strict=True):
        meaning = f"the tokens of {key.name}, with the KV heads and head_dim of {pool.name}"
        require_shape(source, (key.shape[0], pool.shape[1], pool.shape[3]), meaning)
    _, *scales = describe_input_scales(call, key, pools[0])
    return _problem(call, *map(CachePart, (key, value), pools, scales))


def _latent_pool(call: Call, slot: str, name: str) -> Operand:
    pool = call.operand(slot, FLOAT_DTYPES, "pages, tokens per page, width", name)
    if pool.shape[1] == 0:
        raise InvalidArgumentError(f"{name} has shape {list(pool.shape)}: its pages are empty.")
    return pool


def _columns_for(pool: Operand, sources: list[Operand]) -> list[Operand]:
    """The sources lie side by side in each row."""
    widths = [source.shape[1] for source in sources]
    names = " and ".join(source.name for source in sources)
    require_shape(pool, (*pool.shape[:2], sum(widths)), f"as wide as {names}")
    return [
        pool._replace(shape=(*pool.shape[:2], width), offset_bytes=start * pool.dtype.itemsize)
        for start, width in zip((0, widths[0]), widths, strict=False)
    ]


def _describe_latent(given: Arguments) -> WriteProblem:
    call, is_whole = Call(given), given.value_out is ...
    slots = ("key",) if is_whole and given.value is None else ("key", "value")
    sources = [call.operand(slot, FLOAT_DTYPES, "tokens, width") for slot in slots]
    first, name = sources[0], call.name("out")
    if first.shape[1] == 0:
        raise InvalidArgumentError(f"{first.name} has shape {list(first.shape)}, with no columns.")
    if is_whole:
        require_distinct_elements(whole := _latent_pool(call, "out", name))
        pools = _columns_for(whole, sources)
    else:
        is_pair = "value_out" not in given.spelling
        names = (f"{name}[0]", f"{name}[1]") if is_pair else (name, call.name("value_out"))
        pools = [_latent_pool(call, *x) for x in zip(("out", "value_out"), names, strict=True)]
        require_shape(
            pools[1], (*pools[0].shape[:2], pools[1].shape[2]), f"the pages of {names[0]}"
        )
    for source, pool in zip(sources, pools, strict=True):
        meaning = f"the tokens of {first.name}, with the width of {pool.name}"
        require_shape(source, (first.shape[0], pool.shape[2]), meaning)
    parts = [
        (with_unit_axis(source, 1), with_unit_axis(pool, 1))
        for source, pool in zip(sources, pools, strict=True)
        if source.shape[1]
    ]
    _, scale, _ = describe_input_scales(call, *parts[0])
    return _problem(call, *(CachePart(*part, scale) for part in parts))


def _results(given: Arguments) -> tuple[Result, Result]:
    """The call makes neither."""
    return ((0,), torch.uint8), ((0,), torch.uint8)


def _varying_axes(given: Arguments) -> dict[str, slice]:
    return dict.fromkeys(_SIZED, slice(1))


WRITE_CACHE = Operation("write_cache", _describe_kv, _results, _varying_axes)
WRITE_MLA_CACHE = Operation("write_mla_cache", _describe_latent, _results, _varying_axes)
