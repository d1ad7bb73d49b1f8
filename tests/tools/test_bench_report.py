"""The arithmetic behind the published figures, and how they get into the pages and charts."""

from pathlib import Path

import pytest

from tools.bench import report, tables
from tools.bench.report import ReportError, fill_page
from tools.bench.results import Measurement, Results

PAGE = "before\n<!-- bench:decode -->\nstale\n<!-- /bench:decode -->\nafter\n"
TIMES = {
    "decode-a": {"ours": 100, "ours-no-pdl": 125, "flashinfer-fa2": 250, "flashinfer-xqa": 200},
    "decode-b": {"ours": 80, "ours-no-pdl": 160, "ours-invariant": 84, "flashinfer-fa2": 90},
    "prefill-4x4k": {"ours": 800, "flash-attention-3": 990, "cudnn": 1000},
    "mla-c": {"ours": 100, "flash-mla": 95},
    "serving-mixed-e": {"ours": 50, "ours-invariant": 100, "flash-attention-3-unsplit": 100},
    "serving-mixed-f": {"ours": 10, "ours-invariant": 10, "flash-attention-3-unsplit": 80},
    "serving-extend-g": {
        "ours": 40,
        "ours-invariant": 400,
        "flash-attention-3-planned": 20,
        "flash-attention-3-unsplit": 50,
    },
    "shared-h": {"ours": 10, "ours-invariant": 50, "flash-attention-3-unsplit": 60},
    "varied-d": {"ours": 10, "ours-invariant": 13},
    "host-decode": {"ours-wrapper": 12, "flashinfer-fa2": 27},
}


@pytest.fixture
def results():
    rows = [
        Measurement("floor-read", "floor", kv_bytes=4_000_000, microseconds=1),
        Measurement("floor-matmul-bf16", "floor", flops=800_000_000, microseconds=1),
    ]
    for workload, by_name in TIMES.items():
        flops = 480_000_000_000 if workload.startswith("prefill") else 1000
        rows += [
            Measurement(workload, name, 200_000_000, flops, microseconds=time, error=2e-3)
            for name, time in by_name.items()
        ]
    rows.append(Measurement("decode-b", "flashinfer-xqa", failure="wrong result"))
    return Results("Test GPU", {"torch": "2.11"}, rows)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/performance.md").write_text(PAGE)
    (tmp_path / "README.md").write_text(PAGE.replace("decode", "summary"))
    return tmp_path


def body(table):
    return table.splitlines()[2:]


def test_speed_is_over_the_fastest_peer_that_was_right(results):
    assert results.speedup("decode-a") == 2.0
    assert results.speedup("decode-b") == 1.125
    assert results.speedup("decode-b", "ours-no-pdl") == 0.5625
    assert results.geomean_speedup(["decode-a", "decode-b"]) == pytest.approx(1.5)


def test_there_is_no_geomean_when_a_workload_has_no_peer(results):
    results.measurements.append(Measurement("decode-c", "ours", 1000, microseconds=1, error=2e-3))
    assert "Geometric mean" not in tables.speed_table(results, "decode")
    assert "| Paged decode | 2 of 3 |  | 1.12x to 2.00x |" in tables.summary_table(results)


def test_the_floor_is_the_slower_of_reading_and_multiplying(results):
    assert results.floor_microseconds("decode-a") == 50.0
    assert results.floor_microseconds("prefill-4x4k") == 600.0
    assert results.share_of_floor("decode-a") == 0.5
    del results.measurements[0]
    assert results.floor_microseconds("decode-a") is None


def test_the_table_marks_the_best_peer_and_the_failed_one(results):
    assert body(tables.speed_table(results, "decode")) == [
        "| `decode-a` | 100.0 | 125.0 | 250.0 | **200.0** | 2,000 | 50% | 2.0e-03 | 2.000x | 1.600x |",  # noqa: E501
        "| `decode-b` | 80.0 | 160.0 | **90.0** | failed | 2,500 | 62% | 2.0e-03 | 1.125x | 0.562x |",  # noqa: E501
        "| **Geometric mean** |  |  |  |  |  |  |  | **1.500x** | **0.949x** |",
    ]


