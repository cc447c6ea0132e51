"""`Scene`: the story so far, as a fold over messages that several actors use as their state."""

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.messages import ArtifactUsed, Brief, IntakeAnswered, Pace, Plan, Remembered, Reply, Said, World
from fabula.agents.transcript import Entry, build_entries
from fabula.bus.log.events import Message

_MAX_ENTRIES_PER_EXCHANGE = 16  # bounds `recent` even if the user sends unlimited `ArtifactUsed` messages


class Scene(Struct, frozen=True):
    """A field keeps its default unless the actor receives the message that sets it."""

    brief: Brief = Brief("")
    intake: tuple[tuple[str, str], ...] = ()
    world: World | None = None
    turn: int = 0
    act: int = 1
    said: Said = Said("")
    recent: tuple[Entry, ...] = ()
    memory: Remembered = Remembered()
    plan: Plan | None = None
    pace: Pace | None = None

    def apply_message(self, message: Message, exchange_count: int | None) -> Scene:
        """Return the scene after `message`. `recent` keeps the last `exchange_count` exchanges, or all if None."""
        scene = self._update_fields(message)
        turn = scene.turn + isinstance(message, ArtifactUsed)  # an artifact action belongs to the next turn
        if not (entries := build_entries(message, turn)):
            return scene
        recent = scene.recent + entries
        if exchange_count is not None:
            if isinstance(message, Said) and scene.recent and scene.recent[-1].kind == "user":
                recent = scene.recent[:-1] + entries  # the new input replaces an unanswered one
            kept = [entry for entry in recent if entry.turn >= scene.turn - exchange_count]
            recent = tuple(kept[-(exchange_count + 1) * _MAX_ENTRIES_PER_EXCHANGE :])
        return replace(scene, recent=recent)

    def _update_fields(self, message: Message) -> Scene:
        match message:
            case Brief():
                return replace(self, brief=message)
            case IntakeAnswered(answers=answers, keywords=keywords):
                brief = replace(self.brief, keywords=tuple(dict.fromkeys(self.brief.keywords + keywords)))
                return replace(self, brief=brief, intake=answers)
            case World():
                return replace(self, world=message)
            case Said():
                return replace(self, turn=self.turn + 1, said=message)
            case Reply(changes=changes):
                act = self.act + any(change.kind == "act" for change in changes)
                last_act = len(self.world.acts) if self.world else act
                return replace(self, act=min(act, last_act), plan=None, pace=None)
            case Remembered():
                return replace(self, memory=message)
            case Plan():
                return replace(self, plan=message)
            case Pace():
                return replace(self, pace=message)
        return replace(self, turn=self.turn + 1) if message.opens_turn else self
