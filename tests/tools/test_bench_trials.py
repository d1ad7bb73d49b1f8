"""The benchmark's calls reach a launch, and a trial that takes its process down is survived."""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tools.bench import (
    baseline,
    gpu_trials,
    host_trials,
    measuring,
    selecting,
    server_steps,
    shapes,
    tables,
    timing,
)
from tools.bench.inputs import Inputs
from tools.bench.measuring import Trial
from tools.bench.results import Measurement, is_ours
from tools.bench.supervising import supervise

pytestmark = pytest.mark.slow

EVERYTHING = re.compile("")


def on_the_cpu(factory, *arguments, device=None, **options):
    return factory(*arguments, **options)


@pytest.fixture
def on_the_fake_driver(driver, monkeypatch):
    """Nothing is computed there, so every result passes."""
    monkeypatch.setattr(measuring, "Inputs", partial(Inputs, device="cpu"))
    monkeypatch.setattr("tools.bench.inputs.WORKSPACE_BYTES", 32 << 20)
    monkeypatch.setattr(measuring, "Checker", lambda inputs: SimpleNamespace(error=lambda: 0.0))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    for name in ("zeros", "arange"):  # the wrappers make tensors on the device that others claim
        monkeypatch.setattr(torch, name, partial(on_the_cpu, getattr(torch, name)))
    return driver


def run_ours(trials, driver):
    rows = []
    for trial in trials:
        if is_ours(trial.blank.implementation) and trial.blank.workload != "first-result":
            driver.launches.clear()
            rows.append(trial.run())
            assert rows[-1].failure is None and driver.launches, rows[-1]
    return rows


def shrunk(workload):
    q_lens = tuple(min(q_len, 20) for q_len in workload.q_lens[:2])
    top_k = workload.top_k and 64
    sharing = {"shared_prefix": workload.shared_prefix and 32, "num_groups": 1}
    return replace(workload, q_lens=q_lens, kv_lens=(120,) * len(q_lens), top_k=top_k, **sharing)


@pytest.mark.parametrize(("interleaved", "order"), [(False, [0, 1, 2, 3]), (True, [0, 2, 1, 3])])
def test_only_requests_of_one_group_share_pages(interleaved, order):
    workload = shapes.step(
        "shared-", (48,) * 4, shared_prefix=32, num_groups=2, interleaved=interleaved
    )
    table = Inputs(workload, num_caches=1, device="cpu").page_table[order]
    assert table[0, :2].equal(table[1, :2]) and table[2, :2].equal(table[3, :2])
    assert len(table.unique()) == 8
    assert workload.kv_bytes == 8 * 16 * 8 * 256 * 2


def test_a_block_sparse_mask_hides_three_tiles_in_four_and_they_count_as_no_work():
    fields = {"num_q_heads": 1, "num_kv_heads": 1, "causal": False, "masked": True}
    dense = shapes.prefill("mask", (512, 512), 3584, **fields)
    sparse = replace(dense, block_sparse=True)
    tiles = Inputs(sparse, num_caches=1, device="cpu").mask.view(8, 128, 32, 128).any(3).any(1)
    assert tiles.sum(1).tolist() == [8] * 8
    assert 4 * sparse.flops == dense.flops


def test_each_of_our_timed_calls_launches(on_the_fake_driver, monkeypatch):
    monkeypatch.setattr("tools.bench.workloads.MAX_CACHE_COPIES", 1)
    monkeypatch.setattr(timing, "gpu_microseconds", lambda *_: 1.0)
    monkeypatch.setattr(timing, "sustained_microseconds", lambda *_: 2.0)
    for name in ("REFERENCE", "SERVING", "VARIED", "EXTRA"):
        monkeypatch.setattr(gpu_trials, name, tuple(map(shrunk, getattr(shapes, name))))
    rows = run_ours(gpu_trials.trials(), on_the_fake_driver)
    assert sum(row.microseconds == 2.0 for row in rows) == 6
    invariant = {row.workload for row in rows if row.implementation == "ours-invariant"}
    assert invariant >= {workload.name for workload in shapes.SERVING}
    assert len({row.workload.removeprefix("sustained-") for row in rows}) == len(
        shapes.REFERENCE + shapes.SERVING + shapes.VARIED + shapes.EXTRA
    )


