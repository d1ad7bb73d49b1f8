"""From a wrapper's run to a problem, once its tensors are seen to be the ones planned for."""

from dataclasses import replace
from typing import Any, cast

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import AttentionProblem, Phase
from cubin_dispatch._core.sizes import larger
from cubin_dispatch._ops.attention import (
    attention_results,
    paged_varying_axes,
    unpaged_varying_axes,
)
from cubin_dispatch._ops.call import Call
from cubin_dispatch._ops.checks import FLOAT_DTYPES, TensorLayout, integer
from cubin_dispatch._ops.decode import describe_decode
from cubin_dispatch._ops.masks import refuse_alibi_with_mask
from cubin_dispatch._ops.mla import MLA
from cubin_dispatch._ops.prefill import describe_logits, describe_prefill, describe_ragged
from cubin_dispatch._ops.signature import Arguments, Operation, Result


def _mismatch(argument: str, planned: Any, found: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The plan has {argument}={planned}, but {found}. Plan for the tensors that are run."
    )


def _open(given: Arguments) -> Call:
    """As in FlashInfer, a mask overrides `causal`."""
    call = Call(given)
    if not given.alibi:  # `forward` has turned it off since the plan
        given.alibi_slopes = None
    if given.mask_bits is not None:
        given.causal = False
        refuse_alibi_with_mask(given.alibi)
    elif given.prefix_lens is not None:
        given.causal = True
    if isinstance(given.out, TensorLayout) and given.out_dtype not in (None, given.out.dtype):
        raise _mismatch(call.name("out_dtype"), given.out_dtype, f"out is {given.out.dtype}")
    return call


def _checked(call: Call, problem: AttentionProblem) -> AttentionProblem:
    planned = call.given
    query, rotary, key, value = problem.query, problem.query_rotary, problem.key, problem.value
    layout = "" if problem.phase == Phase.MLA else f" under kv_layout={planned.kv_layout!r}"
    for field, operand, found, reading in (
        ("num_qo_heads", query, query.shape[1], ""),
        ("page_size", key, planned.page_size and key.shape[2], layout),
        ("num_kv_heads", key, key.shape[1], layout),
        ("head_dim_qk", query, query.shape[2] + (rotary.width if rotary else 0), ""),
        ("head_dim_vo", value, value.width, ""),
    ):
        if found != (wanted := getattr(planned, field)):
            raise _mismatch(call.name(field), wanted, f"{operand.name} has {found}{reading}")
    for field, operand in (("q_data_type", query), ("kv_data_type", key)):
        if operand.dtype != FLOAT_DTYPES[wanted := getattr(planned, field)]:
            raise _mismatch(field, wanted, f"{operand.name} is {operand.dtype}")
    for operand, rows, needed in (
        (query, query.shape[0], planned.min_q_tokens),
        (key, key.shape[2], planned.min_kv_tokens),
    ):
        if rows < needed:
            raise InvalidArgumentError(
                f"{operand.name} has {rows} tokens, but the plan's requests reach to {needed}."
            )
    return problem


def _describe_paged_prefill(given: Arguments) -> AttentionProblem:
    return _checked(_open(given), describe_prefill(given))


def _describe_ragged(given: Arguments) -> AttentionProblem:
    return _checked(_open(given), describe_ragged(given))


def _describe_blocks(given: Arguments) -> AttentionProblem:
    """Each column of blocks is a page of `k` and `v`."""
    call, size = _open(given), given.page_size
    for slot in ("key", "value"):
        rows, tensor = call.operand(slot, FLOAT_DTYPES, "N, heads, head_dim"), call.layout(slot)
        if rows.shape[0] != given.min_kv_tokens:
            raise _mismatch("N", given.min_kv_tokens, f"{rows.name} has {rows.shape[0]} tokens")
        shape = (rows.shape[0] // size, size, *rows.shape[1:])
        strides = (size * tensor.strides[0], *tensor.strides)
        setattr(given, slot, replace(tensor, shape=shape, strides=strides))
    problem, given.min_kv_tokens = describe_prefill(given), 0
    key, value = problem.key._replace(name="k"), problem.value._replace(name="v")
    return _checked(call, problem._replace(key=key, value=value))


def _see_ahead(given: Arguments, q_len: int) -> None:
    """`is_causal` or `window_right` turned causality off. A run may have its own `q_len`."""
    if q_len == 1:  # no key is ahead, so ALiBi and Blackwell can serve it
        given.causal, given.window_right = True, None
    elif given.alibi:
        asked = "is_causal=False" if given.window_right is None else "window_right"
        raise UnsupportedProblemError(
            f"pos_encoding_mode='ALIBI' goes with causal attention, which {asked} turns off. "
            "Leave one out."
        )
    elif given.window_right == -1:  # a family that refuses it sees only that it is not causal
        given.spelling = {**given.spelling, "causal": "window_right=-1 or is_causal"}


def _describe_paged_decode(given: Arguments) -> AttentionProblem:
    call, q_len = _open(given), integer("q_len_per_req", given.q_len, least=1)
    tokens = call.operand("query", FLOAT_DTYPES, "tokens, heads, head_dim").shape[0]
    if tokens != given.batch_size * q_len:
        raise InvalidArgumentError(
            f"q has {tokens} tokens, but the plan has {given.batch_size} requests, with "
            f"q_len_per_req={q_len}."
        )
    if not given.causal:
        _see_ahead(given, q_len)
    problem = describe_decode(given)
    return _checked(call, problem._replace(**describe_logits(call, problem.query, problem.key)))


def _as_mla(given: Arguments) -> Arguments:
    given.latent_dim = given.head_dim_vo
    return given


def _describe_mla(given: Arguments) -> AttentionProblem:
    call = _open(given)
    call.operand("query", FLOAT_DTYPES, "tokens, heads, head_dim_ckv + head_dim_kpe")
    given.q_len = larger(given.q_len, 1)  # an idle step has no tokens
    return _checked(call, cast(AttentionProblem, MLA.describe(_as_mla(given))))


def _mla_results(given: Arguments) -> tuple[Result, Result]:
    return MLA.results(_as_mla(given))


_PAGED, _UNPAGED = (
    (attention_results, paged_varying_axes),
    (attention_results, unpaged_varying_axes),
)
PLANNED_DECODE = Operation("planned_decode", _describe_paged_decode, *_PAGED)
PLANNED_PREFILL = Operation("planned_prefill", _describe_paged_prefill, *_PAGED)
PLANNED_RAGGED = Operation("planned_ragged", _describe_ragged, *_UNPAGED)
PLANNED_BLOCKS = Operation("planned_blocks", _describe_blocks, *_UNPAGED)
PLANNED_MLA = Operation("planned_mla", _describe_mla, _mla_results, MLA.varying_axes)
