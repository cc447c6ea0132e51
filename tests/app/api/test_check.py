import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fabula import BadInput, aio
from fabula.bus.storage.keys import BY_ID, BY_TIME, Keys
from support.commands import run_cli_json
from support.storage import (
    delete_catalogs,
    find_archive_file,
    find_files_with,
    list_ids,
    read_redis,
    run_fork,
    run_story,
    use_home,
)
from support.stored import extract_fixture
from support.stories import read_export


async def assert_repairs(kind):
    """Assert that `check` finds only problems of `kind`, and repairs them only with `repair=True`."""
    for repair in (False, True):
        report = await aio.check(repair=repair)
        assert {(problem.kind, problem.repaired) for problem in report.problems} == {(kind, repair)}
    assert (await aio.check()).problems == []


async def test_archive_of_the_release_has_no_problem(monkeypatch, tmp_path):
    extract_fixture("home", "stored")
    monkeypatch.setenv("FABULA_ARCHIVE", str(tmp_path / "stored" / "home" / "archive"))
    before = await aio.ls()

    result = await aio.check()

    assert (result.episodes, result.problems, await aio.ls()) == (4, [], before)


async def test_running_episode_has_no_problem():
    async with aio.play("A quiet day") as story:
        assert (await aio.check()).problems == []
        await story.say("I wait")


async def test_missing_index_entries_are_restored(shared_redis):
    episode = await run_story()
    shared_redis.client.delete(BY_ID, BY_TIME)

    await assert_repairs("index")

    assert await list_ids() == {episode}


async def test_incorrect_rows_of_the_archive_index_are_rebuilt():
    episode = await run_story()
    with closing(sqlite3.connect(Path((await aio.archive()).folder, "index.sqlite"))) as index, index:
        index.execute("DELETE FROM episodes")

    await assert_repairs("index")

    assert await list_ids() == {episode}


@pytest.mark.parametrize("is_archived", [True, False])
async def test_text_that_an_interrupted_delete_of_the_release_left_is_removed(shared_redis, is_archived):
    episode = await run_story()
    shared_redis.client.hset(Keys.for_episode(episode).texts, "0" * 20, "zqprivate")
    if is_archived:
        await aio.archive()

    await assert_repairs("unused_text")

    assert "zqprivate" not in read_redis(shared_redis.client) and find_files_with("zqprivate") == []
    assert (await aio.verify(episode)).identical


@pytest.mark.parametrize("is_head_deleted", [True, False])
async def test_head_is_rebuilt_from_its_log(shared_redis, is_head_deleted):
    episode, client = await run_story(), shared_redis.client
    before, keys = await aio.ls(), Keys.for_episode(episode)
    client.hset(keys.head, "length", client.xrange(keys.log)[-2][0].partition(b"-")[0])
    if is_head_deleted:
        client.delete(keys.head)

    await assert_repairs("head")

    assert await aio.ls() == before
    await aio.feedback(episode, "Good")


async def test_trimmed_log_and_lost_texts_are_repaired_from_the_archive(shared_redis):
    episode = await run_story()
    await aio.archive()
    await aio.feedback(episode, "Good")
    before = await read_export(episode)
    shared_redis.client.xtrim(Keys.for_episode(episode).log, 3, approximate=False)
    shared_redis.client.hdel(
        Keys.for_episode(episode).texts, shared_redis.client.hkeys(Keys.for_episode(episode).texts)[0]
    )
    assert not (await aio.check(repair=False)).ok

    result = await aio.check()

    assert result.ok and await read_export(episode) == before


@pytest.mark.parametrize("homes", [("home", "other"), ("other", "home")])
async def test_newer_of_two_files_of_the_release_is_kept(shared_redis, homes):
    episode = await run_story()
    await aio.archive()
    await aio.feedback(episode, "zqlater")
    with use_home("other"):
        await aio.archive()
    delete_catalogs(shared_redis.client)

    for home in homes:
        with use_home(home):
            await aio.check()

    with use_home("other"):
        assert b"zqlater" in await read_export(episode)
    assert await aio.ls() == [] or b"zqlater" in await read_export(episode)


