"""A call's inputs, request after request, before they are laid out in pages."""

from itertools import accumulate

import torch
from torch import Tensor

from tools.cases.pages import owners_and_places
from tools.cases.scaled_rows import pack_scaled_rows, unpack_scaled_rows
from tools.cases.spec import Spec

ITEM_LEN, IMAGE_LEN = 23, 150
MASK_BLOCK = 128, 384  # tokens and keys; it covers whole tiles of the kernels


class Batch:
    """`tokens` gives Q, K and V in place of a draw from `spec.data`."""

    def __init__(
        self, spec: Spec, seed: int, device: str, tokens: tuple[Tensor, ...] | None = None
    ) -> None:
        torch.manual_seed(seed)
        self.spec, self.seed, self.device = spec, seed, device
        self.q_starts = [0, *accumulate(spec.q_lens)]
        self.kv_starts = [0, *accumulate(spec.kv_lens)]
        # For each query token, on the host: its request, its index there, and its position.
        self.owners, self.places = owners_and_places(spec.q_lens)
        self.cached = (torch.tensor(spec.kv_lens) - torch.tensor(spec.q_lens))[self.owners]
        self.positions = self.cached + self.places

        query, keys, values = tokens or self._draw()
        self.query, self.keys = query.to(spec.dtypes[0]), keys.to(spec.dtypes[1])
        self.values = None if values is None else values.to(spec.dtypes[1])  # MLA has none
        if spec.has_scaled_rows:
            self.keys = keys
        self._copy_prefixes()
        self.stored_keys = self.keys
        if spec.has_scaled_rows:
            self.stored_keys = pack_scaled_rows(self.keys)
            self.keys = unpack_scaled_rows(self.stored_keys)[..., : spec.widths[0]]
        self.sinks = self.alibi_slopes = self.key_ranges = None
        if spec.has_sinks:
            self.sinks = torch.randn(spec.heads, device=device).to(spec.sinks_dtype)
        if spec.has_alibi_slopes:
            self.alibi_slopes = torch.exp2(-10 * torch.rand(spec.heads, device=device))
        if spec.mask == "tree":
            self.ancestors = self._draw_trees()
            self.positions = self.cached + self.ancestors.sum(1) - 1
        elif spec.mask in ("bits", "blocks"):
            sizes = (q * kv for q, kv in zip(spec.q_lens, spec.kv_lens, strict=True))
            self.bit_starts = [0, *accumulate(sizes)]
            self.bits = torch.rand(self.bit_starts[-1], device=device) < 0.4
            if spec.mask == "blocks":
                self._make_bits_block_sparse()
        elif spec.mask == "items":
            self.prefix_lens = torch.tensor(spec.kv_lens) // 3
        elif spec.mask == "ranges":
            self.key_ranges = self._draw_ranges()
        if spec.top_k:
            self.listed = self._draw_lists(spec.top_k)

    def _draw(self) -> tuple[Tensor, Tensor, Tensor | None]:
        spec, (width, v_width) = self.spec, self.spec.widths
        firsts = [start for start, n in zip(self.kv_starts, spec.kv_lens, strict=False) if n]
        rows = self.kv_starts[-1], spec.kv_heads
        return (
            spec.data.queries((self.q_starts[-1], spec.heads, width), self.device),
            spec.data.keys((*rows, width), self.device, firsts, spec.softmax_scale),
            None if spec.kind == "mla" else spec.data.values((*rows, v_width), self.device, firsts),
        )

    def _copy_prefixes(self) -> None:
        for request, source, keys in self.spec.forks:
            for tokens in (x for x in (self.keys, self.values) if x is not None):
                original = tokens.narrow(0, self.kv_starts[source], keys)
                tokens.narrow(0, self.kv_starts[request], keys).copy_(original)

    def _make_bits_block_sparse(self) -> None:
        """Hides three blocks in four, shows one in eight whole, and leaves the rest random."""
        height, width = MASK_BLOCK
        lens = self.spec.q_lens, self.spec.kv_lens
        for start, q_len, kv_len in zip(self.bit_starts, *lens, strict=False):
            draws = torch.rand(q_len // height + 1, kv_len // width + 1, device=self.device)
            draws = draws.repeat_interleave(width, 1)[:, :kv_len]
            rows = torch.arange(q_len, device=self.device) // height
            bits = self.bits[start : start + q_len * kv_len].view(q_len, kv_len)
            bits.copy_(bits & (draws < 0.25)[rows] | (draws < 0.125)[rows])

    def _draw_ranges(self) -> Tensor:
        """Causal text between images whose tokens see each other. Odd requests have a window."""
        image_ends = self.positions - self.positions % IMAGE_LEN + IMAGE_LEN
        is_image = image_ends // IMAGE_LEN % 3 == 1
        ends = torch.where(is_image, image_ends, self.positions + 1)
        begins = torch.where(self.owners % 2 == 1, self.positions - 2 * IMAGE_LEN, 0)
        begins[11::97] = ends[11::97]  # these see nothing
        return torch.stack((begins, ends), 1).int()

    def _draw_trees(self) -> Tensor:
        """[tokens, most drafts]: whether that draft of its request is the token or an ancestor."""
        ancestors = torch.nn.functional.one_hot(self.places).bool()
        steps_back = 1 + (torch.rand(len(self.places)) * self.places).long()
        for place in range(1, ancestors.shape[1]):
            (tokens,) = (self.places == place).nonzero(as_tuple=True)
            ancestors[tokens] |= ancestors[tokens - steps_back[tokens]]
        return ancestors

    def _draw_lists(self, top_k: int) -> Tensor:
        """[tokens, top_k] rows of `keys` that each token may see, its first included; then -1s."""
        keys = torch.arange(max(*self.spec.kv_lens, top_k), device=self.device)
        scores = torch.rand(len(self.owners), len(keys), device=self.device)
        scores[:, 0] = 1
        scores.masked_fill_(keys > self.positions.to(self.device)[:, None], -1)
        scores, drawn = scores.topk(top_k)
        starts = torch.tensor(self.kv_starts)[self.owners].to(self.device)
        return torch.where(scores < 0, -1, starts[:, None] + drawn)
