"""Families of random calls. Each is aimed at one cubin, and named after it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random
from typing import Any

import torch

from cubin_dispatch._core.problem import Phase
from cubin_dispatch._ops.checks import TORCH_DTYPES
from cubin_dispatch.selectors._hopper.mla_kernels import THIN_ROWS, MlaKind
from tools.bundle.variants.mla import MLA_VARIANTS
from tools.cases.errors import has_8_bit_logits
from tools.cases.realistic import MEANS, NOISE, OUTLIERS, with_sink
from tools.cases.spec import BF16, DTYPE_NAMES, E4M3, E5M2, FP16, PREFILL_DTYPES, ROTARY_DIM, Spec
from tools.soak import steps
from tools.soak.cases import MergeSpec

Recipe = Callable[[Random], Spec | MergeSpec]
Dtypes = tuple[torch.dtype, torch.dtype]

DECODE_CUBINS = {
    f"decode_{DTYPE_NAMES[dtype]}_d{width}_q{rows}": (dtype, width, rows)
    for dtype, width, rows in product((BF16, FP16, E4M3, E5M2), (64, 128, 256, 512), (8, 16))
}
PREFILL_CUBINS = {
    f"prefill{'_masked' * masked}_{DTYPE_NAMES[q]}_{DTYPE_NAMES[kv]}_d{width}_v{v_width}": (
        (q, kv), (width, v_width), masked,
    )
    for masked in (False, True)
    for q, kv in PREFILL_DTYPES
    for width, v_width in ((64, 64), (128, 128), (192, 128), (256, 256), (512, 512))
}  # fmt: skip
_UNMASKED = {name: x for name, x in PREFILL_CUBINS.items() if "masked" not in name}
MLA_CUBINS = {x.name: (x.kind,) for x in MLA_VARIANTS if x.phase == Phase.MLA}
MERGE_CUBINS = {f"merge_{DTYPE_NAMES[dtype]}": dtype for dtype in (BF16, FP16)}

_PAGE_SIZES = (1, 3, 8, 16, 16, 16, 24, 32, 64, 100, 128, 256)
_PREFILL_HEADS = ((1, 8), (2, 4), (4, 2), (4, 4), (7, 2), (8, 1), (8, 2))  # group size, KV heads
_DECODE_QUERIES = {E4M3: (BF16, FP16, E4M3), E5M2: (BF16, FP16)}
_MASKS = ("bits", "blocks", "items", "ranges")
_TWO_SIDED = {"causal": False, "window_right": 2}
_DECODE_MASKS = ({}, {}, {}, {"causal": False}, _TWO_SIDED, {"alibi": True})
_DECODE_LIMITS = {"window_left": (0, 31, 200, 4095), "soft_cap": (5.0, 50.0)}
_DECODE_ELEMENTS = 1 << 25  # of K: several tiles for each CTA, in some tens of microseconds


def _lengths(random: Random, count: int, longest: int) -> list[int]:
    """Uneven, with some tiny and some on the edge of a tile."""
    edges = [n for n in (1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 256) if n <= longest]
    rest = (
        random.choice(edges) if random.random() < 0.2 else random.randint(1, longest)
        for _ in range(count - 1)
    )
    lengths = [longest, *rest]
    random.shuffle(lengths)
    return lengths


def _requests(
    random: Random, count: int, q_len: int, longest: int, *, with_empty: bool = True
) -> tuple[list[int], list[int]]:
    """Query and KV lengths of decode: all with `q_len` queries, or some with fewer."""
    q_lens = [q_len] * count
    if q_len > 1 and random.random() < 0.5:
        q_lens[1:] = (random.randint(0, q_len) for _ in q_lens[1:])
    kv_lens = list(map(max, q_lens, _lengths(random, count, longest)))
    if with_empty and count > 20:
        kv_lens[random.randrange(count)] = 0  # as engines pad a graph's batch
    return q_lens, kv_lens


def _some(random: Random, **options: tuple[Any, ...]) -> dict[str, Any]:
    """Each option is on in a quarter of the calls."""
    return {name: random.choice(each) for name, each in options.items() if random.random() < 0.25}


def _varied(random: Random, spec: Spec) -> Spec:
    """Changes what any call of the same cubin may change."""
    query_dtype, kv_dtype = spec.dtypes
    if spec.kind == "prefill" and query_dtype != kv_dtype and random.random() < 0.3:
        spec = replace(spec, dtypes=(query_dtype, E5M2))
    if spec.kind != "mla" and random.random() < 0.3:
        less = random.choice((16, 16 // kv_dtype.itemsize))
        spec = replace(spec, widths=(spec.widths[0] - less, spec.widths[1] - less))
    if spec.mask in (None, "tree", "ranges") and not spec.has_flat_table:
        spec = replace(spec, options=spec.options | _some(random, lse_base=("ln",)))
    spec = replace(
        spec,
        sinks_dtype=random.choice((torch.float32, BF16, FP16)),
        has_alibi_slopes="alibi" in spec.options and random.random() < 0.5,
    )
    return _with_data(random, spec)


def _with_data(random: Random, spec: Spec) -> Spec:
    """Only data on which the kernel promises its usual accuracy."""
    kinds = [NOISE, MEANS, with_sink(4)]
    if not has_8_bit_logits(spec) and "soft_cap" not in spec.options:
        kinds.append(OUTLIERS)
    data = random.choice(kinds)
    # Other outputs are so small that e4m3 has few bits for them.
    may_round = data == MEANS and spec.kind != "mla" and not (spec.has_sinks or spec.mask)
    return replace(spec, data=data, e4m3_output=may_round and random.random() < 0.3)


def _decode(dtype: torch.dtype, width: int, rows: int, style: str, random: Random) -> Spec:
    is_tree = style == "tree"
    if rows == 8:
        shapes = [(1, 8), (2, 3), (2, 4), (4, 2)] + [(1, 1), (4, 1), (7, 1), (8, 1)] * (not is_tree)
    else:
        shapes = [(4, 4), (8, 3), (6, 7), (2, 40), (8, 16)] + [(12, 1), (32, 1)] * (not is_tree)
    group, q_len = random.choice(shapes)
    kv_heads = random.choice((1, 2, 4, 8) if group * q_len <= 16 else (1, 2))
    is_crowd = style == "crowd" or (is_tree and random.random() < 0.5)
    count = random.randint(150, 400) if is_crowd else random.randint(2, 9)
    longest = min(2 * _DECODE_ELEMENTS // (count * kv_heads * width), 40_000)
    if is_tree:
        options = _some(random, window_left=(q_len, 100, 1000))
    else:
        options = _some(
            random, **_DECODE_LIMITS, out_scale=(0.5, 3.0), batch_invariant=(True,), pdl=(False,)
        )
        options |= random.choice(_DECODE_MASKS)
    query_dtype = random.choice(_DECODE_QUERIES.get(dtype, (dtype,)))
    if group * q_len > steps.DECODE_ROWS and not is_tree and query_dtype != E4M3:
        options["batch_invariant"] = True  # or it would go to the prefill kernel: see _drafts
    spec = Spec(
        "decode", *_requests(random, count, q_len, longest, with_empty=not is_tree),
        dtypes=(query_dtype, dtype),
        heads=group * kv_heads, kv_heads=kv_heads, widths=(width, width),
        page_size=random.choice(_PAGE_SIZES), kv_layout=random.choice(("NHD", "HND")),
        has_sinks=random.random() < 0.25, mask="tree" if is_tree else None, options=options,
    )  # fmt: skip
    return _varied(random, spec)


def _drafts(dtypes: Dtypes, widths: tuple[int, int], _masked: bool, _: str, random: Random) -> Spec:
    """A decode with so many rows that the prefill kernel takes it."""
    group, q_len = random.choice(((8, 3), (6, 7), (2, 40), (8, 16), (32, 1), (71, 1)))
    kv_heads, count = random.choice((1, 2)), random.choice((1, 5, 200))
    longest = min(_DECODE_ELEMENTS // (count * kv_heads * widths[0]), 40_000)
    options = _some(random, **_DECODE_LIMITS, pdl=(False,))
    options |= random.choice(_DECODE_MASKS)
    spec = Spec(
        "decode", *_requests(random, count, q_len, longest), dtypes, group * kv_heads, kv_heads,
        widths, page_size=random.choice(_PAGE_SIZES), has_sinks=random.random() < 0.25,
        options=options,
    )  # fmt: skip
    return _varied(random, spec)


def _prefill(
    dtypes: Dtypes, widths: tuple[int, int], masked: bool, style: str, random: Random
) -> Spec:
    group, kv_heads = random.choice(_PREFILL_HEADS)
    if style == "crowd":
        q_lens, most_cached = _lengths(random, random.randint(60, 120), 70), 400
    else:  # long enough for pairs of CTAs
        q_lens = [random.randint(900, 1500), *_lengths(random, random.randint(1, 3), 900)]
        most_cached = 1500
    kv_lens = [q_len + random.choice((0, random.randint(1, most_cached))) for q_len in q_lens]
    mask = random.choice(_MASKS) if masked else None
    if mask:
        options = {"causal": mask == "items"}
    else:
        options = _some(random, soft_cap=(5.0, 50.0), batch_invariant=(True,), pdl=(False,))
        options |= random.choice(
            ({}, {}, {}, {"causal": False}, {"alibi": True}, {"chunk_size": 256},
             {"window_left": 31}, {"window_left": 500}, _TWO_SIDED,
             {"causal": False, "window_left": 64, "window_right": 200})
        )  # fmt: skip
    page_size = random.choice(_PAGE_SIZES) if random.random() < 0.65 else None
    spec = Spec(
        "prefill", q_lens, kv_lens, dtypes, group * kv_heads, kv_heads, widths,
        page_size, random.choice(("NHD", "HND")) if page_size else "NHD",
        has_sinks=not mask and random.random() < 0.25, mask=mask, options=options,
    )  # fmt: skip
    return _varied(random, spec)


def _step(
    dtypes: Dtypes, widths: tuple[int, int], masked: bool, style: str, random: Random
) -> Spec:
    """Draws only options under which the kernel still splits keys, or shares pages."""
    group, kv_heads = random.choice(_PREFILL_HEADS)
    requests = getattr(steps, style)(random, group, kv_heads)
    mask = random.choice(_MASKS) if masked else None
    may_share = style in ("shared", "standby")
    is_paged = may_share or random.random() < 0.65
    has_flat_table = is_paged and not mask and random.random() < 0.2
    if mask or has_flat_table:
        options = {"causal": mask in (None, "items")}
    else:
        options = _some(random, soft_cap=(5.0, 50.0), out_scale=(0.5, 3.0), pdl=(False,))
        limits = ({"alibi": True}, {"chunk_size": 4096}, {"window_left": 2500})
        options |= random.choice(
            ({}, {}, {}, {"causal": False}, _TWO_SIDED, *limits * (not may_share))
        )
    spec = Spec(
        "prefill", **requests.fields(shuffled_by=random), dtypes=dtypes, heads=group * kv_heads,
        kv_heads=kv_heads, widths=widths,
        page_size=random.choice(_PAGE_SIZES) if is_paged else None,
        kv_layout=random.choice(("NHD", "HND")) if is_paged else "NHD",
        has_sinks=not (mask or has_flat_table) and random.random() < 0.25, mask=mask,
        has_flat_table=has_flat_table, options=options,
    )  # fmt: skip
    return _varied(random, spec)


def mla_spec(
    dtype: torch.dtype, latent: int, lens: tuple[list[int], list[int]], **rest: Any
) -> Spec:
    rest = {"heads": 128, "page_size": 64, **rest}
    return Spec("mla", *lens, (dtype, dtype), widths=(latent + ROTARY_DIM, latent), **rest)


def mla_spec_for(kind: MlaKind, lens: tuple[list[int], list[int]], **rest: Any) -> Spec:
    """With the usual query of that kernel."""
    dtype = TORCH_DTYPES[kind.dtype]
    options = {**rest.pop("options", {}), "batch_invariant": kind.fixed_chunks}
    spec = mla_spec(dtype, kind.latent_dim, lens, options=options, **rest)
    dtypes = (BF16 if kind.widens else dtype, dtype)
    return replace(spec, dtypes=dtypes, has_scaled_rows=kind.has_scales)


def _mla_keys(random: Random, kind: MlaKind, top_k: int) -> dict[str, Any]:
    """Lists of rows, or pages, in a form that leads to that kernel."""
    if not kind.gathers:
        return {"page_size": random.choice((16, 32, 64, 128))}
    lists = {"top_k": top_k, "has_top_k_lens": random.random() < 0.5}
    if kind.only_sparse:
        return {"page_size": random.choice((1, 64)), **lists}
    apart = ("cache",) if not kind.has_scales and random.random() < 0.3 else ()
    if random.random() < 0.5:
        return {"page_size": 64 if apart else random.choice((1, 3, 8, 48)), "apart": apart}
    sizes = (1, 24, 64) if apart or kind.widens else (24,)
    return {"page_size": random.choice(sizes), "apart": apart, **lists}


def _mla(kind: MlaKind, style: str, random: Random) -> Spec:
    heads, q_len = random.choice(((8, 3), (16, 1), (16, 4), (40, 2), (64, 1), (64, 2), (128, 1)))
    if style == "crowd":
        count, longest, top_k = random.randint(140, 280), 700, random.choice((64, 200, 512))
    else:
        count, longest, top_k = random.randint(2, 9), random.randint(7000, 20_000), 2048
    keys = _mla_keys(random, kind, top_k)
    if kind.tile_rows == THIN_ROWS:
        heads, q_len = random.choice(((16, 1), (8, 2), (3, 5)))
    elif kind.fixed_chunks and style == "long" and "top_k" in keys:
        heads = 16  # with more, 2,048 keys are a single chunk
    elif TORCH_DTYPES[kind.dtype] == E4M3 and not kind.fixed_chunks:
        heads = max(heads, THIN_ROWS + 4)
    options = _some(random, out_scale=(0.5, 3.0), pdl=(False,))
    mask = random.choice((None, None, "tree", "none")) if "top_k" not in keys else None
    spec = mla_spec_for(
        kind, _requests(random, count, q_len, longest, with_empty=mask != "tree"), heads=heads,
        has_sinks=random.random() < 0.25, mask="tree" if mask == "tree" else None,
        options={**options, "causal": mask != "none"}, **keys,
    )  # fmt: skip
    if kind.widens and not kind.has_scales:
        queries = (BF16, FP16, E4M3) if kind.tile_rows == THIN_ROWS else (BF16, FP16)
        spec = replace(spec, dtypes=(random.choice(queries), E4M3))
    if not (spec.apart or kind.only_sparse) and random.random() < 0.25:
        spec = replace(spec, widths=(kind.latent_dim, kind.latent_dim))
    elif random.random() < 0.4:
        spec = replace(spec, apart=(*spec.apart, "query"))
    return _varied(random, spec)


def _mla_serving(dtype: torch.dtype, longest: int, random: Random) -> Spec:
    """DeepSeek's shape. Each pair of CTAs goes from request to request with its ring full."""
    kv_lens = [random.randint(1, longest) for _ in range(random.randint(136, 144))]
    return mla_spec(dtype, 512, ([1] * len(kv_lens), kv_lens))


