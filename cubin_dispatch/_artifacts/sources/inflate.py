"""Decompression in bounded steps, so that a bomb meets the size limit before it fills memory."""

import zlib
from collections.abc import Iterable, Iterator

from cubin_dispatch._artifacts.files import CHUNK_BYTES
from cubin_dispatch._artifacts.sources.base import SourceError

GZIP = 16 + zlib.MAX_WBITS
RAW_DEFLATE = -zlib.MAX_WBITS
_MAX_OVERHEAD_BYTES = 1 << 20


def inflate(chunks: Iterable[bytes], container: int, attempts: int) -> Iterator[bytes]:
    decoder = zlib.decompressobj(container)
    surplus_bytes = 0
    try:
        for chunk in chunks:
            surplus_bytes += len(chunk)
            while chunk:
                if decoder.eof:
                    decoder = zlib.decompressobj(container)  # gzip members can follow each other
                output = decoder.decompress(chunk, CHUNK_BYTES)
                chunk = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
                surplus_bytes -= 2 * len(output)
                yield output
            if surplus_bytes > _MAX_OVERHEAD_BYTES:
                raise SourceError("a compressed stream that holds no data", is_outage=True)
        yield decoder.flush()
    except zlib.error:
        raise SourceError("damaged compressed data", attempts=attempts, is_damage=True) from None
    if not decoder.eof:
        raise SourceError("compressed data cut short", attempts=attempts)
