"""Chooses between the decode kernel and the prefill kernel, for every caller."""

from cubin_dispatch._core.launch import Selection
from cubin_dispatch._core.problem import AttentionProblem, Device, Phase
from cubin_dispatch.selectors._features import unhonoured
from cubin_dispatch.selectors._hopper import decode, prefill
from cubin_dispatch.selectors._hopper.index import HopperIndex
from cubin_dispatch.selectors._hopper.operands import kv_capacity

# Prefill never splits a request's keys, so a few short queries leave most SMs idle. Decode's kernel
# is then faster at 4,096 keys, level at 1,024, and up to 7 us slower at 256. Each pair is the most
# query rows for a KV head, and the most requests times KV heads.
_DECODE_LIMITS, _MIN_KEYS = ((16, 160), (32, 32)), 1024
# With more rows it is up to 17 us slower on short requests. But very long pages, as when a
# request's whole cache is one, tell that the requests are long.
_LONG_PAGE_LIMITS, _LONG_PAGE_TOKENS = ((64, 64),), 3072


def _is_faster_as_decode(problem: AttentionProblem) -> bool:
    rows, tiles = problem.max_q_len * problem.group_size, problem.batch_size * problem.num_kv_heads
    limits = _DECODE_LIMITS + _LONG_PAGE_LIMITS * (problem.tokens_per_page > _LONG_PAGE_TOKENS)
    is_small = any(rows <= most_rows and tiles <= most_tiles for most_rows, most_tiles in limits)
    return is_small and kv_capacity(problem) > _MIN_KEYS


def _shares_as_prefill(problem: AttentionProblem, index: HopperIndex) -> bool:
    """Only the prefill kernel finds shared prefixes."""
    if not problem.shared_prefixes or any(unhonoured(problem, prefill.HONOURS)):
        return False
    has_kernel = prefill.finds_prefixes(problem) and index.has(problem, Phase.PREFILL)
    return has_kernel and problem.batch_size > 1


def select(problem: AttentionProblem, device: Device, index: HopperIndex) -> Selection:
    decode_honours = not any(unhonoured(problem, decode.HONOURS))
    is_paged = problem.page_table is not None and problem.kv_lens is not None
    can_decode = decode_honours and is_paged and index.has(problem, Phase.DECODE)
    if problem.phase == Phase.DECODE:
        needs_prefill = not (can_decode or any(unhonoured(problem, prefill.HONOURS))) and (
            not decode_honours or index.has(problem, Phase.PREFILL)
        )
        if needs_prefill or _shares_as_prefill(problem, index):
            return prefill.select(problem, device, index)
        return decode.select(problem, device, index)
    # The two kernels differ in their last bits, so with invariance the batch must not choose.
    if can_decode and not problem.batch_invariant and _is_faster_as_decode(problem):
        selection, given_bytes = (
            decode.select(problem, device, index),
            problem.workspace.given_bytes,
        )
        if given_bytes is None or selection.workspace_bytes <= given_bytes:
            return selection
    return prefill.select(problem, device, index)
