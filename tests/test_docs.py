import inspect
import re

import pytest

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.calls import trtllm_decode, xqa_decode
from tests.examples import PAGES, ROOT, run_examples
from tests.trtllm.calls import CONTEXT, MLA, RAGGED


def words_in_code():
    text = "".join((ROOT / page).read_text() for page in ("docs/api.md", "docs/flashinfer.md"))
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", prose))))


@pytest.mark.parametrize("page", PAGES)
def test_examples_launch_in_a_dry_run(page):
    with cubin_dispatch.dry_run() as launches:
        run_examples(page, "cpu")
    assert launches


@pytest.mark.parametrize(
    "function",
    [
        *(cubin_dispatch.decode, trtllm_decode, xqa_decode, CONTEXT, MLA, RAGGED),
        *(cubin_dispatch.prefill, cubin_dispatch.prefill_ragged, flashinfer.trtllm_fmha_v2_prefill),
        *(flashinfer.single_prefill_with_kv_cache, flashinfer.merge_state_in_place),
    ],
)
def test_every_argument_is_documented(function):
    assert inspect.signature(function).parameters.keys() <= words_in_code()


def test_ci_runs_the_readmes_test_command():
    assert all(
        "\ntools/run pytest" in (ROOT / name).read_text() for name in ("README.md", ".ci/run")
    )
