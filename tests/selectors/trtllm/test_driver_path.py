"""NVIDIA's real cubins on their way to a fake Blackwell driver."""

import json

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import DriverError
from cubin_dispatch._cli import main
from cubin_dispatch._torch import device as devices
from cubin_dispatch._torch import dispatch, plan
from cubin_dispatch.selectors._trtllm import select as _trtllm
from cubin_dispatch.selectors._trtllm.abi import KernelParams
from tests.selectors.trtllm.calls import DECODE, MLA, counter_buffer, decode_call, mla_call
from tests.selectors.trtllm.records import Replay, departure, load_records
from tests.support.fake_driver import LARGE_TENSOR_BIT


@pytest.fixture
def driver(driver):
    driver.capability, driver.sm_count, driver.max_active_clusters = (10, 0), 148, 148
    return driver


def params_of(launched):
    return KernelParams.from_buffer_copy(launched.raw_params)


def first_record_with(branch):
    return next(
        record
        for record in load_records()
        if branch in record["branches"]
        and record["launches"]
        and not (record["hazards"] or departure(record))
        and not record["launches"][0]["params"]["ptrScaleSoftmaxLog2"]
        and record["target"] == {"arch": "sm_100", "sm_count": 148}
    )


@pytest.mark.parametrize(
    "branch", ["split_off", "split_cluster", "cluster_over_8", "cluster_fallback", "two_cta", "lse"]
)
def test_the_driver_is_told_what_flashinfer_tells_it(driver, monkeypatch, branch):
    replay = Replay(record := first_record_with(branch))
    queries, want = record["modelled"]["max_active_clusters"], record["launches"][0]
    driver.max_active_clusters = queries[0]["answer"] if queries else 0
    gpu_of = devices.gpu_of
    monkeypatch.setattr(devices, "gpu_of", lambda meta, name: gpu_of(torch.device("cuda")))
    monkeypatch.setattr(plan, "scratch_provider", lambda *_: lambda *_: (1 << 50, 0, None))
    replay.function(**replay.kwargs)

    assert driver.occupancy_queries == queries
    (got,) = (x for x in driver.launches if x.function.name == want["kernel"])
    assert (list(got.grid), list(got.block)) == (want["grid"], want["block"])
    assert got.function.attributes == {
        name.upper(): value for name, value in want["function_attributes"].items() if value
    }
    shape, policy, pdl = (attribute.value for attribute in got.attributes.values())
    assert [shape.clusterDim.x, shape.clusterDim.y, shape.clusterDim.z] == want["cluster"]
    assert want["attributes"] == {
        "cluster_scheduling_policy": policy.clusterSchedulingPolicyPreference.name.split("_")[-1],
        "programmatic_stream_serialization": pdl.programmaticStreamSerializationAllowed,
    }
    assert params_of(got).mMaxSeqLenKv == want["params"]["mMaxSeqLenKv"]


def test_a_growing_bound_gets_cold_calls_launches_without_their_work(driver, monkeypatch):
    call = decode_call(kv_heads=1, heads=8)
    call |= {"window_left": 999, "multi_ctas_kv_counter_buffer": counter_buffer(call)}
    lengths, rounds, choose = range(1300), [], _trtllm.choose
    with monkeypatch.context() as patch:
        patch.setattr(_trtllm, "choose", lambda *args: rounds.append(1) or choose(*args))
        for length in lengths:
            DECODE(**{**call, "max_seq_len": length})
    assert len(rounds) <= 6 and len(dispatch.plans) == 1

    with cubin_dispatch.dry_run("sm_100", 148, 148) as cold:
        for length in lengths:
            DECODE(**{**call, "max_seq_len": length})
    assert len({launch.kernel for launch in cold}) == 3
    for got, want in zip(driver.launches, cold, strict=True):
        assert (got.function.name, got.grid) == (want.kernel, want.grid)
        after_the_maps = slice(KernelParams.logicalGridDimX.offset, None)
        assert got.raw_params[after_the_maps] == bytes(want.params)[after_the_maps]


