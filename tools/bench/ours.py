"""This project's entry points. Each is imported on use, since `first_result` times the import."""

from tools.bench.inputs import Call, Inputs


def flashinfer_named(
    inputs: Inputs, *, enable_pdl: bool | None = None, max_seq_len: int | None = None
) -> Call:
    from cubin_dispatch import flashinfer

    decode = flashinfer.decode.trtllm_batch_decode_with_kv_cache
    workload = inputs.workload
    scale = workload.softmax_scale
    longest = max(workload.kv_lens) if max_seq_len is None else max_seq_len
    window_left = -1 if workload.window_left is None else workload.window_left
    return lambda cache: decode(
        inputs.query,
        cache,
        inputs.workspace,
        inputs.page_table,
        inputs.kv_lens,
        longest,
        scale,
        1.0,
        window_left=window_left,
        out=inputs.out,
        kv_layout=workload.kv_layout,
        enable_pdl=enable_pdl,
        q_len_per_req=workload.q_len,
    )


def native(inputs: Inputs) -> Call:
    from cubin_dispatch import decode

    workload = inputs.workload
    return lambda cache: decode(
        inputs.query,
        cache,
        inputs.page_table,
        inputs.kv_lens,
        kv_layout=workload.kv_layout,
        q_len=workload.q_len,
        window_left=workload.window_left,
        out=inputs.out,
    )


def held_plan(inputs: Inputs) -> Call:
    from cubin_dispatch import plan_decode

    workload = inputs.workload
    plan = plan_decode(
        inputs.query,
        inputs.caches[0],
        inputs.page_table,
        inputs.kv_lens,
        kv_layout=workload.kv_layout,
        q_len=workload.q_len,
        window_left=workload.window_left,
        out=inputs.out,
    )
    return lambda cache: plan.run(inputs.query, cache, out=inputs.out)
