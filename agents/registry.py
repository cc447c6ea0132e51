"""The registry of episode kinds."""

from functools import lru_cache

from fabula.agents.custom_kind import CustomKind
from fabula.agents.kind import STORY, EpisodeKind, StartRequest
from fabula.agents.life.kind import LifeKind
from fabula.agents.program.kind import ProgramKind
from fabula.agents.story.kind import StoryKind
from fabula.agents.team.kind import TeamKind
from fabula.bus.errors import BadInput
from fabula.bus.log.codec import Codec

KINDS: dict[str, EpisodeKind] = {
    kind.name: kind for kind in (StoryKind(), LifeKind(), TeamKind(), ProgramKind(), CustomKind())
}


def register_kind(kind: EpisodeKind) -> None:
    KINDS[kind.name] = kind
    get_codec.cache_clear()


def get_kind(name: str) -> EpisodeKind:
    """Return the kind that a log's `cast` names. Raise BadInput if it is not registered."""
    if name not in KINDS:
        raise BadInput(f"the episode kind {name!r} is unknown; the kinds are {', '.join(KINDS)}, so upgrade Fabula")
    return KINDS[name]


def select_kind(request: StartRequest) -> EpisodeKind:
    """Return the kind that accepts `request`. The default is a story."""
    return next((kind for kind in KINDS.values() if kind.accepts(request)), KINDS[STORY])


@lru_cache(maxsize=16)
def get_codec(kind_name: str) -> Codec:
    """Return the codec for a kind's built-in messages. For an unknown kind, it decodes only the bus's records."""
    return Codec(KINDS[kind_name].messages if kind_name in KINDS else ())


def list_role_names() -> list[str]:
    return list(dict.fromkeys(name for kind in KINDS.values() for name in kind.role_names))
