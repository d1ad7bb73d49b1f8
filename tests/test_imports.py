"""What gets loaded at run time. `.importlinter` says who may import what."""

import subprocess
import sys
from pathlib import Path

import pytest

import cubin_dispatch

PACKAGE = Path(cubin_dispatch.__file__).parent
NEED_TORCH = ("__init__", "__main__", "demo_step", "selftest_cases")


def packages_loaded_by(program):
    """cuda-bindings 12 has Python import the empty namespace `cuda` as it starts."""
    program += "\nimport sys; print(*{x.split('.')[0] for x in sys.modules if x != 'cuda'})"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True)
    return set(output.splitlines()[-1].split())


def importing_all_of(*patterns):
    paths = [path for pattern in patterns for path in PACKAGE.glob(pattern)]
    names = [path.relative_to(PACKAGE.parent).with_suffix("").parts for path in paths]
    assert len(names) >= len(patterns)
    return "\n".join(f"import {'.'.join(name)}" for name in names if name[-1] not in NEED_TORCH)


def test_the_store_the_cli_and_selection_load_neither_torch_nor_cuda():
    lower_layers = ("_artifacts/**/*.py", "_cli/*.py", "_core/*.py", "selectors/**/*.py")
    program = importing_all_of(*lower_layers, "_runtime/params.py", "_runtime/recorder.py")
    program += "\nimport cubin_dispatch.bundles, cubin_dispatch.testing"
    program += "\nfrom cubin_dispatch._cli import main; main(['list']); main(['verify'])"
    assert not packages_loaded_by(program) & {"torch", "cuda", "numpy"}


@pytest.mark.slow
def test_a_dry_run_needs_no_cuda_compiler_or_http_client():
    program = """
import sys
sys.modules["cuda"] = None
import cubin_dispatch
cubin_dispatch.flashinfer.decode, cubin_dispatch.flashinfer.utils
from tests.support.calls import dry_launch, native_call
dry_launch(native_call())
"""
    assert not packages_loaded_by(program) & {"requests", "urllib3", "tools"}


def test_every_public_name_resolves_and_is_listed():
    for name in cubin_dispatch.__all__:
        assert getattr(cubin_dispatch, name).__name__ == name and name in dir(cubin_dispatch)
    assert not hasattr(cubin_dispatch, "no_such_name")


def test_every_flashinfer_name_resolves_and_is_listed():
    names = cubin_dispatch.flashinfer
    for name in names.__all__:
        value = getattr(names, name)
        assert getattr(value, "__name__", name).split(".")[-1] == name and name in dir(names)
    assert callable(names.xqa) and not hasattr(names, "no_such_name")


@pytest.mark.slow
def test_a_flashinfer_name_may_first_be_used_in_a_compiled_function():
    program = """
import sys, torch, cubin_dispatch
from cubin_dispatch import flashinfer
print("cubin_dispatch.flashinfer.prefill" in sys.modules)

@torch.compile(fullgraph=True, backend="aot_eager")
def step(x):
    first = flashinfer.single_prefill_with_kv_cache(x, x, x, return_lse=True)
    return flashinfer.cascade.merge_state(*first, *first)

with cubin_dispatch.dry_run() as launches:
    step(torch.zeros(4, 2, 128, dtype=torch.bfloat16))
print(*(launch.kernel.split("_")[0] for launch in launches))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True)
    assert output.split() == ["False", "prefill", "merge"]
