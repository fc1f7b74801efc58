"""JSON on the wire: how values are serialized, and how payloads are encoded and parsed."""

import os
import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from math import isfinite
from typing import Any
from uuid import UUID

import msgspec

from midaz_streaming.exceptions import StreamingError

MAX_BODY_BYTES = 1_048_576

# Group 1 is an escaped backslash or a whole surrogate pair. Any other match is a lone surrogate.
_UNICODE_ESCAPES = re.compile(
    r"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)
_DECODING_ERRORS = (ValueError, ArithmeticError, RecursionError)


class InvalidEvent(StreamingError, ValueError):
    """An event, or a part of one, violates the wire format."""


class UnreadablePayload(InvalidEvent):
    """An event's value is not the JSON that its headers declare."""


def serialize_decimal(value: Decimal | float | str) -> str:
    """Format a number with no exponent and no trailing zeros."""
    number = value if isinstance(value, Decimal) else Decimal(str(value))
    if not number:
        return "0"
    if not number.is_finite() or abs(number.adjusted()) > MAX_BODY_BYTES:
        raise InvalidEvent("a decimal is infinite, NaN or too long to write out")
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def unwrap_enum(value: Any) -> Any:
    """Return the value of an `Enum` member, whose `str()` would be its Python name."""
    return value.value if isinstance(value, Enum) else value


def serialize_time(value: date) -> str:
    """Format a time as RFC 3339 in UTC. A naive value is local time, as it is to Django."""
    if not isinstance(value, datetime):
        return f"{value.isoformat()}T00:00:00Z"
    # msgspec is several times faster than isoformat(), but takes no subclass, such as freezegun's.
    text: str = msgspec.to_builtins(value.astimezone(UTC), enc_hook=datetime.isoformat)
    if value.microsecond:
        return f"{text[:26].rstrip('0')}Z"
    return f"{text[:19]}Z"


def serialize_whole_seconds(value: date) -> str:
    return f"{serialize_time(value)[:19]}Z"


def generate_uuid7(time: datetime, entropy: bytes | None = None) -> str:
    """Return a UUIDv7 for `time`. `entropy` is ten bytes, which are random by default."""
    timestamp = f"{max(0, int(time.timestamp() * 1000)):012x}"
    digits = (entropy or os.urandom(10)).hex()
    variant = "89ab"[int(digits[3], 16) & 3]
    return f"{timestamp[:8]}-{timestamp[8:]}-7{digits[:3]}-{variant}{digits[4:7]}-{digits[7:19]}"


def encode_payload(payload: object) -> bytes:
    """Encode a dict, msgspec struct or dataclass as JSON, or raise `InvalidEvent`."""
    if not (isinstance(payload, Mapping) or _is_record(payload)):
        raise InvalidEvent(f"the payload must be a dict, not {type(payload).__name__}")
    try:
        return msgspec.json.encode(convert_to_json(payload))
    except RecursionError:
        raise InvalidEvent("the payload contains itself or is nested too deeply") from None
    except UnicodeError:
        raise InvalidEvent("the payload holds text that is not valid Unicode") from None


def check_payload_size(body: bytes) -> None:
    if len(body) > MAX_BODY_BYTES:
        raise InvalidEvent(
            f"the payload is too large: {len(body):,} bytes, and the limit is {MAX_BODY_BYTES:,}"
        )


def convert_to_json(value: object) -> Any:
    """Convert a project's value to JSON types, or raise `InvalidEvent`."""
    if value is None or type(value) in (str, int, bool):
        return value
    match value:
        case Mapping():
            if not all(isinstance(key, str | int | UUID) for key in value):
                raise InvalidEvent("the payload is not JSON: the keys of a dict must be text")
            return {str(convert_to_json(key)): convert_to_json(item) for key, item in value.items()}
        case list() | tuple():
            return [convert_to_json(item) for item in value]
        case Decimal():
            return serialize_decimal(value)
        case datetime():
            return serialize_time(value)
        case Enum():
            return convert_to_json(value.value)
        case UUID() | date() | str():
            return str.__str__(str(value))  # An exact str, also for a subclass.
        case float():
            if not isfinite(value):
                raise InvalidEvent("the payload is not JSON: it holds NaN or an infinity")
            return float(value)
        case _ if _is_record(value):
            try:
                fields = msgspec.to_builtins(value, builtin_types=(Decimal, datetime))
            except TypeError as error:
                raise InvalidEvent(f"the payload is not JSON: {error}") from None
            return convert_to_json(fields)
    raise InvalidEvent(f"the payload is not JSON: it holds a {type(value).__name__}")


def _is_record(value: object) -> bool:
    return isinstance(value, msgspec.Struct) or is_dataclass(type(value))


def parse_payload(body: bytes, payload_type: Any = Any) -> Any:
    """Parse JSON as leniently as Lerian's Go consumer, into plain values or a msgspec type."""
    try:
        return msgspec.json.decode(body, type=payload_type)
    except _DECODING_ERRORS:
        pass
    try:
        # Go reads invalid Unicode as U+FFFD, and `null` as a field's zero value.
        text = body.decode(errors="replace")
        repaired = _UNICODE_ESCAPES.sub(lambda match: match[1] or "\ufffd", text).encode()
        if payload_type is not Any:
            repaired = msgspec.json.encode(_remove_nulls(msgspec.Raw(repaired.strip())))
        return msgspec.json.Decoder(payload_type, float_hook=_parse_number).decode(repaired)
    except _DECODING_ERRORS as error:
        # msgspec's message may quote the payload, so only its class is reported.
        expected = "readable JSON" if payload_type is Any else f"a {payload_type.__name__.lower()}"
        raise UnreadablePayload(f"the payload is not {expected} ({type(error).__name__})") from None


def is_strict_json(body: bytes) -> bool:
    """Return whether `body` can be embedded unchanged in another JSON document."""
    try:
        msgspec.json.decode(body.decode(), type=msgspec.Raw)
    except _DECODING_ERRORS:
        return False
    return True


def _parse_number(text: str) -> float | Decimal:
    number = float(text)
    return number if isfinite(number) else Decimal(text)


def _remove_nulls(value: msgspec.Raw) -> object:
    """Remove the keys whose value is `null`, outside `metadata`. Numbers keep their digits."""
    match bytes(value)[:1]:
        case b"[":
            return list(map(_remove_nulls, msgspec.json.decode(value, type=list[msgspec.Raw])))
        case b"{":
            return {
                key: item if key == "metadata" else _remove_nulls(item)
                for key, item in msgspec.json.decode(value, type=dict[str, msgspec.Raw]).items()
                if bytes(item) != b"null"
            }
    return value
