"""Lists the forks of an episode: each cut with each intervention, and the change that mirrors it in the oracle."""

from typing import NamedTuple

from fabula import do
from support.differential.model import build_ledger
from support.differential.oracle import OTHER_MODEL, OTHER_TEMPERATURE, Change, Position
from support.differential.teams import SELECTOR

TARGETED_KINDS = ("edit", "force_model", "force_tool", "resample")
KINDS = ("none", "say", *TARGETED_KINDS, "prompt", "swap_model", "setting", "swap_agent", "off", "swap_team")


class Case(NamedTuple):
    at: int | str
    interventions: list
    change: Change

    def __str__(self):
        return f"{self.change.kind} at {self.at}, target {self.change.target}"


def list_cases(events, second_team, second_bob):
    """`events` are the calls and messages of the parent. They define only the cuts and targets, never an outcome."""
    untargeted = {
        "none": [],
        "prompt": [do.Prompt("bob", "Be brief.")],
        "swap_model": [do.Use("bob", f"openai/{OTHER_MODEL}")],
        "setting": [do.Setting({"bob.temperature": OTHER_TEMPERATURE})],
        "swap_agent": [do.Use("bob", second_bob)],
        "off": [do.Off("bob")],
        "swap_team": [do.Use("team", second_team)],
    }
    cuts = [(turn, turn, frozenset()) for turn in range(events[-1].turn + 1)]
    cuts += [(event.id, event.turn, _list_kept_positions(events, event)) for event in events]
    cases = [Case(0, [do.Say("Plan a feast")], Change("say", 0, text="Plan a feast"))]
    for at, turn, kept in cuts:
        cases += (Case(at, items, Change(kind, turn, kept, text="Be brief.")) for kind, items in untargeted.items())
    for event in events:
        for kind, text, intervention in _list_targeted_interventions(event):
            for at, kept in ((event.id, _list_kept_positions(events, event)), (event.turn, frozenset())):
                cases.append(Case(at, [intervention], Change(kind, event.turn, kept, _get_position(event), text)))
    return cases


def _get_position(event):
    if event.type == "spoke":
        return Position(event.turn, event.body.source)
    return Position(event.turn, event.body.purpose, event.body.occurrence)


def _list_kept_positions(events, cut_event):
    """A cut keeps the earlier calls of its turn. The model call whose answer became a message counts as the message."""
    calls = [
        event for event in events[: events.index(cut_event)] if (event.type, event.turn) == ("call", cut_event.turn)
    ]
    if cut_event.type == "spoke":
        own_calls = [call for call in calls if call.body.member == cut_event.body.acting_role]
        calls = [call for call in calls if not ([call] == own_calls[-1:] and "messages" in call.body.texts)]
    return frozenset(map(_get_position, calls))


def _list_targeted_interventions(event):
    body = event.body
    if event.type == "spoke":
        text = '{"finding":"edited"}' if body.text.startswith('{"finding"') else "Edited text"
        yield "edit", text, do.Edit({"text": text}, event=event.id)
    elif "messages" in body.texts:
        text = "cid" if body.purpose == SELECTOR else "Forced answer"
        if body.outcome.text.startswith("{"):
            text = build_ledger("ann", text) if "next_speaker" in body.outcome.text else '{"finding": "forced"}'
        yield "force_model", text, do.Force(event=event.id, text=text)
        yield "resample", "", do.Resample(event=event.id)
    elif ".memory" not in body.purpose:  # the oracle does not intercept a memory
        yield "force_tool", "Forced result", do.Force(event=event.id, text="Forced result")
