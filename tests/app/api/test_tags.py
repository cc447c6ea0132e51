"""Tags on stored episodes in every state, and the filters that find them."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from fabula import BadInput, FabulaError, Filter, aio
from fabula.bus.storage import lease, tagging
from fabula.bus.storage.keys import Keys
from fabula.engine.config import load_config
from fabula.engine.episode_filter import MAX_SELECTED_EPISODES, select_episodes
from fabula.engine.fork_plan import ForkRequest, plan_fork
from fabula.engine.logs import load_stored_log
from fabula.engine.runtime import open_runtime
from support import programs
from support.actors import Counter, Go
from support.commands import run_cli, run_cli_error, run_cli_json
from support.stored import assert_replays, extract_fixture, load_redis_dump
from support.stories import MOCK


async def run_counter(**tags):
    return await aio.run_cast({"counter": Counter(2)}, Go(), tags=tags)


async def list_ids(where="", **conditions):
    return [result.episode for result in await aio.ls(where=where, **conditions)]


async def select_from(source):
    async with open_runtime() as runtime:
        return await select_episodes(runtime, source)


async def store_sample(parent, **tags):
    async with open_runtime() as runtime:
        plan = plan_fork(await load_stored_log(runtime, parent), ForkRequest(at=1), load_config(None), {})
        journal = await runtime.store.create(f"0123abcd-{parent}", plan.build_history(is_sample=True, tags=tags))
        await journal.close()
    return journal.episode


async def test_tags_survive_archive_export_and_backup(shared_redis):
    episode = (await aio.run(turns=1, tags={"version": 1, "draft": True})).episode
    await aio.archive()

    await aio.tag(episode, {"version": True, "note": "é\udcff"}, remove="draft")

    expected = json.dumps({"version": True, "note": "é?"})
    await aio.export_log(episode, "log.jsonl")
    await aio.archive()
    await aio.backup("backup.zip")
    assert (await aio.check()).problems == []
    for load_copy in (lambda: aio.import_log("log.jsonl"), lambda: aio.restore("backup.zip")):
        shared_redis.client.flushall()
        shutil.rmtree("home", ignore_errors=True)
        await load_copy()
        assert [json.dumps(result.tags) for result in await aio.ls(tags={"draft": None})] == [expected]
    await assert_replays(episode)


async def test_only_a_change_is_logged_and_concurrent_changes_all_apply(store):
    result = await run_counter(a=1)
    length = (await store.read_head(result.episode)).length

    await aio.tag(result, {"a": 1}, remove=["absent"])
    await asyncio.gather(*(aio.tag(result, {key: 2}) for key in "bcd"))

    assert (await store.read_head(result.episode)).length == length + 3
    await aio.export_log(result.episode, "log.jsonl")
    assert (await aio.show("log.jsonl")).tags == {"a": 1, "b": 2, "c": 2, "d": 2}


async def test_fork_inherits_the_current_tags_except_those_of_an_experiment():
    parent = await aio.run(turns=1, tags={"a": 1, "b": 1, "experiment": "e", "arm": "control"})
    await aio.tag(parent, {"c": 1}, remove="b")

    child = await aio.fork(parent.episode, at=1, tags={"a": 2})
    await aio.tag(parent, {"late": 1})
    await aio.tag(child, {"d": 1})
    grandchild = await aio.fork(child.episode, at=0)

    assert (child.tags, child.model_calls) == ({"a": 2, "c": 1}, 0)
    for result in (child, grandchild):
        await aio.export_log(result.episode, "log.jsonl", force=True)
        assert (await aio.show("log.jsonl")).tags == {"a": 2, "c": 1, "d": 1}
        await assert_replays(result.episode)


@pytest.mark.parametrize("is_set_later", [False, True])
async def test_inherited_reward_is_not_the_score_of_a_fork(is_set_later):
    parent = await run_counter(**({} if is_set_later else {"reward": 0}))
    parent = await aio.tag(parent, {"reward": 0})

    fork = await aio.fork(parent, at=1, allow=[Counter(2)])

    assert (parent.score, fork.tags, fork.score) == (0, {"reward": 0}, None)
    assert (await aio.tag(fork, {"reward": 0})).score == 0


@pytest.mark.parametrize("on_fleet", [False, True])
async def test_story_is_tagged_while_it_is_played(monkeypatch, on_fleet):
    monkeypatch.setenv("FABULA_LEASE_S", "2")
    async with aio.worker() if on_fleet else open_runtime(), aio.play("A kiln", turns=2, tags={"a": 1}) as story:
        await story.reply()
        tagged = await aio.tag(story.episode, {"b": 2})
        await asyncio.gather(aio.tag(story.episode, remove="a"), story.say("I wait", finish=True))

    assert tagged.tags == {"a": 1, "b": 2} and tagged.status in ("running", "waiting")
    assert [(result.status, result.tags) for result in await aio.ls()] == [("completed", {"b": 2})]
    assert story.result.on_fleet == on_fleet
    await assert_replays(story.episode)


async def test_program_tags_its_own_episode_from_another_process(provider, monkeypatch):
    monkeypatch.setenv("FABULA_LEASE_S", "2")

    def run_program():
        programs.ask("one")
        if not Path("is_replay").exists():
            run_cli("tag", "last", "reward=1")
        return programs.ask("two")

    result = await aio.record(run_program)

    assert (result.status, result.tags, result.score, result.model_calls) == ("completed", {"reward": 1}, 1, 2)
    Path("is_replay").touch()
    fork = await aio.fork(result.episode, at=2, allow=[run_program])
    assert (fork.status, fork.tags, fork.model_calls) == ("completed", {"reward": 1}, 0)
    assert (await aio.verify(result.episode, allow=[run_program])).divergence is None


async def test_tag_keeps_a_queued_job_and_fences_an_expired_holder(shared_redis, store):
    episode = (await run_counter()).episode
    head_key, holder = Keys.for_episode(episode).head, lease.generate_token()
    shared_redis.client.hset(head_key, mapping={"owner": holder, "lease_until": 1, "job": "{}"})

    await aio.tag(episode, {"a": 1})

    owner, job = shared_redis.client.hmget(head_key, "owner", "job")
    assert owner.decode() != holder and job == b"{}" and not (await store.read_head(episode)).holder


async def test_tag_times_out_if_the_holder_never_commits(shared_redis, store, monkeypatch):
    monkeypatch.setattr(tagging, "TIMEOUT_S", 0.1)
    episode = (await run_counter()).episode
    await lease.claim(store, episode)

    with pytest.raises(FabulaError, match="did not log its tags"):
        await aio.tag(episode, {"a": 1})

    assert not shared_redis.client.hexists(Keys.for_episode(episode).head, "tag_change")


async def test_invalid_tags_store_nothing_and_keys_are_redacted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-mock-0123456789abcdef")
    for tags in ({"a": None}, {"": 1}, {"a": float("nan")}, {"a": "x" * 1_001}, ["a"]):
        with pytest.raises(BadInput, match="`tags=`"):
            await aio.run(tags=tags)
    assert await aio.ls() == []
    result = await run_counter(**{f"a{index}": 1 for index in range(100)})
    await aio.tag(result, {f"b{index}": key for index in range(100)})
    for tags, remove, message in (({"c": 1}, (), "the limit is 200"), ({}, (), "no change"), ({"a": 1}, "a", "both")):
        with pytest.raises(BadInput, match=message):
            await aio.tag(result, tags, remove=remove)
    assert key not in str((await aio.ls())[0].tags)


async def test_filter_merges_redis_and_the_archive_and_uses_the_current_tags():
    ids = [(await run_counter(index=index, old=True)).episode for index in range(5)]
    for episode in ids[::2]:
        await aio.archive(episode)
    await aio.tag(ids[2], {"new": True}, remove="old")  # its archive file keeps the old tags
    await aio.delete(ids[0])

    assert await list_ids("tag.old") == [ids[4], ids[3], ids[1]]
    assert await list_ids("tag.new") == [ids[2]]
    assert await list_ids("tag.index<4 status=completed kind=custom", limit=2) == [ids[3], ids[2]]
    assert await list_ids("tag.index=0") == []


async def test_model_filter_uses_the_models_that_teams_and_programs_called(provider):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    own_client = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", api_key=programs.KEY)
    own_team = await aio.run_team(AssistantAgent("clerk", own_client), "Hello")
    await own_client.close()
    team = await aio.run_team(lambda client: AssistantAgent("clerk", client), "Hello", model=MOCK, tags={"a": 1})
    program = await aio.record(lambda: programs.complete([{"role": "user", "content": "Hello"}], model="large"))
    counter = await run_counter()

    assert (await list_ids(model=MOCK), team.tags) == ([team.episode], {"a": 1})
    assert await list_ids(model="large") == [program.episode]
    assert await list_ids(model="openai/gpt-4o*") == [own_team.episode]
    assert await list_ids(f"model!=large,gpt-4o*,{MOCK}") == [counter.episode]


async def test_released_episodes_are_filtered_by_model_and_can_be_tagged(shared_redis):
    fork = extract_fixture("redis")["ids"]["fork"]
    load_redis_dump(shared_redis.client, "redis.json")
    expected = ["dd424b6e891c", fork, "4eb1a0824bb7", "69a7a5f7db1f"]

    await aio.tag(fork, {"a": 1})

    assert await list_ids(model="offline") == expected
    assert (await aio.archive()).episodes
    assert await list_ids(model="offline") == expected
    assert await list_ids("tag.a=1 model=offline") == [fork]
    assert await list_ids(model="good") == ["23eae41fb5b3", "e219615b78b4"]


async def test_only_a_filter_that_names_an_experiment_selects_its_runs(caplog):
    parent = (await aio.run(turns=1, tags={"version": 3})).episode
    run = (await run_counter(version=3, experiment="e1", arm="baseline")).episode
    sample = await store_sample(parent, experiment="e1", arm="treated")

    for _ in ("in Redis", "archived"):
        assert await list_ids("tag.version=3") == [run, parent]
        assert await list_ids(experiment="e1") == [sample, run]
        assert await select_from(Filter("tag.version=3")) == [parent]
        assert await select_from(Filter("experiment=e1 tag.version=3")) == [run, sample]
        await aio.archive()
    assert "Runs of experiments are omitted (1)" in caplog.text


async def test_select_episodes_resolves_ids_paths_and_results():
    first, second = await run_counter(), await run_counter()

    assert await select_from(first) == await select_from(first.episode[:8]) == [first.episode]
    assert await select_from(iter([first, "last", "a.jsonl"])) == [first.episode, second.episode, Path("a.jsonl")]
    for source, message in (
        ([], "is empty"),
        ([second, "last"], "given twice"),
        (["a.jsonl", Path("a.jsonl").absolute()], "given twice"),
        (Filter("tag.a"), "no episode matches"),
        ([3], "is not an episode"),
        (iter(lambda: first, None), f"more than {MAX_SELECTED_EPISODES:,}"),
    ):
        with pytest.raises(BadInput, match=message):
            await select_from(source)


def test_commands_set_and_find_tags():
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    Path("chat.json").write_text(json.dumps({"messages": chat, "reward": 0.25}))
    story = run_cli_json("run", "--turns", 1, "--tag", "version=3")["episode"]
    fork = run_cli_json("fork", story, "--at", 1, "--tag", "note=a, b\x1b[2J")["episode"]
    (imported,) = run_cli_json("import", "chat.json", "--tag", "version=4")

    assert run_cli("tag", story, "ok=true", "--remove", "version").stdout == f"Tags of {story}: ok=true\n"
    assert imported["tags"] == {"reward": 0.25, "version": 4}
    assert run_cli("ls", "--ids", "--tag", "version>=3", "--no-tag", "note").stdout == f"{imported['episode']}\n"
    assert run_cli_json("ls", "--ids", "--tag", "note=a, b\x1b[2J", "--since", "yesterday", "--score", ">1") == [fork]
    table = run_cli("ls", "--where", "tag.version=3,4").stdout
    assert "version=3 note=a, b" in table and "SCORE" in table and "\x1b" not in table and len(table.splitlines()) == 3
    assert "No episode matches status=failed" in run_cli("ls", "--status", "failed").stderr
    assert "the choices are story" in run_cli_error("ls", "--kind", "agent")
    assert "is not KEY=VALUE" in run_cli_error("tag", story, "ok")
