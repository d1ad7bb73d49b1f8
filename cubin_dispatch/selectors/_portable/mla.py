"""The kernel reads an MLA row in two parts, each from a place of its own.

The second is the rotary part if the caller keeps that apart. Of whole rows, it is whatever lies
past the widest latent part.
"""

from cubin_dispatch._core.launch import Address, FieldValue
from cubin_dispatch._core.problem import AttentionProblem, Operand
from cubin_dispatch.selectors._own.fields import gqa_fields

FIRST_COLUMNS, SECOND_COLUMNS = 512, 64


def key_width(problem: AttentionProblem) -> int:
    """With the rotary part, wherever that is."""
    return problem.key.width + (problem.key_rotary.width if problem.key_rotary else 0)


def first_width(problem: AttentionProblem) -> int:
    is_apart = problem.query_rotary or problem.key_rotary
    return problem.value.width if is_apart else min(problem.key.width, FIRST_COLUMNS)


def _columns_from(rows: Operand, column: int) -> Operand:
    return rows._replace(offset_bytes=rows.offset_bytes + column * rows.dtype.itemsize)


def mla_fields(problem: AttentionProblem) -> dict[str, FieldValue]:
    """The second part of the keys goes where other kernels take the values."""
    first = first_width(problem)
    query = problem.query_rotary or _columns_from(problem.query, first)
    key = problem.key_rotary or _columns_from(problem.key, first)
    return {
        **gqa_fields(problem._replace(value=key)),
        "head_dim_qk": first,
        "head_dim_v": problem.value.width,
        "table_v_offset": 0,
        "rotary_dim": key_width(problem) - first,
        "q_rotary": Address.of(query, 4),
        "q_rotary_token_stride": query.strides[0],
        "q_rotary_head_stride": query.strides[1],
    }
