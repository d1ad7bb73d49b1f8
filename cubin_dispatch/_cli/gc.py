"""cubin-fetch gc"""

import argparse

from cubin_dispatch._artifacts import garbage
from cubin_dispatch._artifacts.resolve import resolve_cached
from cubin_dispatch._artifacts.store import Store
from cubin_dispatch._cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_cached_bundles(
        parser, "default: superseded versions, pip's wheels and unfinished downloads"
    )
    parser.add_argument("--dry-run", action="store_true", help="only show what would be removed")
    output.add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    store = Store()
    if args.bundles:
        found = garbage.bundles_as_garbage(store, resolve_cached(args.bundles, store))
    else:
        found = garbage.find_garbage(store)
    freed_bytes = garbage.count_freed_bytes(found)
    if not args.dry_run:
        garbage.remove_garbage(found)
    if args.json:
        removed = [each._asdict() for each in found]
        output.print_json({"dry_run": args.dry_run, "freed_bytes": freed_bytes, "removed": removed})
        return 0
    for each in found:
        print("would remove" if args.dry_run else "removed", each.what)
    print("would free" if args.dry_run else "freed", output.format_bytes(freed_bytes))
    return 0
