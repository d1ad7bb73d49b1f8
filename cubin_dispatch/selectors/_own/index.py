"""The index of a bundle that this project builds, whose params must be laid out as we pack them."""

from cubin_dispatch._artifacts import Bundle, text
from cubin_dispatch._artifacts.kernel_index import JsonIndex
from cubin_dispatch._core.errors import IntegrityError, InvalidArgumentError
from cubin_dispatch._core.version import __version__

_INDEX = "index.json"


def read_own_index(bundle: Bundle, params_layout: str) -> JsonIndex:
    try:
        index = JsonIndex(text.parse_document(bundle.read(_INDEX), _INDEX), _INDEX)
    except InvalidArgumentError as error:
        found = f"cannot be read: {error}"
    else:
        if index.params_layout == params_layout:
            return index
        found = f"declares the layout {index.params_layout}."
    raise IntegrityError(
        f"cubin_dispatch {__version__} packs KernelParams of layout {params_layout}, but the index "
        f"of {bundle.name} ({bundle.sha256[:12]}) {found} Use the bundle that came with this "
        "release, or the release that built this bundle."
    )
