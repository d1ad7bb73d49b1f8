"""Cache writes with seeded data, and the exact bytes that they must leave in memory."""

from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import Any, Literal

import torch
from torch import Tensor

import cubin_dispatch
from cubin_dispatch import flashinfer

_PAD = 16  # columns of a strided row that belong to no tensor
_FILLER = 0x55


@dataclass(frozen=True)
class WriteSpec:
    """`form` is that of the cache: K and V, or MLA's parts, in one tensor or in two."""

    form: Literal["stacked", "pair", "latent", "latent_pair"] = "pair"
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.bfloat16, torch.bfloat16)  # new, and cached
    tokens: int = 37
    heads: int = 3
    widths: tuple[int, int] = (64, 64)
    page_size: int = 16
    kv_layout: str = "NHD"
    scales: Literal["numbers", "tensors", "heads"] | None = None
    by_request: bool = False  # through FlashInfer's names, which have no scales
    index_dtype: torch.dtype = torch.int64
    is_strided: bool = False
    pdl: bool = True

    @property
    def is_latent(self) -> bool:
        return self.form.startswith("latent")


def stored(values: Tensor, dtype: torch.dtype, scale: float | Tensor | None = None) -> Tensor:
    """What a cache holds for those values: their float32 quotient, rounded once more."""
    if scale is None and values.dtype == dtype:
        return values
    divisor = torch.as_tensor(1.0 if scale is None else scale).float().double().to(values.device)
    quotient = (values.double() / divisor.view(-1, *[1] * (values.ndim > 2))).float()
    if dtype.itemsize == 1:
        quotient = quotient.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return quotient.to(dtype)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)


