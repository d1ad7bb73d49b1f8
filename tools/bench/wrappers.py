"""Calls through FlashInfer's wrapper classes, whether the classes are FlashInfer's or ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tools.bench.inputs import Call, Inputs
from tools.bench.workloads import E4M3


def planned(library: Any, x: Inputs, **choices: Any) -> Call:
    plan, run = plan_and_run(library, x, **choices)
    plan()
    return run


def plan_and_run(library: Any, x: Inputs, **choices: Any) -> tuple[Callable[[], object], Call]:
    """As in vLLM, `plan` gets its offsets and lengths on the host and the page ids on the GPU."""
    w = x.workload
    heads = (w.num_q_heads, w.num_kv_heads, w.head_dim)
    options = {"q_data_type": w.q_dtype, "kv_data_type": w.kv_dtype, "o_data_type": x.out.dtype}
    if not w.page_size:
        ragged = library.BatchPrefillWithRaggedKVCacheWrapper(x.workspace, "NHD", **choices)
        problem = (x.q_offsets.cpu(), x.kv_offsets.cpu(), *heads, w.head_dim_v)
        # FlashInfer's FP8 kernel has no default for its three scales.
        scales = (1.0, 1.0, 1.0) if w.q_dtype == E4M3 and choices.get("backend") == "fa3" else ()
        plan = partial(ragged.plan, *problem, causal=w.causal, **options)
        return plan, lambda query, cache: ragged.run(query, *cache, *scales, out=x.out)

    last_page_lens = (x.kv_lens.cpu() - 1) % w.page_size + 1
    problem = (x.offsets(x.page_counts).cpu(), x.page_ids, last_page_lens, *heads, w.page_size)
    if max(w.q_lens) == 1:
        paged = library.BatchDecodeWithPagedKVCacheWrapper(
            x.workspace, w.kv_layout, use_tensor_cores=True, **choices
        )
    else:
        paged = library.BatchPrefillWithPagedKVCacheWrapper(x.workspace, w.kv_layout, **choices)
        problem = (x.q_offsets.cpu(), *problem)
        options |= {"causal": w.causal, "custom_mask": x.mask}
    plan = partial(paged.plan, *problem, **options)
    return plan, lambda query, cache: paged.run(query, cache, out=x.out)
