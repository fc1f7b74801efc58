"""Publishes a Django model's transaction lifecycle to Kafka, as Midaz CloudEvents."""

# These imports are lazy because Django imports this package before models may be imported.
lazy from midaz_streaming.capture.publish import publish
lazy from midaz_streaming.capture.unit_of_work import unit_of_work
lazy from midaz_streaming.capture.watch import watch
lazy from midaz_streaming.consumer.registry import DeadLetter, handler
lazy from midaz_streaming.context import suppress, tenant
lazy from midaz_streaming.contract.catalog import EventType, register
lazy from midaz_streaming.contract.event import Event
lazy from midaz_streaming.contract.serialization import InvalidEvent
lazy from midaz_streaming.exceptions import StreamingError
lazy from midaz_streaming.mapping.declarations import track
lazy from midaz_streaming.mapping.serializers import register_serializer
lazy from midaz_streaming.outbox.process import flush

__all__ = [
    "DeadLetter",
    "Event",
    "EventType",
    "InvalidEvent",
    "StreamingError",
    "flush",
    "handler",
    "publish",
    "register",
    "register_serializer",
    "suppress",
    "tenant",
    "track",
    "unit_of_work",
    "watch",
]
