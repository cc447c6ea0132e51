import csv
import json
from pathlib import Path

import pytest

from fabula import aio
from fabula.bus.errors import BadInput, StoreUnavailable
from fabula.bus.storage.store import Store
from fabula.lab.studies.design import load_study
from fabula.policies.story.rubric import DIMENSIONS
from support import stories
from support.provider import Error
from support.studies import MODELS, serve_study, write_pair_sheet, write_study
from support.web import match_reply

RATINGS = dict.fromkeys(DIMENSIONS, 4)


def read_rows(name):
    return list(csv.DictReader(Path("results", name).read_text(encoding="utf-8-sig").splitlines()))


def is_stopped(event):
    return event.get("status") in ("failed", "suspended")


async def get_serve_error():
    with pytest.raises(BadInput) as raised:
        async with serve_study():
            pass
    return str(raised.value)


def store_released_tasks(client, *tasks, participant=0):
    """Store `tasks` for `participant` as the release did: with no design and no episode index."""
    client.sadd("fabula:studies", "fabula:study:s")
    fields = {f"{participant} {index}": json.dumps(task) for index, task in enumerate(tasks)}
    client.hset("fabula:study:s", mapping={f"{participant} consented": 1} | fields)


async def play_and_leave(model, **options):
    async with aio.play("Rain", model=model, use={"judge": "off"}, **options) as story:
        await story.reply()
        await story.leave()
    return story.episode


async def test_arm_model_fills_every_role_even_if_the_config_changes_while_serving(provider, shared_redis):
    write_study()
    stories.write_config(model="openai/other")
    async with serve_study() as (_, participant, _):
        stories.write_config(model="openai/other", temperature=0.123)
        episode = await participant.begin_story()
        await participant.post(f"plays/{episode}/say", after=0, text="I knock")
        await participant.wait_for_event(episode, lambda event: event["kind"] == "ended")
        await participant.post("study/answer", place=0, marks=RATINGS)

    await aio.study("study.yaml", "results")
    (rating,) = read_rows("ratings.csv")
    assert {f"openai/{request.body['model']}" for request in provider.requests} == {rating["model"]}
    assert 0.123 not in {request.body.get("temperature") for request in provider.requests}
    keys = shared_redis.client.keys("fabula:stud*")
    assert sorted(keys) == sorted(shared_redis.client.keys("fabula:study*"))


async def test_edit_of_a_started_study_is_applied_or_rejected_with_the_field_name(provider, monkeypatch):
    stories.write_config('[models.mine]\nmodel = "openai/c"')
    models = ["openai/a", "openai/b", "mine"]
    write_study(turns=2)
    async with serve_study():
        pass
    write_study(models=models)  # no participant has consented, so any edit applies
    async with serve_study() as (_, _, participant):
        await participant.complete_story()

    for fields, expected in [
        ({"models": [*models, "openai/d"]}, "models"),
        ({"models": MODELS}, "models"),
        ({"turns": 2}, "turns"),
        ({"consent": "May we sell it?"}, "consent"),
        ({"participants": 1}, "participants"),
    ]:
        write_study(**{"models": models} | fields)
        assert f"`{expected}`" in await get_serve_error()
    write_study(models=models)
    for config, expected in [
        ('model = "openai/d"', "`model` of mine"),
        ('model = "openai/c"\n[roles.narrator]\ntemperature = 0.1', "`roles.narrator.temperature`"),
        ('model = "openai/c"\n[roles.memory]\nactor = "off"', "`roles.memory.actor`"),
        ('model = "openai/c"\n[story]\nartifact_every = 9', "`story.artifact_every`"),
    ]:
        stories.write_config(f"[models.mine]\n{config}")
        assert expected in await get_serve_error()
    stories.write_config('[models.mine]\nmodel = "openai/c"\ntimeout_s = 99')
    with monkeypatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{provider.url}/other/v1")
        assert "`base_url`" in await get_serve_error()

    write_study(models=models[::-1], participants=3, calls_per_story=99)
    async with serve_study() as (_, _, participant, _):
        await participant.complete_story()
        await participant.complete_story()
    results = await aio.study("study.yaml", "results")
    assert (results.participants, results.finished) == (3, 1)
    assert sorted(row["model"] for row in read_rows("ratings.csv")) == sorted(models)


