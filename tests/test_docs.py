import inspect
import re
import shlex
import subprocess
import sys

import pytest

import cubin_dispatch
from tests.support.example_results import results_of
from tests.support.examples import PAGES, ROOT, run_examples


def prose_of(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_examples_run_and_their_assertions_hold(page):
    """tests/gpu/test_docs.py holds the kernels to these results."""
    results = results_of(page, "cpu")
    outputs = [value for (_, name), value in results.items() if name == "out"]
    assert outputs and all(out.isfinite().all() and out.any() for out in outputs)


def test_the_examples_of_bundles_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", "cache")
    monkeypatch.setattr("cubin_dispatch._artifacts.bundle_lock.loaded_on_a_gpu", set())
    assert run_examples("docs/python-bundles.md", "cpu")["result"].name == "hopper-fmha"


@pytest.mark.parametrize(
    "name",
    [
        "decode",
        "prefill",
        "prefill_ragged",
        "mla_decode",
        "merge",
        "write_cache",
        "write_mla_cache",
    ],
)
def test_every_native_argument_is_documented(name):
    """FlashInfer's have a table, which tests/selectors/trtllm/test_argument_table.py checks."""
    in_tables = re.findall(r"^\| (`.+?`) \|", prose_of(ROOT / "docs/api.md"), re.MULTILINE)
    parameters = inspect.signature(getattr(cubin_dispatch, name)).parameters
    assert parameters.keys() <= set(re.findall(r"\w+", " ".join(in_tables)))


def pytest_commands(name):
    lines = re.findall(r"^tools/run (pytest.*)", (ROOT / name).read_text(), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def collected_by(*command):
    output = subprocess.check_output(
        [sys.executable, "-m", *command, "--collect-only", "-q"], cwd=ROOT, text=True
    )
    return {line for line in output.splitlines() if "::" in line}


@pytest.mark.slow
def test_ci_runs_the_readmes_tests_and_then_all_others_that_need_no_gpu():
    (readme,), (first, second) = pytest_commands("README.md"), pytest_commands(".ci/run")
    assert first == readme
    quick, rest = collected_by(*first), collected_by(*second)
    assert len(quick) > len(rest) > 0 and not quick & rest
    assert quick | rest == collected_by("pytest", "tests", "--ignore=tests/gpu")
    assert not [test for test in quick if test.startswith("tests/selectors/trtllm/")]
