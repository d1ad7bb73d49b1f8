"""The accuracy tools, from measuring to the page, on emulated kernels."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import cubin_dispatch
from tests.support.emulator import emulating
from tools import check_real_model
from tools.accuracy import __main__ as command
from tools.accuracy import report, synthetic
from tools.cases.batch import Batch
from tools.cases.calls import bind, poisoned_outputs
from tools.cases.expected import expected
from tools.cases.realistic import MEANS, NOISE
from tools.cases.spec import E4M3, FP16


def small_capture():
    torch.manual_seed(0)
    queries = torch.randn(2, 2, check_real_model.MAX_Q_LEN, 6, 64).half()
    keys, values = torch.randn(2, 2, 40, 2, 64).half()
    return check_real_model.Capture("a/model", [16, 40], [0.125, 0.1], queries, keys, values)


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accuracy")
    torch.save(vars(small_capture()), folder / "model.pt")
    calls = {name: replace(spec, q_lens=[2], heads=8) for name, spec in synthetic.CALLS.items()}
    with pytest.MonkeyPatch.context() as patch, emulating():
        patch.setattr(synthetic, "LENGTHS", (30, 70))
        patch.setattr(synthetic, "CALLS", calls)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_name", lambda: "emulator")
        arguments = ["--json", f"{folder}/run.json", "--real-model", f"{folder}/model.pt"]
        assert command.main(arguments, "cpu") == 0
    return folder / "run.json"


def test_a_run_fills_every_table_of_the_page(saved_run, tmp_path):
    page = shutil.copy(report.PAGE, tmp_path / "page.md")
    report.main([str(saved_run), "--page", str(page)])
    text = page.read_text()
    assert "`a/model`, with 2 layers, on 40 tokens, measured on one emulator" in text
    assert text.count("| Prefill | e4m3 | e4m3 | ") == 3 and text.count("| Sparse MLA | bf16") == 4
    assert "| 30 keys | 70 keys |" in text and "| Sink of 14 |" in text


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda rows: [rows[0] | {"error": 0.5}, *rows], "over its limit"),
        (lambda rows: [row for row in rows if row["layer"] is not None], "accuracy-data"),
    ],
)
def test_a_failed_or_partial_run_is_not_published(saved_run, tmp_path, change, told):
    page, run = shutil.copy(report.PAGE, tmp_path / "page.md"), json.loads(saved_run.read_text())
    (tmp_path / "run.json").write_text(json.dumps(run | {"rows": change(run["rows"])}))
    with pytest.raises(SystemExit, match=told):
        report.main([f"{tmp_path}/run.json", "--page", str(page)])
    assert page.read_text() == report.PAGE.read_text()


@pytest.mark.parametrize("call", synthetic.CALLS)
def test_the_longest_calls_launch(call):
    spec = replace(synthetic.CALLS[call], kv_lens=[max(synthetic.LENGTHS)])
    batch = Batch(spec, 0, "meta")
    out, lse = poisoned_outputs(batch)
    with cubin_dispatch.dry_run() as launches:
        bind(batch)(out=out, lse=lse)
    assert launches[0].kernel.startswith(spec.kind)


def test_an_unwritten_result_fails_even_where_no_limit_is_promised(monkeypatch):
    monkeypatch.setattr(synthetic, "LENGTHS", (512,))
    with cubin_dispatch.dry_run():
        (row,) = synthetic.rows(synthetic.CALLS["prefill-e4m3-e4m3"], synthetic.TALL_SINK, "cpu")
    assert row.limit is None and row.failed


@pytest.mark.parametrize("data", [NOISE, MEANS])
def test_e4m3_prefill_is_held_to_four_percent(data):
    assert synthetic.limit_for(replace(synthetic.CALLS["prefill-e4m3-e4m3"], data=data)) == 4e-2


def test_quantized_layers_are_scaled_back_to_the_models_attention():
    wide, narrow = (
        expected(check_real_model.layer_batch(small_capture(), 1, "prefill", (x, x), 16, "cpu")).out
        for x in (FP16, E4M3)
    )
    assert 0 < (narrow - wide).norm() / wide.norm() < 0.08


def test_a_run_without_a_real_model_leaves_that_table(saved_run, tmp_path):
    page, run = shutil.copy(report.PAGE, tmp_path / "page.md"), json.loads(saved_run.read_text())
    drawn = [row for row in run["rows"] if row["layer"] is None]
    (tmp_path / "run.json").write_text(json.dumps(run | {"rows": drawn}))
    report.main([f"{tmp_path}/run.json", "--page", str(page)])
    before, after = (x.read_text().split("## On a real model") for x in (report.PAGE, page))
    assert after[1] == before[1] and "emulator" in after[0]
