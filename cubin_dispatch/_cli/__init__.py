"""The `cubin-fetch` command."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from cubin_dispatch._cli.output import EscapingStream, tell
from cubin_dispatch._core.errors import CubinDispatchError
from cubin_dispatch._core.version import __version__

# Each is a module of this package with `add_arguments(parser)` and `run(args) -> int`.
# Only the one that is called gets imported.
_COMMANDS = {
    "get": "fetch a bundle, or part of one, into the cache",
    "list": "show the known bundles and what the cache holds",
    "verify": "hash the cache or a directory, or check it against a lock file",
    "gc": "remove what is no longer needed",
    "export": "copy cached bundles to a directory that can serve as a mirror",
    "explain": "show the kernel that a call or a model gets, or why there is none",
    "doctor": "report on the GPU, the driver and the cache, and what can run here",
    "pack": "make a pinned bundle of a directory of cubins",
    "demo": "verify the shipped kernels, and show or run one decode step",
    "selftest": "check the installed kernels against float64 on this GPU",
}


class _StoreOnce(argparse.Action):
    """argparse's own action keeps the last of several values, and says nothing."""

    _is_given = False

    def __call__(self, parser: object, namespace: object, value: Any, flag: object = None) -> None:
        earlier = getattr(namespace, self.dest)
        if self._is_given and value != earlier:
            raise argparse.ArgumentError(self, f"takes one value, but got {earlier} and {value}")
        self._is_given = True
        setattr(namespace, self.dest, value)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="cubin-fetch",
        description="Fetch, verify and move bundles of prebuilt GPU kernels.",
        epilog="CUBIN_DISPATCH_CACHE names the cache. CUBIN_DISPATCH_OFFLINE=1 stops downloads.",
        allow_abbrev=False,  # an abbreviation would stop working when a flag is added
    )
    parser.add_argument("--version", action="version", version=f"cubin-dispatch {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            command.register("action", None, _StoreOnce)
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv or ["--help"])


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with contextlib.redirect_stdout(EscapingStream(sys.stdout)):
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except CubinDispatchError as error:
        tell(f"cubin-fetch: {error}")
    except OSError as error:
        path = error.filename2 or error.filename
        tell(f"cubin-fetch: {path}: {error.strerror}" if path else f"cubin-fetch: {error}")
    except KeyboardInterrupt:
        tell("cubin-fetch: interrupted")
        return 130
    return 1
