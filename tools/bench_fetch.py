"""Time cubin-fetch on NVIDIA's real cubins, against hashing them once.

    python tools/bench_fetch.py WHEEL [--files 2000 | --files 0 for all] [--repeats 5]

A loopback server in another process adds 20 ms to each request. Each figure is the best of the
repeats, and covers the whole `cubin-fetch` process. The baseline reads the files from the page
cache and hashes them on one thread; it alternates with the commands.
"""

import argparse
import asyncio
import hashlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from cubin_dispatch._artifacts.catalog import find_manifest  # noqa: E402
from cubin_dispatch._artifacts.checksums import format_checksums, parse_checksums  # noqa: E402

LATENCY_SECONDS = 0.02


def extract_cubins(wheel_path: Path, count: int, directory: Path) -> str:
    """Makes a bundle of the first `count` cubins, and returns its pin."""
    prefix = f"flashinfer_cubin/cubins/{find_manifest('trtllm-fmha').path}/"
    with zipfile.ZipFile(wheel_path) as wheel:
        listed = parse_checksums(wheel.read(f"{prefix}checksums.txt"))
        names = [name for name in listed if name.endswith(".cubin")][: count or None]
        for name in names:
            (directory / name).write_bytes(wheel.read(prefix + name))
    listing = format_checksums({name: listed[name] for name in names})
    (directory / "checksums.txt").write_bytes(listing)
    return hashlib.sha256(listing).hexdigest()


def serve(listener: socket.socket, directory: Path) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while True:
                target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
                await asyncio.sleep(LATENCY_SECONDS)
                body = (directory / target.rpartition("/")[2]).read_bytes()
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def run() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(run())


def time_hashing(paths: list[Path]) -> float:
    start = time.perf_counter()
    for path in paths:
        hashlib.sha256(path.read_bytes()).digest()
    return time.perf_counter() - start


def time_command(arguments: list[str], cache: Path) -> float:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("CUBIN_DISPATCH_")
    }
    environment |= {"CUBIN_DISPATCH_CACHE": str(cache), "no_proxy": "*"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-m", "cubin_dispatch._cli", *arguments]
    start = time.perf_counter()
    subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def measure(wheel: Path, count: int, repeats: int, scratch: Path) -> None:
    (origin := scratch / "origin").mkdir()
    pin = extract_cubins(wheel, count, origin)
    paths = sorted(origin.glob("*.cubin"))
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    multiprocessing.Process(target=serve, args=(listener, origin), daemon=True).start()
    get = ["get", f"http://127.0.0.1:{listener.getsockname()[1]}", "--sha256", pin]
    commands = {"cold get": get, "warm get": get, "verify": ["verify"]}
    seconds: dict[str, list[float]] = {"hashing": [], **{label: [] for label in commands}}
    for _ in range(repeats):
        os.sync()
        for label, arguments in commands.items():
            seconds["hashing"].append(time_hashing(paths))
            seconds[label].append(time_command(arguments, scratch / "cache"))
        shutil.rmtree(scratch / "cache")
    total_bytes = sum(path.stat().st_size for path in paths)
    print(f"{len(paths):,} cubins, {total_bytes / 1e6:.0f} MB, {os.cpu_count()} cores")
    for label, samples in seconds.items():
        best = min(samples)
        print(
            f"{label:9} {best:7.3f} s  {best / min(seconds['hashing']):5.2f}x hashing  "
            f"{best / len(paths) * 1e6:5.0f} us a file  (worst {max(samples):.3f} s)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheel", type=Path, help="from `pip download --no-deps flashinfer-cubin`")
    parser.add_argument("--files", type=int, default=2000, help="0 for the whole bundle")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(args.wheel, args.files, args.repeats, Path(scratch))


if __name__ == "__main__":
    main()
