"""The prefill cubins, and the keys that each one serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from cubin_dispatch._core.problem import DType, Phase
from cubin_dispatch.selectors._hopper.abi import KEY
from cubin_dispatch.selectors._hopper.index import WIDEST_WHOLE_HEAD, head_dim_step
from cubin_dispatch.selectors._own.abi import DYNAMIC_PAGE, Mask
from tools.bundle.params_header import enumerator

_CTA_SHARED_BYTES = 227 << 10
_STAGES = 2  # a third gained nothing
_WIDEST_TOTALS = 128  # shared memory has no room for more columns in float32
_SPAN_KEYS = 1152  # a V with a mean loses up to 1.8%; at 768 keys 1.1%, for 3% more time
# The widths of Q and K and of V, and the widest head dim that does not come to them.
_WIDTHS = {(64, 64): 0, (128, 128): 64, (192, 128): 128, (256, 256): 128, (512, 512): 256}
_DTYPE_PAIRS = (
    (DType.BF16, DType.BF16),
    (DType.FP16, DType.FP16),
    (DType.BF16, DType.E4M3),
    (DType.FP16, DType.E4M3),
    (DType.E4M3, DType.E4M3),
    (DType.E5M2, DType.E5M2),
)


@dataclass(frozen=True)
class PrefillVariant:
    """Layouts, the usual masks, page size, scales and the output dtype are run-time parameters."""

    q_dtype: DType
    kv_dtype: DType
    widths: tuple[int, int]
    has_custom_mask: bool

    source = "hopper/prefill/kernel.cu"

    @property
    def name(self) -> str:
        kind = "prefill_masked" if self.has_custom_mask else "prefill"
        return f"{kind}_{self.q_dtype}_{self.kv_dtype}_d{self.widths[0]}_v{self.widths[1]}"

    @property
    def splits_columns(self) -> bool:
        """See kernels/hopper/prefill/halves.cuh."""
        return self.widths[1] > WIDEST_WHOLE_HEAD

    @property
    def head_dim(self) -> int:
        """The columns of Q and K that one CTA takes."""
        return self.widths[0] >> self.splits_columns

    @property
    def value_dim(self) -> int:
        return self.widths[1] >> self.splits_columns

    @property
    def weight_dtype(self) -> DType:
        """e5m2 is too coarse for weights, and an 8-bit V widens to fp16 fastest."""
        if self.q_dtype == DType.E4M3 and self.value_dim > _WIDEST_TOTALS:
            return DType.FP16
        return self.q_dtype if self.q_dtype == self.kv_dtype != DType.E5M2 else DType.FP16

    @property
    def has_totals(self) -> bool:
        """See kernels/hopper/prefill/totals.cuh."""
        return self.weight_dtype.itemsize == 1

    @property
    def widens(self) -> bool:
        return self.weight_dtype.itemsize > self.kv_dtype.itemsize

    @property
    def has_wideners(self) -> bool:
        """The loaders are too slow to widen K and V, so a warpgroup does, if registers allow."""
        return not self.has_custom_mask and self.q_dtype.itemsize > self.kv_dtype.itemsize

    @property
    def tile_rows(self) -> int:
        """Where the softmax outlasts the products, a third warpgroup gains about 10%."""
        is_light = self.value_dim * self.weight_dtype.itemsize <= 128
        lacks_registers = self.widens or (self.has_custom_mask and self.value_dim > 64)
        return 192 if is_light and not lacks_registers else 128

    @property
    def math_registers(self) -> int:
        """Loaders that widen tiles need more of what is left, and so does a search of a mask."""
        if self.widens:
            return 216 if self.has_custom_mask and self.value_dim == 256 else 208
        return 152 if self.tile_rows == 192 else 216 if self.has_custom_mask else 224

    def _shared_bytes(self, tile_keys: int, q_stages: int) -> int:
        """The size of `Shared`, which the kernel asserts."""
        q_size, kv_size = self.q_dtype.itemsize, self.kv_dtype.itemsize
        transposed_keys = tile_keys + -tile_keys % 64
        queries = self.tile_rows * self.head_dim * q_size
        keys = tile_keys * self.head_dim * q_size
        values = self.value_dim * (
            2 * tile_keys if self.weight_dtype.itemsize == 2 else transposed_keys
        )
        landing = tile_keys * (self.head_dim * (kv_size < q_size) + self.value_dim * (kv_size == 1))
        totals, inbox = 4 * self.value_dim * self.has_totals, 4 * tile_keys * self.splits_columns
        output = self.tile_rows * max(128, totals, inbox)
        bookkeeping = 1024 * (2 + self.has_totals + self.has_custom_mask)
        tiles = q_stages * queries + _STAGES * (keys + values + landing)
        return tiles + output + bookkeeping

    @property
    def tile_keys(self) -> int:
        """As many as registers and shared memory hold."""
        most = 64 if self.value_dim == 256 else 96 if self.tile_rows == 192 else 128
        fitting = range(most, 0, -16)
        return next(keys for keys in fitting if self._shared_bytes(keys, 1) <= _CTA_SHARED_BYTES)

    @property
    def overlaps_softmax(self) -> bool:
        """Whether registers hold a second tile of weights beside the output and the logits."""
        weights = self.tile_keys * self.weight_dtype.itemsize // 8
        held = (self.value_dim + self.tile_keys) // 2 + 2 * weights
        others = 48 if self.value_dim == 256 else 32
        has_room = self.tile_rows == 128 and held + others <= self.math_registers
        return has_room and not (self.has_custom_mask or self.has_totals)

    @property
    def q_stages(self) -> int:
        return 2 if self._shared_bytes(self.tile_keys, 2) <= _CTA_SHARED_BYTES else 1

    @property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.tile_keys, self.q_stages)

    @property
    def macros(self) -> dict[str, object]:
        return {
            "KERNEL_NAME": self.name,
            "Q_DTYPE": enumerator(self.q_dtype),
            "KV_DTYPE": enumerator(self.kv_dtype),
            "WEIGHT_DTYPE": enumerator(self.weight_dtype),
            "HEAD_DIM": self.head_dim,
            "VALUE_DIM": self.value_dim,
            "SPLIT_COLUMNS": int(self.splits_columns),
            "TILE_ROWS": self.tile_rows,
            "TILE_KEYS": self.tile_keys,
            "Q_STAGES": self.q_stages,
            "KV_STAGES": _STAGES,
            "OVERLAP_SOFTMAX": int(self.overlaps_softmax),
            "SPAN_KEYS": _SPAN_KEYS * self.has_totals,
            "CUSTOM_MASK": int(self.has_custom_mask),
            "WIDENERS": int(self.has_wideners),
            "MATH_REGISTERS": self.math_registers,
            "SHARED_BYTES": self.shared_bytes,
        }

    def index_rows(self) -> Iterator[dict[str, Any]]:
        step = head_dim_step(self.kv_dtype)
        narrowest = _WIDTHS[self.widths] + step
        usual_masks = (Mask.CAUSAL, Mask.WINDOW, Mask.NONE, Mask.CHUNKED)
        masks = (Mask.CUSTOM,) if self.has_custom_mask else usual_masks
        # Only the widening differs between the 8-bit types, so one cubin has both.
        is_mixed = self.q_dtype != self.kv_dtype
        for kv_dtype, mask in product((self.kv_dtype, *[DType.E5M2] * is_mixed), masks):
            key = KEY.pack(
                phase=Phase.PREFILL,
                mask=mask,
                tokens_per_page_log2=DYNAMIC_PAGE,
                q_dtype=self.q_dtype,
                kv_dtype=kv_dtype,
                head_dim_by_16=self.widths[0] // 16,
                value_dim_by_16=self.widths[1] // 16,
                tile_q_by_8=self.tile_rows // 8,
                tile_kv_by_16=self.tile_keys // 16,
                fixed_chunks=False,
            )
            yield {
                "name": self.name,
                "file": f"{self.name}.cubin",
                "arch": "sm_90a",
                "key": key,
                "q_dtypes": [str(self.q_dtype)],
                "kv_dtype": str(kv_dtype),
                "head_dims": list(range(narrowest, self.widths[0] + 1, step)),
                "threads": 128 + 2 * self.tile_rows + 128 * self.has_wideners,
                "shared_bytes": self.shared_bytes,
            }


PREFILL_VARIANTS = [
    PrefillVariant(*dtypes, widths, has_custom_mask)
    for has_custom_mask in (False, True)
    for dtypes in _DTYPE_PAIRS
    for widths in _WIDTHS
]
