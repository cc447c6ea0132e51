"""The values by which a caller can name an episode."""

from typing import Protocol, runtime_checkable

from fabula.bus.errors import BadInput


@runtime_checkable
class HasEpisode(Protocol):
    """Anything whose `episode` is an id, such as a result, a session or one arm of a pair."""

    @property
    def episode(self) -> str: ...


EpisodeName = str | HasEpisode  # a string is an id, a unique prefix of one, or "last"


def get_episode_name(episode: object) -> str:
    """Return the string that the `EpisodeName` `episode` is or has. Raise BadInput for any other value."""
    if not isinstance(name := getattr(episode, "episode", episode), str):
        raise BadInput(f"a {type(episode).__name__} is not an episode; give an id, or a result that has an `episode`")
    return name
