"""What the portable attention kernel cannot take."""

from cubin_dispatch._core.errors import BatchTooLargeError, UnsupportedProblemError
from cubin_dispatch._core.key import listed
from cubin_dispatch._core.problem import AttentionProblem, DType, Phase
from cubin_dispatch.selectors._features import HINTS, unhonoured
from cubin_dispatch.selectors._own.checks import (
    check_even_strides,
    check_mla_table,
    check_pool,
    check_soft_cap,
)
from cubin_dispatch.selectors._portable.abi import BUNDLE
from cubin_dispatch.selectors._portable.mla import SECOND_COLUMNS

HONOURS = HINTS | {
    *("lse", "returns_lse", "natural_log_lse", "q_offsets", "kv_offsets", "page_offsets", "sinks"),
    *("causal", "window_left", "window_right", "chunk_size", "soft_cap", "alibi", "alibi_slopes"),
    *("draft_mask", "mask_bits", "mask_offsets", "prefix_lens", "item_positions", "key_ranges"),
    *("input_scales", "pdl", "batch_invariant", "query_rotary", "key_rotary"),
}

_16_BIT = (DType.BF16, DType.FP16)
_KERNELS = f"{BUNDLE}'s kernels"
_MOST_ROWS = 1 << 30  # rows and items are counted in 32 bits


def check_features(problem: AttentionProblem) -> None:
    for feature, name in unhonoured(problem, HONOURS):
        if feature in ("sparse_rows", "top_k_lens"):
            raise UnsupportedProblemError(
                f"{BUNDLE} has no sparse MLA, which {problem.argument_name('top_k')} asks for. "
                "Pass a page table instead."
            )
        if feature == "latent_scales":
            raise UnsupportedProblemError(
                f"{BUNDLE} cannot take {name}. Keep the cache in bf16, fp16 or plain e4m3."
            )
        raise UnsupportedProblemError(f"{BUNDLE} cannot take {name}. Leave it out.")
    check_soft_cap(problem, _KERNELS)


def _check_mla(problem: AttentionProblem) -> None:
    if problem.page_table:
        check_mla_table(problem.page_table, _KERNELS)
    if problem.query_rotary:
        check_even_strides(problem.query_rotary, _KERNELS)
    if problem.key_rotary:
        check_pool(problem.key_rotary, _KERNELS)
    rotary = problem.key_rotary or problem.query_rotary
    if rotary and rotary.width > SECOND_COLUMNS:
        raise UnsupportedProblemError(
            f"{rotary.name} has {rotary.width} columns, but {BUNDLE} takes a rotary part of up "
            f"to {SECOND_COLUMNS}. Pass the query and the cache each as one tensor."
        )


def check_operands(problem: AttentionProblem) -> None:
    query, key, value = problem.query, problem.key, problem.value
    for rows, dtypes in ((query, _16_BIT), (problem.out, (*_16_BIT, DType.E4M3))):
        if rows.dtype not in dtypes:
            raise UnsupportedProblemError(
                f"{rows.name} is {rows.dtype}, but {BUNDLE} needs it in {listed(dtypes)}."
            )
        check_even_strides(rows, _KERNELS)
    for other in (value, query) if key.dtype in _16_BIT else (value,):
        if other.dtype != key.dtype:
            raise UnsupportedProblemError(
                f"{key.name} is {key.dtype} but {other.name} is {other.dtype}. {BUNDLE} needs one "
                "dtype for both."
            )
    for pool in (key, value):
        check_pool(pool, _KERNELS)
    if problem.phase == Phase.MLA:
        _check_mla(problem)
    if (query.shape[0] + problem.batch_size) * query.shape[1] >= _MOST_ROWS:
        raise BatchTooLargeError(
            f"{query.name} of shape {query.shape} is too large for one launch. Split the batch."
        )
