import json
import subprocess
import sys
from pathlib import Path

import pytest

from fabula import BadInput, aio
from fabula.agents import prompts
from fabula.agents.story import passage
from fabula.agents.story.architect import Architect
from fabula.agents.story.narrator import Narrator
from support import stories
from support.provider import Answer
from support.stories import EXAMPLE


async def test_replay_is_identical_with_provider_stopped(provider):
    result = await stories.run(turns=4)
    provider.close()
    verdict = await aio.verify(result.episode)
    assert (verdict.identical, verdict.model_calls, verdict.divergence) == (True, 0, None)


@pytest.mark.parametrize("path", [EXAMPLE, EXAMPLE.with_name("smollm3-apology.jsonl")], ids=lambda path: path.stem)
async def test_episode_recorded_on_real_model_replays(path):
    (result,) = await aio.import_log(path)
    assert (result.status, result.stand_in) == ("completed", False)
    assert result.turns >= 3
    assert (await aio.verify(result.episode)).divergence is None


async def test_changed_prompt_diverges_at_first_call_that_uses_it(monkeypatch):
    result = await aio.run(turns=5)
    render_prompt = prompts.render_prompt

    def render_reworded(*arguments, **values):
        prompt = render_prompt(*arguments, **values)
        return prompt._replace(user=prompt.user.replace("at most 120 words", "at most 99 words"))

    monkeypatch.setattr(prompts, "render_prompt", render_reworded)
    divergence = (await aio.verify(result.episode)).divergence
    assert divergence.event == "3.memory.call1"
    assert "120 words" in divergence.reason and "99 words" in divergence.reason
    assert (await aio.state(result.episode, "memory")).memory.summary, "restoring state must not depend on prompts"


def build_field_edit(event_id, *path, to):
    def tamper_lines(lines):
        target = next(line for line in lines if line.get("id") == event_id)
        for key in path[:-1]:
            target = target[key]
        target[path[-1]] = to(target[path[-1]]) if callable(to) else to

    return tamper_lines


def build_event_removal(event_id):
    def tamper_lines(lines):
        lines[:] = [line for line in lines if line.get("id") != event_id]
        lines[0]["events"] -= 1

    return tamper_lines


def insert_forged_event(lines):
    original = next(line for line in lines if line.get("id") == "2.narrator.1")
    lines.insert(lines.index(original), original | {"id": "3.narrator.9", "turn": 3, "cause": "0.bus.1"})
    lines[0]["events"] += 1


def reword_prompt(lines):
    paragraph = next(line for line in lines if line.get("text", "").startswith("You advise the narrator"))
    paragraph["text"] += " Be brief."


