"""The do(I) interventions, as users write them. In a file, the field `do` names the kind.

`turn` defaults to the turn of the fork's cut, or in a live episode to the next turn.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

Turn = Annotated[int, Meta(ge=0)]
Values = Annotated[dict[str, Any], Meta(min_length=1)]  # by dotted path, such as `story.goal`


class Intervention(Struct, frozen=True, kw_only=True, tag_field="do"):
    turn: Turn | None = None


class TargetedIntervention(Intervention, frozen=True, kw_only=True):
    """Targets the logged event with the id `event`, or what `role` does in a turn."""

    event: str | None = None
    role: str | None = None


class Say(Intervention, frozen=True, tag="say"):
    """Replaces the user's message with `text`."""

    text: str


class Edit(TargetedIntervention, frozen=True, tag="edit"):
    """Sets the fields in `set`, by dotted path, in the message `event`, or in those of `type` that `role` sends."""

    set: Values
    type: str | None = None


class Drop(TargetedIntervention, frozen=True, tag="drop"):
    """Removes the message `event`, or those of `type` that `role` sends."""

    type: str | None = None


class Insert(Intervention, frozen=True, tag="insert"):
    """Sends an additional message of `type`, with `fields`, when the turn opens."""

    type: str
    fields: dict[str, Any] = {}


class Patch(Intervention, frozen=True, tag="patch"):
    """Sets the values in `set`, by dotted path, in the state of `role` when the turn opens."""

    role: str
    set: Values


class World(Intervention, frozen=True, tag="world"):
    """Sets the world variables in `set`, such as `setting.period`."""

    set: Values


class Setting(Intervention, frozen=True, tag="setting"):
    """Changes the settings in `set`, such as `pacing.shift` or `narrator.temperature`."""

    set: Values


class Prompt(Intervention, frozen=True, tag="prompt"):
    """Replaces `find` with `text` in the prompts of `role`. Without `find`, appends `text` to the system prompt."""

    role: str
    text: str
    find: str = ""


class Force(TargetedIntervention, frozen=True, tag="force"):
    """Replaces the answer of the call `event`, or of the call that `role` makes for `purpose`.

    Give either the whole answer as `text`, or in `set` the fields to change in the logged answer.
    """

    text: str | None = None
    set: dict[str, Any] = {}
    purpose: str | None = None


class Resample(TargetedIntervention, frozen=True, tag="resample"):
    """Samples the call `event`, or the calls of `role` for `purpose`, again. Each `draw` has one repeatable answer."""

    draw: Annotated[int, Meta(ge=1)] = 1
    purpose: str | None = None


class Use(Intervention, frozen=True, tag="use"):
    """Fills `role` with `actor`: a built-in name, a model, `module:object`, or from Python the object itself."""

    role: str
    actor: Any


class Off(Intervention, frozen=True, tag="off"):
    """Switches `role` off."""

    role: str


KINDS: dict[str, type[Intervention]] = {
    str(kind.__struct_config__.tag): kind
    for kind in (Say, Edit, Drop, Insert, Patch, World, Setting, Prompt, Force, Resample, Use, Off)
}
