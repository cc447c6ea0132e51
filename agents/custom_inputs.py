"""Parses and validates the initial messages of a custom cast."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from fabula.agents.story_actor import StoryActor
from fabula.agents.user_code import UserCode, import_object
from fabula.agents.validation import ensure_list
from fabula.bus.errors import BadInput
from fabula.bus.log.codec import Codec
from fabula.bus.log.events import Message, get_type_name
from fabula.scenarios.errors import suggest_choices

_REFERENCE = re.compile(r"[\w.]+:[\w.]+")


def build_inputs(sources: Any, actors: Sequence[UserCode]) -> list[Message]:
    """Return the messages for `sources`: messages, `TYPE=JSON`, `TYPE`, or `module:object` for one or more messages.

    Raise BadInput if there are none, or one is invalid or has a class that none of `actors` declares.
    """
    received_types = {get_type_name(item): item for item in _list_declared_types(actors, "acts_on", "hears")}
    choices = f"the cast receives {', '.join(received_types) or 'no message type'}"
    messages = []
    for source in ensure_list(sources):
        if not isinstance(source, str):
            messages.append(source)
        elif _REFERENCE.fullmatch(source.strip()):
            messages += ensure_list(import_object(source.strip()))
        else:
            messages.append(_parse_message(source, received_types))
    if not messages:
        raise BadInput(f"a custom cast needs a first message, as `inputs=TYPE=JSON`; {choices}")
    declared_types = _list_declared_types(actors, "acts_on", "hears", "sends")
    for message in messages:
        type_name = type(message).__name__
        if not isinstance(message, Message):
            description = f"the class {message.__name__}" if isinstance(message, type) else f"a {type_name}"
            raise BadInput(f"`inputs=` contains {description}; give instances of fabula.Message subclasses")
        if type(message) not in declared_types and _has_static_declarations(actors):
            raise BadInput(f"`inputs=` contains a {type_name}, which no actor receives; {choices}")
        try:
            _get_codec(type(message)).round_trip(message)
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            raise BadInput(f"`inputs=` contains an invalid {type_name}: {error}") from None
    return messages


@lru_cache(maxsize=256)
def _get_codec(message_type: type[Message]) -> Codec:
    return Codec([message_type])


def _has_static_declarations(actors: Sequence[UserCode]) -> bool:
    """Return False if the message types of an actor are known only once it is built."""
    values = (getattr(actor, field, None) for actor in actors for field in ("acts_on", "hears", "sends"))
    classes = (actor for actor in actors if isinstance(actor, type))
    has_constructor = any(
        item is not StoryActor and "__init__" in vars(item)
        for actor_type in classes
        for item in actor_type.__mro__[:-1]
    )
    return not has_constructor and all(isinstance(value, tuple | list) for value in values)


def _list_declared_types(actors: Sequence[UserCode], *fields: str) -> list[type[Message]]:
    values = (getattr(actor, field, None) for field in fields for actor in actors)
    return [message_type for value in values if isinstance(value, tuple | list) for message_type in value]


def _parse_message(source: str, types: Mapping[str, type[Message]]) -> Message:
    """Parse `TYPE=JSON` or `TYPE`, where TYPE is the class name or the logged name of one of `types`."""
    name, separator, text = (part.strip() for part in source.partition("="))
    message_type = types.get(name) or next((item for item in types.values() if item.__name__ == name), None)
    if message_type is None:
        choices = suggest_choices(name, [*types, "module:object"])
        raise BadInput(f"`inputs=`: no actor receives the message type {name!r}; {choices}")
    field_names = message_type.__struct_encode_fields__
    usage = f"give {name}=JSON, an object with {f'the fields {", ".join(field_names)}' if field_names else 'no fields'}"
    try:
        fields = msgspec.json.decode(text if separator else "{}", type=dict[str, Any])
        if unknown_names := fields.keys() - {*field_names, message_type.__struct_config__.tag_field}:
            raise BadInput(f"`inputs=`: {name} has no field {min(unknown_names)!r}; {usage}")
        return msgspec.json.decode(msgspec.json.encode(fields), type=message_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(f"`inputs=`: {name}: {error}; {usage}") from None
