"""Our launches against FlashInfer's, call for call."""

import pytest

from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch.flashinfer.utils import FP4Tensor
from tests.trtllm.records import Replay, load_records, spelled_as_recorded, without_idle_strides

REFUSALS = (InvalidArgumentError, UnsupportedProblemError)
FUNCTIONS = ("decode", "context", "ragged", "mla", "dsv4")


@pytest.fixture
def replays(monkeypatch):
    def matching(wanted):
        found = [record for record in load_records() if wanted(record)]
        assert found
        for record in found:
            with monkeypatch.context() as patch:
                for name, value in record["env"].items():
                    patch.setenv(name, value)
                print(record["id"])  # the last one shown is the one that failed
                yield Replay(record)

    return matching


def check_main_launch(replay, launch, unlike=()):
    want = replay.record["launches"][0]
    assert (launch.kernel, launch.key) == (want["kernel"], int(want["hash"], 16))
    for name in ("grid", "block", "cluster"):
        assert list(getattr(launch, name)) == want[name]
    assert launch.shared_bytes == want["shared_bytes"]
    assert want["attributes"] == {
        "cluster_scheduling_policy": launch.cluster_policy,
        "programmatic_stream_serialization": launch.pdl,
    }
    assert spelled_as_recorded(launch.params) == replay.expected_params()
    maps = replay.expected_maps()
    assert launch.tensor_maps.keys() == maps.keys()
    for name in maps.keys() - set(unlike):
        assert without_idle_strides(launch.tensor_maps[name]) == without_idle_strides(maps[name])
    for name in want["tensor_maps"].keys() - maps.keys():
        assert not any(bytes(getattr(launch.params, name)))


def check_follow_ups(replay, main, launches):
    wanted = replay.record["launches"][1:]
    kernels = {"reduction": "reduce_splits", "lse": "write_lse"}
    assert [launch.kernel for launch in launches] == [kernels[want["role"]] for want in wanted]
    for launch, want in zip(launches, wanted, strict=True):
        assert (list(launch.grid), list(launch.block)) == (want["grid"], want["block"])
        assert launch.pdl == want["attributes"]["programmatic_stream_serialization"]
        ours, args, theirs = launch.params, want["args"], main.params
        assert ours.stats == theirs.ptrSoftmaxStats
        if want["role"] == "lse":
            assert (ours.lse, ours.count) == (replay.address(args["lse"]), args["count"])
            assert ours.token_stride == args["stride_tokens"] or ours.count == args["num_heads"]
            assert ours.head_stride == args["stride_heads"] or args["num_heads"] == 1
            continue
        assert (ours.partial_out, ours.partial_stats, ours.out, ours.splits) == (
            theirs.ptrPartialO, theirs.ptrPartialStats, theirs.ptrO, theirs.mMaxNumCtasKv,
        )  # fmt: skip
        assert ours.scale_log2_tensor == theirs.ptrScaleSoftmaxLog2
        assert (ours.top_k > 0, ours.top_k_lens > 0) == (args["sparse"], args["per_token_top_k"])
        assert ours.column_slices == args["head_dim_slices"]
        assert ours.tile_columns == want["variant"]["head_dim_per_cta"]
        assert ours.sum_factor == (448 if want["variant"]["e4m3_bmm"] else 1)


def check_result(got, want):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            check_result(*pair)
    elif isinstance(got, FP4Tensor):
        check_result((got.data, got.scale), [want["fp4_data"], want["fp4_scale"]])
    else:
        assert (str(got.dtype), list(got.shape)) == (f"torch.{want['dtype']}", want["shape"])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_sound_launch_matches(replays, function):
    def is_sound(record):
        hazards = set(record["hazards"]) - {"experimental_switch"}
        return record["id"].startswith(function) and record["launches"] and not hazards

    for replay in replays(is_sound):
        main, *follow_ups = replay.run()
        check_main_launch(replay, main)
        check_follow_ups(replay, main, follow_ups)
        check_result(replay.result, replay.record["returns"])
