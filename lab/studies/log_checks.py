"""Reads a study story's log: whether the story can be rated, and which boundaries its player set."""

from fabula.agents.messages import Brief, Remembered, Reply, Said
from fabula.agents.roles import get_model
from fabula.bus.log.events import Intervened, RoleSpec
from fabula.bus.log.history import History
from fabula.lab.studies.design import Arm, ExclusionReason


def find_exclusion(history: History, model: str, arm: Arm | None) -> ExclusionReason | None:
    """Return the reason why a rating of the ended story `history` cannot be credited to `model`, if there is one."""
    if any(isinstance(event.body, Intervened) and not event.body.refused for event in history.events):
        return "intervention"
    replies = [event for event in history.messages if isinstance(event.body, Reply)]
    # The Architect writes the opening, which is the last reply if the player left at once.
    roles = {"narrator", *(event.role for event in replies[-1:])}
    if not all(_uses_model(history.start.roles[role], model, arm) for role in roles):
        return "wrong_model"
    if not replies or _has_unresolved_fault(history):
        return "technical_failure"
    return None


def get_boundaries(history: History) -> list[str]:
    """Return the boundaries that the story began with, followed by what the player refused during it."""
    boundaries: list[str] = []
    refusals: list[str] = []
    last_text = ""
    for event in history.messages:
        match event.body:
            case Brief() as brief:
                boundaries = [boundary.text for boundary in brief.boundaries]
            case Said(text=text):
                last_text = text
            case Reply(user_signal="refusal"):
                refusals.append(last_text)  # used if Memory is off, or the story ends before Memory stores it
            case Remembered(profile=profile):
                refusals = list(profile.refusals)
    return boundaries + refusals


def _uses_model(spec: RoleSpec, model: str, arm: Arm | None) -> bool:
    if not (choice := get_model(spec)):
        return False
    return model.casefold() in (choice.alias, choice.id.casefold()) and (not arm or arm["model"] == choice.id)


def _has_unresolved_fault(history: History) -> bool:
    """Return whether the player's last message got no reply, and a fault was logged after that message."""
    is_waiting = has_fault = False
    for event in history.events:
        if isinstance(event.body, Said | Reply):
            is_waiting = isinstance(event.body, Said)
            has_fault = has_fault and is_waiting
        elif is_waiting and event.is_fault and not event.is_message:
            has_fault = True
    return has_fault
