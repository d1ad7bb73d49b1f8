"""cubin-fetch verify"""

import argparse

from cubin_dispatch._artifacts.audit import audit_bundle
from cubin_dispatch._artifacts.resolve import resolve_cached
from cubin_dispatch._artifacts.store import Store
from cubin_dispatch._cli import output

_MAX_FILES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 on any damage. Damaged files are removed; `get` replaces them."
    output.add_cached_bundles(parser, "default: all")
    output.add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    store = Store()
    audits = {
        each: audit_bundle(store, each.sha256) for each in resolve_cached(args.bundles, store)
    }
    is_intact = not any(audit.damaged for audit in audits.values())
    if args.json:
        bundles = [
            {"name": manifest.name, "sha256": manifest.sha256, **audit._asdict()}
            for manifest, audit in audits.items()
        ]
        output.print_json({"ok": is_intact, "bundles": bundles})
        return 0 if is_intact else 1
    if not audits:
        print(f"nothing to verify: {store.directory} holds no bundles")
    for manifest, audit in audits.items():
        damage = f", {len(audit.damaged):,} damaged" if audit.damaged else ""
        print(
            f"{manifest.name} ({manifest.sha256[:12]}): "
            f"{output.format_files(audit.intact_files)} intact{damage}"
        )
        for name, cause in list(audit.damaged.items())[:_MAX_FILES_SHOWN]:
            print(f"  {name}: {cause}")
    if not is_intact:
        output.tell("cubin-fetch: the cache is damaged. Repeat the `cubin-fetch get` to repair it.")
    return 0 if is_intact else 1
