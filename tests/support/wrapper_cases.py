"""One random batch as each of FlashInfer's wrappers takes it, and its masks."""

import math

import torch

from cubin_dispatch import flashinfer
from tests.support.cases import BF16, int32
from tests.support.prefill_cases import PrefillCase

WRAPPERS = {
    "paged": flashinfer.BatchPrefillWithPagedKVCacheWrapper,
    "ragged": flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
    "decode": flashinfer.BatchDecodeWithPagedKVCacheWrapper,
}
PREFILLS = ["paged", "ragged"]
GRAPH_PAGES = 8192


def workspace(device, size=40 << 20):
    return torch.empty(size, dtype=torch.uint8, device=device)


def graph_buffers(kind, batch, device, mask_bytes=0):
    """The constructor's arguments for CUDA-graph mode."""
    sizes = {
        "paged": {
            "qo_indptr_buf": batch + 1, "paged_kv_indptr_buf": batch + 1,
            "paged_kv_indices_buf": GRAPH_PAGES, "paged_kv_last_page_len_buf": batch,
        },
        "ragged": {"qo_indptr_buf": batch + 1, "kv_indptr_buf": batch + 1},
        "decode": {
            "paged_kv_indptr_buffer": batch + 1, "paged_kv_indices_buffer": GRAPH_PAGES,
            "paged_kv_last_page_len_buffer": batch,
        },
    }[kind]  # fmt: skip
    buffers = {name: int32([-7] * size, device) for name, size in sizes.items()}
    if mask_bytes:
        buffers["custom_mask_buf"] = workspace(device, mask_bytes)
        buffers["mask_indptr_buf"] = int32([-7] * (batch + 1), device)
    return {"use_cuda_graph": True, **buffers}


def replace_data(first, case):
    """Puts a later case's tokens where a graph captured on the first one reads them."""
    for name in ("query", "k", "v"):
        tokens = getattr(case, name)
        getattr(first, name).copy_(torch.tensor(math.nan))[: len(tokens)].copy_(tokens)


def held_by(wrapper):
    """The buffers that its latest plan filled, by our names for them."""
    names = wrapper._signature.operands[-len(wrapper._held) :]
    held = zip(names, wrapper._held, strict=True)
    return {name: x for name, x in held if isinstance(x, torch.Tensor)}


def packed_by_request(masks):
    """The layout of FlashInfer's segment_packbits, made a bit at a time."""
    packed = []
    for mask in masks:
        bits = mask.flatten().tolist()
        eights = (bits[start : start + 8] for start in range(0, len(bits), 8))
        packed += [sum(bit << place for place, bit in enumerate(eight)) for eight in eights]
    return torch.tensor(packed, dtype=torch.uint8)


