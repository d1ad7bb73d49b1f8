"""Every operation, by the name that compiled and exported programs know it by."""

from cubin_dispatch._ops import (
    decode,
    fmha_v2,
    merge,
    mla,
    planned,
    prefill,
    rows,
    single_decode,
    write_cache,
    xqa,
)

OPERATIONS = {
    operation.name: operation
    for operation in (
        decode.DECODE,
        prefill.PREFILL,
        prefill.RAGGED,
        prefill.SINGLE,
        fmha_v2.FMHA_V2,
        rows.ROWS,
        mla.MLA,
        merge.MERGE_PAIR,
        merge.MERGE_IN_PLACE,
        merge.MERGE_STACK,
        planned.PLANNED_DECODE,
        planned.PLANNED_PREFILL,
        planned.PLANNED_RAGGED,
        planned.PLANNED_BLOCKS,
        planned.PLANNED_MLA,
        single_decode.SINGLE_DECODE,
        xqa.XQA,
        write_cache.WRITE_CACHE,
        write_cache.WRITE_MLA_CACHE,
    )
}
