"""Pin the bundles of a flashinfer-cubin release in manifests/, and show what changed.

python tools/pin_release.py WHEEL [--previous OLD_WHEEL] [--dry-run]
"""

import argparse
import hashlib
import re
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from cubin_dispatch._artifacts import text  # noqa: E402
from cubin_dispatch._artifacts.checksums import CHECKSUMS, parse_checksums  # noqa: E402
from cubin_dispatch._artifacts.manifest import Manifest, read_manifest  # noqa: E402
from cubin_dispatch._artifacts.metainfo import parse_metainfo  # noqa: E402
from cubin_dispatch._artifacts.store import Store  # noqa: E402

PREFIX = "flashinfer_cubin/cubins/"
REPOSITORY = (
    "https://edge.urm.nvidia.com/artifactory/sw-kernelinferencelibrary-public-generic-local"
)
BUNDLE_PATHS = {
    "trtllm-fmha": r"\w+/fmha/trtllm-gen",
    "trtllm-gemm": r"\w+/gemm-[^/]+",
    "trtllm-batched-gemm": r"\w+/batched_gemm-[^/]+",
    "deep-gemm": r"\w+/deep-gemm",
}
NAMES_SHOWN = 5


def find_bundle(wheel: zipfile.ZipFile, name: str, requirement: str) -> Manifest:
    pattern = re.compile(f"{PREFIX}({BUNDLE_PATHS[name]})/{CHECKSUMS}")
    matches = [match for member in wheel.namelist() if (match := pattern.fullmatch(member))]
    if len(matches) != 1:
        sys.exit(f"{wheel.filename} has {len(matches)} checksum lists for {name}, not one.")
    pin = hashlib.sha256(wheel.read(matches[0][0])).hexdigest()
    return Manifest(name, pin, matches[0][1], repository=REPOSITORY, wheel=requirement)


def read_file(manifest: Manifest, name: str, wheel: zipfile.ZipFile | None) -> bytes | None:
    """From the wheel if it has the file, else from the cache."""
    try:
        if wheel and f"{PREFIX}{manifest.path}/{name}" in wheel.NameToInfo:
            return wheel.read(f"{PREFIX}{manifest.path}/{name}")
        return Path(Store().bundle_directory(manifest.sha256), name).read_bytes()
    except FileNotFoundError:
        return None


def show_names(label: str, names: list[str]) -> None:
    print(f"  {len(names):,} {label}")
    for name in names[:NAMES_SHOWN]:
        print(f"    {name}")


def check_files(manifest: Manifest, digests: dict[str, str], wheel: zipfile.ZipFile) -> None:
    absent = []
    for name, digest in digests.items():
        member = f"{PREFIX}{manifest.path}/{name}"
        if member not in wheel.NameToInfo:
            absent.append(name)
        elif hashlib.sha256(wheel.read(member)).hexdigest() != digest:
            sys.exit(f"{member} does not match {CHECKSUMS}. Nothing was pinned.")
    if absent:
        show_names("listed, but not in the wheel", absent)


def read_columns(
    manifest: Manifest, digests: dict[str, str], wheel: zipfile.ZipFile | None
) -> list[str] | None:
    index = manifest.find_index(digests)
    header = index and read_file(manifest, index, wheel)
    return list(parse_metainfo(header, index)) if header else None


def show_changes(
    old: Manifest, new: Manifest, previous: zipfile.ZipFile | None, wheel: zipfile.ZipFile
) -> None:
    print(f"  was {old.sha256} at {old.path}")
    listing = read_file(old, CHECKSUMS, previous)
    if listing is None:
        print("  To compare the files, pass --previous, or fetch the old bundle first.")
        return
    before, after = parse_checksums(listing), parse_checksums(read_file(new, CHECKSUMS, wheel))
    show_names("added", sorted(after.keys() - before.keys()))
    show_names("removed", sorted(before.keys() - after.keys()))
    show_names("changed", sorted(n for n in after if before.get(n, after[n]) != after[n]))
    print(f"  {len(set(after.values()) - set(before.values())):,} to download on upgrade")
    old_columns, new_columns = read_columns(old, before, previous), read_columns(new, after, wheel)
    if old_columns and new_columns and old_columns != new_columns:
        added = [column for column in new_columns if column not in old_columns]
        removed = [column for column in old_columns if column not in new_columns]
        print(f"  index columns differ: added {added}, removed {removed}")
    if new.name == "trtllm-fmha":
        print("  A new digest may mean a new KernelParams layout, even at the same size.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheel", type=Path, help="from `pip download --no-deps flashinfer-cubin`")
    parser.add_argument("--previous", type=Path, help="the wheel that is pinned now")
    parser.add_argument("--manifests", type=Path, default=ROOT / "manifests")
    parser.add_argument("--dry-run", action="store_true", help="write nothing")
    args = parser.parse_args()
    if not (version := re.match(r"flashinfer_cubin-([^-]+)-", args.wheel.name)):
        parser.error(f"{args.wheel.name} is not named like a flashinfer_cubin wheel")
    wheel = zipfile.ZipFile(args.wheel)
    previous = zipfile.ZipFile(args.previous) if args.previous else None
    pinned = {}
    for name in BUNDLE_PATHS:
        new = find_bundle(wheel, name, f"flashinfer-cubin=={version[1]}")
        digests = parse_checksums(read_file(new, CHECKSUMS, wheel))
        print(f"{name}: {len(digests):,} files, {new.sha256} at {new.path}")
        check_files(new, digests, wheel)
        path = args.manifests / f"{name}.json"
        if not path.exists():
            print("  new")
        elif (old := read_manifest(str(path))).sha256 == new.sha256:
            print("  unchanged")
        else:
            show_changes(old, new, previous, wheel)
        pinned[path] = new
    if not args.dry_run:
        for path, manifest in pinned.items():
            path.write_bytes(text.format_document(manifest.to_fields()))


if __name__ == "__main__":
    main()