async def test_files_of_the_release_that_diverge_are_reported_and_can_be_merged(shared_redis):
    episode = await run_story()
    await aio.archive()
    await aio.feedback(episode, "zqfirst")
    with use_home("other"):
        await aio.archive()
    delete_catalogs(shared_redis.client)
    await aio.feedback(episode, "zqsecond")
    await aio.archive()

    with use_home("other"):
        (problem,) = (await aio.check()).problems
    (copy,) = (await aio.restore(problem.subject)).restored

    assert (problem.kind, problem.repaired) == ("stale_file", False)
    assert b"zqfirst" in await read_export(copy) and b"zqsecond" in await read_export(episode)


async def test_damaged_file_that_is_superseded_is_quarantined_until_delete():
    episode = await run_story()
    await aio.archive()
    await aio.feedback(episode, "Good")
    find_archive_file(episode).write_bytes(b"zqprivate")

    await assert_repairs("file")
    await aio.delete(episode)

    assert find_files_with("zqprivate") == []


async def test_destroyed_directory_is_reported_until_it_is_unregistered():
    with use_home("other"):
        episode = await run_story()
        directory_id = Path((await aio.archive()).folder, "id").read_text()
    shutil.rmtree("other")
    await aio.delete(episode)

    (problem,) = (await aio.check()).problems

    assert f"(directory {directory_id})" in problem.detail and not problem.repaired
    with pytest.raises(BadInput, match=f"the ids are: {directory_id}"):
        await aio.check(forget="unknown")
    assert (await aio.check(forget=directory_id)).problems == []


async def test_command_lists_what_it_cannot_repair(shared_redis):
    damaged, missing = await run_story(), await run_story()
    await aio.archive()
    trimmed, without_texts = await run_story(), await run_story()
    fork, paths = await run_fork(trimmed), [find_archive_file(episode).absolute() for episode in (damaged, missing)]
    content = bytearray(paths[0].read_bytes())
    content[len(content) // 2] ^= 1
    paths[0].write_bytes(content)
    paths[1].unlink()
    shared_redis.client.xtrim(Keys.for_episode(trimmed).log, 1, approximate=False)
    shared_redis.client.delete(Keys.for_episode(without_texts).texts)

    problems = run_cli_json("check", code=1)["problems"]

    expected = {*(("file", str(path)) for path in paths), ("log", trimmed), ("log", fork), ("text", without_texts)}
    assert {(problem["kind"], problem["subject"]) for problem in problems} == expected
    assert not any(problem["repaired"] or problem["subject"] in problem["detail"] for problem in problems)


@pytest.mark.parametrize("entry_count", [0, 1])
@pytest.mark.parametrize("is_fork", [True, False])
async def test_member_whose_first_commit_was_torn_is_removed_with_its_texts(shared_redis, is_fork, entry_count):
    parent, client = await run_story(), shared_redis.client
    torn = await run_fork(parent, "zqprivate") if is_fork else await run_story("zqprivate")
    keys = Keys.for_episode(torn)
    client.xdel(keys.log, *(entry_id for entry_id, _ in client.xrange(keys.log)[entry_count:]))
    client.delete(keys.head)

    await assert_repairs("torn_commit")

    assert "zqprivate" not in read_redis(client) and torn not in read_redis(client)
    assert (await aio.verify(parent)).identical


async def test_import_whose_head_was_lost_is_kept(shared_redis):
    await aio.export_log(episode := await run_story(), "story.jsonl")
    shared_redis.client.flushall()
    await aio.import_log("story.jsonl")
    shared_redis.client.delete(Keys.for_episode(episode).head)

    await assert_repairs("head")

    assert (await aio.verify(episode)).identical
