"""One source's rows in one database's outbox. Only this package knows how they are stored."""

from midaz_streaming.outbox.repository.base import START
from midaz_streaming.outbox.repository.delivery import Backlog, OutboxRepository, QueueRow
from midaz_streaming.outbox.repository.encoding import (
    RESERVATION_SECONDS,
    SEND_WINDOW_SECONDS,
    annotate_status,
    compute_sequence,
    escape_error,
    filter_by_status,
    filter_overdue,
    filter_same_ordering_key,
    filter_waiting,
    get_unit_lease_name,
    is_draft,
    is_parked,
    list_topics,
    load_record,
)

__all__ = [
    "RESERVATION_SECONDS",
    "SEND_WINDOW_SECONDS",
    "START",
    "Backlog",
    "OutboxRepository",
    "QueueRow",
    "annotate_status",
    "compute_sequence",
    "escape_error",
    "filter_by_status",
    "filter_overdue",
    "filter_same_ordering_key",
    "filter_waiting",
    "get_unit_lease_name",
    "is_draft",
    "is_parked",
    "list_topics",
    "load_record",
]
