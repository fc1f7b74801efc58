"""An outbox row in memory, and the statuses that a row can have."""

from enum import StrEnum
from math import inf

import msgspec

from midaz_streaming.contract.event import Event
from midaz_streaming.models import ParkReason
from midaz_streaming.redaction import describe_error


class OutboxStatus(StrEnum):
    """Who may send an outbox row. `outbox.repository` defines how each status is stored."""

    PENDING = "pending"  # The poller.
    RESERVED = "reserved"  # Its writer, or the poller after a retry delay.
    BLOCKED = "blocked"  # Nobody, until an earlier parked row is requeued or discarded.
    DRAFT = "draft"  # Nobody, until its payload is final.
    PARKED = "parked"  # Nobody, until it is requeued.


class OutboxRecord(msgspec.Struct, eq=False, gc=False):
    """An event, with what the outbox stores beside it."""

    event: Event
    ordering_key: int
    id: int = 0
    # The tenant schema of the write.
    schema: str = ""
    # The tracked row, which is kept only until the payload is final.
    mapping_label: str = ""
    row_key: str = ""
    # The `ParkReason` of a parked record, and the error that caused it.
    reason: str = ""
    error: str = ""
    is_draft: bool = False
    # Set on a draft that was read: its unit of work, and its age by the database's clock.
    unit_id: int = 0
    age_seconds: float = 0
    # The value of `ce-sequence`. It is known once the row has been read.
    sequence: int = 0
    # The digest that is stored with a final payload. Storage formats 1 and 2 have none.
    digest: bytes | None = None

    # The remaining fields are the sender's, and are not stored.
    # The `monotonic()` time until which the writer may send the record. A polled one has no limit.
    reserved_until: float = inf
    sent_at: float = 0
    resource: str = ""
    # The ordering key in the event log, which also covers the source and the resource.
    entry_key: int = 0
    # The next record of the ordering key, to be sent when this one is acknowledged.
    successor: OutboxRecord | None = None

    def park(self, reason: ParkReason, error: Exception) -> None:
        """Mark the record as unsendable because of `error`."""
        self.reason, self.error = reason.value, describe_error(error)
