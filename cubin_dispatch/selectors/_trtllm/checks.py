"""Refuses what trtllm-gen kernels would ignore or misread."""

import math

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import AttentionProblem, DType, Operand, Phase, SageScales
from cubin_dispatch.selectors._features import HINTS, unhonoured
from cubin_dispatch.selectors._trtllm.choice import Shape

_MAX_REQUESTS = 65535  # a grid's last axis
_WINDOW_POOL_ROWS = 128
_MAX_MIXED_WINDOW_Q_LEN = 4
_MLA_WIDTHS = ((576, 512), (320, 256))
_RAGGED_WIDTHS = ((192, 128), (128, 128), (256, 256))

HONOURS = HINTS | {
    *("lse", "returns_lse", "natural_log_lse", "q_offsets", "kv_offsets", "sparse_rows"),
    *("top_k_lens", "window_cache", "sinks", "causal", "window_left", "kv_scales", "out_scales"),
    *("sage", "pdl"),
}


def _refusal(what: str, advice: str) -> UnsupportedProblemError:
    return UnsupportedProblemError(f"The Blackwell kernels cannot take {what}. {advice}.")


def _check_features(problem: AttentionProblem) -> None:
    for given in problem.input_scales:
        if given and given.source:
            raise _refusal(given.source.name, "Fold it into the softmax scale or the output's")
    is_unpaged = not (problem.page_table or problem.sparse_rows)
    lacks_offsets = (is_unpaged or not problem.kv_lens) and not problem.kv_offsets
    if lacks_offsets or (problem.phase == Phase.PREFILL and not problem.q_offsets):
        what = f"{problem.query.name} without offsets, as in single_prefill_with_kv_cache"
        raise _refusal(what, "Call prefill_ragged instead")
    for _, name in unhonoured(problem, HONOURS):
        raise _refusal(name, "Leave it out")
    if problem.sinks and problem.sinks.dtype != DType.FP32:
        raise _refusal(f"{problem.sinks.name} in {problem.sinks.dtype}", "Make it float32")
    if not problem.causal and problem.phase == Phase.DECODE:
        raise _refusal(f"{problem.argument_name('causal')}=False in decode", "Call prefill instead")
    if not problem.causal and problem.phase == Phase.MLA:
        name = problem.argument_name("causal")
        raise _refusal(f"{name}=False in MLA", "Make each query token a request of its own")
    if not problem.causal and problem.window_left is not None:
        raise _refusal("window_left without causal attention", "Pass one or the other")
    if problem.max_kv_len is not None and problem.max_kv_len >= 1 << 31:
        name = problem.argument_name("max_kv_len")
        raise InvalidArgumentError(f"{name}={problem.max_kv_len} must be less than 2^31.")
    if problem.batch_size > _MAX_REQUESTS:
        what = f"the {problem.batch_size} requests of {problem.query.name}"
        raise _refusal(what, f"Split the batch into calls of at most {_MAX_REQUESTS}")


def _require_contiguous(operand: Operand | None, first_axis: int = 0) -> None:
    if operand is None:
        return
    for axis, size in list(enumerate(operand.shape))[first_axis:]:
        if size not in (0, 1) and operand.strides[axis] != math.prod(operand.shape[axis + 1 :]):
            what = f"{operand.name} with strides {operand.strides}"
            advice = "Lay each page out as HND" if first_axis else "Make it contiguous"
            raise _refusal(what, f"{advice}; nothing is copied for you")


def _check_cache(problem: AttentionProblem) -> None:
    key, value = problem.key, problem.value
    if 0 in key.shape:
        raise _refusal(f"an empty {key.name}", "Pass one with room for a token")
    if problem.page_table and (size := problem.tokens_per_page) & (size - 1):
        below = 1 << (size.bit_length() - 1)
        what = f"{key.name} with a page size of {size} tokens"
        raise _refusal(what, f"It must be a power of two, such as {below} or {2 * below}")
    if problem.phase != Phase.MLA and problem.page_table:
        if (key.width, key.dtype) != (value.width, value.dtype):
            what = f"{key.name} and {value.name} of different head_dim or dtype"
            raise _refusal(what, "Make them alike")
        if key.dtype == DType.NVFP4 and problem.kv_scales is None:
            raise InvalidArgumentError(
                f"{key.name} is uint8, which means NVFP4, so it needs its scales: kv_cache_sf of "
                "the FlashInfer-named functions. View an FP8 cache as torch.float8_e4m3fn."
            )
    for scales in problem.kv_scales or ():
        _require_contiguous(scales, first_axis=2)


def _require_widths(problem: AttentionProblem, offered: tuple[tuple[int, int], ...]) -> None:
    if (widths := (problem.key.width, problem.value.width)) not in offered:
        value = "kv_lora_rank, or latent_dim," if problem.phase == Phase.MLA else problem.value.name
        what = f"{problem.query.name} of head_dim {widths[0]} with {value} of {widths[1]} here"
        raise _refusal(what, f"They can be {' or '.join(f'{qk}/{v}' for qk, v in offered)}")