def test_each_call_timed_on_the_host_launches_and_has_a_label(on_the_fake_driver, monkeypatch):
    for name in ("NUM_STEPS", "CALLS_PER_STEP", "NUM_LAYERS"):
        monkeypatch.setattr(host_trials, name, 2)
    for name in ("PLAN_DECODE", "PLAN_PREFILL"):
        monkeypatch.setattr(shapes, name, shrunk(getattr(shapes, name)))
    for name in ("NUM_STEPS", "LAYERS_PER_STEP", "NUM_CALLS"):
        monkeypatch.setattr(server_steps, name, 3)
    rows = run_ours(host_trials.trials(), on_the_fake_driver)
    labelled = {(group, name) for group, labels in tables.HOST_LABELS.items() for name in labels}
    labelled |= {(group, name) for group in tables.STEP_LABELS for name in tables.STEP_COLUMNS}
    assert {(row.workload, row.implementation) for row in rows} == labelled


def test_the_gpu_rests_in_proportion_to_its_work(monkeypatch):
    cuda, sleeps = MagicMock(), []
    cuda.Event().elapsed_time.return_value = 6.0  # milliseconds for a replay of two calls
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timing, "time", SimpleNamespace(sleep=sleeps.append))
    assert timing.gpu_microseconds((int, [(), ()]), rest=4) == pytest.approx(3000)
    worked = cuda.CUDAGraph().replay.call_count * 6e-3
    assert sum(sleeps[1:]) == pytest.approx(4 * worked)


def test_no_two_trials_have_one_name():
    blanks = [trial.blank for trial in selecting.trials(EVERYTHING, EVERYTHING)]
    assert len({(row.workload, row.implementation) for row in blanks}) == len(blanks)


def test_a_selection_keeps_the_floors():
    trials = selecting.trials(re.compile("^mla-h16"), re.compile("^ours(-invariant)?$"))
    names = [trial.blank.implementation for trial in trials]
    assert names == ["floor"] * 3 + ["ours", "ours-invariant"]


def trials_around(mishap):
    attempts = {"before": lambda: (1.0, 0), "passes": lambda: None, "mishap": mishap}
    for name, attempt in (attempts | {"after": lambda: (2.0, 0)}).items():
        yield Trial(Measurement("workload", name), attempt, 0)


def test_the_run_goes_on_after_a_trial_ends_its_process():
    rows = supervise(partial(trials_around, partial(os._exit, 1)))
    assert [(row.implementation, row.microseconds, row.failure) for row in rows] == [
        ("before", 1.0, None),
        ("mishap", None, "the process ended"),
        ("after", 2.0, None),
    ]


def one_endless_trial():
    yield Trial(Measurement("workload", "endless"), partial(time.sleep, 3600), 0)


def test_a_trial_that_hangs_is_given_up():
    (row,) = supervise(one_endless_trial, patience=0.1)
    assert row.failure == "no result in 0.1 s"


def test_a_baseline_is_the_other_checkouts_package_under_our_tools(tmp_path):
    """Even if it has no reference where our checks look for one."""
    for name in ("cubin_dispatch", "manifests"):
        (tmp_path / "other" / name).mkdir(parents=True)
    (tmp_path / "other/cubin_dispatch/__init__.py").write_text("__version__ = 'other'")
    (directory := tmp_path / "run").mkdir()
    baseline.lay_out(tmp_path / "other", directory)
    program = "import tools.bench.checking, cubin_dispatch; print(cubin_dispatch.__version__)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=directory) == b"other\n"
