import asyncio
from pathlib import Path

import pytest

from fabula import BadInput, aio, do
from fabula.agents import prompts
from fabula.bus.storage.keys import Keys, get_catalog_key
from support import stories
from support.provider import Error
from support.servers import wait_until_async
from support.stories import EXAMPLE, MOCK, is_narrator_turn, read_transcript


@pytest.fixture
async def parent(provider):
    provider.never_repeats = True
    result = await stories.run(turns=5)
    provider.requests.clear()
    return result.episode


async def assert_unmodified_forks_match(episode, provider, cut_points):
    transcript, request_count = await read_transcript(episode), len(provider.requests)
    for at in cut_points:
        fork = await aio.fork(episode, at=at)
        assert (fork.model_calls, fork.status, fork.parent) == (0, "completed", episode), at
        assert await read_transcript(fork.episode) == transcript, at
        assert (await aio.verify(fork.episode)).divergence is None, at
    assert len(provider.requests) == request_count


async def test_unmodified_fork_at_any_turn_or_event_matches_parent_without_calls(provider, parent):
    exported = await stories.read_export(parent)
    events = [event.id for event in await stories.read_events(parent) if event.turn in (0, 1, 5)]
    await assert_unmodified_forks_match(parent, provider, [*range(6), *events])
    assert await stories.read_export(parent) == exported


async def test_unmodified_fork_of_fork_inherits_interventions_after_cut(provider, parent):
    changes = [
        do.Say("I leave the room", turn=2),
        do.Use("narrator", "openai/other", turn=3),
        do.Off("planning", turn=4),
        do.Edit({"story.goal": "get out"}, role="memory", type="remembered", turn=3),
        do.Patch("pacing", {"missed": True}, turn=2),
        do.World({"setting.period": "noon"}, turn=4),
    ]
    child = await aio.fork(parent, changes)
    assert (child.forked_at, child.unapplied) == (2, [])
    assert [request.body["model"] for request in provider.get_requests("narrator")] == [
        "mock",
        "other",
        "other",
        "other",
    ]
    await assert_unmodified_forks_match(child.episode, provider, range(6))


async def test_unmodified_fork_matches_parent_that_fell_back_failed_and_resumed(provider):
    stories.write_config(backoff_s=0)
    provider.respond = lambda request: (request.role == "memory" or is_narrator_turn(request, 2)) and Error(500)
    failed = await stories.run()
    provider.respond = lambda request: None
    assert (await aio.fork(failed.episode, at=2)).status == "completed", "a fork must retry failed calls"
    await aio.resume(failed.episode)
    await assert_unmodified_forks_match(failed.episode, provider, range(4))


async def test_swapping_judge_sends_only_judge_call(provider, parent):
    for at in (None, 0, 3):
        fork = await aio.fork(parent, use={"judge": f"openai/judge{at}"}, at=at)
        assert (fork.model_calls, fork.scores.judge) == (1, f"openai/judge{at}")
    assert [request.role for request in provider.requests] == ["judge"] * 3


async def test_swapped_model_does_not_reuse_another_models_response(provider, parent):
    replies = []
    for model in (MOCK, "openai/a", "openrouter/a", "openai/a"):
        fork = await aio.fork(parent, at=5, use={"narrator": model})
        replies.append((await stories.read_bodies(fork.episode, "reply"))[-1].narration)
    assert len(provider.get_requests("narrator")) == len(set(replies)) - 1 == 2
    assert replies[1] == replies[3], "a sibling fork's response from the same model must be reused"


async def test_concurrent_forks_send_one_request_per_call_key(provider, parent):
    provider.delay_s = lambda request: 0.03
    forks = await asyncio.gather(*(aio.fork(parent, at=3, say="The same words") for _ in range(5)))
    assert (
        sum(fork.model_calls for fork in forks)
        == len(provider.requests)
        == len({request.prompt for request in provider.requests})
    )
    assert len({tuple(await read_transcript(fork.episode)) for fork in forks}) == 1


async def test_fork_of_running_episode_completes_pending_work_and_excludes_later_events(provider):
    provider.never_repeats = True
    provider.delay_s = lambda request: 1.0 * is_narrator_turn(request, 2)
    run_task = asyncio.create_task(stories.run(turns=4))
    await wait_until_async(lambda: len(provider.get_requests("narrator")) == 2)
    (parent,) = await aio.ls()
    same, other = await asyncio.gather(aio.fork(parent.episode), aio.fork(parent.episode, at=2, say="Elsewhere"))
    assert await read_transcript(same.episode) == await read_transcript((await run_task).episode)
    assert len(provider.requests) == len({request.prompt for request in provider.requests})
    assert [entry.text for entry in await read_transcript(other.episode)].count("Elsewhere") == 1
    assert (await aio.verify(other.episode)).identical


async def test_waiting_fork_sends_call_after_its_owner_is_cancelled(provider, parent):
    provider.delay_s = lambda request: 600 * (len(provider.requests) == 1)
    first = asyncio.create_task(aio.fork(parent, at=5, say="Go"))
    await wait_until_async(lambda: provider.requests)
    second = asyncio.create_task(aio.fork(parent, at=5, say="Go"))
    await asyncio.sleep(0.2)
    assert len(provider.requests) == 1
    first.cancel()
    assert (await second).status == "completed"


