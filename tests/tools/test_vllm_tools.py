"""The parts of tools/vllm that need no vLLM."""

import json
from pathlib import Path

import pytest

from tools.vllm import logprobs, report
from tools.vllm.cases import CASES
from tools.vllm.loads import LOADS

ROOT = Path(__file__).parents[2]
ENGINE = {"backend": "FLASH_ATTN", "device": "Test GPU", "vllm": "0.36.0", "torch": "2.14.0"}
FAILED = {"failure": "RuntimeError()"}


def row_of(**changes):
    ours = {"error": 0.02, "wrong scale": 0.2} | changes.pop("of_ours", {})
    peers = {"default": {"error": 0.021, "engine": ENGINE}, "triton": {"error": 0.025}}
    return {"ours": ours, **peers, **changes}


@pytest.mark.parametrize(
    ("row", "passes"),
    [
        (row_of(), True),
        (row_of(of_ours={"error": 0.04}), False),
        (row_of(of_ours={"error": float("nan")}), False),
        (row_of(of_ours={"wrong scale": 0.025}), False),
        (row_of(of_ours={"bitwise": False}), False),
        (row_of(of_ours={"fused": False}), False),
        (row_of(ours=FAILED), False),
        (row_of(default=FAILED), True),
        (row_of(default=FAILED, triton=FAILED), False),
    ],
)
def test_the_verdict_needs_a_peer_and_the_control(row, passes):
    assert logprobs.passes(row) is passes


def test_only_cases_with_the_same_right_answer_share_their_peers():
    assert CASES["drafts"].for_peers() == CASES["served"].for_peers()
    others = [CASES[name].for_peers() for name in ("fp8-cache", "fp8-output", "llama")]
    assert CASES["drafts"].for_peers() not in others


def speed_run(loads):
    def figures(seconds):
        waits = {"median": 10 * seconds, "p99": 20 * seconds}
        return {
            "seconds": [seconds] * 2,
            "tokens_per_second": 6000 / seconds,
            "ms_to_first_token": waits,
            "ms_between_tokens": waits,
        }

    rows = [{"load": x, "speedup": 1.5, "ours": figures(2), "default": figures(3)} for x in loads]
    return {"engines": {"ours": ENGINE, "default": ENGINE}, "loads": rows}


@pytest.fixture
def publish(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in report.PAGES.values():
        (tmp_path / page).write_text((ROOT / page).read_text())

    def run(**runs):
        for tool, saved in runs.items():
            (tmp_path / tool).write_text(json.dumps(saved))
        report.main([f"--root={tmp_path}", *(f"--{x}={tmp_path / x}" for x in runs)])

    return run


def test_a_report_fills_both_pages_and_draws_the_chart(publish, tmp_path):
    rows = [{"case": "llama", "passes": True, **row_of(triton=FAILED)}]
    publish(speed=speed_run(LOADS), logprobs=rows)
    speed, errors = ((tmp_path / page).read_text() for page in report.PAGES.values())
    assert "| `chat` | 48 x 3 | 20 to 300 | 64 to 256 | 3,000 | 2,000 | **1.50x** | 1.50, " in speed
    assert "| `chat` | 20.0 / 30.0 | 40.0 / 60.0 |" in speed
    assert "| `llama` | 0.0200 | 0.0210 | no result | 0.2000 | `FLASH_ATTN` |" in errors
    assert (tmp_path / "docs/vllm.svg").read_text().count("1.50x") == len(LOADS)


@pytest.mark.parametrize(
    ("loads", "passes", "reason"),
    [(LOADS, False, "llama did not pass"), (["chat"], True, "no figures for long-turns")],
)
def test_a_failed_or_partial_run_is_not_published(loads, passes, reason, publish, tmp_path):
    with pytest.raises(SystemExit, match=reason):
        publish(speed=speed_run(loads), logprobs=[{"case": "llama", "passes": passes, **row_of()}])
    assert not (tmp_path / "docs/vllm.svg").exists()
    assert all((tmp_path / x).read_text() == (ROOT / x).read_text() for x in report.PAGES.values())
