"""Reports the outcome of events to logs, metrics and signal receivers."""

import logging
from collections.abc import Sequence

import msgspec
from django.dispatch import Signal

from midaz_streaming import signals, telemetry
from midaz_streaming.contract.event import Event
from midaz_streaming.models import OutboxEvent
from midaz_streaming.outbox.record import OutboxRecord

logger = logging.getLogger("midaz_streaming")

# Internal. Sent with `record` for each event that is parked, or dropped as unsendable, at a commit.
record_unsendable = Signal()


class DeliveryReport(msgspec.Struct, gc=False):
    """The backend's result for one record, and its `monotonic()` time."""

    record: OutboxRecord
    error: Exception | None
    reported_at: float


def report_deliveries(topic: str, reports: Sequence[DeliveryReport]) -> None:
    """Record the metrics of `reports`, and send `event_delivered` for each success."""
    delivered = [report for report in reports if report.error is None]
    failed = [report for report in reports if report.error is not None]
    for outcome, group in (("produced", delivered), ("failed", failed)):
        if group:
            durations = [report.reported_at - report.record.sent_at for report in group]
            telemetry.record_emit_durations(topic, outcome, durations)
    if signals.event_delivered.has_listeners(OutboxEvent):
        for report in delivered:
            signals.event_delivered.send_robust(OutboxEvent, event=report.record.event)


def report_unsendable(record: OutboxRecord, stored: bool) -> None:
    """Report a record that has a `reason`: as parked if it is `stored`, and else as dropped."""
    record_unsendable.send(OutboxRecord, record=record)
    if stored:
        report_parked(record.event, record.reason)
    else:
        report_dropped(record.event, record.reason)


def report_parked(event: Event, reason: str) -> None:
    """Log that `event` is parked for `reason`, and send `event_parked`."""
    logger.error(
        "Parked %s %s (%s): it is kept, but not sent until you requeue it. streaming_status says "
        "what to fix.",
        event.key,
        event.id,
        reason,
    )
    signals.event_parked.send_robust(OutboxEvent, event=event, reason=reason)


def report_dropped(event: Event, cause: str) -> None:
    """Log and count an `event` that best effort has lost."""
    logger.error("Dropped %s %s, with no outbox to retry it from: %s", event.key, event.id, cause)
    telemetry.increment_counter("streaming_dropped_total", topic=event.topic)
