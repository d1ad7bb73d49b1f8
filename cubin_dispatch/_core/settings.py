"""The environment variables and size limits. Variables are read when needed, not at import."""

import os

from cubin_dispatch._core.errors import InvalidArgumentError

CACHE = "CUBIN_DISPATCH_CACHE"
OFFLINE = "CUBIN_DISPATCH_OFFLINE"
MIRRORS = "CUBIN_DISPATCH_MIRRORS"
TOKENS = "CUBIN_DISPATCH_TOKENS"
MANIFESTS = "CUBIN_DISPATCH_MANIFESTS"
RECORD = "CUBIN_DISPATCH_RECORD"
MAX_FILE_BYTES = "CUBIN_DISPATCH_MAX_FILE_BYTES"
BATCH_INVARIANT = "CUBIN_DISPATCH_BATCH_INVARIANT"
FAMILY = "CUBIN_DISPATCH_FAMILY"
FLASHINFER_REPOSITORY = "FLASHINFER_CUBINS_REPOSITORY"
FLASHINFER_DIRECTORY = "FLASHINFER_CUBIN_DIR"
FLASHINFER_WORKSPACE = "FLASHINFER_WORKSPACE_BASE"
FLASHINFER_NO_DOWNLOAD = "FLASHINFER_NO_DOWNLOAD"

DEFAULT_MAX_FILE_BYTES = 1 << 30
MAX_LIST_BYTES = 16 << 20  # checksum lists, manifests and lock files; NVIDIA's longest is 2.4 MB
MAX_INDEX_BYTES = 64 << 20  # kernel indexes and zip directories; NVIDIA's largest is 5.5 MB

DEFAULT_JOBS = 64  # cubins are small, so round trips set the pace, not bandwidth
DEFAULT_TIMEOUT_SECONDS = 15.0


def cache_directory() -> str:
    if chosen := os.environ.get(CACHE):
        if "://" in chosen:
            raise InvalidArgumentError(
                f"{CACHE} must be a directory on this machine. Name a server in {MIRRORS}."
            )
        directory = os.path.expanduser(chosen)
    else:
        import platformdirs

        try:
            directory = platformdirs.user_cache_dir("cubin-dispatch")
        except RuntimeError:  # older releases leave the ~ instead
            directory = "~"
    if directory.split("/")[0] == "~":
        raise InvalidArgumentError(
            f"this user has no home directory to keep the cache in. Set {CACHE} to a full path."
        )
    return os.path.abspath(directory)


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("", "0", "false", "no", "off"):
        return False
    raise InvalidArgumentError(f"{variable} is {value!r}. Set it to 1 or 0.")


def is_offline() -> bool:
    return is_on(OFFLINE)


def max_file_bytes() -> int:
    value = os.environ.get(MAX_FILE_BYTES, "").strip()
    if not value:
        return DEFAULT_MAX_FILE_BYTES
    if not value.isdecimal() or int(value) == 0:
        raise InvalidArgumentError(
            f"{MAX_FILE_BYTES} is {value!r}. Set it to a positive whole number of bytes."
        )
    return int(value)


def comma_separated(variable: str) -> list[str]:
    return [item for part in os.environ.get(variable, "").split(",") if (item := part.strip())]
