"""Chooses between the decode kernel and the prefill kernel, for every caller."""

from cubin_dispatch._core.errors import BatchTooLargeError, UnsupportedProblemError
from cubin_dispatch._core.launch import Selection
from cubin_dispatch._core.problem import AttentionProblem, Device, Phase
from cubin_dispatch.selectors._features import unhonoured
from cubin_dispatch.selectors._hopper import decode, prefill, standby
from cubin_dispatch.selectors._hopper.index import HopperIndex
from cubin_dispatch.selectors._own.fields import kv_capacity

# Decode's kernel starts some microseconds sooner, and loses less on each short request. With more
# query rows for a KV head, it takes up to several times as long as prefill's.
_DECODE_ROWS, _MIN_KEYS = 16, 512
# A shared prefix would gain little in a batch of no more requests, unless the caller expects one.
_MOST_UNSHARED_REQUESTS = 16


def _has_few_rows(problem: AttentionProblem) -> bool:
    return problem.max_q_len * problem.group_size <= _DECODE_ROWS


def _looks_for_prefixes(problem: AttentionProblem, index: HopperIndex) -> bool:
    """Only the prefill kernel finds them."""
    if problem.phase == Phase.DECODE:
        is_wanted = problem.shared_prefixes and problem.batch_size > 1
    else:
        is_large = problem.batch_size > _MOST_UNSHARED_REQUESTS
        is_wanted = is_large and kv_capacity(problem) > problem.tokens_per_page
    if not is_wanted or any(unhonoured(problem, prefill.HONOURS)):
        return False
    return prefill.finds_prefixes(problem) and index.has(problem, Phase.PREFILL)


def _as_decode_if_faster(
    problem: AttentionProblem, device: Device, index: HopperIndex
) -> Selection | None:
    # The two kernels differ in their last bits, so with invariance the batch must not choose.
    if problem.batch_invariant or not _has_few_rows(problem) or kv_capacity(problem) <= _MIN_KEYS:
        return None
    try:
        selection = decode.select(problem, device, index)
    except BatchTooLargeError:
        return None
    if not _looks_for_prefixes(problem, index):
        return selection if problem.workspace.holds(selection.workspace_bytes) else None
    # Without PDL, a second launch would cost much of what the first gains.
    if not problem.pdl:
        return None
    return standby.behind_decode(selection, prefill.select(problem, device, index))


def _as_prefill_if_faster(
    problem: AttentionProblem, device: Device, index: HopperIndex
) -> Selection | None:
    # With an 8-bit query, prefill's kernel would round the weights more coarsely.
    if problem.batch_invariant or problem.query.dtype.itemsize == 1 or _has_few_rows(problem):
        return None
    if any(unhonoured(problem, prefill.HONOURS)) or prefill.is_short_of_scratch(problem):
        return None
    try:
        selection = prefill.select(problem, device, index)
    except UnsupportedProblemError:  # it is stricter about the query's strides
        return None
    return selection._replace(realigned=problem.query.slot)


def select(problem: AttentionProblem, device: Device, index: HopperIndex) -> Selection:
    decode_honours = not any(unhonoured(problem, decode.HONOURS))
    is_paged = problem.page_table is not None and problem.kv_lens is not None
    can_decode = decode_honours and is_paged and index.has(problem, Phase.DECODE)
    if problem.phase == Phase.DECODE and not _looks_for_prefixes(problem, index):
        if can_decode and (faster := _as_prefill_if_faster(problem, device, index)):
            return faster
        needs_prefill = not (can_decode or any(unhonoured(problem, prefill.HONOURS))) and (
            not decode_honours or index.has(problem, Phase.PREFILL)
        )
        if not needs_prefill:
            selection = decode.select(problem, device, index)
            # A workspace of any size is enough for a call with ALiBi.
            if problem.workspace.holds(selection.workspace_bytes) or not problem.alibi:
                return selection
    elif can_decode and (faster := _as_decode_if_faster(problem, device, index)):
        return faster
    return prefill.select(problem, device, index)
