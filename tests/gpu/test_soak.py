"""A short run of tools.soak. A race shows only in some of many calls that run back to back."""

import pytest

from tools.soak.bursts import Soak
from tools.soak.plan import long_run, small_run


@pytest.mark.parametrize(
    ("only", "bursts"),
    [
        ("^decode", 3),
        ("^prefill_(?!masked)", 3),
        ("^prefill_masked", 3),
        ("^mla.*(crowd|long)|^merge|^write", 3),
        ("serving", 12),
    ],
)
def test_repeats_are_right_and_have_the_same_bits(only, bursts):
    soak = Soak()
    for group in long_run(calls=1, seed=0, only=only):
        soak.run(group, bursts)
    assert soak.calls and not soak.failures, "\n".join(soak.failures)


def test_the_sanitizers_cases_are_right():
    soak = Soak()
    for group in small_run():
        soak.run(group, bursts=0)
    assert soak.calls and not soak.failures, "\n".join(soak.failures)
