"""`tag`, and the --tag option of the commands that create episodes."""

from typing import Annotated

from typer import Argument, Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.process import run_async
from fabula.cli.terminal import print_json, print_line
lazy from fabula.api.storage import tag
lazy from fabula.bus.log.events import format_tags
lazy from fabula.engine.tags import TagValue, parse_tag_value

_TYPE_HELP = "A JSON number or boolean keeps its type."

Tags = Annotated[
    list[str] | None, Option("--tag", metavar="KEY=VALUE", help=f"Label the episode. {_TYPE_HELP} Repeatable.")
]


def tag_episode(
    episode: options.Episode,
    tags: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help=f"The tags to set. {_TYPE_HELP}")] = None,
    remove: Annotated[list[str] | None, Option(metavar="KEY", help="Remove this tag. Repeatable.")] = None,
    json: options.Json = False,
) -> None:
    """Set or remove the tags of an episode, even a running or archived one."""
    if malformed := [pair for pair in tags or () if not all(map(str.strip, pair.partition("=")))]:
        raise BadInput(f"{malformed[0][:80]!r} is not KEY=VALUE; write it like version=3, or give --remove KEY")
    result = run_async(tag(episode, parse_tags(tags), remove=remove or ()))
    print_json(result) if json else print_line(f"Tags of {result.episode}: {format_tags(result.tags) or 'none'}")


def parse_tags(pairs: list[str] | None) -> dict[str, TagValue]:
    """Return KEY=VALUE `pairs` as tags. Raise BadInput if one is malformed or repeats a key."""
    return {key: parse_tag_value(value) for key, value in options.parse_tags(pairs).items()}