@pytest.mark.parametrize(
    ("tamper", "event"),
    [
        (build_field_edit("2.narrator.1", "body", "narration", to="Something else."), "2.narrator.1"),
        (build_field_edit("2.user.1", "body", "text", to="Other words."), "2.user.1"),
        (
            build_field_edit("2.narrator.call1", "body", "outcome", "text", to=lambda text: text.replace("[", "[x", 1)),
            "2.narrator.1",
        ),
        (build_field_edit("2.narrator.call1", "body", "target", to="openai/other"), "2.narrator.call1"),
        (build_field_edit("3.judge.1", "body", "dimensions", "empathy", to=lambda score: score % 5 + 1), "3.judge.1"),
        (build_field_edit("0.bus.1", "body", "seed", to="Another life."), "0.architect.call1"),
        (build_field_edit("0.bus.start1", "body", "seed", to=9), "0.architect.call1"),
        (build_field_edit("1.memory.1", "step", to=7), "1.memory.1"),
        (reword_prompt, "0.planning.call1"),
        (build_event_removal("1.memory.call1"), "1.memory.1"),
        (build_event_removal("1.memory.1"), "1.memory.call1"),
        (build_event_removal("3.judge.1"), "3.judge.call1"),
        (insert_forged_event, "3.narrator.9"),
    ],
)
async def test_tampered_log_diverges_at_first_affected_event(tamper, event):
    lines = [json.loads(line) for line in (await stories.read_export((await aio.run(turns=3)).episode)).splitlines()]
    tamper(lines)
    Path("tampered.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (imported,) = await aio.import_log("tampered.jsonl")
    assert (await aio.verify(imported.episode)).divergence.event == event


def change_narrator_prompt(monkeypatch):
    """Simulate a later version of Fabula, whose Narrator has a different prompt and default temperature."""
    render_prompt = prompts.render_prompt

    def render_changed(template, *arguments, **values):
        prompt = render_prompt(template, *arguments, **values)
        return prompt._replace(system=f"{prompt.system} Be brief.") if template == "narrator" else prompt

    monkeypatch.setattr(prompts, "render_prompt", render_changed)
    monkeypatch.setattr(Narrator, "temperature", 0.1)
    monkeypatch.setattr(Narrator, "request_version", Narrator.request_version + 1)


async def test_calls_from_earlier_version_are_served_by_id_and_messages_are_compared(provider, monkeypatch):
    provider.respond = lambda request: (
        request.role == "narrator" and len(provider.get_requests("narrator")) == 1 and Answer("?")
    )
    episode = (await stories.run()).episode
    assert (await aio.verify(episode)).earlier_version_calls == 0
    change_narrator_prompt(monkeypatch)
    verdict = await aio.verify(episode)
    assert (verdict.identical, verdict.earlier_version_calls) == (True, 4)
    monkeypatch.setattr(passage, "MAX_CHOICES", 1)
    monkeypatch.setattr(Architect, "request_version", Architect.request_version + 1)
    assert (await aio.verify(episode)).divergence.event == "0.architect.8"


async def test_act_interrupted_by_upgrade_replays(provider, monkeypatch):
    provider.respond = lambda request: stories.is_narrator_turn(request, 2) and Answer("?")
    assert (await stories.run()).status == "failed"
    provider.respond = lambda request: None
    change_narrator_prompt(monkeypatch)
    assert (await aio.resume("last")).status == "completed"
    verdict = await aio.verify("last")
    assert (verdict.divergence, verdict.earlier_version_calls) == (None, 1)


async def test_fork_warns_when_calls_from_earlier_version_cannot_be_reused(monkeypatch, caplog):
    episode = (await aio.run(turns=2)).episode
    await aio.fork(episode, at=2)
    assert caplog.messages == []
    change_narrator_prompt(monkeypatch)
    await aio.fork(episode, at=2)
    assert "An earlier version of Fabula wrote the requests of narrator" in caplog.text


async def test_experiments_do_not_compare_stories_from_two_versions(provider, monkeypatch):
    design = {"models": ["openai/a"], "judges": ["openai/j"], "user": "openai/u", "personas": ["kiln"], "turns": 1}
    await aio.sweep(design)
    await aio.ablate(["kiln"], off=["planning"], turns=1, model=stories.MOCK)
    change_narrator_prompt(monkeypatch)
    assert (await aio.sweep(design | {"judges": ["openai/j", "openai/k"]})).model_calls == 1
    with pytest.raises(BadInput, match=r"earlier version's prompts for narrator.*set seed to 1"):
        await aio.sweep(design | {"models": ["openai/a", "openai/b"]})
    provider.requests.clear()
    await aio.ablate(["kiln"], off=["planning"], turns=1, model=stories.MOCK)
    assert ["<plan>" in request.prompt for request in provider.get_requests("narrator")] == [True, False]


def test_replay_command_reports_requests_from_earlier_version():
    process = subprocess.run([sys.executable, "-m", "fabula", "replay", EXAMPLE], capture_output=True, text=True)
    assert process.returncode == 0 and "is identical" in process.stdout and "from an earlier version" in process.stdout
