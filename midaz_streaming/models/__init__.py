"""The app's models."""

from midaz_streaming.models.base import QueuedModel, UncachedModel
from midaz_streaming.models.dead_letters import DeadLetterEvent, Resolution
from midaz_streaming.models.event_log import EntryKind, EventLogCheckpoint, EventLogEntry
from midaz_streaming.models.inbox import InboxMark, InboxSnapshot
from midaz_streaming.models.outbox import (
    DeliveryError,
    Lease,
    OutboxEvent,
    ParkReason,
    decode_stored_event,
)

__all__ = [
    "DeadLetterEvent",
    "DeliveryError",
    "EntryKind",
    "EventLogCheckpoint",
    "EventLogEntry",
    "InboxMark",
    "InboxSnapshot",
    "Lease",
    "OutboxEvent",
    "ParkReason",
    "QueuedModel",
    "Resolution",
    "UncachedModel",
    "decode_stored_event",
]
