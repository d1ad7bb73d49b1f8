"""The wrappers' GPU tests on a CPU: all that `plan` derives must give the right attention."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cubin_dispatch
from tests.support.emulator import emulating
from tests.support.worked_examples_suite import *  # noqa: F403
from tests.support.wrapper_cases import Batch, Blocks, flat, held_by, packed_by_request
from tests.support.wrapper_names_suite import *  # noqa: F403
from tests.support.wrapper_suite import *  # noqa: F403

SMALL = {"heads": 2, "kv_heads": 1, "head_dim": 16, "device": "cpu"}
quickly = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(autouse=True)
def capture():
    with emulating() as emulator:
        yield emulator.capture


@quickly
@given(
    requests=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 40)), max_size=5),
    page_size=st.integers(1, 9),
    is_packed=st.booleans(),
)
def test_any_batch_finds_its_masks(requests, page_size, is_packed):
    case = Batch("paged", [*requests, (3, 11)], page_size, **SMALL)
    masks = case.random_masks()
    given = {"packed_custom_mask": packed_by_request(masks) if is_packed else None}
    case.compare(*case.results(case.planned(custom_mask=flat(masks), **given)), masks=masks)


@quickly
@given(M=st.integers(1, 20), columns=st.integers(1, 6), R=st.integers(1, 6), C=st.integers(1, 6))
def test_any_blocks_find_their_masks(M, columns, R, C):
    case = Blocks(M, columns * C, R, C, **SMALL)
    masks = [case.whole_mask(case.within)]
    case.compare(*case.results(case.planned(mask=case.within)), masks=masks)


@quickly
@given(lens=st.lists(st.integers(0, 70), min_size=1, max_size=6), page_size=st.integers(1, 9))
def test_blackwells_dense_table_names_the_same_pages(lens, page_size):
    case = Batch("decode", [(1, length) for length in lens], page_size, **SMALL)
    with cubin_dispatch.dry_run(arch="sm_100"):  # planning needs no kernel
        wrapper = case.planned()
    case.compare(*case.results(wrapper))
    table = held_by(wrapper)["page_table"]
    assert table.ndim == 2 and torch.all((table >= 0) & (table < len(case.k)))
