"""Compiles the hopper-fmha bundle whenever a wheel is built."""

import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)
        from tools.bundle.build import build_bundle, check_pin

        check_pin(build_bundle(self.app.display_info))
