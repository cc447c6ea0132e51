import stat
from pathlib import Path

import pytest

from fabula import BadInput, aio
from support import stories


@pytest.fixture
async def log():
    data = await stories.read_export((await aio.run("unsent", turns=2)).episode)
    await aio.delete("last")
    return data


async def import_bytes(data):
    Path("log.jsonl").write_bytes(data)
    return await aio.import_log("log.jsonl")


@pytest.mark.parametrize(
    "transform", [bytes, bytes.rstrip, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")]
)
async def test_export_round_trips_regardless_of_bom_and_line_endings(log, transform):
    (result,) = await import_bytes(transform(log))
    assert await stories.read_export(result.episode) == log
    assert await aio.ls() == [result]


async def test_import_is_idempotent_and_an_id_conflict_overwrites_nothing(log):
    first, duplicate = await import_bytes(log + log)
    (edited,) = await import_bytes(log.replace(b'"seed":0', b'"seed":5'))
    assert first.episode == duplicate.episode != edited.episode
    assert await stories.read_export(first.episode) == log


async def test_unfinished_episode_resumes_after_export_and_import():
    stories.write_config("[limits]\ncalls = 12")
    stopped = await aio.run(turns=3)
    data = await stories.read_export(stopped.episode)
    await aio.delete(stopped.episode)
    stories.write_config()
    await import_bytes(data)
    assert (await aio.resume(stopped.episode)).status == "completed"
    assert (await aio.verify(stopped.episode)).identical


@pytest.mark.parametrize(
    ("corrupt", "expected_error"),
    [
        (lambda log: b"", "is empty"),
        (lambda log: b"title\n" + log, "give an export of Fabula"),
        (lambda log: log.replace(b'{"format":1', b'{"format":2,"new":1'), "line 1: the log has format 2.*upgrade"),
        (lambda log: log.replace(b'"start","format":1', b'"start","format":7'), "line 2: the log has format 7"),
        (lambda log: b"\n".join(log.splitlines()[:9]), r"ends after 8 of \d+ events"),
        (lambda log: log[:-30], "truncated"),
        (lambda log: log.replace(b'"turn":1,', b'"turn":"one",', 1), r"Expected `int`.*turn"),
        (lambda log: log.replace(b'"episode":"', b'"episode":"../', 1), "episode"),
        (lambda log: log.decode().encode("utf-16"), "UTF-8"),
        (lambda log: log + b"[" * 100_000, "line"),
    ],
)
async def test_invalid_file_is_named_in_the_error_and_not_stored(log, corrupt, expected_error):
    with pytest.raises(BadInput, match=rf"^log\.jsonl.*{expected_error}"):
        await import_bytes(corrupt(log))
    assert await aio.ls() == []


async def test_export_has_mode_600_and_does_not_overwrite(log):
    await import_bytes(log)
    await aio.export_log("last", "out.jsonl")
    assert stat.S_IMODE(Path("out.jsonl").stat().st_mode) == 0o600
    with pytest.raises(BadInput, match="exists; give `force=True`"):
        await aio.export_log("last", "out.jsonl")


async def test_repeated_prompt_text_is_exported_once():
    data = await stories.read_export((await aio.run(turns=6)).episode)
    assert data.count(b"You narrate an interactive story") == 1


async def test_fork_rejects_a_file_of_concatenated_exports_and_imports_nothing(log):
    Path("joined.jsonl").write_bytes(log + log.replace(b'"seed":0', b'"seed":5'))

    with pytest.raises(BadInput, match="holds 2 episodes; import it, then name one of them"):
        await aio.fork("joined.jsonl", at=1)

    assert await aio.ls() == []


async def test_fork_of_a_file_ignores_the_turns_that_were_played_since_the_export():
    async with aio.play("A quiet day") as story:
        await story.say("I wait")
    await aio.export_log(story.episode, "early.jsonl")
    async with aio.play_on(story.episode) as story:
        await story.say("zqlater", finish=True)

    fork = await aio.fork("early.jsonl", at=1, user="recorded")

    assert fork.parent == story.episode
    assert b"zqlater" not in await stories.read_export(fork.episode)


async def test_import_with_edited_texts_keeps_both_versions(log):
    edited_log = log.replace(b"You narrate an interactive story", b"[removed]")
    (original,) = await import_bytes(log)
    (edited,) = await import_bytes(edited_log)
    (duplicate,) = await import_bytes(edited_log)

    assert original.episode != edited.episode == duplicate.episode
    assert await stories.read_export(original.episode) == log
    assert b"[removed]" in await stories.read_export(edited.episode)