def _check_sparse(problem: AttentionProblem, rows: Operand) -> None:
    top_k, window_cache = rows.shape[-1], problem.window_cache
    if top_k % 4 or (window_cache and top_k < _WINDOW_POOL_ROWS):
        least = f", from {_WINDOW_POOL_ROWS} up" if window_cache else ""
        what = f"{top_k} rows a token ({rows.name}, sparse_mla_top_k)"
        raise _refusal(what, f"Pad with -1 to a multiple of 4{least}")
    if problem.top_k_lens and not window_cache:
        raise _refusal(problem.top_k_lens.name, "Give each token its own request and KV length")
    if problem.skip_softmax:
        raise _refusal("skip_softmax_threshold_scale_factor with sparse MLA", "Leave it out")
    if window_cache and window_cache.dtype != problem.key.dtype:
        raise _refusal(
            f"{window_cache.name} of another dtype than {problem.key.name}", "Match them"
        )
    if window_cache and problem.group_size not in (64, 128):
        raise _refusal(f"a query of {problem.group_size} heads here", "Pad it to 64 or 128")
    for operand in (rows, problem.key, window_cache):
        _require_contiguous(operand)


def _check_mla(problem: AttentionProblem) -> None:
    _require_widths(problem, ((512, 512),) if problem.window_cache else _MLA_WIDTHS)
    if problem.out.dtype != DType.BF16:
        what = f"query in {problem.query.dtype} with out in {problem.out.dtype} for MLA"
        raise _refusal(what, "The query can be bf16 or e4m3, and out is bf16")
    if problem.sparse_rows:
        _check_sparse(problem, problem.sparse_rows)
    elif table := problem.page_table:
        # The kernel reads the entries for a whole tile of keys, needed or not.
        if table.shape[-1] * problem.tokens_per_page % 128:
            what = f"{table.name} of {table.shape[-1]} pages a request for MLA"
            raise _refusal(what, f"Pad it to a multiple of {128 // problem.tokens_per_page}")
        if problem.follows_flashinfer and table.shape[0] != problem.batch_size:
            what = f"{table.name} of {table.shape[0]} rows for MLA"
            raise _refusal(what, f"Pass its first {problem.batch_size}")


def _check_sage(problem: AttentionProblem, sage: SageScales) -> None:
    _, heads, keys, width = problem.value.shape
    scaled = (problem.query.shape[1::-1], (heads, keys), (0, 0), (heads, width))
    for scales, size, (groups, length) in zip(sage.scales, sage.block_sizes, scaled, strict=True):
        _require_contiguous(scales)
        # Later releases pad the scales of each request, a layout that these cubins would misread.
        if scales and math.prod(scales.shape) != (needed := groups * -(-length // size)):
            raise InvalidArgumentError(
                f"{scales.name} has shape {list(scales.shape)}, but blocks of {size} need "
                f"exactly {needed} scales, with no padding between requests."
            )


def check_known_defects(problem: AttentionProblem, shape: Shape) -> None:
    """Refuses a call that has a kernel, but one that is known to get it wrong."""
    keys = problem.key.shape[2]
    # A request that ends within a block comes out wrong (flashinfer#4654). Only the sum of the
    # lengths is known here.
    if (size := shape.types.sage_block_sizes[1]) and keys % size:
        what = f"the {keys} tokens of {problem.key.name} in Sage blocks of {size}"
        raise _refusal(
            what,
            "Make every request's KV length a multiple of the block, or give K blocks of 1 in "
            "num_elts_per_sage_attn_blk",
        )
    # Found wrong with 8 query tokens a request, and right with up to 4 (flashinfer#3864).
    is_mixed = (problem.query.dtype.itemsize, problem.key.dtype) == (2, DType.E4M3)
    if is_mixed and shape.max_kv_len > shape.window and shape.max_q_len > _MAX_MIXED_WINDOW_Q_LEN:
        what = (
            f"window_left with {shape.max_q_len} tokens a request of a {problem.query.dtype} "
            f"{problem.query.name} over an e4m3 {problem.key.name}, where they give wrong results"
        )
        advice = f"Quantize the query to e4m3, or keep q_len to {_MAX_MIXED_WINDOW_Q_LEN}"
        raise _refusal(what, advice)


def check_problem(problem: AttentionProblem) -> None:
    _check_features(problem)
    _check_cache(problem)
    _require_contiguous(problem.out)
    _require_contiguous(problem.page_table)
    _require_contiguous(problem.out_scales.scales if problem.out_scales else None)
    if problem.phase == Phase.MLA:
        _check_mla(problem)
    elif not problem.page_table and problem.follows_flashinfer:
        _require_widths(problem, _RAGGED_WIDTHS)
        if problem.out.dtype.itemsize == 1:
            raise _refusal(f"out in {problem.out.dtype} for ragged prefill", "Make it bf16 or fp16")
    if problem.sage:
        _check_sage(problem, problem.sage)
