"""A small call of each cubin, for compute-sanitizer, under which kernels are slow."""

from dataclasses import replace
from random import Random
from typing import Any

import torch

from cubin_dispatch.selectors._hopper.mla_kernels import THIN_ROWS, MlaKind
from tools.cases.requests import Requests
from tools.cases.spec import BF16, E4M3, E5M2, FP16, Spec
from tools.soak.cases import MergeSpec
from tools.soak.portable_small import PORTABLE_SMALL
from tools.soak.recipes import (
    DECODE_CUBINS,
    MERGE_CUBINS,
    MLA_CUBINS,
    PREFILL_CUBINS,
    Dtypes,
    mla_spec_for,
)

# Decode and MLA share the keys among all SMs, and each must get more tiles than its ring holds.
_SMS = 132


def _uneven(total: int) -> list[int]:
    return [total // 2 + 1, 1, 70, total // 3, 17, total // 6]


def _decode(dtype: torch.dtype, width: int, rows: int) -> Spec:
    """Two KV heads form a cluster where a head is one cache line wide."""
    row_bytes = width * dtype.itemsize
    tile_keys = 32768 // row_bytes if width > 256 else 4 * max(16, 4096 // row_bytes)
    kv_lens = _uneven(_SMS // 2 * 5 * tile_keys)
    dtypes = (BF16 if dtype.itemsize == 1 else dtype, dtype)
    return Spec("decode", [1] * len(kv_lens), kv_lens, dtypes, 2 * rows, 2, (width, width))


def _prefill(dtypes: Dtypes, widths: tuple[int, int], masked: bool) -> Spec:
    """With 32 heads in a tile, these are enough tokens for pairs of CTAs."""
    spec = Spec("prefill", [90, 11], [450, 11], dtypes, 32, 1, widths)
    return replace(spec, mask="bits", options={"causal": False}) if masked else spec


def _mla(kind: MlaKind) -> Spec:
    if kind.fixed_chunks:  # two chunks; 128 rows form a cluster
        lens = ([1, 1] if kind.gathers else [8, 8]), [2100, 70]
    else:
        kv_lens = [2048] * 13 + [1, 70] if kind.gathers else _uneven(_SMS // 2 * 6 * 64)
        kv_lens *= 2 if kind.tile_rows == THIN_ROWS else 1
        lens = [1] * len(kv_lens), kv_lens
    heads = THIN_ROWS if kind.fixed_chunks or kind.tile_rows == THIN_ROWS else 128
    keys = {"top_k": 2048, "page_size": 64 if kind.only_sparse else 24} if kind.gathers else {}
    return mla_spec_for(kind, lens, heads=heads, **keys)


def _other_mla_paths(specs: dict[str, Spec]) -> dict[str, Spec]:
    drafts = {"q_lens": [4, 1, 3], "kv_lens": [700, 64, 66], "top_k": None}
    tree = {**drafts, "mask": "tree"}
    apart = {**tree, "page_size": 3, "apart": ("query", "cache")}
    few = {"q_lens": [1] * 24, "kv_lens": [37 * n for n in range(24)], "top_k": None}
    paths: dict[tuple[str, str], dict[str, Any]] = {
        ("dense_bf16_d576", "few_segments"): few,
        ("dense_bf16_d576", "whole_rows"): {"heads": THIN_ROWS},
        ("dense_e4m3_d576_widen16", "few_segments"): few,
        ("gather_e4m3_scaled_d576_widen16", "few_segments"): few,
        ("dense_bf16_d576", "tree"): {**tree, "apart": ("query",)},
        ("dense_e4m3_d576_widen64", "tree"): {**tree, "dtypes": (FP16, E4M3)},
        ("dense_e4m3_d576_widen16", "no_rotary"): {"widths": (512, 512), "dtypes": (E4M3, E4M3)},
        ("gather_bf16_d576", "apart"): apart,
        ("gather_e4m3_d576_widen16", "apart"): {**apart, "heads": 4},
        ("gather_e4m3_scaled_d576_widen64", "no_rotary"): {**drafts, "widths": (512, 512)},
    }
    return {
        f"mla_{cubin}_{style}": replace(specs[f"mla_{cubin}"], **fields)
        for (cubin, style), fields in paths.items()
    }


def _with_other_paths(specs: dict[str, Spec]) -> dict[str, Spec]:
    """Adds what a cubin does only for other arguments, on a few of them."""
    decode = specs["decode_bf16_d128_q16"]
    drafts = [min(length, 4) for length in decode.kv_lens]
    many = [1 + 37 * i % 200 for i in range(3 * _SMS)]  # for two CTAs on an H200's SM
    others = {
        "decode_bf16_d128_q16_gathered": replace(decode, page_size=3),
        "decode_bf16_d128_q16_tree": replace(decode, q_lens=drafts, mask="tree"),
        "decode_bf16_d128_q16_crowd": replace(decode, q_lens=[1] * len(many), kv_lens=many),
        "prefill_bf16_bf16_d128_v128_drafts": replace(decode, q_lens=[3] * 2, kv_lens=[3000, 70]),
        "decode_bf16_d128_q16_invariant": replace(decode, options={"batch_invariant": True}),
        "decode_bf16_d128_q16_slopes": replace(decode, widths=(72, 72), has_alibi_slopes=True),
        "decode_bf16_d512_q16_gathered": replace(
            specs["decode_bf16_d512_q16"], page_size=3, widths=(264, 264)
        ),
        "prefill_bf16_e4m3_d128_v128_e5m2": replace(
            specs["prefill_bf16_e4m3_d128_v128"], dtypes=(BF16, E5M2)
        ),
        "prefill_masked_bf16_bf16_d128_v128_ranges": replace(
            specs["prefill_masked_bf16_bf16_d128_v128"], mask="ranges", widths=(72, 72)
        ),
    }
    crowd = [1 + i % 3 for i in range(3 * _SMS)]  # wraps each CTA's ring of queries
    for dtypes in ("bf16_bf16", "bf16_e4m3", "e4m3_e4m3"):
        prefill = specs[name := f"prefill_{dtypes}_d128_v128"]
        others[f"{name}_gathered"] = replace(prefill, page_size=3)
        others[f"{name}_crowd"] = replace(prefill, q_lens=crowd, kv_lens=crowd, page_size=None)
    return specs | others | _other_mla_paths(specs) | _steps(specs)


def _steps(specs: dict[str, Spec]) -> dict[str, Spec]:
    """Prefill with split keys, with thin requests beside others, and with shared prefixes."""
    split = Requests([(20, 3000)]).fields()
    pairs = Requests([(200, 2100)]).fields()
    mixed = Requests([(1, 2500), (40, 1300), (0, 0), (4, 300), (30, 30), (1, 1)]).fields()
    chunk = Requests([(1024, 1024), (1, 2500), (2, 300), (1, 1)]).fields()
    sharing = Requests([(20, 90), (1, 700)])
    for prefix, count in ((2100, 128), (600, 5)):  # the kernel does not share much less
        sharing.add_group(prefix, [(1 + (i % 16 == 3), 2 + i % 40) for i in range(count)])
    shared = sharing.fields(shuffled_by=Random(0))
    decoding = Requests([(1, 700), (0, 0)])
    decoding.add_group(2100, [(1 + (i % 16 == 3), 2 + i % 40) for i in range(128)])
    apart = Requests((1, 30 * i + 1) for i in range(40))
    steps = {
        ("bf16_bf16_d128_v128", "split"): split,
        ("bf16_e4m3_d128_v128", "split_gathered"): {**split, "page_size": 3},
        ("e4m3_e4m3_d128_v128", "split_pairs"): pairs,
        ("fp16_fp16_d256_v256", "split_ragged"): {**split, "page_size": None},
        ("masked_bf16_bf16_d128_v128", "split_blocks"): {**split, "mask": "blocks"},
        ("bf16_bf16_d64_v64", "mixed"): mixed,
        ("bf16_bf16_d128_v128", "mixed"): mixed,
        ("e4m3_e4m3_d128_v128", "mixed"): mixed,
        ("bf16_bf16_d128_v128", "mixed_pairs"): {**chunk, "kv_heads": 2},
        ("bf16_bf16_d128_v128", "shared"): shared,
        ("bf16_bf16_d128_v128", "standby_idle"): apart.fields(),
        ("bf16_bf16_d128_v128", "standby_shared"): decoding.fields(),
        ("bf16_e4m3_d64_v64", "standby_gathered"): {**decoding.fields(), "page_size": 3},
        ("bf16_e4m3_d64_v64", "shared_gathered"): {**shared, "page_size": 3},
        ("bf16_bf16_d512_v512", "mixed"): mixed,
        ("bf16_e4m3_d512_v512", "split_gathered"): {**split, "page_size": 3, "widths": (272, 272)},
        ("bf16_bf16_d512_v512", "shared"): shared,
    }
    return {
        f"prefill_{cubin}_{style}": replace(specs[f"prefill_{cubin}"], heads=8, **fields)
        for (cubin, style), fields in steps.items()
    }


SMALL: dict[str, Spec | MergeSpec] = {
    **_with_other_paths(
        {
            cubin: make(*arguments)
            for make, cubins in (
                (_decode, DECODE_CUBINS), (_prefill, PREFILL_CUBINS), (_mla, MLA_CUBINS)
            )
            for cubin, arguments in cubins.items()
        }
    ),
    **{cubin: MergeSpec(dtype, (37, 6, 128)) for cubin, dtype in MERGE_CUBINS.items()},
    **PORTABLE_SMALL,
}  # fmt: skip
