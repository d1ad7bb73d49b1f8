"""Chooses between the decode kernel and the prefill kernel, for every caller."""

from cubin_dispatch._core.launch import Selection
from cubin_dispatch._core.problem import AttentionProblem, Device, Phase
from cubin_dispatch.selectors._features import unhonoured
from cubin_dispatch.selectors._hopper import decode, prefill
from cubin_dispatch.selectors._hopper.index import HopperIndex
from cubin_dispatch.selectors._own.fields import kv_capacity

# Decode's kernel starts and ends some microseconds sooner, which counts in a small batch of short
# queries. Each pair is the most query rows for a KV head, and the most requests times KV heads.
_DECODE_LIMITS, _MIN_KEYS = ((16, 160), (32, 32)), 512
# More requests than this may gain far more from a shared prefix, which only prefill's kernel finds.
_MOST_UNSHARED_REQUESTS = 16


def _is_faster_as_decode(problem: AttentionProblem) -> bool:
    rows, tiles = problem.max_q_len * problem.group_size, problem.batch_size * problem.num_kv_heads
    is_small = any(rows <= most_rows and tiles <= most for most_rows, most in _DECODE_LIMITS)
    if (
        not is_small
        or decode.rereads_keys(problem)
        or (capacity := kv_capacity(problem)) <= _MIN_KEYS
    ):
        return False
    may_share = problem.batch_size > _MOST_UNSHARED_REQUESTS and capacity > problem.tokens_per_page
    return not (may_share and prefill.finds_prefixes(problem))


def _shares_as_prefill(problem: AttentionProblem, index: HopperIndex) -> bool:
    """Only the prefill kernel finds shared prefixes."""
    if not problem.shared_prefixes or any(unhonoured(problem, prefill.HONOURS)):
        return False
    has_kernel = prefill.finds_prefixes(problem) and index.has(problem, Phase.PREFILL)
    return has_kernel and problem.batch_size > 1


def _fits_workspace(problem: AttentionProblem, selection: Selection) -> bool:
    given_bytes = problem.workspace.given_bytes
    return given_bytes is None or selection.workspace_bytes <= given_bytes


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
        selection = decode.select(problem, device, index)
        # A workspace of any size is enough for a call with ALiBi.
        if _fits_workspace(problem, selection) or not problem.alibi:
            return selection
    # The two kernels differ in their last bits, so with invariance the batch must not choose.
    elif can_decode and not problem.batch_invariant and _is_faster_as_decode(problem):
        selection = decode.select(problem, device, index)
        if _fits_workspace(problem, selection):
            return selection
    return prefill.select(problem, device, index)
