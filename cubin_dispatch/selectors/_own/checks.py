"""The limits that our own attention kernels share. `kernels` names them, in the plural."""

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.problem import AttentionProblem, DType, Operand
from cubin_dispatch.selectors._own.fields import COPY_BYTES

# cap_logit subtracts two numbers near the cap, so a logit's error is about 2e-7 of it.
_LEAST_SOFT_CAP, _MOST_SOFT_CAP = 1e-6, 1e3


def head_dim_step(kv_dtype: DType) -> int:
    """A row is a whole number of copies."""
    return COPY_BYTES // kv_dtype.itemsize


def check_soft_cap(problem: AttentionProblem, kernels: str) -> None:
    if problem.soft_cap and not _LEAST_SOFT_CAP <= problem.soft_cap <= _MOST_SOFT_CAP:
        name = problem.argument_name("soft_cap")
        raise UnsupportedProblemError(
            f"{kernels} are not accurate with {name}={problem.soft_cap:g}. "
            f"Pass a value from {_LEAST_SOFT_CAP:g} to {_MOST_SOFT_CAP:g}, or None for no cap."
        )


def check_pool(pool: Operand, kernels: str) -> None:
    step = head_dim_step(pool.dtype)
    if pool.width % step:
        raise UnsupportedProblemError(
            f"{pool.name} has head_dim {pool.width}, but {kernels} need a multiple of "
            f"{step} in {pool.dtype}. Pad it to {pool.width + -pool.width % step} with zeros."
        )
    if any(stride % COPY_BYTES for stride in pool.stride_bytes[:-1]):
        raise UnsupportedProblemError(
            f"{pool.name} has page, head and token strides of {pool.stride_bytes[:-1]} bytes, "
            f"but {kernels} need each to be a multiple of {COPY_BYTES}. The cache is never "
            "copied: allocate it with aligned rows."
        )


def check_even_strides(rows: Operand, kernels: str) -> None:
    if any(stride % 2 for stride in rows.strides[:-1]):
        raise UnsupportedProblemError(
            f"{rows.name} has token and head strides {rows.strides[:-1]}, but {kernels} "
            "need even ones. Pass a contiguous tensor."
        )


def check_mla_table(table: Operand, kernels: str) -> None:
    if table.shape[1] != 1:
        raise UnsupportedProblemError(
            f"{table.name} has separate rows for K and V, but {kernels} read V from K's "
            "pages. Pass one row a request, with uses_shared_paged_kv_idx=True."
        )
