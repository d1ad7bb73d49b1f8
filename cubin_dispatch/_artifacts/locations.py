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


def redact(location: str) -> str:
    """Without a URL's user, password and query: each may hold a token."""
    scheme, separator, rest = location.partition("://")
    if not separator:
        return location
    authority = re.split(r"[/?#]", rest)[0]
    is_well_formed = re.fullmatch(r"(.*@)?(\[.*\]|[^:@]*)(:[0-9]*)?", authority, re.DOTALL)
    # A password with a bare "/" or "?" in it ends the authority early.
    login_end = (authority if is_well_formed else rest).rfind("@")
    return f"{scheme}://{rest[login_end + 1 :].partition('?')[0]}"


def redact_urls_in(text: str) -> str:
    return re.sub(r"\S+://\S+", lambda match: redact(match[0]), text)
