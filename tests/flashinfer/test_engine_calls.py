"""The engines' calls, as far as the host decides them. Their results are checked in tests/gpu."""

import pytest

import cubin_dispatch
from tests.support.engine_calls import CALLS, calls_of
from tests.support.engine_runner import Runner

SMALL = {"max_tokens": 64, "pool_tokens": 512, "device": "cpu"}
SMALLEST_WORKSPACE = 128 << 20  # vLLM's, for MLA


def bound_call(name, **options):
    runner = Runner(name, **SMALL | options)
    runner.load(runner.case([9, 40]), padded_requests=2)
    return runner, runner.bind()


@pytest.mark.parametrize("name", CALLS)
def test_one_launch_reads_the_engines_own_cache(name):
    runner, call = bound_call(name)
    with cubin_dispatch.dry_run() as launches:
        call()
    (launch,) = launches
    k_map = launch.tensor_maps.get("k_map")
    assert (k_map["address"] if k_map else launch.params.key) == runner.k.data_ptr()


@pytest.mark.parametrize("name", CALLS)
def test_the_smallest_workspace_of_an_engine_is_enough(name):
    _, call = bound_call(name, heads=128)
    with cubin_dispatch.dry_run():
        assert 0 < cubin_dispatch.support(call).workspace_bytes <= SMALLEST_WORKSPACE


@pytest.mark.parametrize("name", calls_of("decode", "context"))
def test_heads_wider_than_512_are_refused_on_hopper(name):
    _, call = bound_call(name, head_dim=576)
    with cubin_dispatch.dry_run() as launches, pytest.raises(ValueError, match="head_dim is 576"):
        call()
    assert not launches