class Batch(PrefillCase):
    """For "decode", every request must have the same number of query tokens."""

    def __init__(self, kind, requests, page_size=16, **options):
        super().__init__(requests, page_size=None if kind == "ragged" else page_size, **options)
        self.kind, self.page_size = kind, page_size

    def indices(self):
        """As engines have them: a request without pages has 1 as its last page's length."""
        if self.kind == "ragged":
            return {"qo_indptr": self.q_offsets, "kv_indptr": self.kv_offsets}
        is_used = self.page_table >= 0
        offsets = torch.nn.functional.pad(is_used.sum(1).cumsum(0), (1, 0)).int()
        last = torch.where(self.kv_lens > 0, (self.kv_lens - 1) % self.page_size + 1, 1)
        pages = {"indptr": offsets, "indices": self.page_table[is_used], "last_page_len": last}
        if self.kind == "decode":
            return pages
        return {"qo_indptr": self.q_offsets} | {f"paged_kv_{name}": x for name, x in pages.items()}

    def plan_arguments(self, on="cpu"):
        """For causal attention."""
        if self.kind == "decode":
            own = {"head_dim": self.k.shape[-1], "q_len_per_req": self.max_q_len}
        else:
            own = {"head_dim_qk": self.k.shape[-1], "head_dim_vo": self.v.shape[-1], "causal": True}
        return {
            **{name: x.to(on) for name, x in self.indices().items()},
            **({"page_size": self.page_size} if self.paged else {}),
            "num_qo_heads": self.query.shape[1],
            "num_kv_heads": self.k.shape[-2],
            "q_data_type": self.query.dtype,
            "kv_data_type": self.k.dtype,
            "o_data_type": BF16 if self.query.dtype.itemsize == 1 else None,
            **own,
        }

    @property
    def tensors(self):
        return (self.query, (self.k, self.v)) if self.paged else (self.query, self.k, self.v)

    def wrapper(self, **options):
        return WRAPPERS[self.kind](workspace(self.device), **options)

    def planned(self, on="cpu", **options):
        wrapper = self.wrapper()
        wrapper.plan(**self.plan_arguments(on) | options)
        return wrapper

    def results(self, wrapper, *scales, **options):
        out, lse = self.poisoned()
        assert wrapper.run(*self.tensors, *scales, out=out, lse=lse, **options) is out
        return out, lse

    def random_masks(self, seed=0):
        """One row of each sees nothing."""
        generator = torch.Generator().manual_seed(seed)
        shapes = zip(self.q_lens, self.lens, strict=True)
        masks = [torch.rand(shape, generator=generator) < 0.5 for shape in shapes]
        for mask in masks:
            mask[1:2] = False
        return masks

    def scoring(self, prefixes, row_len):
        """Multi-item scoring's arguments, with items of growing length, and the masks they mean."""
        positions, masks = torch.zeros(len(prefixes), row_len, dtype=torch.int32), []
        for i, (prefix, q_len, kv_len) in enumerate(
            zip(prefixes, self.q_lens, self.lens, strict=True)
        ):
            mask, start, size = torch.zeros(kv_len, kv_len, dtype=torch.bool), prefix, 1
            mask[:, :prefix] = True
            while start < kv_len:  # a delimiter at `start`, then the item
                end = min(start + 1 + size, kv_len)
                positions[i, start - prefix : end - prefix] = torch.arange(end - start)
                mask[start + 1 : end, start + 1 : end] = True
                start, size = end, 2 * size + 1
            masks.append(mask.tril()[kv_len - q_len :])
        arguments = {
            "prefix_len_ptr": torch.tensor(prefixes).to(self.device, torch.uint32),
            "token_pos_in_items_ptr": positions.flatten().to(self.device, torch.uint16),
            "token_pos_in_items_len": row_len,
            "max_item_len_ptr": positions.amax(1).to(self.device, torch.uint16),
        }
        return arguments, masks

    def expected(self, masks=None, **options):
        if masks is not None:
            options.update(causal=False, masks=[mask.to(self.device) for mask in masks])
        return super().expected(**options)


def flat(masks):
    return torch.cat([mask.flatten() for mask in masks])


class Blocks(Batch):
    """One request of M queries and N keys, and a random set of R by C blocks to attend within."""

    def __init__(self, M, N, R, C, **options):
        super().__init__("ragged", [(M, N)], **options)
        self.k, self.v, self.sizes = self.k[:N], self.v[:N], {"M": M, "N": N, "R": R, "C": C}
        generator = torch.Generator().manual_seed(M)
        self.layout = torch.rand(math.ceil(M / R), N // C, generator=generator) < 0.4
        self.layout[0, -1], self.layout[1:2] = True, False
        self.within = torch.rand(int(self.layout.sum()), R, C, generator=generator) < 0.5

    def plan_arguments(self, on="cpu"):
        return {
            "indptr": torch.nn.functional.pad(self.layout.sum(1).cumsum(0), (1, 0)).int().to(on),
            "indices": self.layout.nonzero()[:, 1].int().to(on),
            **self.sizes,
            "num_qo_heads": self.query.shape[1],
            "num_kv_heads": self.k.shape[1],
            "head_dim": self.k.shape[2],
            "q_data_type": self.query.dtype,
            "kv_data_type": self.k.dtype,
            "o_data_type": self.poisoned()[0].dtype,
        }

    def wrapper(self, **options):
        return flashinfer.BlockSparseAttentionWrapper(workspace(self.device), **options)

    def whole_mask(self, within=True):
        """[M, N]; `within` is True, or each block's own mask."""
        blocks = torch.zeros(*self.layout.shape, *self.within.shape[1:], dtype=torch.bool)
        blocks[self.layout] = within
        return blocks.transpose(1, 2).flatten(2).flatten(0, 1)[: len(self.query)]

    def by_row_of_blocks(self, mask):
        """A whole mask's parts, each without the columns of absent blocks."""
        parts = zip(mask.split(self.sizes["R"]), self.layout, strict=True)
        return [part[:, row.repeat_interleave(self.sizes["C"])] for part, row in parts]
