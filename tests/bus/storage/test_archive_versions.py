"""An archive file is used only if the Redis catalog lists its version as current, and all damage is reported."""

import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest

from fabula import BadInput, FabulaError, aio
from fabula.bus.storage.keys import Keys
from fabula.lab.studies.design import Task
from support.commands import run_cli
from support.storage import delete_catalogs, find_archive_file, list_ids, read_redis, run_fork, run_story, use_home
from support.stories import read_export


async def test_stale_file_of_another_home_is_rejected_and_no_feedback_is_lost(monkeypatch):
    episode = await run_story()
    await aio.archive()
    await aio.feedback(episode, "zqfirst")
    with use_home("other"):
        directory = (await aio.archive()).folder

    for call in (aio.feedback(episode, "zqsecond"), aio.show(episode), aio.fork(episode, at=1)):
        with pytest.raises(BadInput, match=f"current version of episode {episode} .* is {directory}/"):
            await call
    assert await aio.ls() == []

    shutil.copy(find_archive_file(episode, "other"), find_archive_file(episode))
    await aio.feedback(episode, "zqsecond")
    with use_home("other"):
        await aio.archive()
        assert b"zqfirst" in await read_export(episode) and b"zqsecond" in await read_export(episode)


async def test_older_copy_of_a_file_is_rejected():
    episode = await run_story()
    await aio.archive()
    older_content = find_archive_file(episode).read_bytes()
    await aio.feedback(episode, "Good")
    await aio.archive()

    find_archive_file(episode).write_bytes(older_content)

    with pytest.raises(BadInput, match="is not the current version"):
        await aio.show(episode)


async def test_id_that_is_archived_elsewhere_is_not_imported_again():
    await aio.export_log(await run_story(), "story.jsonl")
    await aio.archive()

    with use_home("other"), pytest.raises(BadInput, match="current version"):
        await aio.import_log("story.jsonl")


async def test_fork_that_was_archived_before_its_parent_was_imported_can_be_written_to():
    parent = await run_story()
    fork = await run_fork(parent)
    for episode in (parent, fork):
        await aio.export_log(episode, f"{episode}.jsonl")
    await aio.delete(parent, with_forks=True)
    await aio.import_log(f"{fork}.jsonl")
    await aio.archive()
    await aio.import_log(f"{parent}.jsonl")

    await aio.feedback(fork, "Good")
    nested_fork = await run_fork(fork)

    assert (await aio.archive()).episodes == 3
    assert await list_ids() == {parent, fork, nested_fork}


async def test_file_that_is_moved_back_is_listed(shared_redis):
    first, second = await run_story(), await run_story()
    await aio.archive()
    delete_catalogs(shared_redis.client)
    (path := find_archive_file(first)).rename("moved")
    (path.parents[1] / "index.sqlite").unlink()
    assert await list_ids() == {second}

    Path("moved").rename(path)

    assert await list_ids() == {first, second}


@pytest.mark.parametrize("has_catalogs", [True, False])
async def test_damaged_file_affects_only_its_tree(shared_redis, has_catalogs):
    damaged, intact = await run_story(), await run_story()
    await aio.archive()
    if not has_catalogs:
        delete_catalogs(shared_redis.client)
    (path := find_archive_file(damaged)).write_bytes(b"not a zip file")
    (path.parents[1] / "index.sqlite").unlink()

    assert await list_ids() == {intact}
    assert (await aio.show(intact)).status == "completed"
    for name in (damaged, damaged[:6]):
        with pytest.raises(BadInput, match=rf"{path.name}.* is damaged"):
            await aio.show(name)
    await aio.delete(damaged)
    assert not path.exists()


async def test_read_only_archive_is_listed_without_its_index(monkeypatch):
    episode = await run_story()
    index, connect = Path((await aio.archive()).folder, "index.sqlite"), sqlite3.connect
    index.unlink()

    def connect_read_only(location, **options):
        return connect(f"file:{location}?mode=ro", uri=True) if location == index else connect(location, **options)

    monkeypatch.setattr(sqlite3, "connect", connect_read_only)  # file modes would not stop root

    assert await list_ids() == {episode}


