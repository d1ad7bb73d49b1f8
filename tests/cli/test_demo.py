import contextlib
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from cubin_dispatch._artifacts import catalog, open_bundle
from cubin_dispatch._cli import demo_step as _demo
from cubin_dispatch._cli import main


@pytest.fixture
def cache():
    """Replaces the fixture that hides the embedded bundles, which the demo runs."""


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_without_a_gpu_it_shows_the_launch_and_says_where_it_stopped(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    launch = _demo.record_launches(90, 132)[0]
    shown = (open_bundle("hopper-fmha").sha256, hex(launch.key), launch.kernel, str(launch.grid))
    assert all(text in out for text in shown)
    assert "mask=causal" in out and "kv_dtype=bf16" in out
    assert "stopped at the dry run" in out and "GB/s" not in out


@pytest.mark.parametrize(
    ("capabilities", "device"), [([(7, 0), (7, 5)], None), ([(7, 5), (8, 9)], "cuda:1")]
)
def test_it_looks_among_all_gpus_for_one_with_kernels(monkeypatch, capabilities, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", capabilities.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    assert _demo.find_gpu() == device


def test_it_fails_on_damage_to_a_kernel_that_it_would_not_run(tmp_path, monkeypatch, capsys):
    shutil.copytree(catalog.EMBEDDED, tmp_path / "embedded")
    damaged = next(tmp_path.glob("embedded/hopper-fmha/*fp16*.cubin"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    monkeypatch.setattr(catalog, "EMBEDDED", str(tmp_path / "embedded"))
    assert main(["demo"]) == 1
    out, err = capsys.readouterr()
    assert damaged.name in err and "verified" not in out


@pytest.fixture
def run_with_kernel(monkeypatch, capsys):
    """The GPU branch on the CPU: a small step, torch's own attention, and a fixed clock."""
    real_decode = _demo.decode

    def run(after_attention):
        def decode(query, cache, table, lens, out):
            if query.is_meta:
                return real_decode(query, cache, table, lens, out=out)
            k, v = cache[table].float().permute(2, 0, 4, 1, 3, 5).flatten(3, 4)
            q = query.float().unflatten(1, (_demo.KV_HEADS, -1))
            result = torch.nn.functional.scaled_dot_product_attention(q, k, v)
            return after_attention(result.flatten(1, 2).bfloat16())

        monkeypatch.setattr(_demo, "decode", decode)
        return main(["demo"]), *capsys.readouterr()

    for name, value in {"REQUESTS": 2, "KV_LEN": 64, "find_gpu": lambda: "cpu"}.items():
        monkeypatch.setattr(_demo, name, value)
    milliseconds = 0.001 * _demo.LAYERS
    for name, result in {
        "get_device_properties": SimpleNamespace(
            name="H100 PCIe", major=9, minor=0, multi_processor_count=114
        ),
        "device": contextlib.nullcontext(),
        "graph": contextlib.nullcontext(),
        "CUDAGraph": Mock(torch.cuda.CUDAGraph),
        "Event": Mock(torch.cuda.Event, elapsed_time=lambda end: milliseconds),
    }.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=result))
    return run


def test_on_a_gpu_it_reports_error_and_speed(run_with_kernel):
    status, out, _ = run_with_kernel(lambda result: result)
    assert status == 0
    assert "H100 PCIe" in out and "e-03 against float64" in out
    assert f"{2 * 64 * 2 * 8 * 128 * 2 / 1e3:.0f} GB/s: 1.0 us" in out


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_one_wrong_request_fails_it(run_with_kernel, factor):
    status, _, err = run_with_kernel(lambda out: out * torch.tensor([1, factor])[:, None, None])
    assert status == 1 and "wrong" in err


def test_a_full_gpu_gets_a_message(run_with_kernel):
    status, _, err = run_with_kernel(Mock(side_effect=torch.cuda.OutOfMemoryError))
    assert status == 1 and "free memory" in err
