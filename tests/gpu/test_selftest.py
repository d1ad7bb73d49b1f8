import json

import pytest

from cubin_dispatch._cli import main


@pytest.mark.archs(80, 86, 87, 89, 90, 100, 103, 120, 121)
def test_the_selftest_passes(capsys):
    status = main(["selftest", "--json"])
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert [case for case in cases if case["verdict"] == "FAILED"] == []
    assert status == 0 and sum(case["verdict"] == "ok" for case in cases) > len(cases) // 2
