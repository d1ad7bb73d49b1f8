"""Random batches as the names that rest on other entry points take them."""

from itertools import pairwise

import torch

from cubin_dispatch import flashinfer
from tests.support.cases import BF16, Case, int32
from tests.support.mla_cases import SCALE, MlaCase
from tests.support.wrapper_cases import Batch, workspace


def listed_pages(case):
    """As `BatchAttention` and the MLA wrapper take them."""
    is_used = case.page_table >= 0
    return {
        "qo_indptr": case.q_offsets,
        "kv_indptr": torch.nn.functional.pad(is_used.sum(1).cumsum(0), (1, 0)).int(),
        "kv_indices": case.page_table[is_used],
        "kv_len_arr": case.kv_lens,
    }


def batch_attention(case, kv_layout="NHD", **options):
    wrapper = flashinfer.BatchAttention(kv_layout, case.device)
    planned = {x: y for x, y in case.plan_arguments().items() if x.startswith(("num_", "head_"))}
    planned |= {"q_data_type": case.query.dtype, "kv_data_type": case.k.dtype}
    wrapper.plan(**listed_pages(case) | planned | {"page_size": case.page_size} | options)
    return wrapper


def sink_wrapper(case, **options):
    wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
        workspace(case.device), window_left=options.get("window_left", -1)
    )
    wrapper.plan(**case.plan_arguments() | options)
    return wrapper


class Latent(MlaCase):
    def __init__(self, requests, **options):
        q_lens, kv_lens = zip(*requests, strict=True)
        super().__init__(kv_lens, q_len=q_lens, **options)

    def model_arguments(self):
        return {
            "num_heads": self.query.shape[1], "head_dim_ckv": self.latent_dim, "causal": True,
            "head_dim_kpe": self.rotary_dim, "page_size": self.cache.shape[1], "sm_scale": SCALE,
            "q_data_type": self.query.dtype, "kv_data_type": self.cache.dtype,
        }  # fmt: skip

    def dense_pages(self):
        names = ("cum_seq_lens_q", "block_tables", "seq_lens")
        return dict(zip(names, (self.q_offsets, self.page_table, self.kv_lens), strict=True))

    def planned(self, pages=None, wrapper=None, **options):
        wrapper = wrapper or flashinfer.BatchMLAPagedAttentionWrapper(workspace(self.device))
        wrapper.plan(**(pages or listed_pages(self)) | self.model_arguments() | options)
        return wrapper

    @property
    def parts(self):
        """q_nope, q_pe, ckv_cache and kpe_cache, as slices."""
        widths = (self.latent_dim, self.rotary_dim)
        return (*self.query.split(widths, -1), *self.cache.split(widths, -1))

    def results(self, wrapper, **options):
        out, lse = self.poisoned(BF16)
        options = options if "q_nope" in options else {"query": self.query} | options
        options = options if "ckv_cache" in options else {"kv_cache": self.cache} | options
        assert wrapper.run(out=out, lse=lse, **options) is out
        return out, lse

    def graph_wrapper(self, pages=64):
        batch = len(self.lens)
        buffers = (int32([-7] * size, self.device) for size in (batch + 1, batch + 1, pages, batch))
        return flashinfer.BatchMLAPagedAttentionWrapper(workspace(self.device), True, *buffers)


class Beams(Case):
    def arguments(self, out_dtype=None):
        """Of `xqa`, with a poisoned output."""
        query, (out, _), longest = self.query, self.poisoned(out_dtype), max(self.q_lens)
        if not self.ragged:
            rows = (len(self.lens), 1) + (longest,) * (longest > 1)
            query, out = query.unflatten(0, rows), out.unflatten(0, rows)
        return {
            "q": query, "k_cache": self.k, "v_cache": self.v, "page_table": self.page_table,
            "seq_lens": self.kv_lens.view(torch.uint32)[:, None], "output": out,
            "workspace_buffer": workspace(self.device), "semaphores": int32([0] * 8, self.device),
            "num_kv_heads": self.k.shape[2], "page_size": self.k.shape[1], "q_seq_len": longest,
            "q_cu_seq_lens": self.q_offsets if self.ragged else None,
        }  # fmt: skip

    def output(self, out_dtype=None, **options):
        arguments = self.arguments(out_dtype) | options
        assert flashinfer.xqa(**arguments) is None
        return arguments["output"].flatten(0, -3)


class Cascade(Batch):
    """Requests whose first pages are common to all, and whose next are common to a group.

    `shared` is the number of pages at each upper level, and `groups` the requests in each group.
    """

    def __init__(self, requests, shared=(2, 1), groups=(2, 1), **options):
        start = 16 * sum(shared)
        super().__init__("paged", [(q_len, start + own) for q_len, own in requests], **options)
        self.levels, first_page = [], 0
        for pages, sizes in zip(shared, ((len(requests),), groups), strict=False):
            firsts = [sum(sizes[:i]) for i in range(len(sizes) + 1)]
            columns, tokens = slice(first_page, first_page + pages), 16 * (first_page + pages)
            for leader, end in pairwise(firsts):
                self.page_table[leader:end, columns] = self.page_table[leader, columns].clone()
                for request in range(leader + 1, end):
                    self.slots[request][:tokens] = self.slots[leader][:tokens]
            table = self.page_table[firsts[:-1], columns]
            self._add_level(self.q_offsets[firsts], table, int32([16] * len(sizes), self.device))
            first_page += pages
        last = self.indices()["paged_kv_last_page_len"]
        self._add_level(self.q_offsets, self.page_table[:, first_page:], last)

    def _add_level(self, q_offsets, table, last_page_len):
        offsets = torch.nn.functional.pad((table >= 0).sum(1).cumsum(0), (1, 0)).int()
        self.levels.append((q_offsets, offsets, table[table >= 0], last_page_len))

    def plan_arguments(self):
        names = ("qo_indptr_arr", "paged_kv_indptr_arr", "paged_kv_indices_arr")
        lists = map(list, zip(*self.levels, strict=True))
        return dict(zip((*names, "paged_kv_last_page_len"), lists, strict=True)) | {
            "num_qo_heads": self.query.shape[1], "num_kv_heads": self.k.shape[2],
            "head_dim": self.k.shape[3], "page_size": 16, "causal": True,
            "q_data_type": self.query.dtype, "kv_data_type": self.k.dtype,
        }  # fmt: skip

    def wrapper(self, use_cuda_graph=False):
        sizes = [(len(level[0]), len(level[0]), 64, len(level[3])) for level in self.levels]
        buffers = ([int32([-7] * n, self.device) for n in x] for x in zip(*sizes, strict=True))
        return flashinfer.MultiLevelCascadeAttentionWrapper(
            len(self.levels), workspace(self.device), "NHD", use_cuda_graph, *buffers
        )

    def planned(self, **options):
        wrapper = self.wrapper()
        wrapper.plan(**self.plan_arguments() | options)
        return wrapper
