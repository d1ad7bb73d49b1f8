"""From a prefill call's arguments to a problem, over a paged cache or over plain K and V."""

from typing import Any

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import AttentionProblem, Operand, Phase
from cubin_dispatch._core.sizes import larger
from cubin_dispatch._ops.attention import (
    AttentionCall,
    attention_results,
    paged_varying_axes,
    require_requests,
    unpaged_varying_axes,
)
from cubin_dispatch._ops.block_scales import describe_nvfp4, describe_sage
from cubin_dispatch._ops.call import Call, Dtypes
from cubin_dispatch._ops.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    RAGGED_DTYPES,
    integer,
    one_of,
    with_axes,
    with_unit_axis,
)
from cubin_dispatch._ops.input_scales import describe_input_scales
from cubin_dispatch._ops.masks import describe_masks
from cubin_dispatch._ops.signature import Arguments, Operation

_AXES = {"NHD": "tokens, heads, head_dim", "HND": "heads, tokens, head_dim"}


def ragged_requests(call: AttentionCall, query: Operand) -> tuple[int, int, Operand | None]:
    call.layout("q_offsets")
    return call.requests(query, larger(integer(call.name("q_len"), call.given.q_len, least=0), 1))


def kv_offsets_of(call: Call, batch_size: int) -> Operand:
    offsets = call.operand("kv_offsets", INDEX_DTYPES, "requests + 1")
    require_requests(offsets, batch_size, extra_rows=1)
    return offsets


def _chunk_size(call: Call) -> int | None:
    if call.given.chunk_size is None:
        return None
    size = integer(name := call.name("chunk_size"), call.given.chunk_size, least=1)
    if size & (size - 1):
        below = 1 << (size.bit_length() - 1)
        raise UnsupportedProblemError(
            f"{name}={size} must be a power of two, such as {below} or {2 * below}."
        )
    return size


def describe_logits(
    call: Call, query: Operand, key: Operand, batch_size: int = 1
) -> dict[str, Any]:
    """The masks and input scales of a prefill."""
    given = call.given
    one_of(call.name("causal"), given.causal, (False, True))
    chunk_size = _chunk_size(call)
    if not given.causal and chunk_size:
        raise InvalidArgumentError(
            f"{call.name('chunk_size')} goes with causal attention. "
            f"Leave it out, or pass {call.name('causal')}=True."
        )
    return {
        "chunk_size": chunk_size,
        "input_scales": describe_input_scales(call, query, key),
        **describe_masks(call, query, batch_size),
    }


def describe_prefill(given: Arguments) -> AttentionProblem:
    call = AttentionCall(given)
    query = call.operand("query", FLOAT_DTYPES, "tokens, heads, head_dim")
    key, value = call.paged_cache(query)
    batch_size, max_q_len, q_offsets = ragged_requests(call, query)
    return call.problem(
        Phase.PREFILL,
        query,
        value,
        batch_size,
        key=key,
        max_q_len=max_q_len,
        q_offsets=q_offsets,
        **call.pages(batch_size),
        kv_lens=call.kv_lens(batch_size),
        paged_kv_offsets=None if call.given.kv_offsets is None else kv_offsets_of(call, batch_size),
        **describe_nvfp4(call, query, key, value),
        **describe_logits(call, query, key, batch_size),
    )


def unpaged(
    call: AttentionCall, query: Operand, key: Operand, value: Operand
) -> tuple[Operand, Operand]:
    """Checks [tokens, heads, width] K and V, and makes a page of each."""
    if key.shape[:2] != value.shape[:2] or 0 in (*key.shape[1:], value.shape[2]):
        raise InvalidArgumentError(
            f"{key.name} has shape {list(key.shape)} and {value.name} has {list(value.shape)}; "
            "they must agree in tokens and heads, and have at least one head and one column."
        )
    key, value = (with_unit_axis(with_axes(tokens, 1, 0, 2), 0) for tokens in (key, value))
    call.check_heads(query, key)
    return key, value


def _query_and_unpaged(call: AttentionCall, dtypes: Dtypes) -> tuple[Operand, Operand, Operand]:
    one_of("kv_layout", layout := call.given.kv_layout, _AXES)
    query = call.operand("query", dtypes, _AXES["NHD"])
    key, value = (call.operand(slot, dtypes, _AXES[layout]) for slot in ("key", "value"))
    if layout == "HND":
        key, value = with_axes(key, 1, 0, 2), with_axes(value, 1, 0, 2)
    return query, *unpaged(call, query, key, value)


def describe_ragged(given: Arguments) -> AttentionProblem:
    query, key, value = _query_and_unpaged(call := AttentionCall(given), RAGGED_DTYPES)
    batch_size, max_q_len, q_offsets = ragged_requests(call, query)
    return call.problem(
        Phase.PREFILL,
        query,
        value,
        batch_size,
        key=key,
        max_q_len=max_q_len,
        q_offsets=q_offsets,
        page_table=None,
        kv_offsets=kv_offsets_of(call, batch_size),
        kv_lens=None if call.given.kv_lens is None else call.kv_lens(batch_size),
        sage=describe_sage(call),
        has_empty_rows=given.has_empty_rows,
        o_sf_scale_passthrough=given.o_sf_scale_passthrough,
        **describe_logits(call, query, key, batch_size),
    )


def _describe_single(given: Arguments) -> AttentionProblem:
    """One request, and so no index tensors."""
    query, key, value = _query_and_unpaged(call := AttentionCall(given), FLOAT_DTYPES)
    return call.problem(
        Phase.PREFILL,
        query,
        value,
        batch_size=1,
        key=key,
        max_q_len=larger(query.shape[0], 1),
        page_table=None,
        kv_lens=None,
        has_empty_rows=True,
        **describe_logits(call, query, key),
    )


PREFILL = Operation("prefill", describe_prefill, attention_results, paged_varying_axes)
RAGGED = Operation("ragged", describe_ragged, attention_results, unpaged_varying_axes)
SINGLE = Operation("single", _describe_single, attention_results, unpaged_varying_axes)
