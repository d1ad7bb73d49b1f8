"""A pinned bundle, from which only verified bytes can be read."""

import functools
import hashlib
import json
from pathlib import Path

from cubin_dispatch._errors import FetchError, IntegrityError, InvalidArgumentError

_PACKAGE = Path(__file__).parent.parent


class Bundle:
    def __init__(self, name: str, sha256: str) -> None:
        self.name = name
        self.sha256 = sha256
        self.used: set[str] = set()
        lines = self._read_verified("checksums.txt", sha256).decode().splitlines()
        self._digests = {line[66:]: line[:64] for line in lines}

    def read(self, file_name: str) -> bytes:
        if file_name not in self._digests:
            raise InvalidArgumentError(f"{self.name} lists no file named {file_name}.")
        return self._read_verified(file_name, self._digests[file_name])

    def note_use(self, file_name: str) -> None:
        self.used.add(file_name)

    def _read_verified(self, file_name: str, digest: str) -> bytes:
        path = _PACKAGE / "_embedded" / self.name / file_name
        try:
            data = path.read_bytes()
        except OSError as error:
            raise FetchError(f"cannot read {path}: {error.strerror}") from None
        found = hashlib.sha256(data).hexdigest()
        if found != digest:
            raise IntegrityError(f"{file_name} should have SHA-256 {digest}, but has {found}.")
        return data


@functools.cache
def open_bundle(name: str) -> Bundle:
    for directory in (_PACKAGE / "_manifests", _PACKAGE.parent / "manifests"):
        if (path := directory / f"{name}.json").is_file():
            return Bundle(name, json.loads(path.read_bytes())["sha256"])
    raise InvalidArgumentError(f"no manifest names a bundle {name!r}.")
