"""Pinned bundles of cubins: their manifests, the store that holds them, and fetching."""

from cubin_dispatch._artifacts.bundle import Bundle, open_bundle

__all__ = ["Bundle", "open_bundle"]
