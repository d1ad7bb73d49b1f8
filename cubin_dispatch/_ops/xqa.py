"""From XQA's tensors, which have an axis for beams, to a decode problem.

The views are taken here, once for a plan, and not by torch at every call.
"""

from dataclasses import replace

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import AttentionProblem, Operand
from cubin_dispatch._ops.call import Call
from cubin_dispatch._ops.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    SINK_DTYPES,
    fold_leading_axes,
    integer,
    require_shape,
    with_axes,
)
from cubin_dispatch._ops.decode import DECODE, describe_decode
from cubin_dispatch._ops.signature import Arguments


def _view_as(call: Call, operand: Operand) -> None:
    layout = replace(call.layout(operand.slot), shape=operand.shape, strides=operand.strides)
    setattr(call.given, operand.slot, layout)


def _without_beams(operand: Operand) -> Operand:
    if operand.shape[1] != 1:
        raise UnsupportedProblemError(
            f"{operand.name} has shape {list(operand.shape)}, but its second axis counts beams, "
            "and must be 1. Make each beam a request."
        )
    return with_axes(operand, 0, *range(2, len(operand.shape)))


def _as_tokens(rows: Operand, q_len: int) -> Operand:
    """[tokens, heads, head_dim]."""
    has_drafts = len(rows.shape) == 5 and rows.shape[2] == q_len
    if not (has_drafts or (len(rows.shape) == 4 and q_len == 1)):
        axes = "requests, 1" if q_len == 1 else f"requests, 1, {q_len}"
        raise InvalidArgumentError(
            f"{rows.name} has shape {list(rows.shape)}, but with q_seq_len={q_len} and no "
            f"q_cu_seq_lens it must be [{axes}, heads, head_dim]."
        )
    rows = _without_beams(rows)
    return fold_leading_axes(rows) if has_drafts else rows


def _describe(given: Arguments) -> AttentionProblem:
    call = Call(given)
    query, out = (call.operand(slot, FLOAT_DTYPES) for slot in ("query", "out"))
    if given.q_offsets is None:
        q_len = integer("q_seq_len", given.q_len, least=1)
        query, out = _as_tokens(query, q_len), _as_tokens(out, q_len)
        _view_as(call, query)
        _view_as(call, out)
    if len((kv_lens := call.operand("kv_lens", INDEX_DTYPES, packed_rows=False)).shape) == 2:
        _view_as(call, _without_beams(kv_lens))
    kv_heads = integer("num_kv_heads", given.num_kv_heads, least=1)
    if (sinks := call.optional("sinks", SINK_DTYPES)) is not None and len(sinks.shape) == 2:
        require_shape(sinks, (kv_heads, sinks.shape[1]), "a row for each of num_kv_heads")
        _view_as(call, fold_leading_axes(sinks))
    given.softmax_scale_factor = (sum(query.shape[-1:]) or 1) ** -0.5

    problem = describe_decode(given)
    for name, found in (
        ("num_kv_heads", problem.num_kv_heads),
        ("page_size", problem.key.shape[2]),
    ):
        if (told := getattr(given, name)) != found:
            raise InvalidArgumentError(
                f"{name}={told!r}, but k_cache has {found} under kv_layout={given.kv_layout!r}. "
                "Check both."
            )
    return problem._replace(
        key=problem.key._replace(name="k_cache"), value=problem.value._replace(name="v_cache")
    )


XQA = DECODE._replace(name="xqa", describe=_describe)
