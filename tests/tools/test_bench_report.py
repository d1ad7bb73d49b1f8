"""The arithmetic behind the published figures, and how they get into the page."""

from dataclasses import replace
from pathlib import Path

import pytest

from tools.bench import tables
from tools.bench.report import ReportError, fill_page
from tools.bench.results import Measurement, Results

PAGE = "before\n<!-- bench:decode -->\nstale\n<!-- /bench:decode -->\nafter\n"


@pytest.fixture
def results() -> Results:
    times = {
        "decode-a": {"ours": 100, "ours-no-pdl": 125, "flashinfer-fa2": 250, "flashinfer-xqa": 200},
        "decode-b": {"ours": 80, "ours-no-pdl": 160, "flashinfer-fa2": 90},
    }
    rows = [
        Measurement(workload, name, 200_000_000, microseconds, error=2e-3)
        for workload, by_name in times.items()
        for name, microseconds in by_name.items()
    ]
    rows.append(Measurement("decode-b", "flashinfer-xqa", 200_000_000, failure="wrong result"))
    return Results("Test GPU", {"torch": "2.11"}, 4000.0, rows)


def test_speed_is_over_the_fastest_peer_that_was_right(results: Results) -> None:
    assert results.speedup("decode-a") == 2.0
    assert results.speedup("decode-b") == 1.125
    assert results.speedup("decode-b", "ours-no-pdl") == 0.5625
    assert results.geomean_speedup(["decode-a", "decode-b"]) == pytest.approx(1.5)


def test_there_is_no_geomean_when_a_workload_has_no_peer(results: Results) -> None:
    results.measurements.append(Measurement("decode-c", "ours", 1000, 1.0, error=2e-3))
    assert results.geomean_speedup(results.workloads("decode-")) is None
    assert "Geometric mean" not in tables.decode_table(results)


def test_the_floor_is_bytes_over_read_bandwidth(results: Results) -> None:
    assert results.floor_microseconds("decode-a") == 50.0
    assert results.share_of_floor("decode-a") == 0.5
    assert replace(results, read_gb_per_s=None).floor_microseconds("decode-a") is None


def test_the_table_marks_the_best_peer_and_the_failed_one(results: Results) -> None:
    assert tables.decode_table(results).splitlines()[2:] == [
        "| `decode-a` | 100.0 | 125.0 | 250.0 | **200.0** | 50.0 | 2,000 | 2.000x | 1.600x |",
        "| `decode-b` | 80.0 | 160.0 | **90.0** | failed | 50.0 | 2,500 | 1.125x | 0.562x |",
        "| **Geometric mean** |  |  |  |  |  |  | **1.500x** | **0.949x** |",
    ]


def test_results_survive_a_file(results: Results, tmp_path: Path) -> None:
    results.save(tmp_path / "run.json")
    assert Results.load(tmp_path / "run.json") == results


def test_only_the_marked_text_is_replaced(results: Results) -> None:
    page = fill_page(PAGE, results)
    assert page == PAGE.replace("stale", f"\n{tables.decode_table(results)}\n")
    assert fill_page(page, results) == page


@pytest.mark.parametrize(
    ("page", "reason"),
    [
        ("no markers", "needs pairs"),
        (PAGE + "<!-- bench:setup -->", "needs pairs"),
        (PAGE.replace("decode", "extra"), "no figures for extra"),
    ],
)
def test_a_page_that_would_stay_stale_is_refused(results: Results, page: str, reason: str) -> None:
    with pytest.raises(ReportError, match=reason):
        fill_page(page, results)


def test_a_run_in_which_we_failed_is_not_published(results: Results) -> None:
    results.measurements.append(Measurement("decode-c", "ours", 1000, failure="wrong result"))
    with pytest.raises(ReportError, match="ours failed on decode-c"):
        fill_page(PAGE, results)
