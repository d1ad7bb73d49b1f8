"""What the portable attention kernel cannot take."""

from cubin_dispatch._core.errors import BatchTooLargeError, UnsupportedProblemError
from cubin_dispatch._core.key import listed
from cubin_dispatch._core.problem import AttentionProblem, DType
from cubin_dispatch.selectors._features import HINTS, unhonoured
from cubin_dispatch.selectors._portable.abi import BUNDLE

HONOURS = HINTS | {
    *("lse", "returns_lse", "natural_log_lse", "q_offsets", "kv_offsets", "page_offsets", "sinks"),
    *("causal", "window_left", "window_right", "chunk_size", "soft_cap", "alibi", "alibi_slopes"),
    *("draft_mask", "mask_bits", "mask_offsets", "prefix_lens", "item_positions", "key_ranges"),
    *("input_scales", "pdl", "batch_invariant"),
}

_16_BIT = (DType.BF16, DType.FP16)
_COPY_BYTES = 16
_LEAST_SOFT_CAP, _MOST_SOFT_CAP = 1e-6, 1e3  # see cap_logit
_MOST_ROWS = 1 << 30  # rows and items are counted in 32 bits


def check_features(problem: AttentionProblem) -> None:
    for feature, name in unhonoured(problem, HONOURS):
        if feature in ("sparse_rows", "top_k_lens"):
            raise UnsupportedProblemError(
                f"{BUNDLE} has no sparse MLA, which {problem.argument_name('top_k')} asks for. "
                "Pass a page table instead."
            )
        if feature in ("query_rotary", "key_rotary"):
            raise UnsupportedProblemError(
                f"{BUNDLE} reads MLA's rows whole, and cannot take {name}. Pass one tensor with "
                "the latent columns and then the rotary ones."
            )
        raise UnsupportedProblemError(f"{BUNDLE} cannot take {name}. Leave it out.")
    if problem.soft_cap and not _LEAST_SOFT_CAP <= problem.soft_cap <= _MOST_SOFT_CAP:
        raise UnsupportedProblemError(
            f"{BUNDLE} is not accurate with {problem.argument_name('soft_cap')}="
            f"{problem.soft_cap:g}. Pass a value from {_LEAST_SOFT_CAP:g} to {_MOST_SOFT_CAP:g}, "
            "or None for no cap."
        )


def check_operands(problem: AttentionProblem) -> None:
    query, key, value = problem.query, problem.key, problem.value
    for rows, dtypes in ((query, _16_BIT), (problem.out, (*_16_BIT, DType.E4M3))):
        if rows.dtype not in dtypes:
            raise UnsupportedProblemError(
                f"{rows.name} is {rows.dtype}, but {BUNDLE} needs it in {listed(dtypes)}."
            )
        if rows.strides[0] % 2 or rows.strides[1] % 2:
            raise UnsupportedProblemError(
                f"{rows.name} has token and head strides {rows.strides[:-1]}, but {BUNDLE} needs "
                "even ones. Pass a contiguous tensor."
            )
    for other in (value, query) if key.dtype in _16_BIT else (value,):
        if other.dtype != key.dtype:
            raise UnsupportedProblemError(
                f"{key.name} is {key.dtype} but {other.name} is {other.dtype}. {BUNDLE} needs one "
                "dtype for both."
            )
    for pool in (key, value):
        step = _COPY_BYTES // pool.dtype.itemsize
        if pool.width % step:
            raise UnsupportedProblemError(
                f"{pool.name} has head_dim {pool.width}, but {BUNDLE} needs a multiple of {step} "
                f"in {pool.dtype}. Pad it to {pool.width + -pool.width % step} with zeros."
            )
        if any(stride % _COPY_BYTES for stride in pool.stride_bytes[:-1]):
            raise UnsupportedProblemError(
                f"{pool.name} has page, head and token strides of {pool.stride_bytes[:-1]} bytes, "
                f"but each must be a multiple of {_COPY_BYTES}. Allocate it with aligned rows."
            )
    if (query.shape[0] + problem.batch_size) * query.shape[1] >= _MOST_ROWS:
        raise BatchTooLargeError(
            f"{query.name} of shape {query.shape} is too large for one launch. Split the batch."
        )
