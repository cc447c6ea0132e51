"""A role in a cast, and the per-role settings that a log's `Start` event stores."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from fabula.agents.models.choice import ModelChoice
from fabula.agents.story_actor import StoryActor
from fabula.bus.errors import BadInput
from fabula.bus.log.events import RoleSpec, Start, Supervision

OFF, PERSON, SUBSTITUTE = "off", "person", "stand_in"
BRIDGE_VERSION = 2
FALL_BACK, STOP = Supervision(retries=1, then="fall_back"), Supervision(then="stop")


class Role(NamedTuple):
    """The built-in `actors` of a role, by name. The first is the default. An `optional` role can be `off`."""

    actors: Mapping[str, type[StoryActor[Any]]]
    supervision: Supervision = STOP
    optional: bool = True

    @property
    def choices(self) -> list[str]:
        return [*self.actors, OFF] if self.optional else list(self.actors)

    @property
    def model_actor(self) -> str | None:
        """The name of the first built-in actor that calls a model."""
        return next((name for name, actor in self.actors.items() if actor.calls_model), None)


class OriginalEpisode(Struct, frozen=True):
    """The first `length` events of the `episode` that a person played, which a substitute user repeats.

    If `always`, it repeats their inputs even after the story diverges. If `to_the_end`, it continues after their last.
    Otherwise it repeats none after `last_repeated_turn`. A measured fork sets that to its cut, or else an arm that
    stays unchanged would get the person, the other the stand-in, and the effect would measure the difference between
    them.
    """

    episode: str
    length: int
    always: bool = False
    to_the_end: bool = False
    last_repeated_turn: int | None = None

    def may_repeat(self, turn: int) -> bool:
        return self.always or self.last_repeated_turn is None or turn <= self.last_repeated_turn


class RecordedAnswer(Struct, frozen=True, omit_defaults=True):
    """A person's `text` in answer to the team conversation with this `digest`. It is None if they gave no answer."""

    digest: str
    text: str | None = None
    stand_in: bool = False
    has_left: bool = False


class Checkpoint(Struct, frozen=True):
    folder: str
    digest: str


class RoleSettings(Struct, frozen=True, omit_defaults=True):
    """The typed form of a role's `settings` in the log."""

    model: ModelChoice | None = None
    swaps_clients: bool = False  # `model` replaces an AgentChat agent's own clients
    prompt: dict[str, tuple[str, str]] = {}
    words: dict[int, str] = {}  # scripted user messages, by turn
    original: OriginalEpisode | None = None
    checkpoint: Checkpoint | None = None
    fingerprint: str | None = None  # of the user's code, when it took the role
    bridge: int = 1  # the version of the AgentChat bridge, which decides what is recorded and what a turn holds
    keeps_sampling: bool = False  # `model` takes the temperature and other settings of each client that it replaces
    sampling: dict[str, Any] = {}  # a member's settings, which override those of its client or model
    off: dict[int, bool] = {}  # a member is off from the turn that is its key
    answers: tuple[RecordedAnswer, ...] = ()
    user_texts: dict[str, tuple[str, int, str]] = {}  # a program's user message, its occurrence, and its replacement
    stdin: bytes = b""  # a program's standard input
    known_roles: dict[str, str] = {}  # the family of each role that a program's parent has
    selects: Literal["name", "stem", "prefix"] = "name"  # which of a program's roles these settings apply to


_DEFAULT_SETTINGS = RoleSettings()


def get_role_settings(spec: RoleSpec) -> RoleSettings:
    return decode_settings(spec.settings, RoleSettings) if spec.settings else _DEFAULT_SETTINGS


def get_model(spec: RoleSpec) -> ModelChoice | None:
    return get_role_settings(spec).model


def collect_model_ids(starts: Iterable[Start]) -> set[str]:
    return {choice.id for start in starts for spec in start.roles.values() if (choice := get_model(spec))}


def decode_settings[T](settings: dict[str, Any], settings_type: type[T]) -> T:
    """Return `settings` from a log as `settings_type`. Raise BadInput if they are invalid."""
    try:
        return msgspec.convert(settings, settings_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise BadInput(f"the settings in the log's start event are invalid ({error}); export it again") from None
