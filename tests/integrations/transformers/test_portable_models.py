"""Whole models on the emulator, with each call planned for a GPU of the portable family."""

import pytest

from tests.integrations.transformers.model_suite import *  # noqa: F403

pytestmark = [pytest.mark.slow, pytest.mark.skip_if_refused("has head_dim 512")]


@pytest.fixture
def arch():
    return "sm_89"
