"""How an outbox row stores its status, and queryset functions that apply it.

The `due` column, which is the field `available_at`, encodes the status:

    PENDING   a time that has passed, in milliseconds by the database's clock
    RESERVED  a time within the next `RESERVATION_SECONDS`
    BLOCKED   a later time, so that the row is checked again after `BLOCKED_SECONDS`
    DRAFT     `DRAFT_BASE` plus the id of the unit of work
    PARKED    NULL
"""

from functools import reduce
from operator import or_

from django.db import connections
from django.db.models import BigIntegerField, Case, Q, QuerySet, Value, When
from django.db.models.expressions import RawSQL

from midaz_streaming.db.clock import build_time_sql
from midaz_streaming.db.sql import (
    execute_sql,
)
from midaz_streaming.models import OutboxEvent, decode_stored_event
from midaz_streaming.outbox.event_log import SEQUENCE_ID_BITS
from midaz_streaming.outbox.record import OutboxRecord, OutboxStatus
from midaz_streaming.outbox.table import get_outbox_table

RESERVATION_SECONDS = 10
# A writer starts no send in the last seconds of its reservation.
SEND_WINDOW_SECONDS = RESERVATION_SECONDS - 3
BLOCKED_SECONDS = 3600
# A row that is available later than this is blocked, not reserved.
MAX_DELAY_SECONDS = RESERVATION_SECONDS + 1
DRAFT_BASE = 1 << 62
# In conditions, `due + 0` and `LOWER(topic)` keep the planner off the index (topic, due, id).
# A restore may have made a row in flight a draft or parked again, and then it must stay so.
IS_SENDABLE_SQL = f"due + 0 < {DRAFT_BASE}"


def compute_sequence(created: int, row_id: int) -> int:
    """Return a row's `ce-sequence`. A restore reuses ids, so the database's time comes first."""
    return created << SEQUENCE_ID_BITS | row_id % (1 << SEQUENCE_ID_BITS)


def get_unit_lease_name(unit_id: int) -> str:
    """Return the name of the lease by which a unit of work shows that it is still running."""
    return f"open:{DRAFT_BASE + unit_id}"


def is_parked(row: OutboxEvent) -> bool:
    """Return whether `row` has the status PARKED."""
    return row.available_at is None


def is_draft(row: OutboxEvent) -> bool:
    """Return whether `row` has the status DRAFT."""
    return row.available_at is not None and row.available_at >= DRAFT_BASE


def _build_time(using: str, offset_seconds: float = 0) -> RawSQL:
    return RawSQL(build_time_sql(connections[using], offset_seconds), (), BigIntegerField())


def _build_status_conditions(using: str) -> dict[OutboxStatus, Q]:
    now, max_delay = _build_time(using), _build_time(using, MAX_DELAY_SECONDS)
    return {
        OutboxStatus.PENDING: Q(available_at__lte=now),
        OutboxStatus.RESERVED: Q(available_at__gt=now, available_at__lte=max_delay),
        OutboxStatus.BLOCKED: Q(available_at__gt=max_delay, available_at__lt=DRAFT_BASE),
        OutboxStatus.DRAFT: Q(available_at__gte=DRAFT_BASE),
        OutboxStatus.PARKED: Q(available_at=None),
    }


def filter_by_status(rows: QuerySet[OutboxEvent], *statuses: OutboxStatus) -> QuerySet[OutboxEvent]:
    """Return the `rows` that have one of `statuses`."""
    conditions = _build_status_conditions(rows.db)
    return rows.filter(reduce(or_, [conditions[status] for status in statuses]))


def filter_waiting(rows: QuerySet[OutboxEvent]) -> QuerySet[OutboxEvent]:
    """Return the `rows` that are not parked."""
    return rows.filter(available_at__isnull=False)


def filter_overdue(rows: QuerySet[OutboxEvent], seconds: float) -> QuerySet[OutboxEvent]:
    """Return the `rows` that have been pending for longer than `seconds`."""
    return rows.filter(available_at__lt=_build_time(rows.db, -seconds))


def filter_same_ordering_key(
    rows: QuerySet[OutboxEvent], row: OutboxEvent
) -> QuerySet[OutboxEvent]:
    """Return the `rows` that share the topic and the ordering key of `row`."""
    return rows.filter(
        topic=row.topic, ordering_key=row.ordering_key, event_key__startswith=f"{row.resource}."
    )


def annotate_status(rows: QuerySet[OutboxEvent]) -> QuerySet[OutboxEvent]:
    """Give each of `rows` the attribute `status`, which equals an `OutboxStatus`."""
    conditions = _build_status_conditions(rows.db)
    cases = [When(condition, then=Value(status.value)) for status, condition in conditions.items()]
    return rows.annotate(status=Case(*cases))


def load_record(row: OutboxEvent) -> OutboxRecord:
    """Return the record that `row` stores."""
    return OutboxRecord(
        decode_stored_event(row.headers, bytes(row.body), row.topic, row.partition_key),
        row.ordering_key,
        id=row.id,
        schema=row.schema_name,
        mapping_label=row.model_label,
        row_key=row.row_key,
        reason=row.reason,
        error=row.last_error,
        is_draft=is_draft(row),
        sequence=compute_sequence(row.created, row.id),
    )


def list_topics(using: str) -> list[str]:
    """Return the topics that have rows on the database `using`, with one index seek for each."""
    table = get_outbox_table(using).name
    select = f"SELECT topic FROM {table} WHERE topic > %s ORDER BY topic LIMIT 1"
    topics = [""]
    while rows := execute_sql(connections[using], select, topics[-1:]):
        topics.append(rows[0][0])
    return topics[1:]


def escape_error(text: str) -> str:
    """Return `text` in ASCII, which a database of any encoding can store."""
    return text.encode("ascii", "backslashreplace").decode()
