"""Small calls for compute-sanitizer that reach every shape of the portable family's kernel."""

from dataclasses import replace

from tools.cases.spec import BF16, DTYPE_NAMES, E4M3, Spec

# Both tiles, each with a request that is split and one that is not.
_MIXED = Spec("prefill", [40, 1, 20, 2], [40, 700, 900, 33], heads=8, kv_heads=2)
_MLA = Spec("mla", [1, 2], [600, 17], widths=(576, 512), page_size=64)

PORTABLE_SMALL = {
    **{
        f"portable_{DTYPE_NAMES[dtype]}_d{width}": replace(
            _MIXED, dtypes=(BF16, dtype), widths=(width, width)
        )
        for dtype in (BF16, E4M3)
        for width in (64, 128, 256)
    },
    "portable_ragged_d192": replace(_MIXED, widths=(192, 128), page_size=None),
    "portable_bits_d72": replace(
        _MIXED, widths=(72, 72), page_size=3, mask="bits", options={"causal": False}
    ),
    "portable_e4m3_output": replace(_MIXED, e4m3_output=True),
    "portable_crowd": Spec("decode", [1] * 300, [1 + i % 40 for i in range(300)], kv_heads=2),
    **{
        f"portable_mla_{DTYPE_NAMES[dtype]}_h{heads}": replace(
            _MLA, dtypes=(BF16, dtype), heads=heads
        )
        for dtype in (BF16, E4M3)
        for heads in (8, 80)
    },
    **{
        f"portable_mla_apart_h{heads}": replace(
            _MLA, heads=heads, widths=(320, 256), apart=("query", "cache")
        )
        for heads in (8, 80)
    },
}
