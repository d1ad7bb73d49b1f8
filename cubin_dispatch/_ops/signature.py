"""The names of all arguments, and how an entry point says which of them it passes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from cubin_dispatch._core.problem import Problem

# Integers that resize a plan. They are passed among the operands.
SIZES = ("q_len", "max_kv_len", "batch_size", "min_q_tokens", "min_kv_tokens")
# No kernel writes to any other argument but scratch, and a cache write's `value_out`.
WRITTEN = ("out", "lse", "out_scales")

Result = tuple[tuple[Any, ...], torch.dtype]  # the shape and dtype of a contiguous tensor


class Arguments:
    """One call's, unchecked. Those that its entry point does not pass have these defaults."""

    # What sets one entry point apart.
    spelling: Mapping[str, str] = {}  # its names for these, where they differ
    reserved_workspace_bytes = 0
    softmax_scale_factor = 1.0
    needs_softmax_scale = False  # otherwise it defaults to head_dim ** -0.5
    follows_flashinfer = False
    widens_output = False  # an 8-bit query gives bf16 unless told otherwise
    cache_grows = False  # its pages change in number and length from call to call

    # Options: a new value needs a new plan.
    kv_layout: Any = "NHD"
    causal: Any = True
    window_left: Any = None
    window_right: Any = None
    soft_cap: Any = None
    chunk_size: Any = None
    alibi: Any = False
    out_dtype: Any = None
    return_lse: Any = False
    lse_base: Any = "log2"
    natural_log_lse: Any = False  # the same, as saved programs and one FlashInfer name have it
    pdl: Any = True
    batch_invariant: Any = False
    shared_prefixes: Any = False
    shared_page_table: Any = None  # between K and V. None: the table's rank tells
    skip_softmax: Any = None
    has_empty_rows: Any = False
    latent_dim: Any = None
    rope_dim: Any = None
    has_token_pages: Any = False  # the table names single tokens of a cache that has rows
    top_k: Any = None  # `...`: the width of the page table
    sage_block_sizes: Any = (0, 0, 0, 0)
    out_scales_start: Any = 0
    o_sf_scale_passthrough: Any = None
    # FMHAv2's.
    input_layout: Any = None
    mask_mode: Any = None
    pos_encoding_mode: Any = None
    v_distance_bytes: Any = None
    # What a wrapper's `plan` was told.
    num_qo_heads: Any = None
    num_kv_heads: Any = None
    head_dim_qk: Any = None
    head_dim_vo: Any = None
    page_size: Any = None
    q_data_type: Any = None
    kv_data_type: Any = None

    # Operands: sizes,
    q_len: Any = None
    max_kv_len: Any = None
    batch_size: Any = None
    min_q_tokens: Any = 0
    min_kv_tokens: Any = 0
    # scales, each a number or a tensor,
    softmax_scale: Any = None
    out_scale: Any = 1.0
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    out_scales_factor: Any = None
    # and tensors.
    query: Any = None
    key: Any = None
    value: Any = None  # `...`: `key` is the whole cache
    query_rotary: Any = None  # MLA's. `query` or `key` then has only the latent columns
    key_rotary: Any = None
    out: Any = None
    lse: Any = None
    workspace: Any = None
    counters: Any = None
    page_table: Any = None
    page_offsets: Any = None
    kv_lens: Any = None
    q_offsets: Any = None
    kv_offsets: Any = None
    sinks: Any = None
    alibi_slopes: Any = None
    key_ranges: Any = None
    draft_mask: Any = None
    mask_bits: Any = None
    mask_offsets: Any = None
    prefix_lens: Any = None
    item_positions: Any = None
    top_k_lens: Any = None
    window_cache: Any = None
    key_scales: Any = None
    value_scales: Any = None
    out_scales: Any = None
    sage_q: Any = None
    sage_k: Any = None
    sage_p: Any = None
    sage_v: Any = None
    # A merge's.
    first: Any = None
    first_lse: Any = None
    other: Any = None
    other_lse: Any = None
    token_mask: Any = None
    # A cache write's. Its new tokens are `key` and `value`, and K's pool is `out`.
    value_out: Any = None  # `...`: `out` is the whole cache
    positions: Any = None
    requests: Any = None

    def __init__(self, signature: "Signature", options: Any, operands: Any) -> None:
        self.signature = signature
        vars(self).update(signature.fixed)
        vars(self).update(zip(signature.options, options, strict=True))
        vars(self).update(zip(signature.operands, operands, strict=True))


class Operation(NamedTuple):
    """A call returns `out`, or with `return_lse` the pair `(out, lse)`."""

    name: str  # compiled and exported programs hold it, so it never changes
    describe: Callable[[Arguments], Problem]
    # What `out` and `lse` are like if the call makes them. This checks nothing, and guesses for a
    # malformed call: under torch.compile, looking at a size would tie the graph to its value.
    results: Callable[[Arguments], tuple[Result, Result]]
    # For each tensor, the axes whose lengths only resize a plan.
    varying_axes: Callable[[Arguments], Mapping[str, slice]]


class Signature:
    """An entry point passes two plain tuples, since named ones cost microseconds. This names them.

    The first operand is a tensor, and decides the device. `fixed` arguments are the same in every
    call.
    """

    def __init__(self, operation: Operation, options: str, operands: str, **fixed: Any) -> None:
        self.operation, self.fixed = operation, fixed
        self.options, self.operands = tuple(options.split()), tuple(operands.split())
        for name in (*self.options, *self.operands, *fixed):
            if name.startswith("_") or name not in vars(Arguments):
                raise TypeError(f"No operation has an argument named {name!r}.")
        self.fixed_text = repr(fixed)  # for torch.compile, which cannot trace repr

    @classmethod
    def of(
        cls, operation: Operation, options: Mapping[str, Any], operands: Mapping[str, Any]
    ) -> tuple["Signature", tuple[Any, ...], tuple[Any, ...]]:
        """A call for one use, from named arguments. No later call shares its plan."""
        signature = cls(operation, "", " ".join(operands), **options)
        return signature, (), tuple(operands.values())

    def varied(self, operation: Operation | None = None, **fixed: Any) -> "Signature":
        """A `spelling` adds to this one's."""
        fixed["spelling"] = {**self.fixed.get("spelling", {}), **fixed.get("spelling", {})}
        names = " ".join(self.options), " ".join(self.operands)
        return Signature(operation or self.operation, *names, **{**self.fixed, **fixed})

    def argument_name(self, name: str) -> str:
        return str(self.fixed.get("spelling", {}).get(name, name))