def test_the_other_tables(results):
    sections = tables.sections(results)
    assert body(sections["invariance"]) == [
        "| `decode-b` | 80.0 | 84.0 | +5% |",
        "| `varied-d` | 10.0 | 13.0 | +30% |",
    ]
    assert "| Paged decode | 2 of 2 | 1.50x | 1.12x to 2.00x |" in sections["summary"]
    peers = "Test GPU. The peers were cuDNN, FlashAttention-3, FlashInfer, FlashMLA."
    assert peers in sections["summary"]
    assert body(sections["host"])[0].endswith("run` | 12.0 | FlashInfer fa2: 27.0 |")
    assert "wrappers" not in sections


def test_the_mixed_steps_have_a_mean_of_their_own(results):
    *_, whole, mixed = tables.speed_table(results, "serving").splitlines()
    assert whole.startswith("| **Geometric mean** |") and whole.endswith("| **2.000x** |")
    assert "`mixed-*`" in mixed and mixed.endswith("| **4.000x** |")


def test_the_summary_begins_with_a_servers_steps(results):
    assert tables.summary_table(results).splitlines()[4:7] == [
        "| A server's steps | 3 of 3 | 2.00x | 0.50x to 8.00x |",
        "| Shared prefixes | 1 of 1 | 6.00x | 6.00x to 6.00x |",
        "| Paged decode | 2 of 2 | 1.50x | 1.12x to 2.00x |",
    ]


def test_invariant_steps_are_compared_with_the_unsplit_peer_alone(results):
    row = "| A server's steps | {} | 0.12x, on `extend-g` |"
    assert row.format("3 of 3 | 1.00x") in tables.invariant_steps_table(results)
    results.measurements.append(Measurement("serving-i", "ours-invariant", failure="wrong result"))
    assert row.format("3 of 4 | ") in tables.invariant_steps_table(results)


def second_run(results):
    rows = [
        row
        for row in results.measurements
        if row.workload.startswith(("floor", "serving", "shared", "decode"))
        and not row.implementation.startswith("flashinfer")
    ]
    return Results("Other GPU", {"torch": "2.12"}, rows)


def test_a_second_run_fills_its_own_sections_which_stay_without_one(results, root):
    page = root / "docs/performance.md"
    names = ("setup", "second-setup", "second-serving")
    page.write_text("".join(PAGE.replace("decode", name) for name in names))
    results.save(root / "run.json")
    second_run(results).save(root / "second.json")
    arguments = [str(root / "run.json"), "--root", str(root)]
    report.main([*arguments, "--second", str(root / "second.json")])
    first, second, table, _ = (text := page.read_text()).split("after\n")
    assert "Test GPU, with torch 2.11" in first and "Other GPU, with torch 2.12" in second
    assert "`mixed-e`" in table and "Other GPU" not in (root / "README.md").read_text()
    report.main(arguments)
    assert page.read_text() == text


def test_a_repeat_replaces_all_rows_of_its_workloads_but_no_floor(results):
    rows = [Measurement("decode-a", "ours", microseconds=50), Measurement("floor-read", "floor")]
    rows.append(Measurement("decode-a", "flashinfer-fa2", microseconds=300))
    merged = report.with_repeat(results, Results(results.device, results.versions, rows))
    assert merged.speedup("decode-a") == 6 and merged.speedup("mla-c") == 0.95
    assert merged.workloads("decode") == ["decode-a", "decode-b"]
    assert merged.read_gb_per_s == results.read_gb_per_s and merged.repeated == ["decode-a"]
    assert "timed again" in tables.setup(merged) and "timed again" not in tables.setup(results)
    with pytest.raises(ReportError, match="Other GPU"):
        report.with_repeat(results, second_run(results))


