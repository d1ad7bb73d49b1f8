"""Puts a prefill launch on standby behind a decode launch, for batches that may share prefixes.

Decode's kernel is the faster, but only prefill's reads a prefix once for a group. The GPU chooses
between them, so that one captured graph serves both kinds of step.
"""

from typing import cast

from cubin_dispatch._core.launch import Address, Selection
from cubin_dispatch.selectors._hopper.prefill import RECORDS_START, SCRATCH_ALIGNMENT


def behind_decode(decoding: Selection, prefilling: Selection) -> Selection:
    """Only one of them does the step, so decode's scratch lies where prefill's records would."""
    needed = SCRATCH_ALIGNMENT + RECORDS_START + decoding.workspace_bytes
    if not decoding.launches or needed > prefilling.workspace_bytes:
        return prefilling
    (first,), (second,) = decoding.launches, prefilling.launches
    verdict = cast(Address, second.fields["scratch"])
    records = verdict._replace(offset_bytes=verdict.offset_bytes + RECORDS_START)
    return prefilling._replace(
        launches=(
            first._replace(fields={**first.fields, "verdict": verdict, "scratch": records}),
            second._replace(fields={**second.fields, "stands_by": 1}),
        )
    )
