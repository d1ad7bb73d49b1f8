"""The real engine's logprobs, against those of transformers in float32."""

import pytest

from tools.vllm import engine, loads, logprobs, speed
from tools.vllm.cases import CASES, Case

ON_THE_CPU = {
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
TWO_RANKS = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
NEED_A_GPU = ("full-graphs", "sleep", "reload", "fp8-output", "fp8-sparse", "deepseek-v3.2")
ON_ONE_RANK = [name for name in CASES if name not in (*NEED_A_GPU, "bloom", "real-weights")]


def check(case, model_of, **options):
    model = model_of(case.model_type)
    options = ON_THE_CPU | case.options | options
    row = engine.in_a_new_process(logprobs.measure, case, model, "ours", options)
    most, margin = (0.15, 1.4) if "kv_cache_dtype" in case.options else (0.04, 2.5)
    assert row["error"] < min(most, row["wrong scale"] / margin)


@pytest.mark.parametrize("name", ON_ONE_RANK)
def test_logprobs_are_right_and_a_wrong_scale_would_show(name, model_of):
    check(CASES[name], model_of)


@pytest.mark.parametrize("arch", ["sm_89", "sm_100"], indirect=True)
@pytest.mark.parametrize("name", ["gpt-oss", "fp8-cache", "deepseek-v3", "fp8-mla"])
def test_other_gpus_take_every_call_of_a_model_that_they_accept(name, arch, model_of):
    check(CASES[name], model_of)


def test_sinks_follow_a_reload_of_the_weights(model_of):
    check(CASES["reload"], model_of, enable_sleep_mode=False)


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3"])
def test_two_ranks_share_the_heads_and_the_keys(model_type, model_of):
    check(Case(model_type), model_of, **TWO_RANKS, distributed_executor_backend="mp")


def test_each_rank_has_the_alibi_slopes_of_its_heads(model_of):
    check(CASES["bloom"], model_of, tensor_parallel_size=2, distributed_executor_backend="mp")


def take_two_turns(model, load):
    loads.WARM_UP = load
    small = {"kv_cache_memory_bytes": 8 << 20, "enable_sleep_mode": False}
    speed._start(model, "ours", ON_THE_CPU | small)
    return [speed._take_turn(load, repeats) for repeats in (1, 2)][1]


def test_the_speed_tool_counts_every_token_of_a_conversation(model_of):
    load = loads.Load(2, 2, (3, 9), (4, 4), shared=32, history=16)
    run = engine.in_a_new_process(take_two_turns, model_of("qwen3"), load)
    assert run["tokens"] == [2 * 2 * 4] * 2
    assert 0 < run["ms_between_tokens"]["median"] <= run["ms_between_tokens"]["p99"]
