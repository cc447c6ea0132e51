import asyncio
import shutil
import stat
import zipfile
from pathlib import Path

import pytest

from fabula import BadInput, aio
from fabula.bus.storage.keys import Keys
from fabula.engine.runtime import open_runtime
from support.commands import run_cli, run_cli_json
from support.servers import start_cluster
from support.storage import find_archive_file, list_ids, read_redis, run_fork, run_story, use_home
from support.stored import assert_contains, extract_fixture, load_redis_dump, parse_events
from support.stories import read_export


def erase_all_data(redis_client):
    redis_client.flushall()
    shutil.rmtree("home", ignore_errors=True)


async def read_all_episodes():
    return [(result, await read_export(result.episode)) for result in await aio.ls()]


async def test_backup_restores_episodes_in_redis_and_in_the_archive(shared_redis):
    await run_fork(archived := await run_story())
    await aio.archive()
    in_redis = await run_story()
    before = await read_all_episodes()
    backup = await aio.backup("backup.zip")
    erase_all_data(shared_redis.client)

    restored, repeated = await aio.restore("backup.zip"), await aio.restore("backup.zip")

    assert (backup.episodes, len(restored.restored), repeated.restored, repeated.unchanged) == (3, 3, [], 3)
    assert await read_all_episodes() == before
    assert shared_redis.client.keys("*:log") == [Keys.for_episode(in_redis).log.encode()]
    assert (await aio.fork(archived, at=1, say="Other words")).model_calls == 0
    assert stat.S_IMODE(Path("backup.zip").stat().st_mode) == 0o600


async def test_backup_restores_the_studies_and_pending_interventions_of_the_release(shared_redis):
    expected, client = extract_fixture("redis"), shared_redis.client
    load_redis_dump(client, "redis.json")
    client.set("fabula:web:token", "x" * 32)
    client.zadd("fabula:study-scores", {"a": 1.5})
    client.rpush("fabula:study:pilot:list", "b", "a")
    client.xadd("fabula:study:pilot:stream", {"a": b"\xff"}, id="1-1")
    before = {key: client.dump(key) for key in client.keys("fabula:study*:*:*") + client.keys("*-scores")}
    await aio.backup("backup.zip")
    erase_all_data(client)

    await aio.restore("backup.zip")

    assert {key: client.dump(key) for key in before} == before
    assert client.get("fabula:web:token") == b"x" * 32
    assert client.llen(Keys.for_episode(expected["ids"]["paused"]).interventions) == 1
    assert (await aio.show(expected["ids"]["queued"])).status == "interrupted"
    for study_file, results in expected["studies"].items():
        assert (await aio.study(study_file)).answers == results["answers"]

    await aio.delete(rated := expected["progress"]["pilot"][0]["stories"][0])
    client.delete("fabula:study:pilot")

    assert (await aio.restore("backup.zip")).deleted == [rated]
    assert_contains(await aio.study("study.yaml"), {"answers": expected["studies"]["study.yaml"]["answers"] - 1})


