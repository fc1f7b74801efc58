"""Decodes the messages that confluent-kafka fetched."""

from collections.abc import Collection
from contextlib import suppress

from confluent_kafka import Message

from midaz_streaming.contract.decode import decode_record
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.serialization import InvalidEvent

type HeaderPairs = list[tuple[str, bytes | None]]

# What the client raises for a header name that is not UTF-8.
_HEADER_NAME_ERRORS = (UnicodeError, SystemError)


class SourceMismatchError(InvalidEvent):
    """An event's source is not one of the producers that this service reads."""


def read_event(message: Message, sources: Collection[str]) -> Event:
    """Return the event in `message`, or raise `InvalidEvent` unless it is from one of `sources`."""
    event = decode_message(message)
    if event.source not in sources:
        raise SourceMismatchError(f"{event.source!r} is not in STREAMING_CONSUMER_APPS")
    return event


def decode_message(message: Message) -> Event:
    """Return the event in `message`, with its partition and offset, or raise `InvalidEvent`."""
    try:
        header_pairs = _get_header_pairs(message)
    except _HEADER_NAME_ERRORS:
        raise InvalidEvent("a header's name is not UTF-8") from None
    event = decode_record(
        header_pairs, message.value(), message.topic() or "", message.key(), message.timestamp()[1]
    )
    event.partition, event.offset = message.partition(), message.offset()
    return event


def decode_headers(message: Message) -> HeaderPairs:
    """Return the headers of `message`, or none if one of their names is not UTF-8."""
    with suppress(*_HEADER_NAME_ERRORS):
        return _get_header_pairs(message)
    return []


def _get_header_pairs(message: Message) -> HeaderPairs:
    return message.headers() or []  # type: ignore[return-value]  # Never a dict, when fetched.
