import asyncio
import io
import zipfile
from pathlib import Path

import pytest

from fabula import BadInput, Persona, aio
from fabula.bus.storage.embedded.server import EmbeddedServer
from fabula.bus.storage.keys import get_catalog_key
from fabula.engine.runtime import open_runtime
from support.commands import run_cli, run_cli_json
from support.provider import Error
from support.servers import wait_until_async

SECRET = "the-ferry-to-Ballycastle"


async def read_all_views(episode):
    export = io.BytesIO()
    await aio.export_log(episode, export)
    return (
        export.getvalue(),
        await aio.ls(),
        await aio.show(episode[:7]),
        await aio.forks(episode),
        await aio.call(episode, "2.narrator.call1"),
        await aio.verify(episode),
        [event async for event in aio.tail(episode)],
    )


def contains_text(directory, text):
    for path in filter(Path.is_file, directory.rglob("*")):
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as file:
                contents += map(file.read, file.namelist())
        if any(text.encode() in content for content in contents):
            return True
    return False


async def test_reads_return_the_same_results_after_archiving(shared_redis):
    parent = (await aio.run(turns=3)).episode
    fork = (await aio.fork(parent, at=2, say="Other words")).episode
    expected_views = [await read_all_views(episode) for episode in (parent, fork)]
    result = await aio.archive()
    assert (result.episodes, result.left) == (2, 0)
    assert shared_redis.client.keys("fabula:{*") == [get_catalog_key(parent).encode()]
    assert [await read_all_views(episode) for episode in (parent, fork)] == expected_views
    assert (await aio.show("last")).episode == fork


async def test_archived_tree_is_forked_without_calls_and_rearchived_completely():
    parent = (await aio.run(turns=3)).episode
    first = await aio.fork(parent, at=2, say="Other words")
    await aio.archive()
    second = await aio.fork(parent, at=2, say="Other words")
    assert first.model_calls > 0 and (second.status, second.model_calls) == ("completed", 0)
    assert (await aio.archive()).episodes == 3
    assert [summary.episode for summary in await aio.ls()] == [second.episode, first.episode, parent]


async def test_unfinished_or_recent_episodes_are_not_archived_and_a_failed_one_resumes_from_the_archive(
    provider, tmp_path
):
    provider.respond = lambda request: request.role == "narrator" and Error(400)
    failed = await aio.run(model="openai/mock", turns=1)
    async with aio.play("A quiet day") as story:
        await story.reply()
    assert (await aio.archive(older_than_s=3_600)).episodes == 0
    result = await aio.archive()
    assert (failed.status, result.episodes, result.left) == ("failed", 1, 1)
    provider.respond = lambda request: None
    assert (await aio.resume(failed.episode)).status == "completed"
    assert (await aio.verify(failed.episode)).identical


async def test_forks_created_while_the_parent_is_being_archived_are_not_lost():
    parent = (await aio.run(turns=2)).episode

    async def archive_repeatedly():
        while True:
            await aio.archive()

    async with open_runtime():
        archive_task = asyncio.create_task(archive_repeatedly())
        try:
            forks = [await aio.fork(parent, at=1, say=f"Words {index}") for index in range(10)]
        finally:
            archive_task.cancel()
            await asyncio.gather(archive_task, return_exceptions=True)
    assert {fork.status for fork in forks} == {"completed"} and len(await aio.ls()) == 11
    assert all([(await aio.verify(fork.episode)).identical for fork in forks])


async def test_delete_removes_text_from_the_archive(embedded_home):
    parent = (await aio.run(turns=2)).episode
    fork = (await aio.fork(parent, at=1, say=SECRET)).episode
    other = (await aio.run(Persona(emotional_need=SECRET.upper()), turns=1)).episode
    await aio.archive()
    assert contains_text(embedded_home / "archive", SECRET) and not contains_text(embedded_home / "redis", SECRET)
    for episode in (fork, other):
        await aio.delete(episode)
    assert not contains_text(embedded_home, SECRET) and not contains_text(embedded_home, SECRET.upper())
    assert (await aio.verify(parent)).identical


async def test_embedded_server_archives_automatically(embedded_home):
    server = EmbeddedServer(embedded_home, idle_s=0.6)
    connection = await server.connect()
    episode = (await aio.run(Persona(emotional_need=SECRET), turns=1)).episode
    await wait_until_async(lambda: server.archive.has_file(episode))
    await connection.close()
    server.release()
    await wait_until_async(lambda: not (embedded_home / "redis" / "socket").exists())
    assert not contains_text(embedded_home / "redis", SECRET)
    assert (await aio.verify("last")).episode == episode


async def test_archive_in_another_home_or_damaged_file_is_reported(tmp_path, monkeypatch):
    episode = (await aio.run(turns=1)).episode
    directory = (await aio.archive()).folder
    monkeypatch.setenv("FABULA_HOME", str(tmp_path / "another machine"))
    with pytest.raises(BadInput, match="FABULA_ARCHIVE can name"):
        await aio.show(episode)
    monkeypatch.setenv("FABULA_ARCHIVE", directory)
    assert (await aio.show(episode)).status == "completed"
    (file,) = tmp_path.rglob("*.zip")
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(BadInput, match=f"{file.name} is damaged"):
        await aio.show(episode)


async def test_lost_index_is_rebuilt_and_missing_file_or_redis_data_is_reported(tmp_path, shared_redis):
    episode = (await aio.run(turns=1)).episode
    await aio.archive()
    expected_summaries, (index_path,), (file,) = await aio.ls(), tmp_path.rglob("index.sqlite"), tmp_path.rglob("*.zip")
    index_path.write_bytes(b"not a database" * 100)
    assert await aio.ls() == expected_summaries
    index_path.unlink()
    assert await aio.ls() == expected_summaries
    file.rename(moved_path := tmp_path / "moved")
    with pytest.raises(BadInput, match=f"{file.name} is missing"):
        await aio.show(episode)
    moved_path.rename(file)
    shared_redis.client.flushall()
    with pytest.raises(BadInput, match=f"{index_path.parent.name}, which FABULA_ARCHIVE can name"):
        await aio.show(episode)


def test_archive_command_archives_a_single_episode():
    first, _ = (run_cli_json("run", "--turns", 1)["episode"] for _ in range(2))
    assert run_cli_json("archive", first)["episodes"] == 1
    assert ": 1." in run_cli("archive").stdout
