"""Builds the bundles that the wheel embeds, and fails unless their digests are the pinned ones."""

import argparse
import shlex
import sys

from cubin_dispatch._core import settings
from cubin_dispatch.selectors._portable.abi import BUNDLE
from tools.bundle.build import RECIPES, ROOT, build_bundle, check_pin, write_pin
from tools.bundle.nvrtc import BuildError
from tools.bundle.stand_in import GPUS, build_stand_in


def _report(line: str) -> None:
    print(line, file=sys.stderr)


def _build_test_bundle(gpu: str, most_sms: int | None) -> None:
    directory = ROOT / "build" / "stand-in" / (f"{gpu}-{most_sms}" if most_sms else gpu)
    manifest = shlex.quote(str(build_stand_in(GPUS[gpu], most_sms, directory, _report)))
    print(f"export {settings.FAMILY}={BUNDLE} {settings.MANIFESTS}={manifest}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bundle", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--pin", action="store_true", help="pin the digests, not check them")
    mode.add_argument(
        "--stand-in",
        choices=GPUS,
        help=f"instead build {BUNDLE}'s test bundle, with which a Hopper GPU runs that GPU's "
        "kernels within its limits, and print the variables that select it",
    )
    parser.add_argument("--sms", type=int, help="the test bundle plans for at most so many SMs")
    arguments = parser.parse_args()
    if arguments.sms is not None and (arguments.sms < 1 or not arguments.stand_in):
        parser.error("--sms needs --stand-in, and a positive number")
    try:
        if arguments.stand_in:
            return _build_test_bundle(arguments.stand_in, arguments.sms)
        for recipe in RECIPES:
            digest = build_bundle(recipe, _report)
            (write_pin if arguments.pin else check_pin)(recipe, digest)
            print(f"{digest}\n{recipe.directory}")
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