def test_a_short_second_run_has_all_that_the_real_page_asks_of_it(results):
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text("utf-8")
    asked = {name for name in report.MARKED_SECTION.findall(page) if name.startswith("second-")}
    assert asked and asked <= set(tables.second_sections(second_run(results)))


def test_a_second_run_with_a_gap_or_a_failure_is_refused(results, root):
    (root / "docs/performance.md").write_text(PAGE.replace("decode", "second-mla"))
    second = second_run(results)
    with pytest.raises(ReportError, match="no figures for second-mla"):
        report.publish(results, root, second)
    second.measurements.append(Measurement("decode-c", "ours", failure="wrong result"))
    with pytest.raises(ReportError, match="decode-c on the Other GPU"):
        report.publish(results, root, second)


def test_small_costs_share_a_sentence_but_a_failure_keeps_its_row(results):
    for workload, time in (("decode-a", 102), ("mla-c", 99)):
        results.measurements.append(Measurement(workload, "ours-wrapper", microseconds=time))
    sentence = "Through a wrapper, GPU time changes by -1.0% to +2.0% on {} 2 workloads."
    assert tables.sections(results)["wrappers"] == sentence.format("all")
    results.measurements.append(Measurement("decode-b", "ours-wrapper", failure="wrong result"))
    assert body(tables.sections(results)["wrappers"]) == [
        "| `decode-b` | 80.0 | failed |  |",
        "",
        sentence.format("the other"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "summary"), [("flash-mla", "| MLA decode | 0 of 1 |"), (("fl", "cu"), "No other")]
)
def test_a_run_that_lacks_peers_leaves_nothing_of_an_earlier_one(results, root, missing, summary):
    report.publish(results, root)
    rows = [row for row in results.measurements if not row.implementation.startswith(missing)]
    report.publish(Results("Other GPU", {}, rows), root)
    assert summary in (root / "README.md").read_text()
    for path in (root / "README.md", *root.glob("docs/*.svg")):
        assert "Other GPU" in path.read_text() and "FlashMLA" not in path.read_text()


def test_results_survive_a_file(results, tmp_path):
    results.save(tmp_path / "run.json")
    assert Results.load(tmp_path / "run.json") == results


def test_only_the_marked_text_is_replaced():
    page = fill_page(PAGE, {"decode": "fresh"})
    assert page == PAGE.replace("stale", "\nfresh\n")
    assert fill_page(page, {"decode": "fresh"}) == page


@pytest.mark.parametrize(
    ("page", "reason"),
    [
        (PAGE + "<!-- bench:setup -->", "needs pairs"),
        (PAGE.replace("decode", "extra-mla"), "no figures for extra-mla"),
    ],
)
def test_a_page_that_would_stay_stale_is_refused(page, reason):
    with pytest.raises(ReportError, match=reason):
        fill_page(page, {"decode": "fresh"})


def test_one_command_writes_both_pages_and_every_chart(results, root):
    results.save(root / "run.json")
    report.main([str(root / "run.json"), "--root", str(root)])
    assert "`decode-a`" in (root / "docs/performance.md").read_text()
    assert "| MLA decode | 1 of 1 | 0.95x |" in (root / "README.md").read_text()
    charts = {path.stem: path.read_text() for path in root.glob("docs/*.svg")}
    assert sorted(charts) == ["decode", "headline", "mla", "prefill"]
    for text in ("2.00x", "over FlashInfer XQA", "4x4k", "0.95x", "over FlashMLA"):
        assert text in charts["headline"]
    places = [charts["headline"].index(text) for text in ("mixed-e", "6.00x", "Paged decode")]
    assert places == sorted(places)


def test_a_run_in_which_we_failed_is_published_only_on_request(results, root):
    results.measurements.append(Measurement("decode-c", "ours", 1000, failure="wrong result"))
    with pytest.raises(ReportError, match="ours failed on decode-c"):
        report.publish(results, root)
    assert (root / "docs/performance.md").read_text() == PAGE
    report.publish(results, root, with_failures=True)
    assert "| `decode-c` | failed |" in (root / "docs/performance.md").read_text()
