"""Random lengths of prefill batches that make the kernel split keys, mix queues or share pages.

All but `standby` have a query of over 64 rows for a KV head, which keeps them from decode's kernel.
"""

from random import Random

from tools.cases.requests import Requests

_THIN_ROWS, DECODE_ROWS = 64, 16
_PAIR_ROWS = 8 * 192  # a request with so many rows for a KV head runs in clusters
_PAIRED_CHUNK_ROWS = 32 * 192  # and so does a batch of decode rows beside such a chunk
_WAVE_ROWS = 132 * 128
_SHARED_KEYS = 280_000  # times requests and KV heads; with fewer, the kernel does not share


def _chunk(random: Random, group: int, most_rows: int) -> int:
    return random.randint(_THIN_ROWS, most_rows) // group + 1


def _skewed(random: Random, longest: int) -> int:
    return int(longest ** random.uniform(0.3, 1))


def split(random: Random, group: int, kv_heads: int) -> Requests:
    """Few query tiles over long contexts."""
    longest = random.randint(6000, 40_000) // kv_heads + 1500
    if group * kv_heads >= 16 and random.random() < 0.3:  # a wave, and a few tiles to be cut
        return Requests([(_WAVE_ROWS // (group * kv_heads) + random.randint(30, 150), 6000)])
    if group >= 4 and random.random() < 0.5:
        return Requests([(_PAIR_ROWS // group + random.randint(1, 40), min(longest, 9000))])
    requests = Requests([(_chunk(random, group, 300), longest)])
    for _ in range(random.randint(0, 3)):
        q_len = random.choice((1, 3, _chunk(random, group, 200)))
        requests.add(q_len, q_len + _skewed(random, longest))
    return requests


def mixed(random: Random, group: int, kv_heads: int) -> Requests:
    """Decode rows, drafts and chunks, and requests that only pad the batch."""
    q_lens = [random.choice((1, 1, 1, 2, 4, 8, 16)) for _ in range(random.randint(4, 60))]
    requests = Requests((n, n + _skewed(random, 24_000 // kv_heads)) for n in q_lens)
    chunks = [_chunk(random, group, 600 * min(group, 4)) for _ in range(random.randint(1, 3))]
    if group == 4 and random.random() < 0.7:
        chunks = [_PAIRED_CHUNK_ROWS // group + random.randint(0, 99)]
    for q_len in chunks:
        requests.add(q_len, q_len + random.choice((0, random.randint(1, 3000))))
    for _ in range(random.randint(1, 4)):
        requests.add(0, random.choice((0, 0, 700)))
    return requests


def shared(random: Random, group: int, kv_heads: int) -> Requests:
    """Two large groups, one with another inside it, and a pair; with strays and outsiders."""

    def members(count: int) -> list[tuple[int, int]]:
        q_lens = (random.choice((1, 1, 1, 1, 2, 5, 16)) for _ in range(count))
        return [(n, n + random.choice((0, _skewed(random, 600)))) for n in q_lens]

    requests = Requests((1, _skewed(random, 4000)) for _ in range(random.randint(1, 6)))
    requests.add_group(random.randint(512, 900), members(2))
    for _ in range(2):
        count = random.randint(12, 60)
        prefix = _SHARED_KEYS // (count * kv_heads) + random.randint(1, 300)
        first = requests.add_group(prefix, members(count))
        for _ in range(random.randint(1, 3)):
            requests.add(1, prefix + 9, first, random.randint(1, prefix))
    requests.add_group(prefix + random.randint(1, 1500), members(6), within=(first, prefix))
    q_len = _chunk(random, group, 300)
    requests.add(q_len, prefix + q_len, first, prefix)
    return requests


def standby(random: Random, group: int, kv_heads: int) -> Requests:
    """Decode rows and short drafts. The GPU chooses the kernel, by whether they share enough."""

    def rows(count: int) -> list[tuple[int, int]]:
        q_lens = (random.choice((1, 1, max(DECODE_ROWS // group, 1))) for _ in range(count))
        return [(n, n + _skewed(random, 900)) for n in q_lens]

    requests = Requests([(0, 0), (1, 600), *rows(random.randint(16, 40))])
    for _ in range(random.choice((0, 1, 2, 2))):
        count = random.randint(12, 60)
        requests.add_group(_SHARED_KEYS // (count * kv_heads) + random.randint(1, 300), rows(count))
    return requests
