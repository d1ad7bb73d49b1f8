"""Lays the merging of partial results out over a GPU."""

from collections.abc import Mapping

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import Address, FieldValue, Kernel, LaunchSpec, Selection
from cubin_dispatch._core.problem import DType, MergeProblem, Operand, Phase
from cubin_dispatch.selectors._own.abi import KEY, MergeParams
from cubin_dispatch.selectors._own.fields import lse_unit

ROW_LANES = 8
_LOAD_BYTES = 16


def key_for(dtype: DType) -> int:
    """Widths and the number of parts are run-time parameters."""
    return KEY.pack(**dict.fromkeys(KEY.widths, 0) | {"phase": Phase.MERGE, "kv_dtype": dtype})


def _check_layout(values: Operand) -> None:
    sizes = (*values.stride_bytes[:-1], values.shape[-1] * values.dtype.itemsize)
    if any(size % _LOAD_BYTES for size in sizes):
        raise UnsupportedProblemError(
            f"{values.name} has head_dim {values.shape[-1]} and strides {values.strides[:-1]}, "
            "but merging needs multiples of 8. Pad it, and make it contiguous."
        )


def select(problem: MergeProblem, kernels: Mapping[int, Kernel], *, pdl: bool) -> Selection:
    first, out, lse = problem.first, problem.out, problem.lse
    if (kernel := kernels.get(key_for(first.dtype))) is None:
        raise UnsupportedProblemError(
            f"No kernel merges {first.name} in {first.dtype}. It can be bf16 or fp16."
        )
    for values in (first, problem.rest, out):
        _check_layout(values)
    tokens, heads, width = out.shape
    if tokens * heads >= 1 << 30:
        raise UnsupportedProblemError(
            f"{first.name} has {tokens} tokens of {heads} heads, too many for one launch. Split it."
        )
    if tokens * heads == 0:
        return Selection(launches=())

    fields: dict[str, FieldValue] = {
        "first": Address.of(first, _LOAD_BYTES),
        "first_lse": Address.of(problem.first_lse),
        "rest": Address.of(problem.rest, _LOAD_BYTES),
        "rest_lse": Address.of(problem.rest_lse),
        "out": Address.of(out, _LOAD_BYTES),
        "lse": Address.of(lse),
        "lse_unit": lse_unit(problem),
        "inverse_lse_unit": 1 / lse_unit(problem),
        "num_parts": problem.num_parts,
        "num_q_tokens": tokens,
        "num_heads": heads,
        "head_dim_v": width,
    }
    for name, axes, strides in (
        ("first_{}_bytes", ("token", "head"), first.stride_bytes),
        ("first_lse_{}_stride", ("token", "head"), problem.first_lse.strides),
        ("rest_{}_bytes", ("token", "part", "head"), problem.rest.stride_bytes),
        ("rest_lse_{}_stride", ("token", "part", "head"), problem.rest_lse.strides),
        ("out_{}_stride", ("token", "head"), out.strides),
        ("lse_{}_stride", ("token", "head"), lse.strides),
    ):
        fields.update(zip(map(name.format, axes), strides, strict=False))
    if problem.token_mask is not None:
        fields["token_mask"] = Address.of(problem.token_mask)
    grid = (-(-tokens * heads * ROW_LANES // kernel.threads), 1, 1)
    return Selection(launches=(LaunchSpec(kernel, grid, MergeParams, fields, pdl=pdl),))
