"""Builds the hopper-fmha bundle, and fails unless its digest is the pinned one."""

import argparse
import sys

from .build import BUNDLE, build_bundle, check_pin, write_pin
from .nvrtc import BuildError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bundle", description=__doc__)
    parser.add_argument("--pin", action="store_true", help="pin the digest instead of checking it")
    pin = parser.parse_args().pin
    try:
        digest = build_bundle(lambda line: print(line, file=sys.stderr))
        (write_pin if pin else check_pin)(digest)
    except BuildError as error:
        sys.exit(str(error))
    print(f"{digest}\n{BUNDLE}")


if __name__ == "__main__":
    main()