@pytest.mark.parametrize("page_size", [16, 256])
def test_the_maps_of_small_tensors_lose_the_bit_that_can_fault(driver, page_size):
    """As a plan is made, resized and given other addresses. The maps overstate the cache."""
    for cache_bytes in (64 << 10, 128 << 10):
        cache = torch.empty(cache_bytes // (256 * page_size), 2, 1, page_size, 64).bfloat16()
        for batch in (3, 127, 128, 200, 127, 3):  # a token of the query has 1 KB
            query, lens = torch.empty(batch, 8, 64).bfloat16(), torch.empty(batch).int()
            table = torch.empty(batch, 8).int()
            cubin_dispatch.decode(query, cache.clone(), table, lens, kv_layout="HND")
            params = params_of(driver.launches[-1])
            words = [getattr(params, f"tma{x}_").opaque[1] for x in "QOKV"]
            large = [batch >= 128] * 2 + [cache_bytes >= 128 << 10] * 2
            assert words == [1 | LARGE_TENSOR_BIT * is_large for is_large in large]


def test_launches_come_in_order_on_the_callers_stream(driver):
    driver.thread.stream = 7
    MLA(**mla_call(), return_lse=True)
    names = [launch.function.name[:13] for launch in driver.launches]
    assert names == ["prepare", "fmhaSm100fKer", "reduce_splits", "write_lse"]
    assert {launch.stream for launch in driver.launches} == {7}


def test_a_held_plan_has_scratch_of_its_own_for_each_stream(driver):
    call = decode_call(max_seq_len=1 << 17)
    arguments = [call[name] for name in ("query", "kv_cache", "block_tables", "seq_lens")]
    held = cubin_dispatch.plan_decode(*arguments, kv_layout="HND", out=call["out"])
    for driver.thread.stream in (0, 0, 2):
        held.run(*arguments[:2])
    first, second, third = (params_of(x).ptrMultiCtasKvCounter for x in driver.launches[1::2])
    assert first == second != third


def test_support_loads_nothing_and_preload_loads_all_that_could_follow(driver):
    assert cubin_dispatch.support(DECODE, **decode_call()).kernels
    assert not driver.modules
    cubin_dispatch.preload(DECODE, **decode_call())
    loaded = len(driver.modules)
    assert loaded < 20 and not driver.launches
    for batch, length, q_len in [(1, 1 << 17, 1), (200, 50, 1), (3, 900, 5), (1, 5000, 16)]:
        DECODE(**decode_call(batch=batch, max_seq_len=length, q_len=q_len), return_lse=True)
    assert len(driver.modules) == loaded


def test_preload_alone_loads_our_own_kernels(driver):
    cubin_dispatch.preload()
    assert {f.name for f in driver.functions} == {
        "prepare",
        "reduce_splits",
        "write_lse",
        "write_cache",
    }


def test_a_failed_occupancy_query_is_an_error(driver):
    driver.failures["cuOccupancyMaxActiveClusters"] = "INVALID_VALUE"
    with pytest.raises(DriverError, match="cuOccupancyMaxActiveClusters"):
        DECODE(**decode_call())
    assert not driver.launches


def test_a_recorded_lock_has_the_kernel_that_was_only_asked_about(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("CUBIN_DISPATCH_RECORD", str(lock := tmp_path / "app.lock"))
    driver.max_active_clusters = 0
    DECODE(**decode_call())
    files = {name for bundle in json.loads(lock.read_text())["bundles"] for name in bundle["files"]}
    assert len(files) == len(driver.modules) == 3


def test_doctor_says_that_the_family_has_not_run(driver, monkeypatch, capsys):
    monkeypatch.setattr(type(driver), "_cuDeviceGetCount", lambda self: 1, raising=False)
    monkeypatch.setattr(type(driver), "_cuDeviceGetName", lambda *_: b"B200\0", raising=False)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "sm_100, 148 SMs: kernels load" in report and "has not run on hardware" in report
