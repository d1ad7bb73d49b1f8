"""Random MLA inputs, dense and sparse, in which all memory that must not matter is hostile."""

import math

import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from cubin_dispatch._ops.reference import attend
from tests.support.cases import BF16, E4M3, FP16, TOLERANCE, Case
from tools.cases.calls import latent_and_rotary
from tools.cases.scaled_rows import pack_scaled_rows, unpack_scaled_rows

SCALE = 192**-0.5


class MlaCase(Case):
    """`scaled` stores fp8_ds_mla rows. `apart` names the arguments that are passed as pairs."""

    def __init__(
        self, kv_lens, *, heads=16, latent_dim=512, rotary_dim=64, page_size=64, scaled=False,
        apart=(), **options,
    ):  # fmt: skip
        width = latent_dim + rotary_dim
        super().__init__(
            kv_lens, heads=heads, head_dim=width, head_dim_v=16, page_size=page_size, **options
        )
        self.latent_dim, self.rotary_dim, self.top_k, self.apart = (
            latent_dim,
            rotary_dim,
            None,
            apart,
        )
        self.use_cache(pack_scaled_rows(self.k[:, :, 0]) if scaled else self.k[:, :, 0])

    def use_cache(self, cache):
        self.cache, self.k = cache, cache[:, :, None]
        if cache.dtype == torch.uint8:
            self.k = unpack_scaled_rows(self.k)[..., : self.query.shape[-1]]
        self.v = self.k[..., : self.latent_dim]

    @property
    def args(self):
        rows = {"query": self.query, "cache": self.cache}
        rows |= {name: latent_and_rotary(rows[name], self.latent_dim) for name in self.apart}
        return *rows.values(), self.page_table, self.kv_lens

    def run(self, softmax_scale=SCALE, out_dtype=None, **options):
        out, lse = self.poisoned(out_dtype or (FP16 if self.query.dtype == FP16 else BF16))
        options |= {"latent_dim": self.latent_dim, "top_k": self.top_k, **self.shape_options}
        cubin_dispatch.mla_decode(
            *self.args, softmax_scale=softmax_scale, out=out, lse=lse, **options
        )
        return out, lse

    def through_trtllm(self, workspace=None, bound=131072, bmm1_scale=SCALE, **options):
        query, table = self.query, self.page_table
        if self.ragged:
            options |= {"cum_seq_lens_q": self.q_offsets, "max_q_len": max(self.q_lens)}
        else:
            query = query.unflatten(0, (len(self.lens), -1))
            table = table.unflatten(0, query.shape[:2]) if self.top_k else table
        return flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla(
            query, self.cache[:, None], workspace, 128, self.latent_dim, self.rotary_dim, table,
            self.kv_lens, bound, self.top_k or 0, bmm1_scale=bmm1_scale, **options,
        )  # fmt: skip

    def compare(self, out, lse=None, softmax_scale=SCALE, **options):
        want_out, want_lse = self.expected(softmax_scale=softmax_scale, **options)
        out = out.reshape(-1, *want_out.shape[1:])
        distances = (out.double() - want_out).flatten(1).norm(dim=1)
        errors = (distances / want_out.flatten(1).norm(dim=1).clamp(min=1e-30)).nan_to_num(math.inf)
        # The weights are bf16 over a bf16 cache, and an e4m3 query's logits are coarse too.
        is_coarse = self.cache.dtype == BF16 or self.query.dtype == E4M3
        limit = TOLERANCE[BF16 if is_coarse else out.dtype]
        assert errors.max() <= limit, f"token {errors.argmax()}: {errors.max()}"
        if lse is not None:
            # Tensor cores keep about 14 bits of a sum of e4m3 products.
            precision = 1e-3 if self.query.dtype == E4M3 else 1e-5
            got = lse.reshape(-1, want_lse.shape[1])[: len(want_lse)].double()
            torch.testing.assert_close(got, want_lse, atol=10 * precision, rtol=precision)

    def check(self, **options):
        self.compare(*self.run(**options), **options)


class SparseMlaCase(MlaCase):
    """Each token lists a random draw of the keys that it may see, then -1s.

    `holes` is the share of the entries that are -1 as well.
    """

    def __init__(self, kv_lens, top_k, *, holes=0.0, **options):
        super().__init__(kv_lens, **options)
        generator = torch.Generator().manual_seed(1)
        table = torch.full((self.starts[-1], top_k), -1, dtype=torch.int32)
        for slots, start, q_len in zip(self.slots, self.starts, self.q_lens, strict=False):
            for token in range(q_len):
                visible = max(len(slots) - q_len + token + 1, 0)
                drawn = slots.cpu()[torch.randperm(visible, generator=generator)[:top_k]]
                table[start + token, : len(drawn)] = drawn
        table[torch.rand(table.shape, generator=generator) < holes] = -1
        self.page_table, self.top_k = table.to(self.device), top_k

    def expected(self, softmax_scale, out_scale=1.0, top_k_lens=None, causal=True, **options):
        positions = [
            length - back * causal
            for length, q_len in zip(self.lens, self.q_lens, strict=True)
            for back in reversed(range(q_len))
        ]
        counts = positions if top_k_lens is None else top_k_lens.tolist()
        pool, results = self.k.double().flatten(0, 1), []
        for query, rows, count in zip(self.query, self.page_table.long(), counts, strict=False):
            rows = rows[: max(count, 0)]
            keys = pool[rows[rows >= 0]]
            values = keys[..., : self.latent_dim]
            results.append(attend(query[None], keys, values, scale=float(softmax_scale), **options))
        out, lse = map(torch.cat, zip(*results, strict=True))
        return out * float(out_scale), lse


def uniform_case(values, *, query=0.0, sparse=False, **options):
    """One request, in which every column of token t is values[t]."""
    lens = [len(values)]
    case = SparseMlaCase(lens, 64, **options) if sparse else MlaCase(lens, **options)
    case.query = torch.full(case.query.shape, query, device=case.device).to(case.query.dtype)
    tokens = torch.full(case.cache.shape, math.nan, device=case.device)
    tokens.flatten(0, 1)[case.slots[0]] = torch.tensor(values, device=case.device).float()[:, None]
    case.use_cache(tokens.to(case.cache.dtype))
    return case