@pytest.mark.parametrize("removed", [slice(0, 2), slice(2, 3), slice(-1, None), slice(None)], ids=str)
async def test_log_with_removed_entries_is_rejected_by_every_reader(shared_redis, removed):
    episode = await run_story()
    fork, log = await run_fork(episode), Keys.for_episode(episode).log
    shared_redis.client.xdel(log, *(entry_id for entry_id, _ in shared_redis.client.xrange(log)[removed]))

    async def follow_log():
        return [event async for event in aio.tail(episode)]

    readers = (aio.show(episode), aio.verify(episode), read_export(episode), aio.show(fork), follow_log())
    for call in (*readers, aio.feedback(episode, "Good")):
        with pytest.raises(BadInput, match=rf"log of episode {episode} is damaged: events \d+ to \d+ were removed"):
            await call
    assert list((await aio.archive()).blocked) == [episode]
    assert (await aio.delete(episode, with_forks=True)).forks == [fork]


async def test_call_recorded_only_in_a_damaged_sibling_log_is_resent(shared_redis):
    parent = await run_story()
    shared_redis.client.xtrim(Keys.for_episode(await run_fork(parent, "Same words")).log, 1, approximate=False)

    fork = await aio.fork(parent, at=1, say="Same words")

    assert (fork.status, fork.fallbacks) == ("completed", 0) and fork.model_calls


async def test_export_rejects_a_log_whose_texts_are_missing(shared_redis):
    episode = await run_story()
    shared_redis.client.delete(Keys.for_episode(episode).texts)

    with pytest.raises(BadInput, match="texts of its calls are missing"):
        await read_export(episode)


async def test_archive_and_delete_work_at_maxmemory(own_redis):
    server = own_redis()
    parent, other = await run_story(), await run_story()
    fork = await run_fork(parent)
    await aio.archive(other)
    await aio.feedback(other, "zqfeedback")
    server.client.sadd("fabula:studies", "fabula:study:pilot")
    server.client.hset("fabula:study:pilot", "0 0", msgspec.json.encode(Task("offline", episode=fork)))
    server.client.config_set("maxmemory", 1)

    assert (await aio.archive()).episodes == 3
    await aio.delete(fork)

    assert await list_ids() == {parent, other}
    assert fork.encode() not in server.client.hget("fabula:study:pilot", "0 0")
    assert b"zqfeedback" in await read_export(other)
    with pytest.raises(FabulaError, match="out of memory"):
        await aio.feedback(parent, "Good")
    assert server.client.keys("*:log") == []


@pytest.mark.parametrize(("operation", "command"), [("archive", "del"), ("restore", "xadd"), ("delete", "hdel")])
async def test_transaction_with_a_denied_command_changes_nothing(own_redis, operation, command):
    server = own_redis()
    parent = await run_story()
    fork = await run_fork(parent)
    expected_exports = [await read_export(episode) for episode in (parent, fork)]
    operations = {"archive": aio.archive, "restore": lambda: run_fork(fork), "delete": lambda: aio.delete(fork)}
    if operation == "restore":
        await aio.archive()
    keys = set(server.client.keys("fabula:{*:log") + server.client.keys("fabula:{*:texts"))
    server.client.execute_command("ACL", "SETUSER", "default", f"-{command}")

    with pytest.raises(FabulaError, match=f"(?i){command}"):
        await operations[operation]()

    server.client.execute_command("ACL", "SETUSER", "default", f"+{command}")
    assert set(server.client.keys("fabula:{*:log") + server.client.keys("fabula:{*:texts")) == keys
    assert [await read_export(episode) for episode in (parent, fork)] == expected_exports
    await operations[operation]()


async def test_only_the_owner_can_read_the_files_in_a_public_directory(monkeypatch):
    Path("public").mkdir(0o755)
    monkeypatch.setenv("FABULA_ARCHIVE", "public")
    await run_story()

    await aio.archive()

    assert [path for path in Path("public").rglob("*") if path.stat().st_mode & 0o077] == []


async def test_redis_keeps_no_text_of_an_archived_tree(shared_redis):
    await run_fork(await run_story("zqprivate"), "zqprivate")

    await aio.archive()

    assert "zqprivate" not in read_redis(shared_redis.client)


async def test_empty_listing_reports_the_archive_directory():
    episode = await run_story()
    directory = (await aio.archive()).folder

    with use_home("other"):
        assert f"no episodes here; some are archived in {directory} on " in run_cli("ls").stderr
        await aio.delete(episode)
        assert "no episodes yet" in run_cli("ls").stderr
