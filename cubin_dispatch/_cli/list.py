"""cubin-fetch list"""

import argparse

from cubin_dispatch._artifacts.inventory import Holding, take_inventory
from cubin_dispatch._artifacts.store import Store
from cubin_dispatch._cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    store = Store()
    holdings = take_inventory(store)
    if args.json:
        output.print_json(
            {"cache": store.directory, "bundles": [each._asdict() for each in holdings]}
        )
    else:
        print(f"cache: {store.directory}")
        rows = [(each.name, each.sha256[:12], describe_holding(each)) for each in holdings]
        output.print_table([("BUNDLE", "PIN", "ON THIS MACHINE"), *rows])
    return 0


def describe_holding(holding: Holding) -> str:
    parts = ["embedded"] if holding.embedded else []
    if holding.listed_files:
        listed, size = output.format_files(holding.listed_files), output.format_bytes(holding.bytes)
        parts.append(f"{holding.files:,} of {listed} cached, {size}")
    elif holding.directory:
        parts.append("cached, but its checksums.txt is damaged")
    if holding.superseded:
        parts.append("superseded")
    return "; ".join(parts) or "not fetched"
