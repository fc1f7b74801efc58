"""Helpers for testing a project that publishes or handles events."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any
from unittest.mock import patch

from django.test import override_settings
lazy from confluent_kafka import Producer

from midaz_streaming.backends.local import MemoryBackend
from midaz_streaming.conf import conf
from midaz_streaming.consumer.inbox import Inbox
from midaz_streaming.consumer.registry import registry
from midaz_streaming.contract import catalog, headers
from midaz_streaming.contract.decode import decode_record
from midaz_streaming.contract.event import Event, build_headers
from midaz_streaming.contract.serialization import encode_payload, generate_uuid7
from midaz_streaming.orm.connections import list_initialized_connections
from midaz_streaming.orm.transactions import simulate_commit, simulate_commits
from midaz_streaming.outbox import process
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.reports import record_unsendable

__all__ = ["Published", "build_event", "capture", "deliver", "embedded_broker"]


class Published:
    """The events of a `capture()` block, in order. It can be read like a list."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._is_open = True

    @property
    def events(self) -> list[Event]:
        """The events so far. Reading it finalizes the drafts of the block."""
        if self._is_open:
            self._collect_events()
        return self._events

    @property
    def keys(self) -> list[str]:
        """The key of each event, such as `transaction.posted`."""
        return [event.key for event in self.events]

    def __iter__(self) -> Iterator[Event]:
        return iter(self.events)

    def __len__(self) -> int:
        return len(self.events)

    def __getitem__(self, index: int) -> Event:
        return self.events[index]

    def assert_published(
        self,
        key: str,
        *,
        subject: object = None,
        tenant_id: str | None = None,
        data: Mapping[str, Any] | None = None,
    ) -> Event:
        """Return the event that matches, and fail unless there is exactly one.

        Args:
            key: An event key, or a pattern such as `transaction.*`.
            subject: The subject that the event must have.
            tenant_id: The tenant that the event must have.
            data: Top-level keys and values that the payload must have.
        """
        __tracebackhide__ = True
        expected_data = build_event("any.event", data).data
        matching_events = [
            event
            for event in self.events
            if catalog.matches_patterns(event.key, [key])
            and (subject is None or event.subject == str(subject))
            and tenant_id in (None, event.tenant_id)
            and all(item in event.data.items() for item in expected_data.items())
        ]
        if len(matching_events) == 1:
            return matching_events[0]
        criteria = {"subject": subject, "tenant_id": tenant_id, "data": expected_data or None}
        terms = "".join(f" {name}={value}" for name, value in criteria.items() if value is not None)
        raise AssertionError(
            f"Expected one {key}{terms}, found {len(matching_events)}. "
            f"{self._describe_events(expected_data)}"
        )

    def assert_nothing_published(self) -> None:
        """Fail if there is any event."""
        __tracebackhide__ = True
        if self.events:
            raise AssertionError(f"Expected no events. {self._describe_events(())}")

    def close(self) -> None:
        """Collect the remaining events, and no later ones."""
        self._collect_events()
        self._is_open = False

    def _describe_events(self, payload_keys: Collection[str]) -> str:
        lines = [
            f"\n  {event.key} subject={event.subject} tenant_id={event.tenant_id}"
            + "".join(f" {name}={event.data.get(name)!r}" for name in payload_keys)
            for event in self._events
        ]
        return f"Published:{''.join(lines) or ' nothing'}"

    def _collect_events(self) -> None:
        """End the unit of work, as the end of a request would."""
        for connection in list_initialized_connections():
            simulate_commit(connection)
        process.flush(0)


@contextmanager
def capture() -> Iterator[Published]:
    """Collect what the block publishes, through the real encoding, with no broker or thread.

    Works with streaming on or off. An event that would be parked fails the test.
    """
    events: list[Event] = []
    errors: list[str] = []

    def collect_error(record: OutboxRecord, **_: Any) -> None:
        errors.append(record.error)

    published = Published(events)
    with ExitStack() as stack:
        stack.enter_context(
            override_settings(
                STREAMING_BACKEND="memory",
                STREAMING_CLOUDEVENTS_SOURCE=conf.source,
                STREAMING_ENABLED=True,
            )
        )
        stack.enter_context(patch.object(MemoryBackend, "events", events))
        record_unsendable.connect(collect_error)
        stack.callback(record_unsendable.disconnect, collect_error)
        stack.enter_context(simulate_commits())
        conf.require_valid_configuration()
        yield published
        published.close()
    if errors:
        raise AssertionError(f"Events would have been parked: {'; '.join(errors)}")


def build_event(
    key: str,
    data: Mapping[str, Any] | None = None,
    *,
    source: str = "ledger",
    subject: object = "",
    tenant_id: str = headers.DEFAULT_TENANT,
    id: str = "",
    schema_version: str = "1.0.0",
) -> Event:
    """Return an event as a consumer would read it from any producer.

    Args:
        key: The event key, such as `transaction.posted`.
        data: The payload.
        source: The name of the producer.
        subject: The id of what the event is about.
        tenant_id: The tenant.
        id: The event id. By default it is a new UUID.
        schema_version: The version of the payload.
    """
    resource, _, name = key.partition(".")
    event_type = catalog.EventType(resource, name, schema_version=schema_version)
    now = datetime.now(UTC)
    event_headers = build_headers(
        event_type, source, id or generate_uuid7(now), now, str(subject), tenant_id
    )
    pairs = [(name, value.encode()) for name, value in event_headers.items()]
    return decode_record(
        pairs, encode_payload(data or {}), headers.get_topic_name(source), tenant_id.encode()
    )


def deliver(event: Event) -> bool:
    """Run the matching handlers as the consumer would, and propagate their exceptions.

    It fails if no handler matches.

    Args:
        event: The event, such as one from `build_event`.

    Returns:
        False if the inbox has the event already, so that no handler ran.
    """
    if not (handlers := registry.find_handlers(event)):
        raise AssertionError(
            f"No handler takes {event.key} {event.schema_version} from {event.source}."
        )
    return bool(Inbox(conf.consumer_group).handle([event], handlers))


@contextmanager
def embedded_broker() -> Iterator[str]:
    """Run librdkafka's mock cluster on loopback, and yield its address.

    Inside the block events go to it, also in Django's test environment.
    """
    with start_mock_cluster() as (address, settings), override_settings(**settings):
        yield address


@contextmanager
def start_mock_cluster() -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the cluster's address, and the settings that connect to it."""
    cluster_owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = cluster_owner.list_topics(timeout=10).brokers.values()
    address = f"{broker.host}:{broker.port}"
    brokers = dict.fromkeys(("STREAMING_BROKERS", "STREAMING_CONSUMER_BROKERS"), address)
    try:
        yield address, {"STREAMING_BACKEND": "kafka", **brokers}
    finally:
        process.close_relays(5)
        cluster_owner.close()
