"""Sends a `hub.test` event from the current process, to test a subscription."""

from collections.abc import Sequence
from datetime import UTC, datetime

from midaz_streaming.conf import conf
from midaz_streaming.contract.catalog import EventType
from midaz_streaming.contract.event import Event, build_headers
from midaz_streaming.contract.serialization import generate_uuid7
from midaz_streaming.hub.matching import EventFilter, build_deliveries
from midaz_streaming.hub.models import Subscription
from midaz_streaming.hub.repository import insert_deliveries
from midaz_streaming.hub.sinks import PULL, Message, Result
lazy from midaz_streaming.hub.sender import send_immediately


def send_test_events(subscriptions: Sequence[Subscription]) -> list[Result]:
    """Send one test event to each subscription, concurrently, and return the results in order."""
    results: dict[Subscription, Result] = {}
    messages: dict[Subscription, Message] = {}
    for subscription in subscriptions:
        event = _build_test_event(subscription)
        if not subscription.is_decrypted:
            text = "No key in STREAMING_HUB_ENCRYPTION_KEYS decrypts this subscription"
            results[subscription] = Result(text)
        elif subscription.sink == PULL:
            using = subscription.get_database()
            filters = {event.tenant_id: [EventFilter(subscription.id, "", '["*"]')]}
            insert_deliveries(using, build_deliveries(using, [event], filters))
            results[subscription] = Result("Queued for GET /v1/events", delivered=True)
        else:
            body = event.structured()
            messages[subscription] = Message(0, 0, event.source, event.id, event.key, body)
    results.update(zip(messages, send_immediately(list(messages.items())), strict=True))
    return [results[subscription] for subscription in subscriptions]


def _build_test_event(subscription: Subscription) -> Event:
    now = datetime.now(UTC)
    source = subscription.source or conf.source
    event_type = EventType("hub", "test")
    headers = build_headers(
        event_type, source, generate_uuid7(now), now, "", subscription.tenant_id
    )
    return Event(headers, b"{}")
