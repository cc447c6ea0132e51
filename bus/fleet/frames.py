"""The wire protocol between an episode's owner and a worker that runs one of its roles."""

from typing import Literal

import msgspec
from msgspec import Struct

from fabula.bus.errors import Blocked, Halt
from fabula.bus.log.codec import Codec, encode
from fabula.bus.log.events import Event, Failure, Fallback, Message, Outcome, get_type_name
from fabula.bus.runtime.context import Draft, PendingCall

PackedMessage = tuple[str, bytes]  # its type name and JSON
PackedHalt = tuple[str, str]  # its code and message
CallStep = Literal["recorded", "reserve", "permit"]  # `find_outcome`, `reserve_call` and `authorize_call`


class _Frame(Struct, tag=True, array_like=True, gc=False):
    id: int  # of the remote act, or in `EndSession` of the session


class SessionSetup(Struct, array_like=True):
    """`start` is the active cast and `overrides` are the interventions that can affect a call, both as JSON."""

    role: str
    start: bytes
    overrides: bytes


class Assign(_Frame):
    """Remember `messages`, which follow the first `message_count` of this session, and act on the last."""

    session_id: int
    setup: SessionSetup | None
    message_count: int
    messages: list[PackedMessage]
    event: Event[None]
    stops: int
    restarts: int
    crash_count: int
    is_live: bool


class Reply(_Frame):
    key: str
    outcome: Outcome | None
    halt: PackedHalt | None


class EndSession(_Frame):
    """Discard the session, and cancel its act if one is running."""


class Ask(_Frame):
    """One step of a call. "permit" identifies it by `key` alone, and carries the `estimate` to log if it is lost."""

    step: CallStep
    key: str
    call: PendingCall | None = None
    estimate: Outcome | None = None


class FinishCall(_Frame, tag="Conclude"):
    key: str
    outcome: Outcome | None
    latency_s: float


class LogFailure(_Frame, tag="Note"):
    failure: Failure


class PublishDraft(_Frame, tag="Drafted"):
    draft: Draft


class Done(_Frame):
    messages: list[PackedMessage]
    fallback: Fallback | None
    halt: PackedHalt | None


class Lost(_Frame):
    """This worker will not complete the act, so the owner must reassign it."""


ToRole = Assign | Reply | EndSession
ToOwner = Ask | FinishCall | LogFailure | PublishDraft | Done | Lost
Frame = ToRole | ToOwner
pack_frames = msgspec.msgpack.Encoder().encode
unpack_frames = msgspec.msgpack.Decoder(list[Frame]).decode


def pack_messages(messages: list[Message]) -> list[PackedMessage]:
    return [(get_type_name(type(message)), encode(message)) for message in messages]


def unpack_messages(codec: Codec, messages: list[PackedMessage]) -> list[Message]:
    return [codec.decode_message(type_name, data) for type_name, data in messages]


def pack_halt(halt: Halt) -> PackedHalt:
    return (halt.code, str(halt))


def unpack_halt(halt: PackedHalt) -> Halt:
    subclasses = (*Halt.__subclasses__(), *Blocked.__subclasses__())
    return {subclass.code: subclass for subclass in subclasses}.get(halt[0], Halt)(halt[1])
