"""What the driver is asked to do, in which context, and what becomes of its failures."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cubin_dispatch import (
    DriverError,
    UnsupportedProblemError,
    decode,
    dry_run,
    flashinfer,
    plan_decode,
    preload,
    support,
)
from cubin_dispatch._artifacts import open_bundle
from cubin_dispatch._torch import guards
from cubin_dispatch._torch.device import gpu_of
from tests.support.calls import dry_launch, fields_of, flashinfer_call, native_call, trtllm_decode
from tests.support.fake_driver import LARGE_TENSOR_BIT, context_of

PDL = "PROGRAMMATIC_STREAM_SERIALIZATION"


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def call_on(ordinal):
    call = native_call()
    for tensor in (call["query"], *call["kv_cache"], call["page_table"], call["kv_lens"]):
        tensor.ordinal = ordinal
    return call


@pytest.mark.parametrize("sm_count", [132, 78])
def test_the_driver_gets_what_a_dry_run_shows(driver, sm_count):
    driver.sm_count = sm_count
    call = flashinfer_call(workspace_buffer=torch.empty(64 << 20, dtype=torch.uint8))
    call["out"] = torch.empty_like(call["query"])
    trtllm_decode(**call)
    (got,), shown = driver.launches, dry_launch(call, trtllm_decode, sm_count=sm_count)
    assert (got.function.name, got.grid, got.block) == (shown.kernel, shown.grid, shown.block)
    assert got.shared_bytes == shown.shared_bytes
    assert fields_of(got.params) == fields_of(shown.params)
    assert shown.tensor_maps
    for name, arguments in shown.tensor_maps.items():
        assert driver.arguments_of(getattr(got.params, name)).items() <= arguments.items()


def test_a_launch_goes_to_the_stream_that_is_current_at_the_time(driver):
    call = native_call()
    plan, streams = plan_decode(**call), [0, 0x7F00_0000_1000, 0, 0x20, 0x7F00_0000_1000]
    for driver.thread.stream in streams:
        decode(**call)
        plan.run(call["query"], call["kv_cache"])
    assert [launch.stream for launch in driver.launches] == [s for s in streams for _ in range(2)]


def test_overlap_is_requested_unless_it_is_turned_off(driver):
    for options in ({}, {"pdl": False}):
        decode(**native_call(**options))
    for enable_pdl in (None, False, True):
        trtllm_decode(**flashinfer_call(enable_pdl=enable_pdl))
    overlaps = [
        PDL in launch.attributes
        and launch.attributes[PDL].value.programmaticStreamSerializationAllowed
        for launch in driver.launches
    ]
    assert overlaps == [True, False, True, False, True]


@pytest.mark.parametrize("stream", [0, 0x20])
def test_a_thread_without_a_context_can_call_and_is_left_without_one(driver, stream):
    def cold_then_warm():
        driver.thread.stream = stream
        decode(**native_call())
        decode(**native_call())
        return driver.thread.contexts

    assert in_new_thread(cold_then_warm) == []
    assert [launch.context for launch in driver.launches] == [context_of(0)] * 2


def test_each_gpu_gets_its_own_module_and_the_callers_context_is_restored(driver, monkeypatch):
    # torch's own guard would see through the pretence that these tensors are on two GPUs.
    monkeypatch.setattr(guards, "_native_guard_is_sound", lambda: False)
    for ordinal in (1, 0, 1, 0):
        assert decode(**call_on(ordinal)).device == torch.device("cuda", ordinal)
        assert driver.launches[-1].context == context_of(ordinal)
        assert driver.thread.contexts == [context_of(0)]
    assert len(driver.modules) == 2


@pytest.mark.parametrize("stream", [0, 0x20])
def test_a_green_context_gets_the_launch_unless_it_is_another_gpus(driver, stream):
    """Stream 0 is another stream in each context."""
    driver.ordinals, driver.thread.stream = {0x7000: 0, 0x7001: 1}, stream
    for context in (0x7000, context_of(0), 0x7001, 0x7000):
        driver.thread.contexts = [context]
        decode(**native_call())
        assert driver.thread.contexts == [context]
    contexts = [0x7000, context_of(0), context_of(0), 0x7000]
    assert [(x.context, x.stream) for x in driver.launches] == [(x, stream) for x in contexts]


def test_a_map_that_does_not_start_with_its_address_is_never_launched(driver, monkeypatch):
    monkeypatch.setattr(driver, "_cuTensorMapEncodeTiled", lambda *arguments: None)
    with pytest.raises(DriverError, match="tensor maps"):
        decode(**native_call())
    assert not driver.launches


def test_hoppers_tensor_maps_stay_as_the_driver_encoded_them(driver):
    decode(**native_call())
    assert driver.launches[0].params.k_map.opaque[1] & LARGE_TENSOR_BIT


def test_tensors_on_two_gpus_are_refused(driver):
    with pytest.raises(ValueError, match="kv_lens is on cuda:0, but query is on cuda:1"):
        decode(**call_on(1) | {"kv_lens": native_call()["kv_lens"]})
    assert not driver.launches


def test_every_plan_holds_its_streams_one_lock_while_it_launches(driver):
    call, were_held = native_call(), []
    lock = gpu_of(torch.device("cuda")).stages[0].lock
    driver._cuLaunchKernelEx = lambda *_: were_held.append(lock.locked())
    decode(**call), decode(**call, window_left=5)
    assert were_held == [True, True]


def test_threads_that_start_together_load_once_and_launch_their_own_tensors(driver):
    calls, barrier = [native_call() for _ in range(8)], threading.Barrier(8)

    def work(number):
        driver.thread.stream = number
        barrier.wait()
        for _ in range(20):
            decode(**calls[number])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(driver.modules) == 1 and len(driver.launches) == 160
    for launch in driver.launches:
        assert launch.params.query == calls[launch.stream]["query"].data_ptr()


@pytest.mark.parametrize(
    "function",
    [
        "cuInit",
        "cuDeviceGet",
        "cuDeviceGetAttribute",
        "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent",
        "cuCtxGetCurrent",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuFuncSetAttribute",
        "cuGetProcAddress",
        "cuCtxGetDevice",
        "cuTensorMapEncodeTiled",
        "cuLaunchKernelEx",
    ],
)
def test_a_failure_is_a_driver_error_and_is_not_remembered(driver, function):
    call, driver.thread.stream = call_on(1), 0x20
    driver.failures[function] = "OUT_OF_MEMORY"
    with pytest.raises(DriverError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        decode(**call)
    assert not driver.launches
    assert driver.thread.contexts == [context_of(0)]
    driver.failures.clear()
    decode(**call)
    assert len(driver.launches) == 1


def test_a_missing_driver_library_is_a_driver_error(driver):
    driver.failures["cuInit"] = RuntimeError("Failed to dlopen libcuda.so.1")
    with pytest.raises(DriverError, match=r"No usable NVIDIA driver.*libcuda"):
        decode(**native_call())


@pytest.mark.parametrize(("version", "is_blamed"), [(12080, True), (13000, False)])
def test_an_old_driver_is_named_as_the_cause_of_a_failed_load(driver, version, is_blamed):
    driver.version, driver.failures["cuModuleLoadData"] = version, "INVALID_IMAGE"
    with pytest.raises(DriverError, match="INVALID_IMAGE") as error:
        decode(**native_call())
    assert ("CUDA 12.8" in str(error.value) and "driver 580" in str(error.value)) == is_blamed


@pytest.mark.parametrize("capability", [(7, 0), (11, 0)])
def test_a_gpu_without_kernels_is_refused_and_nothing_is_loaded(driver, capability):
    driver.capability, call = capability, native_call()
    with pytest.raises(UnsupportedProblemError, match=f"sm_{capability[0]}0.*sm_90") as error:
        decode(**call)
    assert support(decode, **call).reason == str(error.value)
    with pytest.raises(UnsupportedProblemError, match="sm_90"):
        preload()
    assert not driver.modules


def test_support_loads_nothing_and_takes_meta_tensors_for_the_current_gpu(driver):
    answer = support(decode, **native_call(device="meta"))
    assert not driver.modules and not driver.launches
    decode(**native_call())
    assert answer.kernels == (driver.launches[0].function.name,)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_preload_of_a_call_loads_its_kernel_and_launches_nothing(driver, device):
    preload(decode, **native_call(device=device))
    assert len(driver.modules) == 1 and not driver.launches
    decode(**native_call())
    assert len(driver.modules) == len(driver.launches) == 1


def test_preload_alone_loads_each_shipped_cubin_once(driver):
    preload()
    preload()
    bundle = open_bundle("hopper-fmha")
    cubins = [bundle.read(name) for name in bundle.files if name.endswith(".cubin")]
    assert sorted(driver.modules) == sorted(cubins)


def test_making_a_plan_loads_its_kernel_and_launches_nothing(driver):
    plan_decode(**native_call())
    assert len(driver.modules) == 1 and not driver.launches


def test_a_dry_run_reaches_no_driver_even_once_warm_and_leaves_no_trace(driver):
    call = native_call()
    plan = plan_decode(**call)
    decode(**call)
    driver.calls.clear()
    with dry_run(sm_count=7) as launches:
        decode(**call)
        plan.run(call["query"], call["kv_cache"])
        planned_in_dry_run = plan_decode(**call)
        preload()
    assert len(launches) == 2 and not driver.calls
    decode(**call)
    planned_in_dry_run.run(call["query"], call["kv_cache"])
    assert [launch.grid for launch in driver.launches] == [driver.launches[0].grid] * 3


def test_the_sm_count_is_the_drivers(driver):
    driver.sm_count = 114
    assert flashinfer.utils.get_device_sm_count(torch.device("cuda:0")) == 114
