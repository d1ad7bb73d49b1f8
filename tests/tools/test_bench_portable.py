import torch

from tools.bench import portable, shapes
from tools.bench.checking import _keys_and_values
from tools.bench.flash_attention_2 import _unpaged
from tools.bench.inputs import Inputs
from tools.bench.portable import FLASHINFER, OURS, TORCH


def test_the_table_compares_with_the_better_peer_and_leaves_out_what_has_none():
    results = {
        "decode-a": {OURS: 10, TORCH: 90, FLASHINFER: 40},
        "decode-b": {OURS: 10},
        "decode-c": {OURS: 10, TORCH: 10},
        "mla-a": {OURS: 5},
    }
    _, _, *rows = portable.table(results).splitlines()
    assert [row.split("|")[-2].strip() for row in rows] == ["4.00x", "", "1.00x", "**2.00x**", ""]


def test_flash_attention_2_gets_the_same_keys_without_their_pages():
    inputs = Inputs(shapes.decode("decode", (40, 3, 16)), 1, device="cpu")
    wanted = zip(*(_keys_and_values(inputs, request) for request in range(3)), strict=True)
    for got, want in zip(_unpaged(inputs, inputs.caches[0]), wanted, strict=True):
        assert torch.equal(got.double(), torch.cat(want))
