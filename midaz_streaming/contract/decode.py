"""Decodes a Kafka record, or a CloudEvent in the JSON format, as an `Event`."""

import re
from base64 import b64decode
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import msgspec
from cloudevents.core.exceptions import CloudEventValidationError
from cloudevents.core.v1.event import CloudEvent

from midaz_streaming.contract import headers as names
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.serialization import InvalidEvent, serialize_time

_RFC3339 = re.compile(r"\d{4}-\d\d-\d\d[Tt]\d\d:\d\d:\d\d(\.\d+)?([Zz]|[+-]\d\d:\d\d)", re.ASCII)
_STRUCTURED_CONTENT_TYPE = "application/cloudevents+json"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MEMBERS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ATTRIBUTE_DECODER = msgspec.json.Decoder(str | bool | int | None)


def decode_record(
    header_pairs: Iterable[tuple[str, bytes | None]],
    value: bytes | None,
    topic: str,
    key: bytes | None,
    timestamp_ms: int | None = None,
) -> Event:
    """Return the event of a record in binary or structured mode.

    The payload is not parsed, so an invalid one fails only the code that reads `event.data`.
    An event without a time gets `timestamp_ms`, the record's timestamp.

    Raises:
        InvalidEvent: The record is not a valid CloudEvent. The message quotes no payload.
    """
    headers = _decode_headers(header_pairs)
    event = Event(headers, value or b"", topic, (key or b"").decode(errors="replace"))
    if headers.get(names.CONTENT_TYPE, "").lower().startswith(_STRUCTURED_CONTENT_TYPE):
        _unpack_document(event)
    if timestamp_ms is not None and not event.headers.get(names.TIME):
        event.headers[names.TIME] = format_timestamp(timestamp_ms)
    _validate_event(event)
    return event


def decode_document(document: bytes, topic: str = "") -> Event:
    """Return the event of a document in the CloudEvents JSON format, as `structured()` writes it.

    Raises:
        InvalidEvent: `document` is not a valid CloudEvent.
    """
    event = Event({}, document, topic)
    _unpack_document(event)
    _validate_event(event)
    return event


def _unpack_document(event: Event) -> None:
    """Split the CloudEvent in `event.body` into headers and a payload."""
    event.headers.pop(names.CONTENT_TYPE, None)
    try:
        members = _MEMBERS_DECODER.decode(event.body)
        data, data_base64 = members.pop("data", None), members.pop("data_base64", None)
        for name, encoded_value in members.items():
            if (value := _ATTRIBUTE_DECODER.decode(encoded_value)) is not None:
                header = name if name in names.TRACE else names.PREFIX + name
                encoded_text = value.encode() if isinstance(value, str) else bytes(encoded_value)
                event.headers[header] = _decode_header_value(header, encoded_text)
        if data_base64 is not None:
            event.body = b64decode(msgspec.json.decode(data_base64, type=str), validate=True)
        elif data is None:
            event.body = b""
        elif event.is_json or not bytes(data).startswith(b'"'):
            event.body = bytes(data)
        else:
            event.body = msgspec.json.decode(data, type=str).encode()
    except InvalidEvent:
        raise
    except (ValueError, RecursionError) as error:
        # The message of a msgspec error may quote the payload.
        raise InvalidEvent(
            f"the value is not a CloudEvent in the JSON format ({type(error).__name__})"
        ) from None


def format_timestamp(timestamp_ms: int) -> str:
    """Return a Kafka record's timestamp as RFC 3339 text, or "" if it is out of range."""
    try:
        return serialize_time(_EPOCH + timedelta(milliseconds=timestamp_ms))
    except OverflowError:
        return ""


def _validate_event(event: Event) -> None:
    headers = event.headers
    try:
        has_valid_time = _RFC3339.fullmatch(headers.get(names.TIME, "")) and event.time
    except ValueError:
        has_valid_time = None
    if not has_valid_time:
        raise InvalidEvent(f"{names.TIME} is missing, or not an RFC 3339 time")
    _validate_required_attributes(
        # Only the presence of an id matters, so a producer's records share one cache entry.
        "any" if headers.get(names.ID, "").strip() else "",
        headers.get(names.SOURCE, ""),
        headers.get(names.TYPE, ""),
        headers.get(names.SPEC_VERSION, ""),
        event.schema_version,
    )


@lru_cache(maxsize=64)
def _validate_required_attributes(
    event_id: str, source: str, type_name: str, spec_version: str, schema_version: str
) -> None:
    # The SDK generates an attribute that is missing, but rejects one that is empty.
    attributes = {
        "id": event_id,
        "source": source.strip(),
        "type": type_name.strip(),
        "specversion": spec_version,
    }
    try:
        CloudEvent(attributes)
    except CloudEventValidationError as error:
        name, (problem, *_) = next(iter(error.errors.items()))
        raise InvalidEvent(f"{names.PREFIX}{name} is missing or wrong: {problem}") from None
    names.get_major_version(schema_version)


def _decode_headers(header_pairs: Iterable[tuple[str, bytes | None]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, raw_value in dict(header_pairs).items():
        if name.startswith(names.PREFIX) or name in names.TRACE:
            headers[name] = _decode_header_value(name, raw_value)
        elif name.startswith(names.STANDARD_PREFIX):
            header = names.PREFIX + name.removeprefix(names.STANDARD_PREFIX)
            headers.setdefault(header, _decode_header_value(name, raw_value))
        elif name == names.STANDARD_CONTENT_TYPE:
            headers.setdefault(names.CONTENT_TYPE, _decode_header_value(name, raw_value))
    return headers


@lru_cache(maxsize=64)  # Most values repeat from record to record.
def _decode_header_value(name: str, raw_value: bytes | None) -> str:
    if not raw_value:
        return ""
    try:
        value = raw_value.decode()
    except UnicodeError:
        raise InvalidEvent(f"{name} is not UTF-8") from None
    if len(raw_value) <= 64 and value.isprintable():  # No rule rejects such a value.
        return value
    return names.validate_header(name, value)
