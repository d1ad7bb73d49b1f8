"""The self-test on the CPU, with float64 in the place of the kernels."""

import json
from unittest.mock import Mock

import pytest
import torch

from cubin_dispatch._cli import main, selftest, selftest_cases
from tests.support.emulator import emulating


@pytest.fixture
def cache():
    """Replaces the fixture that hides the embedded bundles."""


@pytest.fixture
def run(monkeypatch, capsys):
    real_cases, real_run = selftest_cases._cases, selftest_cases.run_cases
    few = [case for case in real_cases() if case.dtypes[0] == "bf16" and case.widths[0] != 256]
    lengths = {
        phase: [(min(q, 5), min(kv, 120)) for q, kv in pairs]
        for phase, pairs in selftest_cases._LENGTHS.items()
    }
    monkeypatch.setattr(selftest_cases, "_cases", lambda: few)
    monkeypatch.setattr(selftest_cases, "_LENGTHS", lengths)
    monkeypatch.setattr(selftest_cases, "run_cases", lambda device: real_run("cpu"))
    monkeypatch.setattr(selftest, "_describe_machine", lambda ordinal: {"gpu": "Mock"})

    def run(*flags):
        with emulating():
            return main(["selftest", *flags]), capsys.readouterr().out

    return run


def test_right_results_pass(run):
    status, out = run()
    assert status == 0 and "Mock" in out and " 0 wrong and 0 refused" in out


@pytest.mark.parametrize(
    "damage",
    [
        lambda out, lse: out[-1].mul_(1.02),
        lambda out, lse: out[0, 0, 0].fill_(torch.nan),
        lambda out, lse: lse[0, 0].add_(0.02),
        lambda out, lse: lse.add_(1e-4 * torch.rand(1)),
    ],
    ids=["one request", "a NaN", "the LSE", "varying bits"],
)
def test_a_wrong_result_fails_its_cases_alone(run, monkeypatch, damage):
    real = selftest_cases.mla_decode

    def wrong(*args, out, lse, **options):
        real(*args, out=out, lse=lse, **options)
        damage(out, lse)

    monkeypatch.setattr(selftest_cases, "mla_decode", wrong)
    status, out = run("--json")
    cases = json.loads(out)["cases"]
    assert status == 1
    assert all((x["verdict"] == "FAILED") == x["name"].startswith("mla") for x in cases)


def test_a_fault_ends_the_run_with_a_report(run, monkeypatch):
    monkeypatch.setattr(selftest_cases, "prefill", Mock(side_effect=RuntimeError("illegal access")))
    status, out = run()
    assert status == 1 and "illegal access" in out and "1 right, 1 wrong" in out


def test_it_does_not_pass_if_all_is_refused(run, monkeypatch):
    monkeypatch.setenv("CUBIN_DISPATCH_FAMILY", "trtllm-fmha")
    status, out = run()
    assert status == 1 and "0 right, 0 wrong" in out


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["selftest"]) == 1 and "needs GPU 0" in capsys.readouterr().err
