"""FlashInfer's wrappers on the kernels."""

import pytest

from tests.gpu.graphs import captured
from tests.support.worked_examples_suite import *  # noqa: F403
from tests.support.wrapper_names_suite import *  # noqa: F403
from tests.support.wrapper_suite import *  # noqa: F403


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture
def capture():
    """A function from a call to its replay."""
    return lambda call: captured(call).replay
