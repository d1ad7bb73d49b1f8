"""The cache-write kernel, bit for bit, with every byte around the cache."""

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.gpu.graphs import captured
from tests.support.cache_writes import COMPILED, SPECS, assert_written, check_compiled
from tests.support.cases import Case
from tests.support.cubins import compile_source, pack_cubins
from tools.bundle.build import sources_of
from tools.cases.cache_writes import CacheWrite, WriteSpec, bits, stored
from tools.cases.spec import BF16, E4M3, E5M2, FP16

pytestmark = pytest.mark.archs(80, 86, 87, 89, 90, 100, 103, 120, 121)


def on_gpu(*numbers, dtype=torch.int64):
    return torch.tensor(numbers, dtype=dtype, device="cuda")


@pytest.mark.parametrize("name", SPECS)
def test_only_the_named_rows_change(name):
    assert_written(SPECS[name], "cuda")


@pytest.mark.parametrize("scale", [None, 1.0, 0.37, -3.0, 2.0**-120, 1e38])
@pytest.mark.parametrize("cached", [BF16, FP16, E4M3, E5M2])
@pytest.mark.parametrize("new", [BF16, FP16])
def test_every_16_bit_value(new, cached, scale):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(new).view(128, 512)
    cache = torch.empty(8, 16, 512, dtype=cached, device="cuda")
    cubin_dispatch.write_mla_cache(values.cuda(), None, cache, on_gpu(*range(128)), kv_scale=scale)
    got, want = cache.cpu().view(128, 512), stored(values, cached, scale)
    is_nan = values.isnan()
    assert got.float().isnan().equal(is_nan) and bits(got)[~is_nan].equal(bits(want)[~is_nan])


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (E5M2, 57344)])
def test_fp8_saturates(dtype, largest):
    row = on_gpu(1, -3, 0, 1e5, -1e5, 1e38, torch.inf, -torch.inf, dtype=BF16)
    cache = torch.empty(1, 2, 1, 1, 8, dtype=dtype, device="cuda")
    cubin_dispatch.write_cache(
        *row.expand(2, 1, 1, 8), cache, on_gpu(0), k_scale=0.5, v_scale=-0.25
    )
    large = [largest, -largest, largest, largest, -largest]
    assert cache.float().view(2, 8).tolist() == [
        [2, -6, 0, *large],
        [-4, 12, 0, *(-x for x in large)],
    ]


_COMPARE_ROUNDINGS = """
template <DType kType>
__device__ bool differs(float x) {
  return round_to_fp8_by_arithmetic<kType>(x) != round_pair_to_fp8<kType>(x, 0);
}
extern "C" __global__ void compare(int* counts) {
  const float x = __uint_as_float(blockIdx.x * blockDim.x + threadIdx.x);
  if (differs<DType::kE4m3>(x)) atomicOr(counts, 1);
  if (differs<DType::kE5m2>(x)) atomicOr(counts, 2);
  if (threadIdx.x == 0) atomicAdd(counts + 1, 1);
}
"""


@pytest.mark.archs(90)
def test_older_gpus_round_every_float_as_the_instruction_does(tmp_path):
    headers = sources_of("ptx/fp8.cuh")
    lines = (headers["generated/types.cuh"] + headers["ptx/fp8.cuh"]).splitlines()
    source = "\n".join(x for x in lines if not x.startswith(("#include", "#pragma once")))
    bundle = pack_cubins(tmp_path, {"compare.cubin": compile_source(source + _COMPARE_ROUNDINGS)})
    counts = on_gpu(0, 0, dtype=torch.int32)
    cubin_dispatch.Kernel(bundle, "compare.cubin", signature="int* counts").launch(
        counts, grid=1 << 22, block=1024
    )
    assert counts.tolist() == [0, 1 << 22]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_spoilt_page_table_writes_nothing_outside_the_cache(dtype):
    most = torch.iinfo(dtype).max
    memory = torch.zeros(6, 2, 4, 1, 8, dtype=BF16, device="cuda")
    new = torch.ones(8, 1, 8, dtype=BF16, device="cuda")
    requests, positions = on_gpu(*range(8), dtype=dtype), on_gpu(*[1] * 8, dtype=dtype)
    table = on_gpu(0, -1, 4, most, 2, 1, 3, dtype=dtype)[1:-2]  # good pages lie around it
    # Three bad pages, a good one, one past the table, and offsets that are too large or negative.
    offsets = on_gpu(0, 1, 2, 3, 4, 5, most, -1, 1, dtype=dtype)
    flashinfer.append_paged_kv_cache(
        new, new, requests, positions, memory[1:-1], table, offsets, positions
    )
    assert memory[3, :, 1].eq(1).all() and memory.count_nonzero() == 16


