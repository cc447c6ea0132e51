"""Finds a redis-server that can read the data directory, and downloads one if the machine has none."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
lazy import rattler

from fabula.bus.errors import ServerStartFailed
from fabula.bus.files import write_atomically
from fabula.bus.storage.server_checks import MIN_REDIS_VERSION


class ServerExecutable(msgspec.Struct, frozen=True):
    path: str
    version: tuple[int, ...]


async def find_executable(data_directory: Path, download_directory: Path) -> ServerExecutable:
    """Return a server at least as new as the last one that ran, since an older one cannot read its files."""
    record_path = data_directory / "server.json"
    previous = msgspec.json.decode(record_path.read_bytes(), type=ServerExecutable) if record_path.exists() else None
    min_version = previous.version[:2] if previous else MIN_REDIS_VERSION
    download_path = str(download_directory / "bin" / "redis-server")
    for path in (shutil.which("redis-server"), previous and previous.path, download_path):
        if path and (version := _read_version(path)) >= min_version:
            break
    else:
        await download_server(download_directory, ".".join(map(str, min_version)))
        path, version = download_path, _read_version(download_path)
    executable = ServerExecutable(path, version)
    if executable != previous:
        with write_atomically(record_path) as file:
            file.write(msgspec.json.encode(executable))
    return executable


def _read_version(path: str) -> tuple[int, ...]:
    try:
        banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError:
        return ()
    match = re.search(r"v=(\d+)\.(\d+)\.(\d+)", banner)
    return tuple(map(int, match.groups())) if match else ()


async def download_server(directory: Path, min_version: str) -> None:
    print("Fetching redis-server from conda-forge, once.", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"], [f"redis-server >={min_version}"], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, directory, show_progress=False)
    except Exception as error:  # py-rattler's exceptions share no base
        cause = " ".join(str(error).split())[:200]
        raise ServerStartFailed(
            f"Fabula needs redis-server {min_version} or newer and could not fetch it ({cause}); install it "
            "(`sudo apt install redis-server` or `brew install redis`), or set FABULA_REDIS_URL"
        ) from error
