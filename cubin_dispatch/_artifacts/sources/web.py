"""A bundle's directory on an HTTP server."""

from cubin_dispatch._artifacts.download import Download
from cubin_dispatch._artifacts.sources.base import ATTEMPTS, FetchOptions, Source, SourceError
from cubin_dispatch._artifacts.sources.http_client import HttpClient, content_range
from cubin_dispatch._artifacts.sources.inflate import GZIP, inflate
from cubin_dispatch._artifacts.sources.urls import Url


class WebSource(Source):
    is_remote = True

    def __init__(self, url: Url, client: HttpClient, options: FetchOptions) -> None:
        super().__init__(str(url), options)
        self._url = url
        self._client = client
        self._has_delivered = False
        # A URL may be a mirror's root or the bundle's own directory; the first file tells which.
        self.other_guess: WebSource | None = None

    def place_of(self, name: str) -> str:
        return str(self._url.join(name))

    def is_ruled_out(self) -> bool:
        other = self.other_guess
        return other is not None and other._has_delivered and not self._has_delivered

    def note_success(self) -> None:
        super().note_success()
        self._has_delivered = True

    def note_failure(self, error: SourceError) -> None:
        super().note_failure(error)
        if error.is_outage and self.other_guess:
            self.other_guess.begin_outage(error)

    def copy(self, download: Download) -> None:
        # Ranges count encoded bytes, so a resumed request must not be compressed.
        headers = {"Accept-Encoding": "identity" if download.size else "gzip"}
        if download.size:
            headers["Range"] = f"bytes={download.size}-"
        with self._client.get(self._url.join(download.name), headers) as response:
            encoding = response.headers.get("Content-Encoding", "identity").strip().lower()
            if response.status == 200:
                download.restart()
            else:
                span = content_range(response)
                if span is None or span[0] != download.size or encoding != "identity":
                    download.restart()
                    raise SourceError("the server sent another range", attempts=ATTEMPTS)
            download.expect(download.size + (response.length_remaining or 0))
            body = self._client.read_body(response)
            if encoding in ("gzip", "x-gzip"):
                body = inflate(body, GZIP, ATTEMPTS)
            download.extend(body)


def open_web_sources(urls: list[Url], options: FetchOptions) -> list[Source]:
    """One or two guesses at where on one server the bundle lies."""
    client = HttpClient(urls[0], options)
    sources = [WebSource(url, client, options) for url in urls]
    if len(sources) == 2:
        sources[0].other_guess, sources[1].other_guess = sources[1], sources[0]
    return list(sources)
