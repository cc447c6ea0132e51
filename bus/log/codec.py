"""Encodes events as JSON lines, and decodes them."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw

from fabula.bus.errors import BadInput
from fabula.bus.log.events import FORMAT, RECORDS, Body, Event, Message, Patched, get_type_name

MAX_MESSAGE_BYTES = 1_000_000

encode, encode_lines = msgspec.json.Encoder().encode, msgspec.json.Encoder().encode_lines
_decode_envelope = msgspec.json.Decoder(Event[Raw]).decode
_decode_unknown = msgspec.json.Decoder(dict[str, Any]).decode


class _Versioned(msgspec.Struct):
    format: int = FORMAT


def check_format(version: int) -> None:
    if version > FORMAT:
        raise BadInput(f"the log has format {version}, and this Fabula reads up to format {FORMAT}; upgrade Fabula")


class Codec:
    """Decodes the runtime's records and `message_types`."""

    def __init__(self, message_types: Iterable[type[Message]] = ()) -> None:
        self.types: dict[str, type[Body]] = {}
        self._decoders: dict[str, Any] = {}
        body_types: list[type[Body]] = [*RECORDS, Patched, *message_types]
        for body_type in dict.fromkeys(body_types):
            name = get_type_name(body_type)
            if self.types.setdefault(name, body_type) is not body_type:
                raise BadInput(f"two message classes are both logged as {name!r}; rename one of them")
            self._decoders[name] = msgspec.json.Decoder(body_type).decode

    def decode(self, line: bytes) -> Event[Any]:
        envelope = _decode_envelope(line)
        if envelope.type in ("start", "forked"):
            check_format(msgspec.json.decode(envelope.body, type=_Versioned).format)
        body = self._decoders.get(envelope.type, _decode_unknown)(envelope.body)
        return msgspec.structs.replace(envelope, body=body)

    def build_message(self, fields: dict[str, Any]) -> Message:
        """Convert `fields`, which include `type`, to a message. Raise BadInput if they are invalid."""
        message_type = self.types.get(fields.get("type", ""))
        if not (message_type and issubclass(message_type, Message)):
            raise BadInput(f"no actor of this cast knows a message of the type {fields.get('type')!r}")
        try:
            return msgspec.convert(fields, message_type, strict=False)
        except msgspec.ValidationError as error:
            field_names = ", ".join(message_type.__struct_fields__)
            raise BadInput(f"{fields['type']}: {error}; its fields are {field_names}") from None

    def round_trip(self, message: Message) -> Message:
        """Encode and decode `message`, so that live and resumed actors receive the same value."""
        data = encode(message)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message of {len(data):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
        decoded: Message = self._decoders[get_type_name(type(message))](data)
        return decoded

    def decode_message(self, type_name: str, data: bytes) -> Message:
        message: Message = self._decoders[type_name](data)
        return message
