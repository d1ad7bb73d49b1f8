"""Compiles the embedded bundles whenever a wheel is built."""

import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)
        from tools.bundle.build import RECIPES, build_bundle, check_pin

        digests = [build_bundle(recipe, self.app.display_info) for recipe in RECIPES]
        # An editable install reads the checkout's manifests, and is needed to renew a stale pin.
        if version != "editable":
            for recipe, digest in zip(RECIPES, digests, strict=True):
                check_pin(recipe, digest)
            build_data["force_include"]["manifests"] = "cubin_dispatch/_manifests"