def _merge(dtype: torch.dtype, random: Random) -> MergeSpec:
    shape = random.randint(1, 2000), random.choice((1, 6, 32)), random.choice((64, 128, 192))
    return MergeSpec(dtype, shape)


def _styled(
    recipe: Callable[..., Spec], cubins: dict[str, tuple[Any, ...]], *styles: str
) -> dict[str, Recipe]:
    return {
        f"{cubin}_{style}": partial(recipe, *arguments, style)
        for cubin, arguments in cubins.items()
        for style in styles
    }


# A crowd gives each CTA several requests; long ones are split among CTAs, or go to clusters.
RECIPES: dict[str, Recipe] = {
    **_styled(_decode, DECODE_CUBINS, "crowd", "long", "tree"),
    **_styled(_prefill, PREFILL_CUBINS, "crowd", "long"),
    **_styled(_step, PREFILL_CUBINS, "split", "mixed"),
    **_styled(_step, _UNMASKED, "shared", "standby"),
    **_styled(_drafts, {k: v for k, v in _UNMASKED.items() if v[0][0].itemsize == 2}, "drafts"),
    **_styled(_mla, MLA_CUBINS, "crowd", "long"),
    **{
        f"mla_dense_{DTYPE_NAMES[dtype]}_d576_serving{longest}": partial(
            _mla_serving, dtype, longest
        )
        for dtype, lengths in ((BF16, (300, 1024, 2048, 3072, 4096)), (E4M3, (300, 4096)))
        for longest in lengths
    },
    **{cubin: partial(_merge, dtype) for cubin, dtype in MERGE_CUBINS.items()},
}
