"""A FABULA_HOME that the release wrote: the embedded server's data files, and the archive."""

import pytest

from fabula import aio
from support import stories
from support.stored import assert_contains, assert_matches_report, assert_replays, extract_fixture, parse_events


@pytest.fixture
def expected(embedded_home):
    return extract_fixture("home", embedded_home.parent)


@pytest.fixture(params=["with_index", "without_index"])
def expected_archive(request, monkeypatch, tmp_path):
    """Use the stored archive with the test Redis, which is empty."""
    expected = extract_fixture("home", tmp_path / "stored")
    archive_directory = tmp_path / "stored" / "home" / "archive"
    if request.param == "without_index":
        (archive_directory / "index.sqlite").unlink()
    monkeypatch.setenv("FABULA_ARCHIVE", str(archive_directory))
    expected["list"] = [result for result in expected["list"] if result["episode"] != expected["ids"]["paused"]]
    return expected


async def test_embedded_server_opens_its_stored_data_and_archive(expected):
    assert_contains(await aio.ls(), expected["list"])
    for episode, report in expected["reports"].items():
        assert_matches_report(await aio.show(episode), report)

    async with aio.play_on(expected["ids"]["paused"]) as story:
        assert (await story.say("I make tea")).finale

    assert story.result.status == "completed"
    await assert_replays(story.episode)


async def test_archive_lists_shows_and_replays_every_episode(expected_archive):
    assert_contains(await aio.ls(), expected_archive["list"])
    assert_contains(await aio.forks(expected_archive["ids"]["parent"]), expected_archive["forks"])
    for episode in (result["episode"] for result in expected_archive["list"]):
        assert_matches_report(await aio.show(episode), expected_archive["reports"][episode])
        assert len(parse_events(await stories.read_export(episode))) == expected_archive["events"][episode]
        await assert_replays(episode)


async def test_archived_tree_is_forked_and_archived_again_without_loss(expected_archive):
    ids = expected_archive["ids"]

    fork = await aio.fork(ids["nested_fork"], at=2, say="I open the window.")
    archived = await aio.archive()

    assert (fork.status, archived.episodes) == ("completed", 4)
    assert [node.depth for node in await aio.forks(ids["parent"])] == [0, 1, 2, 3]
    await assert_replays(fork.episode)
    for name in ("parent", "fork", "nested_fork"):
        assert_contains(await aio.show(ids[name]), expected_archive["reports"][ids[name]])


async def test_archived_fork_is_deleted_and_its_parent_is_kept(expected_archive):
    ids = expected_archive["ids"]

    deleted = await aio.delete(ids["fork"], with_forks=True)

    assert deleted.forks == [ids["nested_fork"]]
    assert {result.episode for result in await aio.ls()} == {ids["parent"], ids["custom"]}
    assert_contains(await aio.show(ids["parent"]), expected_archive["reports"][ids["parent"]])
