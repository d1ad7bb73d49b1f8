import re

from cubin_dispatch._cli import main


def test_the_demo_runs_and_reports_a_small_error_and_a_possible_speed(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "stopped" not in out
    assert 0 < float(re.search(r"error +(\S+) against float64", out)[1]) < 4e-3
    # The upper bound is an H200's memory bandwidth.
    assert 100 < int(re.search(r"([\d,]+) GB/s", out)[1].replace(",", "")) < 4900
