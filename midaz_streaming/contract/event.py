"""The event that backends send and handlers receive."""

from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from cloudevents.core.exceptions import CloudEventValidationError, CustomExtensionAttributeError
from cloudevents.core.v1.event import CloudEvent
lazy from cloudevents.core.formats.json import JSONFormat

from midaz_streaming.contract import headers as names
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.serialization import (
    InvalidEvent,
    is_strict_json,
    parse_payload,
    serialize_time,
)
lazy from midaz_streaming.contract import midaz
lazy from midaz_streaming.contract.catalog import EventType


class Event(CloudEvent):
    """A CloudEvent held as its Kafka record, and parsed only as far as it is read."""

    #: The record's position on its topic, where that is known.
    partition: int | None = None
    offset: int | None = None

    def __init__(
        self, headers: dict[str, str], body: bytes, topic: str = "", partition_key: str = ""
    ) -> None:
        self.headers = headers
        self.body = body
        self.topic = topic
        self.partition_key = partition_key

    def __repr__(self) -> str:
        return f"<Event {self.key} id={self.id!r} subject={self.subject!r}>"

    @property
    def id(self) -> str:
        return self.headers[names.ID]

    @property
    def source(self) -> str:
        return self.headers[names.SOURCE]

    @property
    def type(self) -> str:
        return self.headers[names.TYPE]

    @cached_property
    def key(self) -> str:
        """`<resource>.<event>`, such as `transaction.posted`."""
        resource, event = self.headers.get(names.RESOURCE_TYPE), self.headers.get(names.EVENT_TYPE)
        return f"{resource}.{event}" if resource and event else ".".join(self.type.split(".")[-2:])

    @property
    def subject(self) -> str:
        return self.headers.get(names.SUBJECT, "")

    @property
    def tenant_id(self) -> str:
        return self.headers.get(names.TENANT, "")

    @property
    def time(self) -> datetime:
        return datetime.fromisoformat(self.headers[names.TIME].upper())

    @property
    def schema_version(self) -> str:
        return self.headers.get(names.SCHEMA_VERSION) or "1.0.0"

    @property
    def sequence(self) -> str:
        """Text that sorts in commit order within an ordering key. Empty if the event has none."""
        return self.headers.get(names.SEQUENCE, "")

    @property
    def repaired(self) -> bool:
        """Whether an audit, a backfill or a snapshot built it afterwards from the stored row."""
        return self.headers.get(names.REPAIRED) == "true"

    @property
    def is_json(self) -> bool:
        return _is_json_content_type(self.headers.get(names.CONTENT_TYPE) or names.JSON)

    @cached_property
    def data(self) -> Any:
        """The parsed payload, or its bytes if it is declared as something other than JSON."""
        return parse_payload(self.body) if self.is_json else self.body

    @cached_property
    def transaction(self) -> midaz.Transaction:
        """The payload of a lifecycle event, with `Decimal` and `datetime` values."""
        if self.key not in STATUS_AFTER:
            raise InvalidEvent(
                f"{self.key} is not a transaction lifecycle event, so it has no "
                "event.transaction. Read event.data instead"
            )
        transaction: midaz.Transaction = parse_payload(self.body, midaz.Transaction)
        return transaction

    @cached_property
    def typed(self) -> Any:
        """The payload of any of Midaz's events, as attributes with `Decimal` and `datetime`."""
        if self.key not in midaz.EVENT_KEYS:
            raise InvalidEvent(
                f"{self.key} is not one of Midaz's events, so it has no event.typed. Read "
                "event.data instead"
            )
        if self.key in STATUS_AFTER:
            return self.transaction
        return parse_payload(self.body, midaz.get_payload_type(self.key))

    def structured(self) -> bytes:
        """The event in the CloudEvents JSON format, with the payload's own bytes."""
        if not (self.is_json and is_strict_json(self.body)):
            return JSONFormat().write(CloudEvent(self._attributes, self.body or None))
        # The SDK writes bytes only as base64, and parsing them for it would round their numbers.
        envelope = JSONFormat().write(_Envelope(self.headers, b""))
        return b'%s, "data": %s}' % (envelope.removesuffix(b"}"), self.body)

    def copy_unparsed(self) -> Event:
        """Return a copy without the cached payload, which a handler may have modified."""
        event = Event(self.headers, self.body, self.topic, self.partition_key)
        event.partition, event.offset = self.partition, self.offset
        return event

    def get_data(self) -> Any:
        """Return `data`, for the CloudEvents SDK."""
        return self.data

    @cached_property
    def _attributes(self) -> dict[str, Any]:  # type: ignore[override]
        # The SDK's getters read this attribute.
        attributes = {
            name: value
            for header, value in self.headers.items()
            if value and (name := _get_attribute_name(header))
        }
        return {**attributes, "time": self.time}


class _Envelope(Event):
    """An event's attributes alone. A new `CloudEvent` would validate them a second time."""

    def get_data(self) -> None:
        return None


@lru_cache(maxsize=64)
def _is_json_content_type(content_type: str) -> bool:
    media_type = content_type.partition(";")[0].strip().lower()
    return bool(JSONFormat.JSON_CONTENT_TYPE_PATTERN.match(media_type))


@lru_cache(maxsize=256)
def _get_attribute_name(header: str) -> str:
    """Return the CloudEvents attribute in `header`, or "" if it holds none with a valid name."""
    if not (header in names.TRACE or header.startswith(names.PREFIX)):
        return ""
    name = header.removeprefix(names.PREFIX)
    try:
        CloudEvent({name: "any", "source": "any", "type": "any"})
    except CloudEventValidationError as error:
        if any(isinstance(cause, CustomExtensionAttributeError) for cause in error.errors[name]):
            return ""
    return name


def build_headers(
    event_type: EventType, source: str, event_id: str, time: datetime, subject: str, tenant: str
) -> dict[str, str]:
    """Return the headers of a new event."""
    headers = {
        names.SPEC_VERSION: "1.0",
        names.ID: event_id,
        names.SOURCE: source,
        names.TYPE: names.get_type_name(source, event_type.event_key),
        names.TIME: serialize_time(time),
        names.SCHEMA_VERSION: event_type.schema_version,
        names.RESOURCE_TYPE: event_type.resource_type,
        names.EVENT_TYPE: event_type.event_type,
        names.CONTENT_TYPE: names.JSON,
    }
    if subject:
        headers[names.SUBJECT] = subject
    if event_type.data_schema:
        headers[names.DATA_SCHEMA] = event_type.data_schema
    if tenant:
        headers[names.TENANT] = tenant
    return headers
