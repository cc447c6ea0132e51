"""The four primitive changes that apply to any cast. Every typed intervention translates to one or more of them."""

from typing import Any

from msgspec import Struct


class _Change(Struct, frozen=True, tag_field="kind", omit_defaults=True):
    pass


class Reconfigure(_Change, frozen=True, tag="reconfigure"):
    """From its turn on, sets `values` by path in the log's `start`. `{turn}` in a path stands for that turn.

    The roles in `fresh` get new actors, which do not act on earlier messages.
    """

    values: dict[str, Any]
    fresh: tuple[str, ...] = ()


class Rewrite(_Change, frozen=True, tag="rewrite"):
    """Sets `fields` in the messages of `type` that `role` sends in its turn, or drops them if `fields` is None.

    `step` and `index` select one message: the one at that index among the messages of `type` sent at that step.
    """

    role: str
    type: str
    fields: dict[str, Any] | None
    step: int | None = None
    index: int | None = None


class Inject(_Change, frozen=True, tag="inject"):
    """Sends `message`, which includes its `type`, when its turn opens."""

    message: dict[str, Any]


class Override(_Change, frozen=True, tag="override"):
    """Answers the calls of `role` in its turn with `text`, or resamples them if `text` is None.

    `occurrence` selects one of several calls with that `purpose`, counted from 1.
    """

    role: str
    purpose: str | None
    text: str | None = None
    draw: int = 0
    occurrence: int | None = None


Change = Reconfigure | Rewrite | Inject | Override