def test_a_cache_of_over_4_gib():
    cache = torch.empty(33_000, 2, 32, 8, 128, dtype=BF16, device="cuda")
    k, v = torch.randn(2, 3, 8, 128, dtype=BF16, device="cuda")
    slots = on_gpu(33_000 * 32 - 1, 5, 16_500 * 32)
    cubin_dispatch.write_cache(k, v, cache, slots)
    assert cache[slots // 32, :, slots % 32].equal(torch.stack((k, v), 1))


@pytest.mark.parametrize("by_request", [False, True])
def test_a_replay_reads_the_tokens_indices_and_scales_again(by_request):
    scales = None if by_request else "heads"
    spec = WriteSpec(dtypes=(BF16, E4M3), scales=scales, by_request=by_request)
    first, second = (CacheWrite(spec, seed, "cuda", "cuda") for seed in (0, 1))
    buffers = [x.clone() for x in first.blank]
    graph = captured(lambda: first.call(*buffers))

    def inputs(case):
        scales = [] if by_request else case.scales
        return *case.new, *scales, case.slots, case.requests, case.positions, *case.table

    for old, new in zip(inputs(first), inputs(second), strict=True):
        old.copy_(new)
    graph.replay()
    assert second.fault(*buffers) is None


def test_one_plan_serves_any_number_of_tokens():
    case = CacheWrite(WriteSpec(tokens=300, dtypes=(BF16, E4M3)), 0, "cuda", "cuda")
    buffers = [x.clone() for x in case.blank]
    cache, pieces = case.cache_in(*buffers), (7, 1, 0, 200, 2, 90)
    for k, v, slots in zip(*(x.split(pieces) for x in (*case.new, case.slots)), strict=True):
        cubin_dispatch.write_cache(k, v, cache, slots)
    assert case.fault(*buffers) is None


@pytest.mark.archs(80, 86, 87, 89, 90, 120, 121)
@pytest.mark.parametrize("is_graph", [False, True])
def test_attention_sees_the_write_before_it_and_not_the_one_after(is_graph):
    """All of these launches overlap the end of the one before."""
    case = Case([2000, 17, 300, 1], filler=0.0)
    last = case.kv_lens.long() - 1
    slots = case.page_table.gather(1, last[:, None] // 16)[:, 0] * 16 + last % 16
    steps = 30 * torch.randn(50, 2, 4, *case.k.shape[2:], device="cuda").to(BF16)
    got, want = torch.empty(2, 50, *case.query.shape, dtype=BF16, device="cuda")
    for (k, v), out in zip(steps, want, strict=True):
        case.k[slots // 16, slots % 16], case.v[slots // 16, slots % 16] = k, v
        cubin_dispatch.decode(*case.args, out=out, pdl=False)

    def run():
        for (k, v), out in zip(steps, got, strict=True):
            cubin_dispatch.write_cache(k, v, (case.k, case.v), slots)
            cubin_dispatch.decode(*case.args, out=out)

    captured(run).replay() if is_graph else run()
    assert got.equal(want)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize(("form", "split"), COMPILED)
def test_inductor_writes_the_cache_in_place(form, split, mode):
    check_compiled(form, split, "cuda", mode=mode)


@pytest.mark.archs(90)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_layers_write_and_then_attend(mode):
    """Their caches are slices of one allocation."""
    case = Case([2000, 500], kv_heads=2, filler=0.0)
    got, want = (torch.stack((case.k, case.v), 1).repeat(4, 1, 1, 1, 1, 1) for _ in range(2))
    layers = got[1:]
    torch._dynamo.mark_static_address(layers)

    def step(layers, query, lens):
        last = (lens - 1).long()
        slots = case.page_table.gather(1, last[:, None] // 16)[:, 0] * 16 + last % 16
        for layer in range(3):
            cubin_dispatch.write_cache(query[:, :2], query[:, 2:4], layers[layer], slots)
            query = 8 * cubin_dispatch.decode(query, layers[layer], case.page_table, lens)
        return query

    torch.compiler.reset()
    function = torch.compile(step, fullgraph=True, mode=mode)
    for back in range(4):
        query, lens = torch.randn_like(case.query), case.kv_lens - 30 * back
        assert function(layers, query, lens).equal(step(want[1:], query, lens))
    assert got.equal(want)
    torch.compiler.reset()