async def test_cut_at_turn_keeps_earlier_acts_that_finished_late(provider):
    provider.delay_s = lambda request: 0.5 * (request.role == "artifact")
    parent = (await stories.run()).episode
    order = [event.id for event in await stories.read_events(parent)]
    assert order.index("1.artifact.1") > order.index("2.narrator.1")
    fork = await aio.fork(parent, at=2, say="Other words")
    assert len(provider.get_requests("artifact")) == 1
    assert "artifact" in [entry.kind for entry in await read_transcript(fork.episode)]


async def test_cut_at_event_drops_only_it_and_its_dependents(parent):
    fork = await aio.fork(parent, at="1.memory.1")
    rerun_roles = {event.role for event in await stories.read_events(fork.episode, "call") if event.turn == 1}
    assert rerun_roles == {"memory", "artifact"}, "Artifact depends on Memory; Planning and Narrator precede the cut"


async def test_fork_storage_size_is_independent_of_parent_length(shared_redis):
    sizes = []
    for turns in (10, 90):
        parent = (await aio.run(turns=turns)).episode
        fork = await aio.fork(parent, use={"judge": "off"})
        sizes.append(len(str(shared_redis.client.xrange(Keys.for_episode(fork.episode).log))))
    assert sizes[1] <= sizes[0] * 1.1 < 3_000


async def test_example_log_can_be_forked_after_prompts_change(monkeypatch):
    render_prompt = prompts.render_prompt
    monkeypatch.setattr(
        prompts, "render_prompt", lambda *args, **values: render_prompt(*args, **values)._replace(system="New.")
    )
    assert not (await aio.verify(EXAMPLE)).identical
    fork = await aio.fork(EXAMPLE, at=2, model="offline")
    before_cut = [
        [entry for entry in await read_transcript(source) if entry.turn < 2] for source in (fork.episode, EXAMPLE)
    ]
    assert (fork.status, before_cut[0]) == ("completed", before_cut[1])
    assert (await aio.verify(fork.episode)).identical


async def test_fork_without_calls_needs_no_api_key(parent, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert (await aio.fork(parent, at=1)).status == "completed"
    with pytest.raises(BadInput, match="set OPENAI_API_KEY"):
        await aio.fork(parent, at=1, say="New words")


async def test_deleting_parent_requires_with_forks(parent, shared_redis):
    child = await aio.fork(parent, at=2, say="A private confession")
    grandchild = await aio.fork(child.episode, at=4, say="More")
    sibling = await aio.fork(parent, at=2, say="Something else")
    with pytest.raises(BadInput, match="give `with_forks=True`"):
        await aio.delete(child.episode)
    assert (await aio.delete(child.episode, with_forks=True)).forks == [grandchild.episode]
    assert not any(b"private confession" in text for text in shared_redis.client.hvals(Keys.for_episode(parent).texts))
    assert (await aio.verify(sibling.episode)).identical and (await aio.verify(parent)).identical
    await aio.delete(parent, with_forks=True)
    assert shared_redis.client.keys("fabula:{*") == [get_catalog_key(parent).encode()]
    assert shared_redis.client.keys("fabula:episodes:*") == []


async def test_exported_fork_is_self_contained_and_excludes_later_parent_turns(provider, parent):
    fork = await aio.fork(parent, at=3, say="Other words", use={"memory": "off"})
    transcript, later_text = await read_transcript(fork.episode), (await read_transcript(parent))[-1].text
    Path("fork.jsonl").write_bytes(await stories.read_export(fork.episode))
    assert later_text not in Path("fork.jsonl").read_text()
    await aio.delete(parent, with_forks=True)
    (imported,) = await aio.import_log("fork.jsonl")
    assert (imported.parent, imported.usage, await read_transcript(imported.episode)) == (
        parent,
        fork.usage,
        transcript,
    )
    assert (await aio.verify(imported.episode)).identical
    await assert_unmodified_forks_match(imported.episode, provider, [4])


async def test_fork_tree_causal_chain_and_diff_describe_an_edit(parent):
    child = await aio.fork(parent, do.Edit({"strategy": "Bring a storm."}, event="2.planning.1"))
    grandchild = await aio.fork(child.episode, at=4, say="More")
    tree = [(branch.result.episode, branch.depth) for branch in await aio.forks(grandchild.episode)]
    assert tree == [(parent, 0), (child.episode, 1), (grandchild.episode, 2)]
    chain = [event.id for event in await aio.why(child.episode, "2.planning.1")]
    assert chain[0] == "0.bus.1"
    assert chain[-6:] == [
        "2.user.1",
        "2.narrator.call1",
        "2.narrator.1",
        "2.planning.call1",
        "2.bus.intervened1",
        "2.planning.1",
    ]
    diff = await aio.diff(parent, child.episode)
    assert (diff.first_divergence.event, diff.transcript[0].turn) == ("2.planning.1", 3)
    assert [(difference.path, difference.b) for difference in diff.state["narrator"]] == [
        ("plan.strategy", "Bring a storm.")
    ]
    assert (await aio.diff(parent, parent)).identical


async def test_provider_failure_in_one_fork_is_not_reused_by_next(provider, parent):
    provider.respond = lambda request: Error(503, headers={"Retry-After": "0"})
    assert (await aio.fork(parent, at=2, say="Other words")).status == "failed"
    provider.respond = lambda request: None
    retried = await aio.fork(parent, at=2, say="Other words")
    assert (retried.status, retried.fallbacks) == ("completed", 0)