async def test_labels_stay_with_the_stored_pairs_and_key():
    write_pair_sheet("first", "hostel")
    write_pair_sheet("second", "palace")
    write_study(pairs="first.csv")
    async with serve_study() as (_, participant, _):
        await participant.post("study/consent")
        await participant.post("study/answer", place=0, preferred="a")

    write_study(pairs="second.csv")
    assert "`pairs`" in await get_serve_error()
    Path("first.csv").rename("moved.csv")
    await aio.study("study.yaml", "results")
    assert json.loads(Path("results/pairs.key.json").read_bytes()) == {"plan": "hostel"}

    write_study(pairs="moved.csv")
    Path("second.key.json").rename("moved.key.json")
    assert "key file" in await get_serve_error()
    Path("moved.key.json").unlink()
    async with serve_study() as (_, participant, _):
        assert (await participant.get("study"))["place"] == 1


async def test_second_server_cannot_start_the_study_with_another_design():
    write_pair_sheet("first", "hostel")
    write_study(pairs="first.csv")
    async with serve_study() as (_, participant, _):
        write_pair_sheet("first", "palace")
        async with serve_study() as (late_owner, same_participant, late_participant):
            assert (await participant.post("study/consent"))["pair"]["plan_a"] == "hostel"
            await late_participant.post("study/consent", 400)
            await same_participant.send_request("GET", "study", 400)
            await same_participant.post("study/answer", 400, place=0, preferred="a")
            assert "`pairs`" in (await late_owner.send_request("GET", "studies", 400))["error"]
        await participant.post("study/answer", place=0, preferred="b")

    await aio.study("study.yaml", "results")
    assert [row["preferred"] for row in read_rows("pairs.csv")] == ["b"]
    assert json.loads(Path("results/pairs.key.json").read_bytes()) == {"plan": "hostel"}


@pytest.mark.parametrize("participant", [0, 1])
async def test_released_labels_reject_a_larger_sheet_with_the_same_pair_names(shared_redis, participant):
    write_pair_sheet("first", "hostel", pair_count=20)
    write_pair_sheet("second", "palace", pair_count=40)
    write_study(pairs="first.csv", pairs_each=6)
    subjects = load_study(Path("study.yaml")).get_order(participant)
    labels = ({"subject": subject, "preferred": "a"} for subject in subjects)
    store_released_tasks(shared_redis.client, *labels, participant=participant)

    write_study(pairs="second.csv", pairs_each=6)
    assert "`pairs` is another sheet" in await get_serve_error()
    with pytest.raises(BadInput, match="`pairs` is another sheet"):
        await aio.study("study.yaml")

    write_study(pairs="first.csv", pairs_each=7)
    async with serve_study() as (_, *participants):
        assert (await participants[participant].get("study"))["place"] == 6


async def test_sheet_with_the_key_file_of_another_export_is_rejected():
    for name, seed in (("first", 0), ("second", 1)):
        await aio.life_bench(issues=2, seed=seed, export_labels=f"{name}.csv", label_share=0.2)
    write_study(pairs="first.csv")
    load_study(Path("study.yaml"))

    Path("second.csv").replace("first.csv")
    assert "first.key.json is not the key file of first.csv" in await get_serve_error()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("", "has no pairs"),
        ("p1,Ann,sunny,x,y\np1,Ann,sunny,x,z", "line 3: pair 'p1'"),
        ("p1,Ann,sunny,x,y\n```", "line 3: the plan_a is empty"),
    ],
)
async def test_empty_or_ambiguous_sheet_is_rejected(rows, expected):
    Path("pairs.csv").write_text(f"pair,person,world,plan_a,plan_b\n{rows}")
    write_study(pairs="pairs.csv")
    assert expected in await get_serve_error()


async def test_last_label_is_undone_once_and_withdrawal_removes_all_labels():
    write_pair_sheet("pairs", "hostel")
    write_study(pairs="pairs.csv")
    async with serve_study() as (_, participant, other):
        for client in (participant, other):
            await client.post("study/consent")
            for index in range(3):
                await client.post("study/answer", place=index, preferred="a")
        assert [(await participant.post("study/undo", place=3))["place"] for _ in range(2)] == [2, 2]
        await participant.post("study/answer", place=2, preferred="b")
        await other.post("study/withdraw")

    await aio.study("study.yaml", "results")
    assert [row["preferred"] for row in read_rows("pairs.csv")] == ["a", "a", "b"]


