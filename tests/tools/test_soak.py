"""The soak's reach, by dry run, and its verdicts, on emulated kernels."""

import shlex
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count

import pytest
import torch

import cubin_dispatch
from tests.support.emulator import emulating
from tools.bundle.variants import VARIANTS
from tools.cases.cache_writes import WriteSpec
from tools.cases.spec import Fork, Spec
from tools.soak import __main__ as command
from tools.soak import bursts, plan
from tools.soak.bursts import Soak
from tools.soak.cases import MergeSpec, make_case
from tools.soak.plan import BURST, Named, long_run, named, small_run
from tools.soak.portable_small import PORTABLE_SMALL

RUNS = {"long": partial(long_run, 100_000, seed=0), "small": small_run}
TINY = Named("tiny:0.0", Spec("decode", [1, 1], [5, 20], heads=2, widths=(16, 16)))
OTHER = replace(TINY, name="other:0.0")


@cache
def launches_of(run):
    found = {}
    for each in chain(*RUNS[run]()):
        with cubin_dispatch.dry_run() as found[each.name]:
            case = make_case(each.spec, each.seed, "meta", "meta")
            case.call(out=case.blank[0], lse=case.blank[1])
    return found


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_every_cubin_is_reached(run):
    launches = launches_of(run)
    indexed = {row["name"] for variant in VARIANTS for row in variant.index_rows()}
    assert {launch.kernel for launch in chain(*launches.values())} == indexed
    misnamed = [
        name
        for name, made in launches.items()
        if not name.startswith(made[-1 if "_standby" in name else 0].kernel)
    ]
    assert [name for name in misnamed if name not in PORTABLE_SMALL] == []


@pytest.mark.parametrize("run", RUNS)
def test_each_kernel_also_runs_in_clusters(run):
    launches = chain(*launches_of(run).values())
    clustered = {launch.kernel.split("_")[0] for launch in launches if max(launch.cluster) > 1}
    assert clustered == {"decode", "prefill", "mla"}


def test_a_long_run_gives_128_heads_more_requests_than_there_are_clusters():
    (launch,) = launches_of("long")["mla_dense_bf16_d576_serving4096:0.0"]
    assert launch.params.group_size == 128 and launch.params.batch_size > 2 * launch.grid[1]


@pytest.mark.parametrize("run", RUNS)
def test_keys_are_split_with_and_without_clusters(run):
    split = [made[0] for name, made in launches_of(run).items() if "_split" in name]
    assert {launch.cluster[0] for launch in split} == {1, 2}


@pytest.mark.parametrize("run", RUNS)
def test_shared_cases_share_enough_for_the_kernel_to_do_so(run):
    specs = [each.spec for each in chain(*RUNS[run](only="_shared"))]
    assert specs
    for spec in specs:
        saved = Counter()
        for request, source, keys in spec.forks:
            saved[source, keys] += keys * spec.kv_heads * (spec.q_lens[request] <= 16)
        (_, keys), most = saved.most_common(1)[0]
        assert keys >= 512 and most >= 250_000
        assert not {"window_left", "chunk_size", "alibi", "batch_invariant"} & set(spec.options)


def test_a_name_determines_its_case_and_a_seed_the_run():
    first, second = (list(chain(*long_run(100_000, seed))) for seed in (0, 1))
    assert [named(each.name) for each in first] == first
    assert not {each.name for each in first} & {each.name for each in second}
    assert 100_000 <= len(first) * plan.bursts_for(100_000, len(first)) * BURST < 115_000


def test_shards_share_out_the_cases(capsys):
    def listed(*arguments):
        assert command.main(["--list", "--only", "^mla", *arguments]) == 0
        return capsys.readouterr().out.splitlines()

    assert sorted(chain(*(listed("--shard", i, "3") for i in "012"))) == sorted(listed())


@pytest.mark.parametrize("arguments", ["--only nothing", "--only (", "--case x:0", "--shard 2 2"])
def test_a_run_of_nothing_is_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments.split())


def shrunk(each):
    spec = each.spec
    if isinstance(spec, WriteSpec):
        return replace(each, spec=replace(spec, tokens=min(spec.tokens, 30)))
    if isinstance(spec, MergeSpec):
        return replace(each, spec=replace(spec, shape=(9, *spec.shape[1:])))
    q_lens = [min(length, 20) for length in spec.q_lens[:3]]
    kv_lens = [max(q, kv % 300) for q, kv in zip(q_lens, spec.kv_lens, strict=False)]
    options = spec.options.copy()
    if spec.mask == "tree":
        options.pop("window_left", None)
    forks = (Fork(0, 1, min(kv_lens[:2])),) if spec.forks else ()
    spec = replace(spec, q_lens=q_lens, kv_lens=kv_lens, options=options, forks=forks)
    return replace(each, spec=spec)


@pytest.mark.slow
def test_right_kernels_pass_every_kind_of_case():
    soak = Soak("cpu", "cpu")
    with emulating():
        for group in long_run(1, seed=0):
            soak.run(list(map(shrunk, group)), bursts=0)
    assert soak.calls == len(plan.RECIPES) and soak.failures == []


@pytest.fixture
def soak_with(monkeypatch):
    """Soaks two cases. `spoil(n, out, lse)` follows the first one's nth call."""

    def run(spoil):
        def make_spoilt_case(spec, seed, *devices):
            with emulating():
                case, numbers = make_case(spec, seed, *devices), count()
                right = [blank.clone() for blank in case.blank]
                case.call(out=right[0], lse=right[1])

            def call(out, lse):
                assert out.isnan().all() and lse.isnan().all()
                out[:], lse[:] = right
                if seed == TINY.seed:
                    spoil(next(numbers), out, lse)

            case.call = call
            return case

        monkeypatch.setattr(bursts, "make_case", make_spoilt_case)
        monkeypatch.setattr(bursts, "capture", lambda calls: lambda: [call() for call in calls])
        soak = Soak("cpu", "cpu")
        soak.run([TINY, OTHER], bursts=4)
        return soak

    return run


def test_every_call_gets_a_poisoned_output(soak_with):
    soak = soak_with(lambda *call: None)
    assert soak.failures == [] and soak.calls == 2 * (1 + 4 * BURST)


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize(("burst", "mode"), [(0, "eager"), (1, "graph"), (2, "interleaved")])
def test_one_bit_in_one_call_is_found(soak_with, burst, mode, part):
    def spoil(number, *outputs):
        if number == 1 + burst * BURST + 7:
            outputs[part].view(torch.uint8)[1, 0] ^= 1

    (failure,) = soak_with(spoil).failures
    assert f"1 of 160 calls differ from the first: 1 {mode}" in failure and "[1]" in failure
    rerun = command._parser().parse_args(shlex.split(failure.split("tools.soak")[1]))
    assert rerun.case == [TINY.name, OTHER.name][: 2 if mode == "interleaved" else 1]
    assert plan.bursts_for(rerun.calls, len(rerun.case)) == 4


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda n, out, lse: out[1].mul_(1.02), "request 1 is off"),
        (lambda n, out, lse: out[0, 1, 3].fill_(torch.nan), "unwritten"),
        (lambda n, out, lse: lse[1, 1].add_(0.01), "lse is wrong"),
        (lambda n, out, lse: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_fault_in_every_call_is_found_and_the_run_goes_on(soak_with, spoil, told):
    soak = soak_with(spoil)
    assert len(soak.failures) == 1 and told in soak.failures[0]
    assert soak.calls > 4 * BURST