class CacheWrite:
    """The pools are views of two buffers, with a spare page at each end that must stay as it is.

    Data and buffers are made on `home`. The call takes its buffers on `device`.
    """

    def __init__(self, spec: WriteSpec, seed: int = 0, home: str = "cpu", device: str = "cpu"):
        self.spec, self._home, self._device = spec, home, device
        self._random = Random(seed)
        torch.manual_seed(seed)
        self.pages = 2 * -(-spec.tokens // spec.page_size) + 4
        self.blank = self._buffer(0), self._buffer(1)
        self._choose_places()
        heads = () if spec.is_latent else (spec.heads,)
        # Channels of very different sizes reach FP8's subnormals and its largest value.
        rows = torch.randn(spec.tokens, *heads, sum(spec.widths) + _PAD, device=home)
        rows *= 2.0 ** torch.randint(-12, 11, rows.shape[-1:], device=home)
        rows = stored(rows, spec.dtypes[0])
        self._new, self.new = self._sources(rows), self._sources(rows.to(device))
        self._scales = self._draw_scale(), self._draw_scale()
        if spec.is_latent:
            self._scales = self._scales[:1] * 2
        self.scales = [x.to(device) if isinstance(x, Tensor) else x for x in self._scales]

    def _buffer(self, part: int) -> Tensor:
        spec = self.spec
        width = sum(spec.widths) if spec.form == "latent" else spec.widths[part]
        page = [spec.page_size, spec.heads][:: 1 if spec.kv_layout == "NHD" else -1]
        page = [spec.page_size] if spec.is_latent else [2] * (spec.form == "stacked") + page
        row_bytes = (width + _PAD * spec.is_strided) * spec.dtypes[1].itemsize
        shape = (self.pages + 2, *page, row_bytes)
        return torch.full(shape, _FILLER, dtype=torch.uint8, device=self._home).view(spec.dtypes[1])

    def _sources(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split((*self.spec.widths, _PAD), -1)[:2]
        return [part if self.spec.is_strided else part.contiguous() for part in parts]

    def _draw_scale(self) -> float | Tensor | None:
        if self.spec.scales is None:
            return None
        count = self.spec.heads if self.spec.scales == "heads" else 1
        numbers = [2 ** self._random.uniform(-7, 3) for _ in range(count)]
        is_number = self.spec.scales == "numbers"
        return numbers[0] if is_number else torch.tensor(numbers, device=self._home)

    def _choose_places(self) -> None:
        """Each token gets a place of its own, or one time in five an index that is out of range."""
        random, size, capacity = self._random, self.spec.page_size, self.pages * self.spec.page_size
        table = random.sample(range(self.pages), self.pages)
        cuts = sorted(random.choices(range(self.pages + 1), k=3))
        counts = [end - start for start, end in zip((0, *cuts), (*cuts, self.pages), strict=True)]
        offsets = [0, *accumulate(counts)]
        places = [(i, at) for i, count in enumerate(counts) for at in range(count * size)]
        most = torch.iinfo(self.spec.index_dtype).max
        wrapping = [1 << 32] * (most > 1 << 32)  # its low half is a good index

        self.written: dict[int, int] = {}  # from a token to its slot
        columns: list[tuple[int, int, int]] = []
        for token, (request, position) in enumerate(random.sample(places, self.spec.tokens)):
            slot = table[offsets[request] + position // size] * size + position % size
            if random.random() < 0.2:
                slot = random.choice([-1, -1, -most - 1, capacity, most, *wrapping])
                if random.random() < 0.5:
                    request = random.choice([-1, len(counts), most, *wrapping])
                else:
                    position = random.choice([-1, counts[request] * size, most, *wrapping])
            else:
                self.written[token] = slot
            columns.append((slot, request, position))
        self.slots, self.requests, self.positions = (
            self._indices([column[i] for column in columns]) for i in range(3)
        )
        self.table = [self._indices(x) for x in (table, offsets, [size] * len(counts))]

    def _indices(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=self.spec.index_dtype, device=self._device)

    def cache_in(self, first: Tensor, second: Tensor) -> Any:
        spec = self.spec
        pools = [x[1:-1, ..., : x.shape[-1] - _PAD * spec.is_strided] for x in (first, second)]
        return tuple(pools) if spec.form.endswith("pair") else pools[0]

    def pools_of(self, cache: Any) -> Any:
        if isinstance(cache, tuple):
            return cache
        if self.spec.is_latent:
            return cache[..., : self.spec.widths[0]], cache[..., self.spec.widths[0] :]
        return cache[:, 0], cache[:, 1]

    def write(self, cache: Any) -> None:
        spec, (k, v), (k_scale, v_scale) = self.spec, self.new, self.scales
        places = self.requests, self.positions
        if spec.by_request and spec.is_latent:
            flashinfer.append_paged_mla_kv_cache(k, v, *places, *self.pools_of(cache), *self.table)
        elif spec.by_request:
            flashinfer.append_paged_kv_cache(k, v, *places, cache, *self.table, spec.kv_layout)
        elif spec.is_latent:
            cubin_dispatch.write_mla_cache(k, v, cache, self.slots, kv_scale=k_scale, pdl=spec.pdl)
        else:
            cubin_dispatch.write_cache(
                k, v, cache, self.slots, kv_layout=spec.kv_layout, k_scale=k_scale,
                v_scale=v_scale, pdl=spec.pdl,
            )  # fmt: skip

    def call(self, out: Tensor, lse: Tensor) -> None:
        """The two buffers, under the names that the soak gives every case's."""
        self.write(self.cache_in(out, lse))

    def fault(self, out: Tensor, lse: Tensor) -> str | None:
        spec, wanted = self.spec, [buffer.clone() for buffer in self.blank]
        tokens, slots = list(self.written), torch.tensor([*self.written.values()], dtype=torch.long)
        pools = self.pools_of(self.cache_in(*wanted))
        for pool, new, scale in zip(pools, self._new, self._scales, strict=True):
            rows = bits(pool if spec.is_latent or spec.kv_layout == "NHD" else pool.transpose(1, 2))
            values = bits(stored(new, spec.dtypes[1], scale))
            rows[slots // spec.page_size, slots % spec.page_size] = values[tokens]
        for number, (got, want) in enumerate(zip((out, lse), wanted, strict=True)):
            if len(wrong := (bits(got) != bits(want)).nonzero()):
                return f"buffer {number} has {len(wrong)} wrong values, from {wrong[:3].tolist()}"
        return None