@pytest.mark.parametrize("cause", ["unauthorized", "unauthorized_mid_story", "server_error_mid_story", "budget"])
async def test_technical_failure_is_recorded_and_not_rated(provider, cause):
    write_study(calls_per_story=2 if cause == "budget" else 99)
    stories.write_config(retries=0)
    error = Error(500 if "server_error" in cause else 401)
    provider.respond = lambda request: error if cause == "unauthorized" or request.role == "narrator" else None
    async with serve_study() as (_, participant, _):
        await participant.post("study/consent")
        episode = (await participant.post("study/begin", about="Rain"))["episode"]
        if "mid_story" in cause:
            await participant.wait_for_event(episode, match_reply(0))
            await participant.post(f"plays/{episode}/say", after=0, text="I knock")
        await participant.wait_for_event(episode, is_stopped)
        await participant.post(f"plays/{episode}/leave")
        await participant.wait_for_event(episode, lambda event: event["kind"] == "ended")

        await participant.post("study/answer", 409, place=0, marks=RATINGS)
        progress = await participant.get("study")

    assert (progress["step"], progress["place"], progress["previous_failed"]) == ("begin", 1, True)
    results = await aio.study("study.yaml", "results")
    assert (results.answers, read_rows("ratings.csv")) == (0, [])
    assert [(row["episode"], row["reason"]) for row in read_rows("excluded.csv")] == [(episode, "technical_failure")]


async def test_story_that_recovered_from_a_failure_is_rated(provider):
    write_study(turns=2)
    provider.respond = lambda request: Error(401) if request.role == "narrator" else None
    async with serve_study() as (_, participant, _):
        episode = await participant.begin_story()
        await participant.post(f"plays/{episode}/say", after=0, text="I knock")
        await participant.wait_for_event(episode, is_stopped)
        provider.respond = lambda request: None
        await participant.post(f"plays/{episode}/go_on")
        await participant.wait_for_event(episode, match_reply(1))
        await participant.leave_and_rate(episode)

    assert (await aio.study("study.yaml")).answers == 1


async def test_boundaries_and_refusals_apply_to_later_stories(provider):
    write_study(turns=2)
    provider.respond = lambda request: request.role == "narrator" and request.answer(user_signal="refusal")
    provider.delay_s = lambda request: 60 if "refused" in request.fields else 0  # Memory never stores the refusal
    async with serve_study() as (_, participant, _):
        episode = await participant.begin_story(boundaries=["no hospitals"])
        await participant.post(f"plays/{episode}/say", after=0, text="Leave my sister out of it")
        await participant.wait_for_event(episode, match_reply(1))
        progress = await participant.leave_and_rate(episode)
        episode = await participant.begin_story(boundaries=["no dogs", "no hospitals"])

    assert progress["boundaries"] == ["no hospitals", "Leave my sister out of it"]
    (brief,) = await stories.read_bodies(episode, "brief")
    assert [boundary.text for boundary in brief.boundaries] == [*progress["boundaries"], "no dogs"]


async def test_owner_can_read_but_not_act_in_a_participants_story(provider):
    write_study()
    async with serve_study() as (owner, participant, _):
        episode = await participant.begin_story()
        for action in ("say", "answer_intake", "use_artifact", "leave", "pause", "go_on", "rewind"):
            await owner.post(f"plays/{episode}/{action}", 403, after=0, text="I am the owner", action="open")
        assert await owner.get("episodes?include_studies=false") == []
        assert len(await owner.get("episodes")) == 1
        assert (await owner.wait_for_event(episode, lambda event: event["kind"] == "status"))["read_only"]

    with pytest.raises(BadInput, match="participant 0 of study s"):
        async with aio.play_on("last"):
            pass
    with pytest.raises(BadInput, match="participant 0 of study s"):
        await aio.intervene(episode[:6], say="I am the owner")


async def test_withdrawal_in_mid_story_deletes_stories_forks_and_ratings(provider, shared_redis):
    write_study()
    async with serve_study() as (_, participant, _):
        await aio.fork(await participant.complete_story(boundaries=["no hospitals"]), at=1, user="person")
        await participant.begin_story()

        for action in ("withdraw", "withdraw", "consent", "begin"):
            progress = await participant.post(f"study/{action}", about="Rain")
            assert (progress["step"], progress.get("stories")) == ("withdrawn", None)

    results = await aio.study("study.yaml")
    assert (results.consented, results.withdrawn, results.finished, results.answers) == (0, 1, 0, 0)
    assert await aio.ls() == []
    assert shared_redis.client.hlen("fabula:study:s") == 1
    assert not shared_redis.client.exists("fabula:study-episodes")


