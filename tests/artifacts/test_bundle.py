import pytest

from cubin_dispatch._artifacts import open_bundle


def test_unknown_bundle_is_refused():
    with pytest.raises(ValueError, match="no-such-bundle"):
        open_bundle("no-such-bundle")
