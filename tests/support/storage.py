"""Switches between homes that share one Redis server, and searches their stored data for text."""

import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from fabula import Persona, aio


@contextmanager
def use_home(name, unreachable=None):
    """Set FABULA_HOME to the directory `name`. The home `unreachable` is moved away, as if on another machine."""
    hidden = Path(f"{unreachable}.hidden")
    if unreachable and Path(unreachable).exists():
        Path(unreachable).rename(hidden)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FABULA_HOME", str(Path(name).absolute()))
            yield
    finally:
        if hidden.exists():
            hidden.rename(unreachable)


def read_files(directory):
    """Return the content of each file under `directory` by its path, decompressed if it is a zip file."""
    contents = {}
    for path in filter(Path.is_file, Path(directory).rglob("*")):
        contents[path] = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as file:
                contents[path] += b"".join(map(file.read, file.namelist()))
    return contents


def find_files_with(text, directory="."):
    return [path for path, content in read_files(directory).items() if text.encode() in content]


def read_redis(client):
    """Return every value in Redis as one string."""
    readers = {
        b"hash": client.hgetall,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"set": client.smembers,
        b"stream": client.xrange,
        b"string": client.get,
        b"zset": lambda key: client.zrange(key, 0, -1),
    }
    return repr([readers[client.type(key)](key) for key in sorted(client.keys())])


async def run_story(marker="A quiet day"):
    return (await aio.run(Persona(emotional_need=marker), turns=1)).episode


async def run_fork(parent, marker="Other words"):
    return (await aio.fork(parent, at=1, say=marker)).episode


async def list_ids():
    return {summary.episode for summary in await aio.ls()}


def find_archive_file(episode, home="home"):
    (path,) = Path(home).rglob(f"{episode}.zip")
    return path


def delete_catalogs(redis_client):
    """Delete the archive catalogs from Redis, to reproduce the state that version 0.1.0 wrote."""
    redis_client.delete(*redis_client.keys("*:catalog"))
