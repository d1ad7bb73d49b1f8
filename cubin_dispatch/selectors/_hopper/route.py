"""Chooses between the decode kernel and the prefill kernel, for every caller."""

from cubin_dispatch._core.errors import BatchTooLargeError
from cubin_dispatch._core.launch import Selection
from cubin_dispatch._core.problem import AttentionProblem, Device, Phase
from cubin_dispatch.selectors._features import unhonoured
from cubin_dispatch.selectors._hopper import decode, prefill, standby
from cubin_dispatch.selectors._hopper.index import HopperIndex
from cubin_dispatch.selectors._own.fields import kv_capacity

# Decode's kernel starts and ends some microseconds sooner, and loses less on each short request.
# It keeps up with so many query rows for a KV head, and with twice as many in a small batch.
_DECODE_ROWS, _SMALL_BATCH_HEADS, _MIN_KEYS = 16, 32, 512
# A shared prefix would gain little in a batch of no more requests, unless the caller expects one.
_MOST_UNSHARED_REQUESTS = 16


def _is_faster_as_decode(problem: AttentionProblem) -> bool:
    rows = problem.max_q_len * problem.group_size
    keeps_up = rows <= _DECODE_ROWS or (
        rows <= 2 * _DECODE_ROWS and problem.batch_size * problem.num_kv_heads <= _SMALL_BATCH_HEADS
    )
    return keeps_up and not decode.rereads_keys(problem) and kv_capacity(problem) > _MIN_KEYS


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


def _fits_workspace(problem: AttentionProblem, selection: Selection) -> bool:
    given_bytes = problem.workspace.given_bytes
    return given_bytes is None or selection.workspace_bytes <= given_bytes


def _as_decode_if_faster(
    problem: AttentionProblem, device: Device, index: HopperIndex
) -> Selection | None:
    # The two kernels differ in their last bits, so with invariance the batch must not choose.
    if problem.batch_invariant or not _is_faster_as_decode(problem):
        return None
    try:
        selection = decode.select(problem, device, index)
    except BatchTooLargeError:
        return None
    if not _looks_for_prefixes(problem, index):
        return selection if _fits_workspace(problem, selection) else None
    # Without PDL, a second launch would cost much of what the first gains.
    if not problem.pdl:
        return None
    return standby.behind_decode(selection, prefill.select(problem, device, index))


def select(problem: AttentionProblem, device: Device, index: HopperIndex) -> Selection:
    decode_honours = not any(unhonoured(problem, decode.HONOURS))
    is_paged = problem.page_table is not None and problem.kv_lens is not None
    can_decode = decode_honours and is_paged and index.has(problem, Phase.DECODE)
    if problem.phase == Phase.DECODE and not _looks_for_prefixes(problem, index):
        needs_prefill = not (can_decode or any(unhonoured(problem, prefill.HONOURS))) and (
            not decode_honours or index.has(problem, Phase.PREFILL)
        )
        if not needs_prefill:
            selection = decode.select(problem, device, index)
            # A workspace of any size is enough for a call with ALiBi.
            if _fits_workspace(problem, selection) or not problem.alibi:
                return selection
    elif can_decode and (faster := _as_decode_if_faster(problem, device, index)):
        return faster
    return prefill.select(problem, device, index)
