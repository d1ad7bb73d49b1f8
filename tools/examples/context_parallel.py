"""Context-parallel decode: each rank attends over its pages, and the parts merge by their LSE.

torchrun --standalone --nproc-per-node 2 tools/examples/context_parallel.py
"""

import argparse
import os
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import cubin_dispatch
from cubin_dispatch import flashinfer

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16  # a layer of Llama-3-8B
TOLERANCE = 1e-2  # each side has been rounded to bf16 two or three times


class Cache(NamedTuple):
    pages: Tensor  # [pages, K and V, page size, KV heads, head_dim]
    page_table: Tensor
    kv_lens: Tensor


def local_lengths(kv_lens: Tensor, page_size: int, rank: int, ranks: int) -> Tensor:
    """The keys on `rank`, when page i of every request is on rank i % ranks."""
    round_tokens = ranks * page_size
    in_last_round = (kv_lens % round_tokens - rank * page_size).clamp(0, page_size)
    return kv_lens // round_tokens * page_size + in_last_round


def part_of(whole: Cache, rank: int, ranks: int) -> Cache:
    """A pool with only this rank's pages. An engine would write each new token there directly."""
    page_size = whole.pages.shape[2]
    kv_lens = local_lengths(whole.kv_lens, page_size, rank, ranks)
    page_ids = whole.page_table[:, rank::ranks]
    is_used = torch.arange(page_ids.shape[1]) * page_size < kv_lens[:, None]
    return Cache(whole.pages[page_ids[is_used]], _number_pages(is_used), kv_lens)


def _number_pages(is_used: Tensor) -> Tensor:
    numbers = is_used.flatten().cumsum(0).view(is_used.shape) - 1
    return torch.where(is_used, numbers, -1).int()


def gather(part: Tensor) -> Tensor:
    """Every rank's [tokens, ...] tensor, as a [tokens, ranks, ...] view."""
    sent = part.cpu() if dist.get_backend() == "gloo" else part
    parts = sent.new_empty(dist.get_world_size(), *part.shape)
    dist.all_gather(list(parts), sent)
    return parts.to(part.device).transpose(0, 1)


def decode_across_ranks(query: Tensor, part: Cache, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and LSE over all ranks' keys, on every rank."""
    # A sink joins the softmax once, however many parts there are.
    own_sinks = sinks if dist.get_rank() == 0 else None
    out, lse = cubin_dispatch.decode(query, *part, sinks=own_sinks, return_lse=True)
    return flashinfer.merge_states(gather(out), gather(lse))


def random_step(lengths: list[int]) -> tuple[Tensor, Cache, Tensor]:
    """The query, the whole cache and the sinks, on the CPU and the same on every rank."""
    generator = torch.Generator().manual_seed(0)
    kv_lens = torch.tensor(lengths, dtype=torch.int32)
    is_used = torch.arange(0, max(lengths), PAGE_SIZE) < kv_lens[:, None]
    pool_shape = (int(is_used.sum()), 2, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    query, pages = (
        torch.randn(shape, generator=generator).bfloat16()
        for shape in ((len(lengths), HEADS, HEAD_DIM), pool_shape)
    )
    return query, Cache(pages, _number_pages(is_used), kv_lens), torch.linspace(-2, 6, HEADS)


def join_ranks() -> torch.device:
    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        sys.exit("Start this with torchrun, on a machine with a Hopper GPU.")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus:
        dist.init_process_group("nccl", device_id=device)
    else:  # NCCL refuses two ranks on one GPU
        dist.init_process_group("gloo")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[5, 17, 700, 8000])
    parser.add_argument("--save", metavar="DIR", help="write each rank's result to DIR/RANK.pt")
    options = parser.parse_args()
    if min(options.lengths) < 0:
        parser.error("--lengths cannot be negative")

    device = join_ranks()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    query, whole, sinks = random_step(options.lengths)
    query, sinks = query.to(device), sinks.to(device)
    part = Cache(*(tensor.to(device) for tensor in part_of(whole, rank, ranks)))
    print(f"rank {rank} of {ranks}, {dist.get_backend()} on {device}: {part.kv_lens.tolist()} keys")
    dist.barrier()  # as in a server, all ranks make their first call together

    out, lse = decode_across_ranks(query, part, sinks)
    dist.destroy_process_group()
    if options.save:
        torch.save((out.cpu(), lse.cpu()), os.path.join(options.save, f"{rank}.pt"))
    if rank == 0:
        alone = cubin_dispatch.decode(query, *(x.to(device) for x in whole), sinks=sinks).float()
        errors = (out - alone).norm(dim=(1, 2)) / alone.norm(dim=(1, 2)).clamp(min=1e-30)
        print(f"Largest relative difference from one rank alone: {errors.max():.1e}")
        if not errors.max() <= TOLERANCE:
            sys.exit("The results disagree.")


if __name__ == "__main__":
    main()
