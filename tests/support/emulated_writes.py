"""The emulator's cache write, one token after another."""

from tools.cases.cache_writes import bits, stored


def _places(problem, read, tokens_per_page):
    """Each token's page, or -1, and its row there."""
    places = [divmod(x, tokens_per_page) for x in read(problem.positions).tolist()]
    if problem.requests is None:
        return places
    offsets, table = read(problem.page_offsets).tolist(), read(problem.page_table).tolist()
    owned = {i: table[offsets[i] : offsets[i + 1]] for i in range(len(offsets) - 1)}
    lists = [owned.get(request, []) for request in read(problem.requests).tolist()]
    return [
        (pages[page] if 0 <= page < len(pages) else -1, row)
        for pages, (page, row) in zip(lists, places, strict=True)
    ]


def write(problem, read, factor):
    for source, pool, scale in problem.parts:
        cache = read(pool)
        values = stored(read(source), cache.dtype, scale and factor(scale))
        for token, (page, row) in enumerate(_places(problem, read, cache.shape[2])):
            if 0 <= page < len(cache):
                bits(cache)[page, :, row] = bits(values[token])
