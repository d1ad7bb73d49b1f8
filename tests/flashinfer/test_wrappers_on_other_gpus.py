"""The wrappers' GPU tests, planned for other families. Only documented limits may refuse them."""

import pytest

from tests.support.emulator import emulating
from tests.support.worked_examples_suite import *  # noqa: F403
from tests.support.wrapper_names_suite import *  # noqa: F403
from tests.support.wrapper_suite import *  # noqa: F403

LIMITS = "(e4m3|e5m2), but portable-fmha needs it in bf16 or fp16"
pytestmark = [pytest.mark.slow, pytest.mark.skip_if_refused(LIMITS)]


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(autouse=True, params=["sm_89", pytest.param("sm_100", marks=pytest.mark.network)])
def capture(request):
    if request.param == "sm_100":
        request.getfixturevalue("trtllm_bundle")
    with emulating(arch=request.param) as emulator:
        yield emulator.capture
