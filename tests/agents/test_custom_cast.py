import sys

import pytest

from fabula import Actor, BadInput, Message, aio, do
from fabula.agents.messages import Reply
from fabula.cli.episodes import run_episode
from fabula.engine.role_resolver import load_user_code
from support import debate, stories
from support.actors import Done, Go
from support.commands import run_cli
from support.stored_actors import DiceRoller, Roll

MODULE, CAST = "support.debate", "support.debate:CAST"
TRANSCRIPT = [
    (0, "User", 'debate_opened(topic="tea", limit=1)'),
    (1, "pro", "For tea"),
    (1, "con", 'Not For tea (weights={"1":2.0})'),
    (1, "chair", "ruling()"),
]


def list_rows(transcript):
    return [(entry.turn, entry.speaker, entry.text) for entry in transcript]


def test_command_runs_a_cast_prints_its_transcript_and_suggests_a_working_replay(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    override = f"chair={MODULE}:Chair"
    stdout = run_cli("run", "--cast", CAST, "--cast", override, "--input", 'DebateOpened={"topic": "tea"}').stdout
    assert all(f"{speaker}: {text}" in stdout for _, speaker, text in TRANSCRIPT[1:])
    (suggestion,) = (line.partition("#")[0].split() for line in stdout.splitlines() if " replay " in line)
    run_cli(*suggestion[1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["go"]}, "--input needs --cast"),
        ({"actors": [CAST], "turns": 3}, "--turns does not apply to --cast"),
        ({"actors": ["chair"]}, "neither ROLE=module:Actor nor module:CAST"),
        ({"actors": [CAST, CAST]}, "names the role chair twice"),
        ({"actors": [f"{MODULE}:Chair"]}, "is not a mapping of roles to actors; give `actors={ROLE: "),
    ],
)
def test_command_rejects_invalid_cast_flags(options, message):
    with pytest.raises(BadInput, match=message):
        run_episode(**options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "needs a first message.*receives debate_opened, claim, rebuttal"),
        ("debate_opend={}", "did you mean 'debate_opened'"),
        ("claim", "missing required field `text`.*the fields text"),
        ("claim=hello", "malformed.*the fields text"),
        ('claim={"text": 1}', "Expected `str`, got `int`"),
        ('claim={"txt": "a"}', "has no field 'txt'"),
        (f"{MODULE}:Claim", "contains the class Claim"),
        (f"{MODULE}:MISSING", "cannot import"),
        (Go(), "a Go, which no actor receives"),
        (debate.Claim(1), "an invalid Claim"),
    ],
)
async def test_invalid_input_is_rejected_with_its_cause(inputs, message):
    with pytest.raises(BadInput, match=message):
        await aio.run_cast(CAST, inputs)


async def test_transcript_is_the_same_with_and_without_the_code():
    episode, transcripts = (await aio.run_cast(CAST, f"{MODULE}:OPENING")).episode, []
    edit = do.Edit({"text": "For coffee"}, event="1.pro.1")

    def measure(trial):
        transcripts.append(list_rows(trial.transcript))
        return trial.last(debate.Claim).text == "For coffee"

    estimate = await aio.effect(episode, edit, on=measure, pairs=5, allow=CAST)
    assert list_rows((await aio.show(episode)).transcript) == transcripts[0] == TRANSCRIPT
    assert -1 <= estimate.low < estimate.effect == estimate.high == 1
    (pair,) = (await aio.diff((await aio.fork(episode, edit, allow=MODULE)).episode)).transcript
    assert (pair.a[0].text, pair.b[0].text) == ("For tea", "For coffee")


async def test_story_message_in_a_custom_cast_keeps_its_story_entries():
    class Teller(Actor):
        acts_on, sends = (Go,), (Reply, Done)

        async def act(self, state, message, context):
            return [Reply(0, "A door."), Done()]

    episode = (await aio.run_cast({"teller": Teller}, "go")).episode
    assert list_rows(await stories.read_transcript(episode))[1] == (0, "Narrator", "A door.")


async def test_user_message_in_a_story_has_no_entry():
    class Note(Message, frozen=True):
        text: str

    class NoteTaker(Actor):
        acts_on, sends = (Reply,), (Note,)

        async def act(self, state, message, context):
            return [Note("private note")]

    episode = (await aio.run(turns=2, use={"planning": NoteTaker})).episode
    assert await stories.read_bodies(episode, "note")
    assert "private note" not in str(await stories.read_transcript(episode))


@pytest.mark.parametrize("allow", [CAST, MODULE, debate])
async def test_one_allow_covers_a_cast(allow):
    episode = (await aio.run_cast(CAST, debate.OPENING)).episode
    assert (await aio.verify(episode, allow=allow)).divergence is None


async def test_allow_accepts_a_mapping_object():
    actors = {"roller": DiceRoller()}
    episode = (await aio.run_cast(actors, Roll(1))).episode
    assert (await aio.verify(episode, allow=actors)).divergence is None


def test_allowed_module_covers_its_factories_and_no_imported_function():
    assert "support.stored_actors:build_team" in load_user_code("support.stored_actors")
    assert not [name for name in load_user_code(MODULE) if "which" in name]


async def test_allowed_module_never_imports_another_that_the_log_names(tmp_path, monkeypatch):
    (tmp_path / "first_module.py").write_text("CAST = {'roller': 'second_module:DiceRoller'}")
    (tmp_path / "second_module.py").write_text("from support.stored_actors import DiceRoller")
    monkeypatch.syspath_prepend(tmp_path)
    episode = (await aio.run_cast("first_module:CAST", Roll(1))).episode
    del sys.modules["second_module"]

    with pytest.raises(BadInput, match="a log cannot cause an import"):
        await aio.verify(episode, allow="first_module")
    assert "second_module" not in sys.modules
    assert (await aio.verify(episode, allow="first_module:CAST")).divergence is None
