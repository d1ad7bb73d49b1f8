"""The code that packs params, against ctypes."""

import ctypes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubin_dispatch import InvalidArgumentError
from cubin_dispatch._core.launch import Address, Kernel, LaunchSpec, Number, TensorMap
from cubin_dispatch._core.problem import Device
from cubin_dispatch._core.sizes import Trace
from cubin_dispatch._core.struct_layout import TensorMapBytes
from cubin_dispatch._runtime.params import LaunchWriter, address_of
from cubin_dispatch._runtime.recorder import Recorder
from cubin_dispatch._runtime.source import Source
from cubin_dispatch.selectors._hopper.abi import DecodeParams


def limits_of(ctype):
    bits = 8 * ctypes.sizeof(ctype)
    least = -(1 << bits - 1) if ctype(-1).value < 0 else 0
    return least, least + (1 << bits) - 1


def packer_of(fields):
    """A function that takes each changing field's value by that field's name."""
    spec = LaunchSpec(
        Kernel("k", "k.cubin", 0, 32, 0, None), (1, 1, 1), DecodeParams, fields, False
    )
    source, target = Source(), Recorder(Device(90, 132))
    writer = LaunchWriter(source, target, never_null=())
    writer.add(spec)
    lines = writer.lines()
    source.lines += [f"{address_of(slot)} = {slot}" for slot in writer.slots]
    source.lines += ("_stream = 0", *lines)
    launch = source.define("launch", ", ".join(f"{name}=None" for name in fields))
    return lambda *given, **named: launch(*given, **named) or bytes(target.launches[-1].params)


@st.composite
def packing_cases(draw):
    """Some fields, constant or changing, and two calls' values with their structs."""
    fields, calls = {}, [({}, DecodeParams()), ({}, DecodeParams())]
    for name, ctype in draw(st.lists(st.sampled_from(DecodeParams._fields_), unique=True)):
        if ctype is TensorMapBytes:
            values = st.integers(0, 1 << 60)
            changing = TensorMap(Address(name, name), "UINT8", (), (), (), "NONE")
        elif ctype is ctypes.c_float:
            values, changing = st.floats(-1e30, 1e30), Number(name, name)
        else:
            values = st.integers(*limits_of(ctype))
            changing = Address(name, name) if limits_of(ctype)[1] >> 63 else None
        is_constant = ctype is not TensorMapBytes and (changing is None or draw(st.booleans()))
        fields[name] = draw(values) if is_constant else changing
        for by_name, expected in calls:
            value = by_name[name] = fields[name] if is_constant else draw(values)
            setattr(expected, name, ctype((value,)) if ctype is TensorMapBytes else value)
    return fields, calls


@given(packing_cases())
def test_the_packer_writes_what_ctypes_would(case):
    fields, calls = case
    pack = packer_of(fields)
    for by_name, expected in calls:
        assert pack(**by_name) == bytes(expected)


def test_new_sizes_move_an_address_whose_offset_follows_from_them():
    fields = {"scratch": Address("space", "space", 8 * Trace({}).size("size", 2), alignment=16)}
    kernel, target = Kernel("k", "k.cubin", 0, 32, 0, None), Recorder(Device(90, 132))
    writer = LaunchWriter(source := Source(), target, never_null=())
    writer.add(LaunchSpec(kernel, (1, 1, 1), DecodeParams, fields, False))
    lines = writer.lines()
    source.lines += (f"_stream, {address_of('space')} = 0, 1024", *lines)
    launch = source.define("launch", "size")
    launch(2), launch(4)
    with pytest.raises(ValueError, match="space starts at address 0x408"):
        launch(1)
    launch(4)
    assert [x.params.scratch for x in target.launches] == [1040, 1056, 1056]


def test_no_integer_field_wraps_or_rounds():
    for name, ctype in DecodeParams._fields_:
        if ctype not in (TensorMapBytes, ctypes.c_float):
            least, most = limits_of(ctype)
            for value in (least - 1, most + 1, 1.5, float("nan")):
                with pytest.raises(InvalidArgumentError, match=f"{name}={value}"):
                    packer_of({name: value})


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), 2e38, 10**400])
def test_no_scale_becomes_infinite(value):
    with pytest.raises(InvalidArgumentError, match="given="):
        packer_of({"qk_scale": Number("given", "qk_scale", 2)})(value)