async def test_backup_has_every_acknowledged_event_while_episodes_run_and_are_archived(shared_redis):
    parent, acknowledged, expected = await run_story(), [], []

    def record_event(episode, event):
        acknowledged.append((episode, event.id))

    async def run_forks():
        for index in range(4):
            await aio.fork(parent, at=1, say=f"Words {index}", on_event=record_event)

    async def archive_while_forking():
        while not fork_task.done():
            await aio.archive()

    async with open_runtime(), asyncio.TaskGroup() as tasks:
        fork_task = tasks.create_task(run_forks())
        tasks.create_task(archive_while_forking())
        while not fork_task.done():
            expected.append(set(acknowledged))
            assert (await aio.backup(f"{len(expected) - 1}.zip")).missing == {}
    for index in range(0, len(expected), len(expected) // 4 + 1):
        erase_all_data(shared_redis.client)
        await aio.restore(f"{index}.zip")
        logs = {episode: parse_events(await read_export(episode)) for episode in await list_ids()}
        assert expected[index] <= {(episode, event["id"]) for episode in logs for event in logs[episode]}
        assert (await aio.check()).problems == []


async def test_restore_neither_truncates_logs_nor_restores_deleted_episodes(shared_redis):
    parent = await run_story()
    fork = await run_fork(parent, "zqprivate")
    await aio.backup("backup.zip")
    await aio.feedback(parent, "zqlater")
    await aio.delete(fork)

    restored = await aio.restore("backup.zip")

    assert (restored.restored, restored.unchanged, restored.deleted) == ([], 1, [fork])
    assert b"zqlater" in await read_export(parent) and "zqprivate" not in read_redis(shared_redis.client)


async def test_log_that_diverged_is_restored_under_a_new_id_with_its_fork(shared_redis):
    episode = await run_story()
    await aio.backup("early.zip")
    await aio.feedback(episode, "zqfirst")
    fork = await run_fork(episode)
    await aio.backup("late.zip")
    erase_all_data(shared_redis.client)
    await aio.restore("early.zip")
    await aio.feedback(episode, "zqsecond")

    restored = await aio.restore("late.zip")

    copy = (await aio.show(fork)).parent
    assert restored.restored == [copy, fork] and (await aio.restore("late.zip")).restored == []
    assert b"zqfirst" in await read_export(copy) and b"zqsecond" in await read_export(episode)
    assert (await aio.verify(fork)).identical


async def test_restore_repairs_a_trimmed_log_and_keeps_its_later_events(shared_redis):
    episode = await run_story()
    await aio.backup("backup.zip")
    await aio.feedback(episode, "zqlater")
    before = await read_export(episode)
    shared_redis.client.xtrim(Keys.for_episode(episode).log, 3, approximate=False)
    assert list((await aio.backup("incomplete.zip")).missing) == [episode]

    assert (await aio.restore("backup.zip")).restored == [episode]

    assert await read_export(episode) == before


async def test_older_backup_replaces_a_lost_file_only_with_force():
    episode = await run_story()
    await aio.backup("backup.zip")
    await aio.feedback(episode, "zqlater")
    await aio.archive()
    find_archive_file(episode).rename("lost.zip")

    assert "force=True" in (await aio.restore("backup.zip")).missing[episode]
    assert (await aio.restore("backup.zip", force=True)).restored == [episode]
    assert b"zqlater" not in await read_export(episode)

    await aio.restore("lost.zip")
    assert b"zqlater" in await read_export(episode)


async def test_backup_replaces_a_damaged_file():
    episode = await run_story()
    await aio.archive()
    await aio.backup("backup.zip")
    find_archive_file(episode).write_bytes(b"damaged")

    await aio.restore("backup.zip")

    assert (await aio.verify(episode)).identical


async def test_damaged_backup_is_rejected_before_anything_is_stored(shared_redis):
    await run_story(), await run_story()
    await aio.backup("backup.zip")
    content = bytearray(Path("backup.zip").read_bytes())
    content[len(content) * 3 // 4] ^= 1
    Path("flipped.zip").write_bytes(content)
    Path("truncated.zip").write_bytes(content[:-100])
    with zipfile.ZipFile("newer.zip", "w") as file:
        file.writestr("manifest.json", '{"format": 2}')
    erase_all_data(shared_redis.client)

    causes = {"flipped": "damaged", "truncated": "damaged", "newer": "format 2", "absent": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(BadInput, match=cause):
            await aio.restore(f"{name}.zip")
    with pytest.raises(BadInput, match="exists; give `force=True`"):
        await aio.backup("backup.zip")
    assert await aio.ls() == []


async def test_backup_of_one_server_is_restored_checked_and_backed_up_on_a_cluster(shared_redis, monkeypatch, tmp_path):
    await run_fork(await run_story())
    await aio.archive()
    await asyncio.gather(*(run_story() for _ in range(5)))
    shared_redis.client.hset("fabula:study:pilot", "0 consented", 1)
    before = await read_all_episodes()
    await aio.backup("first.zip")
    nodes = await asyncio.to_thread(start_cluster, tmp_path, (None, None))
    monkeypatch.setenv("FABULA_REDIS_URL", nodes[0].url)
    try:
        await aio.restore("first.zip")
        report, backup = await aio.check(), await aio.backup("second.zip")

        assert (report.episodes, report.problems, backup.episodes, backup.keys) == (7, [], 7, 1)
        assert await read_all_episodes() == before
    finally:
        for node in nodes:
            node.kill()


async def test_backup_and_restore_exit_1_and_list_missing_episodes():
    episode = await run_story()
    await aio.archive()

    with use_home("other"):
        assert f"Not backed up: {episode}: the current version" in run_cli("backup", "backup.zip", code=1).stderr
        assert list(run_cli_json("restore", "backup.zip", code=1)["missing"]) == [episode]


@pytest.mark.parametrize("damage", ["texts", "archive", "everything"])
async def test_backup_is_not_replaced_by_one_that_lacks_its_episodes(shared_redis, damage):
    deleted, episode = await run_story(), await run_story()
    await aio.backup("backup.zip")
    await aio.delete(deleted)
    assert (await aio.backup("backup.zip", force=True)).episodes == 1
    content = Path("backup.zip").read_bytes()
    if damage == "texts":
        shared_redis.client.delete(Keys.for_episode(episode).texts)
        assert "prompt texts are missing" in (await aio.backup("other.zip")).missing[episode]
    elif damage == "archive":
        await aio.archive()
        next(Path("home").glob(f"*/*/{episode}.zip")).unlink()
    else:
        erase_all_data(shared_redis.client)
    with pytest.raises(BadInput, match=f"was kept.*{episode}"):
        await aio.backup("backup.zip", force=True)
    assert Path("backup.zip").read_bytes() == content


@pytest.mark.parametrize("has_other_study", [False, True])
async def test_restore_keeps_participant_links_valid_or_reports_a_token_conflict(shared_redis, has_other_study):
    client = shared_redis.client
    client.hset("fabula:study:pilot", "0 consent", "1")
    client.set("fabula:web:token", "old")
    await aio.backup("backup.zip")
    erase_all_data(client)
    client.set("fabula:web:token", "new")
    if has_other_study:
        client.hset("fabula:study:other", "0 consent", "1")
    missing = (await aio.restore("backup.zip")).missing
    assert (client.get("fabula:web:token"), bool(missing)) == (b"new" if has_other_study else b"old", has_other_study)


async def test_restore_reports_the_texts_that_it_repairs(shared_redis):
    texts, client = Keys.for_episode(await run_story()).texts, shared_redis.client
    await aio.backup("backup.zip")
    client.hdel(texts, *client.hkeys(texts)[:2])

    assert "Prompt texts restored: 2." in run_cli("restore", "backup.zip").stdout
    assert "Prompt texts" not in run_cli("restore", "backup.zip").stdout


@pytest.mark.parametrize("removed_bytes", [100, 5_000])
async def test_truncated_backup_is_neither_restored_in_part_nor_replaced(removed_bytes):
    await run_story(), await run_story()
    await aio.backup("backup.zip")
    Path("backup.zip").write_bytes(Path("backup.zip").read_bytes()[:-removed_bytes])

    with pytest.raises(BadInput, match="damaged"):
        await aio.restore("backup.zip")
    with pytest.raises(BadInput, match="was kept: it is a damaged backup"):
        await aio.backup("backup.zip", force=True)


@pytest.mark.parametrize("later_data", ["feedback", "rating", "study"])
async def test_backup_is_not_replaced_from_a_store_that_restored_an_older_one(shared_redis, later_data):
    episode, client = await run_story(), shared_redis.client
    client.hset("fabula:study:pilot", "0 consent", "1")
    await aio.backup("older.zip"), await aio.backup("backup.zip")
    if later_data == "feedback":
        await aio.feedback(episode, "zqlater")
    else:
        client.hset("fabula:study:pilot" if later_data == "rating" else "fabula:study:second", "0 0", "{}")
    await aio.backup("backup.zip", force=True)
    erase_all_data(client)
    await aio.restore("older.zip")

    await aio.backup("older.zip", force=True)
    with pytest.raises(BadInput, match=f"was kept.*{episode if later_data == 'feedback' else 'the study'}"):
        await aio.backup("backup.zip", force=True)
