"""`delete` is atomic, can be completed by a later command, and removes or reports every copy."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from fabula import BadInput, aio
from fabula.bus.storage.keys import generate_episode_id
from support.crashes import crash_after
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
from support.stories import read_export

MARKER = "zqprivate"


async def test_copy_in_another_home_on_this_machine_is_removed():
    episode = await run_story(MARKER)
    await aio.archive()
    await aio.feedback(episode, "Good")

    with use_home("other"):
        deleted = await aio.delete(episode)

    assert (await aio.ls(), deleted.unreached, find_files_with(MARKER)) == ([], [], [])


@pytest.mark.parametrize("is_archived", [True, False])
async def test_unreachable_copy_is_reported_hidden_and_removed_later(is_archived):
    parent = await run_story()
    fork = await run_fork(parent, MARKER)
    await aio.archive()
    if not is_archived:
        await aio.feedback(fork, "Good")

    with use_home("other", unreachable="home"):
        deleted = await aio.delete(fork)

    (copy,) = deleted.unreached
    assert copy.startswith(f"{find_archive_file(parent).absolute()} on ") and copy in deleted.may_remain
    assert await list_ids() == {parent}
    with pytest.raises(BadInput, match=f"there is no episode '{fork}'; it was deleted$"):
        await aio.show(fork)
    await aio.archive(older_than_s=3_600)
    assert find_files_with(MARKER) == []
    assert (await aio.verify(parent)).identical


async def test_copy_without_a_catalog_is_hidden_and_removed_by_check(shared_redis):
    episode = await run_story(MARKER)
    await aio.archive()
    await aio.feedback(episode, "Good")
    delete_catalogs(shared_redis.client)

    with use_home("other"):
        await aio.delete(episode)

    assert await aio.ls() == []
    assert (await aio.check()).ok and find_files_with(MARKER) == []


@pytest.mark.parametrize("is_archived", [True, False])
async def test_delete_that_is_killed_at_any_step_can_be_repeated(shared_redis, is_archived):
    parent = await run_story()
    for step_limit in itertools.count():
        fork = await run_fork(parent, MARKER)
        if is_archived:
            await aio.archive()

        with crash_after(step_limit, shared_redis.client) as point:
            await aio.delete(fork)
        if not point.has_crashed:
            break
        assert (await aio.delete(fork[:8])).episode == fork

        assert MARKER not in read_redis(shared_redis.client) and find_files_with(MARKER) == []
        assert await list_ids() == {parent}
    assert (await aio.verify(parent)).identical


async def test_forks_of_a_file_share_one_import_and_are_deleted_with_it(shared_redis):
    episode = await run_story(MARKER)
    await aio.export_log(episode, "story.jsonl")
    await aio.feedback(episode, "Good")
    forks = {await run_fork("story.jsonl") for _ in range(3)}

    deleted = await aio.delete(episode, with_forks=True)

    assert (set(deleted.forks), await aio.ls()) == (forks, [])
    assert MARKER not in read_redis(shared_redis.client)


async def test_other_version_of_an_episode_is_imported_once_and_deleted_with_it():
    parent = await run_story()
    fork = await run_fork(parent, MARKER)
    content = await read_export(fork)
    Path("edited.jsonl").write_bytes(content.replace(b'"seed":0', b'"seed":5'))
    (first,), (second,) = await aio.import_log("edited.jsonl"), await aio.import_log("edited.jsonl")

    deleted = await aio.delete(fork, with_forks=True)

    assert deleted.forks == [first.episode] == [second.episode]


@pytest.mark.parametrize("ancestor_index", [0, 1])
async def test_imported_descendant_whose_parent_is_absent_is_deleted(ancestor_index):
    lineage = [await run_story()]
    for _ in range(3):
        lineage.append(await run_fork(lineage[-1]))
    await aio.export_log(lineage[3], "descendant.jsonl")
    await aio.delete(lineage[2], with_forks=True)
    await aio.import_log("descendant.jsonl")
    await aio.archive()

    await aio.delete(lineage[ancestor_index], with_forks=True)

    assert await list_ids() == set(lineage[:ancestor_index])


async def import_with_random_id(episode):
    """Store the whole log of `episode` under a random id, as version 0.1.0 did for each `fork FILE`."""
    copy = generate_episode_id()
    Path("copy.jsonl").write_bytes((await read_export(episode)).replace(episode.encode(), copy.encode(), 1))
    await aio.import_log("copy.jsonl")
    return copy


@pytest.mark.parametrize("is_archived", [True, False])
async def test_copies_imported_under_random_ids_are_reported(is_archived):
    episode, unrelated = await run_story(MARKER), await run_story(MARKER)
    first_fork, second_fork = await run_fork(episode), await run_fork(episode)
    copy, first_copy, second_copy = [
        await import_with_random_id(source) for source in (episode, first_fork, second_fork)
    ]
    await aio.feedback(episode, "Good")
    if is_archived:
        await aio.archive()

    assert (await aio.delete(first_fork)).copies == [first_copy]
    deleted = await aio.delete(episode, with_forks=True)

    assert deleted.copies == sorted([copy, first_copy, second_copy])
    assert f"stored copies {', '.join(deleted.copies)} until" in deleted.may_remain
    assert await list_ids() == {unrelated, *deleted.copies}
    assert (await aio.delete(unrelated)).copies == []


async def test_episodes_that_begin_in_the_same_millisecond_are_not_copies(monkeypatch):
    monkeypatch.setattr("fabula.bus.log.event_ids.time", lambda: 1_800_000_000.0)
    for name in ("first", "second"):
        messages = [{"role": "user", "content": name}, {"role": "assistant", "content": "Go on"}]
        Path(f"{name}.json").write_text(json.dumps({"messages": messages}))
        (chat,) = await aio.import_log(f"{name}.json")

    assert (await aio.delete(chat.episode)).copies == []


@pytest.mark.parametrize("command", ["delete", "archive", "check"])
async def test_directory_copied_before_a_deletion_is_purged_by_a_command_there(command):
    parent = await run_story()
    fork, other = await run_fork(parent, MARKER), await run_story()
    await aio.archive()
    shutil.copytree("home", "copy")
    await aio.delete(fork)

    with use_home("copy"):
        await (aio.delete(other) if command == "delete" else getattr(aio, command)())

        assert find_files_with(MARKER) == []
        assert (await aio.verify(parent)).identical


@pytest.mark.parametrize("unreachable", [None, "copy"])
async def test_copied_directory_that_was_read_is_purged_or_reported(unreachable):
    episode = await run_story(MARKER)
    await aio.archive()
    shutil.copytree("home", "copy")
    path = find_archive_file(episode, "copy").absolute()
    with use_home("copy"):
        assert await list_ids() == {episode}

    with use_home("home", unreachable):
        deleted = await aio.delete(episode)

    assert [location.partition(" on ")[0] for location in deleted.unreached] == ([str(path)] if unreachable else [])
    assert path.exists() == bool(unreachable)


async def test_delete_in_a_copied_directory_reports_the_original():
    episode = await run_story(MARKER)
    await aio.archive()
    shutil.copytree("home", "copy")

    with use_home("copy"):
        (original,) = (await aio.delete(episode)).unreached

    assert original.startswith(f"{find_archive_file(episode).absolute()} on ")
    assert (await aio.check()).ok and find_files_with(MARKER) == []


async def test_renamed_directory_keeps_its_id():
    episode = await run_story(MARKER)
    await aio.archive()
    Path("home").rename("renamed")

    with use_home("renamed"):
        assert ((await aio.delete(episode)).unreached, (await aio.check()).problems) == ([], [])

    assert find_files_with(MARKER) == []


async def test_directory_moved_to_another_file_system_reports_its_missing_file():
    episode = await run_story()
    await aio.archive()
    shutil.copytree("home", "moved")
    shutil.rmtree("home")

    with use_home("moved"):
        assert (await aio.check()).problems == []
        find_archive_file(episode, "moved").unlink()
        assert [problem.kind for problem in (await aio.check()).problems] == ["file"]


async def test_delete_in_a_copied_embedded_home_preserves_the_original(embedded_home):
    episode = await run_story()
    await aio.archive()
    shutil.copytree(embedded_home, embedded_home.with_name("copy"), ignore=shutil.ignore_patterns("socket"))

    try:
        with use_home("copy"):
            assert (await aio.delete(episode)).may_remain is None
    finally:
        shutil.rmtree("copy")  # stops its embedded server

    assert (await aio.verify(episode)).identical
