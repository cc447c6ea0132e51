"""Redis keys that the release wrote: episodes, a queued job, two studies, a sweep and an ablation."""

import asyncio
import hashlib
import hmac
from pathlib import Path

import aiohttp
import pytest

from fabula import BadInput, aio
from support import stories
from support.stored import assert_contains, assert_replays, extract_fixture, load_redis_dump


@pytest.fixture
def expected(shared_redis):
    values = extract_fixture("redis")
    load_redis_dump(shared_redis.client, "redis.json")
    return values


def derive_participant_token(owner_token, study_name, index):
    """Return the token that the release put in the link of participant `index`."""
    name = f"{study_name}.{index}"
    return f"{name}.{hmac.new(owner_token.encode(), name.encode(), hashlib.sha256).hexdigest()[:32]}"


async def test_every_episode_is_listed_shown_and_replayed(expected):
    assert_contains(await aio.ls(), expected["list"])
    assert_contains(await aio.forks(expected["ids"]["parent"]), expected["forks"])
    for episode, report in expected["reports"].items():
        assert_contains(await aio.show(episode), report)
        await assert_replays(episode)


async def test_stored_fork_is_forked_and_archived(expected):
    parent = expected["ids"]["fork"]

    fork = await aio.fork(parent, at=2, say="I open the window.")
    archived = await aio.archive(parent)

    assert (fork.status, fork.parent, archived.episodes) == ("completed", parent, 3)
    assert_contains(await aio.show(parent), expected["reports"][parent])
    await assert_replays(fork.episode)


async def test_pending_intervention_applies_when_the_story_resumes(expected):
    async with aio.play_on(expected["ids"]["paused"]) as story:
        await story.say("I make tea", finish=True)

    assert story.result.status == "completed"
    call = await aio.call(story.episode, "2.narrator.call1")
    assert "Keep it under fifty words." in call.prompt["system"]
    await assert_replays(story.episode)


async def test_worker_completes_the_queued_job(expected):
    episode = expected["ids"]["queued"]

    async with aio.worker(), asyncio.timeout(60):
        while (await aio.show(episode)).status != "completed":
            await asyncio.sleep(0.05)

    assert len(await stories.read_bodies(episode, "reply")) == 4
    await assert_replays(episode)


@pytest.mark.parametrize(("study_file", "directory"), [("study.yaml", "results"), ("pair-study.yaml", "pair-results")])
async def test_study_gives_the_released_results(expected, study_file, directory):
    assert_contains(await aio.study(study_file, directory), expected["studies"][study_file])
    for path in Path(f"released-{directory}").iterdir():
        assert Path(directory, path.name).read_bytes() == path.read_bytes()


async def test_participant_links_open_at_the_stored_progress(expected, shared_redis, provider):
    owner_token = "x" * 32
    shared_redis.client.set("fabula:web:token", owner_token)

    async with aio.serve(0, studies=["study.yaml", "pair-study.yaml"]) as served, aiohttp.ClientSession() as client:
        for study_name, participants in expected["progress"].items():
            for index, progress in enumerate(participants):
                headers = {"Authorization": f"Bearer {derive_participant_token(owner_token, study_name, index)}"}
                async with client.get(f"{served.url}/api/study", headers=headers) as response:
                    assert_contains(await response.json(), progress)


async def test_deleting_a_rated_story_withdraws_its_rating(expected):
    await aio.delete(expected["progress"]["pilot"][0]["stories"][0])

    assert (await aio.study("study.yaml")).answers == expected["studies"]["study.yaml"]["answers"] - 1


async def test_score_files_give_the_released_statistics(expected):
    assert_contains(await aio.rank("released-results/ratings.csv"), expected["rank"], tolerance=1e-3)
    assert_contains(await aio.calibrate("sweep-scores.csv"), expected["calibration"], tolerance=1e-3)


async def test_sweep_report_finds_the_stored_episodes(expected):
    """A sweep derives its episode ids from its settings, so a change to those digests would lose the episodes."""
    assert_contains(await aio.report("sweep.yaml"), expected["sweep"], tolerance=1e-3)


async def test_sweep_reuses_episodes_without_a_recorded_server_only_when_confirmed(expected, provider, monkeypatch):
    with pytest.raises(BadInput, match=r"did not record their servers.* set seed to 1"):
        await aio.sweep("sweep.yaml")
    assert (await aio.sweep("sweep.yaml", same_servers=True)).model_calls == 0

    Path("sweep.yaml").write_text(Path("sweep.yaml").read_text().replace("first]", "first, anthropic/added]"))
    assert (await aio.sweep("sweep.yaml", same_servers=True)).model_calls == 4
    assert (await aio.sweep("sweep.yaml", same_servers=True)).model_calls == 0
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url.replace("127.0.0.1", "localhost"))
    assert (await aio.sweep("sweep.yaml", same_servers=True)).model_calls == 4
