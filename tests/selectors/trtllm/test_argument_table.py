"""Keeps the table of arguments in docs/flashinfer.md true, by changing each one in a dry run."""

import ast
import ctypes
import inspect
import re
from typing import NamedTuple

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError
from tests.support.argument_probes import entries, names_of, probe
from tests.support.examples import ROOT

FAMILIES = {"Hopper": "sm_90", "Blackwell": "sm_100"}
ENTRIES = entries()


class Row(NamedTuple):
    arguments: tuple  # of "name" or "name=literal"; empty for "any"
    functions: tuple  # empty: all that no other row names for this argument
    verdicts: tuple


def read_table():
    page = (ROOT / "docs/flashinfer.md").read_text()
    header, _, *lines = re.search(r"^\| Arguments \| Of \|.*?\n\n", page, re.S | re.M)[
        0
    ].splitlines()[:-1]
    assert header.split(" | ")[2:4] == list(FAMILIES)
    for line in lines:
        arguments, functions, *verdicts = (cell.strip() for cell in line.split("|")[1:5])
        if not arguments.startswith("**"):  # a heading
            names = tuple(name.lstrip("*") for name in re.findall("`(.+?)`", arguments))
            yield Row(names, tuple(filter(None, functions.split(", "))), tuple(verdicts))


ROWS = list(read_table())


def applies(row, key):
    return key.partition(" ")[0] in row.functions


def claims_about(key, name):
    """Each row that speaks of this function's argument, with the row's spelling of it."""
    found = [(row, x) for row in ROWS for x in row.arguments if x.partition("=")[0] == name]
    own = {spelling: row for row, spelling in found if applies(row, key)}
    return {spelling: row for row, spelling in found if not row.functions} | own


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def outcome(entry, stage, arguments, arch):
    """A refusal's message, or all that decides the result.

    Addresses of memory that the call itself allocated count only as not null.
    """
    with cubin_dispatch.dry_run(arch=arch) as launches:
        try:
            wrapper = entry.call(arguments, stage)
        except (InvalidArgumentError, UnsupportedProblemError) as refusal:
            assert not launches
            return str(refusal)
    given = [x.untyped_storage() for x in tensors_in(list(arguments.values()))]
    spans = [range(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in given]

    def settled(address):
        return address if any(address in span for span in spans) else bool(address)

    def fields(params):
        for name, kind, *_ in params._fields_:
            value = getattr(params, name)
            if hasattr(value, "opaque"):
                yield settled(value.opaque[0])
            elif getattr(kind, "_type_", None) == ctypes.c_uint64._type_:
                yield settled(value)
            else:
                yield value if isinstance(value, int | float) else bytes(value)

    launches += [launch.preparation for launch in launches if launch.preparation]
    planned = tensors_in(wrapper._held) if wrapper else []
    return [
        (
            x.kernel,
            x.grid,
            x.pdl,
            *fields(x.params),
            [{**m, "address": 0} for m in x.tensor_maps.values()],
        )
        for x in launches
    ] + [x.tolist() for x in planned]


def with_exact_sage_scales(company, name, value):
    """Scales fit one block size, so those for the new size are refused beside the old one."""
    key_block = (company["num_elts_per_sage_attn_blk"] if "sfs" in name else value)[1]
    (tokens, heads, _), (keys, kv_heads, width) = company["query"].shape, company["key"].shape

    def scales():
        counts = (heads * tokens, kv_heads * keys // key_block, 0, kv_heads * width)
        return tuple(torch.ones(count) if count else None for count in counts)

    return company | {"sage_attn_sfs": scales()}, scales() if "sfs" in name else value


def observe(key, stage, spelling, arch):
    entry, (name, _, literal) = ENTRIES[key], spelling.partition("=")
    company, value = probe(key, entry.usual, inspect.signature(stage).parameters[name])
    value = ast.literal_eval(literal) if literal else value
    if "sage_attn_sfs" in company:
        company, value = with_exact_sage_scales(company, name, value)
    assert value is not None, f"tests/support/argument_probes.py has no other value for {name}"
    before = outcome(entry, stage, entry.usual | company, arch)
    after = outcome(entry, stage, entry.usual | company | {name: value}, arch)
    if not isinstance(after, str):
        return "no effect" if after == before else "honoured"
    # Arguments that make one feature together may be refused by any of their names.
    row = claims_about(key, name).get(spelling)
    feature = [name, *(x for x in (row.arguments if row else ()) if x in company)]
    if not any(re.search(rf"\b{word}\b", after) for word in feature):
        return f"refused without its name: {after}"
    return "checked" if name in company and not isinstance(before, str) else "refused"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("key", ENTRIES)
def test_each_argument_behaves_as_the_table_says(key, family):
    entry, column, arch = ENTRIES[key], list(FAMILIES).index(family), FAMILIES[family]
    whole = [row.verdicts[column] for row in ROWS if not row.arguments and applies(row, key)]
    usual = outcome(entry, entry.stages[0], entry.usual, arch)
    assert isinstance(usual, str) == ("refused" in whole), usual
    if "refused" in whole:
        return
    wrong = []
    for stage in entry.stages:
        for name in names_of(stage):
            if not (claims := claims_about(key, name)):
                wrong.append(f"{name} is not in the table")
            for spelling, row in claims.items():
                if (seen := observe(key, stage, spelling, arch)) != row.verdicts[column]:
                    wrong.append(f"{spelling}: {row.verdicts[column]!r} in the table, but {seen!r}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("key", "given"),
    [
        ("fmha_v2", {"mask_mode": "bidirectional_sliding_window", "window_left": 0}),
        ("Decode", {"window_right": -1}),
    ],
)
def test_blackwell_names_values_that_show_later_keys(key, given):
    entry = ENTRIES[key]
    if key == "Decode":
        one_token = outcome(entry, entry.stages[1], entry.usual | given, "sm_100")
        assert one_token == outcome(entry, entry.stages[1], entry.usual, "sm_100")
        given = given | {"q": entry.usual["q"].repeat(2, 1, 1), "q_len_per_req": 2}
    refusal = outcome(entry, entry.stages[len(entry.stages) // 2], entry.usual | given, "sm_100")
    assert "{}={!r}".format(*next(iter(given.items()))) in refusal


def test_the_table_names_nothing_that_does_not_exist():
    used = {
        (row, spelling)
        for key, entry in ENTRIES.items()
        for stage in entry.stages
        for name in names_of(stage)
        for spelling, row in claims_about(key, name).items()
    }
    assert not [x for row in ROWS for x in row.arguments if (row, x) not in used]
    functions = {key.partition(" ")[0] for key in ENTRIES}
    assert {function for row in ROWS for function in row.functions} <= functions
