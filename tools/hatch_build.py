"""Compiles the hopper-fmha bundle whenever a wheel is built."""

import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)
        from tools.bundle.build import build_bundle, check_pin

        digest = build_bundle(self.app.display_info)
        # An editable install reads the checkout's manifests, and is needed to renew a stale pin.
        if version != "editable":
            check_pin(digest)
            build_data["force_include"]["manifests"] = "cubin_dispatch/_manifests"
