"""What users type for a source: a URL or a path."""

import os
import re

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def make_absolute(location: str, base_directory: str = "") -> str:
    if is_url(location):
        return location
    return os.path.abspath(os.path.join(base_directory, os.path.expanduser(location)))


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it: each may hold a token."""
    text = re.sub(r"(?<=://)[^\s?]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)
