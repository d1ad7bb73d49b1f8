"""`checksums.txt`: the list, in sha256sum's form, through which one pin vouches for a bundle."""

import re

from cubin_dispatch._artifacts import text
from cubin_dispatch._errors import InvalidArgumentError

CHECKSUMS = "checksums.txt"

_LINE = re.compile(r"([0-9a-fA-F]{64})[ \t]+\*?(.+)")
_PLAIN_NAME = re.compile(r"\w[\w.+-]{0,254}", re.ASCII)
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f\\]|^[A-Za-z]:")


def is_safe_name(name: str) -> bool:
    """Whether `name` can only mean a file inside the bundle's directory."""
    if _PLAIN_NAME.fullmatch(name):
        return True
    return (
        len(name) <= 1024
        and name.isprintable()
        and not _FORBIDDEN.search(name)
        and all(
            part not in ("", ".", "..") and len(part.encode()) <= 255 for part in name.split("/")
        )
    )


def parse_checksums(data: bytes, origin: str = CHECKSUMS) -> dict[str, str]:
    """File name to lower-case SHA-256, in the listed order."""
    digests: dict[str, str] = {}
    lines = text.decode(data, origin).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if not line or line[0] == "#":
            continue
        match = _LINE.fullmatch(line)
        if not match:
            raise InvalidArgumentError(
                f"{origin}, line {number}: expected a SHA-256 and a file name, "
                f"found {line[:100]!r}."
            )
        digest, name = match[1].lower(), match[2].removeprefix("./")
        if not is_safe_name(name):
            raise InvalidArgumentError(
                f"{origin}, line {number}: {name[:200]!r} is not a path inside the bundle. "
                "The whole bundle is refused."
            )
        # `sha256sum * > checksums.txt` can list the list, whose true digest is the pin.
        if name != CHECKSUMS and digests.setdefault(name, digest) != digest:
            raise InvalidArgumentError(f"{origin}, line {number}: {name} has two digests.")
    if not digests:
        raise InvalidArgumentError(f"{origin} lists no files.")
    for name in digests:
        while name := name.rpartition("/")[0]:
            if name in digests or name == CHECKSUMS:
                raise InvalidArgumentError(f"{origin} uses {name} as a file and as a directory.")
    return digests


def format_checksums(digests: dict[str, str]) -> bytes:
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()
