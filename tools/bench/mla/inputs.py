"""Random tensors for one MLA workload, the call that is timed, and its error against float64."""

import math

import torch

from cubin_dispatch import flashinfer
from cubin_dispatch._reference import attend
from tools.bench.checking import Checker, sampled_requests
from tools.bench.inputs import WORKSPACE_BYTES, Call
from tools.bench.mla.workloads import LATENT_DIM, PAGE_SIZE, WIDTH, MlaWorkload

SOFTMAX_SCALE = WIDTH**-0.5


class MlaInputs:
    """Copies of a cache whose pages are shuffled. A sparse token draws its rows at random."""

    def __init__(self, workload: MlaWorkload, num_caches: int, device: str = "cuda") -> None:
        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device).to(workload.dtype)

        self.workload, lengths = workload, workload.kv_lens
        rows = (len(lengths), workload.q_len, workload.heads)
        self.query = random(*rows, WIDTH)
        self.out = torch.empty((*rows, LATENT_DIM), dtype=torch.bfloat16, device=device)
        self.workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self.kv_lens = torch.tensor(lengths, dtype=torch.int32, device=device)

        counts = [-(-length // PAGE_SIZE) for length in lengths]
        self.caches = [random(sum(counts), PAGE_SIZE, WIDTH) for _ in range(num_caches)]
        pages = torch.randperm(sum(counts)).split(counts)
        self.rows = [
            (own[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[:length]
            for own, length in zip(pages, lengths, strict=True)
        ]
        if workload.top_k:
            self.rows = [own[torch.randperm(len(own))[: workload.top_k]] for own in self.rows]
            table = torch.stack(self.rows)[:, None]
        else:
            table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
        self.table = table.to(device, torch.int32)

    def poison_output(self) -> None:
        self.out.fill_(math.nan)


def flashinfer_named(inputs: MlaInputs, enable_pdl: bool | None = None) -> Call:
    decode, workload = flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla, inputs.workload
    longest, top_k, rope_dim = max(workload.kv_lens), workload.top_k, WIDTH - LATENT_DIM
    return lambda cache: decode(
        inputs.query, cache, inputs.workspace, 128, LATENT_DIM, rope_dim, inputs.table,
        inputs.kv_lens, longest, top_k, inputs.out, SOFTMAX_SCALE, enable_pdl=enable_pdl,
    )  # fmt: skip


class MlaChecker(Checker):
    def __init__(self, inputs: MlaInputs) -> None:
        self._out, self._expected = inputs.out, []
        pool = inputs.caches[-1].flatten(0, 1)
        for request in sampled_requests(inputs.workload.kv_lens):
            keys = pool.view(torch.uint8)[inputs.rows[request]].view(pool.dtype)[:, None]
            values = keys[..., :LATENT_DIM]
            expected, _ = attend(inputs.query[request], keys, values, scale=SOFTMAX_SCALE)
            self._expected.append((slice(request, request + 1), expected))
