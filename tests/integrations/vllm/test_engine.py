"""The real engine's logprobs, against those of transformers in float32."""

import pytest

from tools.vllm import engine, logprobs, speed

ON_THE_CPU = {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
TWO_RANKS = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
NEED_A_GPU = ("full-graphs", "sleep")
ON_ONE_RANK = [name for name in logprobs.CASES if name not in (*NEED_A_GPU, "bloom")]


def in_a_new_process(function, *args):
    with engine.processes(1) as pool:
        return pool.submit(function, *args).result()


def check(case, model_of, **options):
    model = model_of(case.model_type)
    row = in_a_new_process(logprobs.measure, case, model, "ours", ON_THE_CPU | options)
    most, margin = (0.15, 1.4) if "kv_cache_dtype" in case.options else (0.04, 2.5)
    assert row["ours"] < min(most, row["wrong scale"] / margin)


@pytest.mark.parametrize("name", ON_ONE_RANK)
def test_logprobs_are_right_and_a_wrong_scale_would_show(name, model_of):
    check(logprobs.CASES[name], model_of)


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3"])
def test_two_ranks_share_the_heads_and_the_keys(model_type, model_of):
    check(logprobs.Case(model_type), model_of, **TWO_RANKS, distributed_executor_backend="mp")


def test_each_rank_has_the_alibi_slopes_of_its_heads(model_of):
    check(
        logprobs.CASES["bloom"], model_of, tensor_parallel_size=2, distributed_executor_backend="mp"
    )


def test_the_speed_tool_counts_every_token_of_a_conversation(model_of):
    loads = {"turns": speed.Load(2, 2, (3, 9), (4, 4), shared=32, history=16)}
    options = ON_THE_CPU | {"max_model_len": 256, "kv_cache_memory_bytes": 8 << 20}
    run = in_a_new_process(speed.measure, model_of("qwen3"), "ours", loads, 1, options)["turns"]
    assert run["tokens"] == 2 * 2 * 4
    assert 0 < run["ms_between_tokens"]["median"] <= run["ms_between_tokens"]["p99"]


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ({}, True),
        ({"ours": 0.04}, False),
        ({"wrong scale": 0.025}, False),
        ({"bitwise": False}, False),
        ({"ours": "RuntimeError()"}, False),
        ({"default": "RuntimeError()"}, True),
        ({"default": "RuntimeError()", "triton": "RuntimeError()"}, False),
    ],
)
def test_the_verdict_needs_a_peer_and_the_control(change, passes):
    row = {"ours": 0.02, "default": 0.02, "triton": 0.025, "wrong scale": 0.2}
    assert logprobs.passes(row | change) is passes