async def test_released_ratings_are_checked_against_their_logs(provider, shared_redis):
    write_study()
    valid, wrong_model = await play_and_leave("openai/a"), await play_and_leave("openai/other")
    async with aio.play("Rain", model="openai/c", use={"judge": "off"}) as story:
        await story.reply()
    await aio.intervene(story.episode, use={"memory": "off"})
    async with aio.play_on(story.episode) as story:
        await story.say("I knock", finish=True)
    ratings = [("a", valid), ("b", wrong_model), ("a", valid), ("c", story.episode), ("d", "0" * 12)]
    tasks = ({"subject": f"openai/{model}", "episode": episode, "marks": RATINGS} for model, episode in ratings)
    store_released_tasks(shared_redis.client, *tasks)

    results = await aio.study("study.yaml", "results")

    assert [row["model"] for row in read_rows("ratings.csv")] == ["openai/a"]
    assert {row["model"] for row in read_rows("scores.csv")} == {"openai/a"}
    reasons = [exclusion.reason for exclusion in results.excluded]
    assert reasons == ["wrong_model", "repeated", "intervention", "log_missing"]


async def test_released_study_whose_models_were_edited_assigns_each_remaining_model_once(provider, shared_redis):
    write_study()
    episodes = {model: await play_and_leave(model) for model in ("openai/removed", "openai/a", "openai/b")}
    tasks = ({"subject": model, "episode": episode, "marks": RATINGS} for model, episode in episodes.items())
    store_released_tasks(shared_redis.client, *tasks)
    with pytest.raises(BadInput, match="participant 0 of study s"):
        await aio.intervene(episodes["openai/a"], say="I am the owner")

    async with serve_study() as (_, participant, _):
        await participant.complete_story()
        assert (await aio.study("study.yaml")).finished == 1
        await participant.send_request("DELETE", f"plays/{episodes['openai/removed']}")

    assert (await aio.study("study.yaml", "results")).finished == 0
    assert [row["model"] for row in read_rows("ratings.csv")] == MODELS
    write_study(turns=2)
    assert "`turns`" in await get_serve_error()


async def interrupt_begin(monkeypatch, *, is_created):
    """Abort the first story's request just before, or just after, its log is created. Return the episode id."""
    create, episodes = Store.create, []

    async def create_and_fail(store, episode, history):
        episodes.append(episode)
        if is_created:
            await (await create(store, episode, history)).close()
        raise StoreUnavailable("killed")

    write_study()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "create", create_and_fail)
        async with serve_study() as (_, participant, _):
            await participant.post("study/consent")
            await participant.post("study/begin", 503, about="Rain")
    return episodes[0]


@pytest.mark.parametrize("is_created", [False, True])
async def test_withdrawal_after_an_interrupted_begin_leaves_no_data(provider, shared_redis, monkeypatch, is_created):
    await interrupt_begin(monkeypatch, is_created=is_created)
    assert len(await aio.ls()) == is_created

    async with serve_study() as (_, participant, _):
        assert "stories" not in await participant.post("study/withdraw")

    assert await aio.ls() == []
    assert shared_redis.client.hkeys("fabula:study:s") == [b"0 withdrawn"]
    assert not shared_redis.client.exists("fabula:study-episodes")


@pytest.mark.parametrize("is_created", [False, True])
async def test_interrupted_begin_continues_in_the_reserved_episode(provider, monkeypatch, is_created):
    episode = await interrupt_begin(monkeypatch, is_created=is_created)

    async with serve_study() as (owner, participant, _):
        await owner.post(f"plays/{episode}/go_on", 403 if is_created else 404)
        assert (await participant.get("study"))["step"] == ("story" if is_created else "begin")
        assert (await participant.post("study/begin", about="Rain"))["episode"] == episode
        await participant.post(f"plays/{episode}/go_on")
        await participant.wait_for_event(episode, match_reply(0))
        await participant.leave_and_rate(episode)

    assert ((await aio.study("study.yaml")).answers, len(await aio.ls())) == (1, 1)


@pytest.mark.parametrize("cause", ["deleted", "archive_unreachable"])
async def test_story_does_not_begin_until_missing_boundaries_are_acknowledged(provider, monkeypatch, cause):
    write_study()
    async with serve_study() as (_, participant, _):
        episode = await participant.complete_story(boundaries=["no hospitals"])
    if cause == "deleted":
        await aio.delete(episode)
    else:
        await aio.archive(episode)
        async with serve_study() as (_, participant, _):
            progress = await participant.get("study")
            assert (progress["boundaries"], progress.get("missing_story_count")) == (["no hospitals"], None)
        monkeypatch.setenv("FABULA_ARCHIVE", str(Path("other-archive").absolute()))

    async with serve_study() as (_, participant, _):
        await participant.post("study/begin", 409, about="Rain")
        progress = await participant.get("study")
        assert (progress["step"], progress.get("boundaries"), progress["missing_story_count"]) == ("begin", None, 1)
        episode = await participant.begin_story(boundaries=["no clinics"], missing_story_count=1)

    (brief,) = await stories.read_bodies(episode, "brief")
    assert [boundary.text for boundary in brief.boundaries] == ["no clinics"]
