"""Builds a parked event again, after the cause of its error has been corrected."""

from functools import partial

import msgspec
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.capture.builder import (
    STATE_BEFORE,
    PendingEvent,
    build_events,
    finalize_record,
    get_unreadable_error,
)
from midaz_streaming.capture.rebuilding import rebuild_in_scope, rebuild_records
from midaz_streaming.capture.write_context import WriteContext, compose_record
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.contract.catalog import EventType
from midaz_streaming.mapping.base import RowKey, RowSnapshot, RowState, Transition
from midaz_streaming.mapping.reader import RowReader
from midaz_streaming.models import ParkReason
from midaz_streaming.outbox.record import OutboxRecord


def rebuild_parked_record(
    connection: BaseDatabaseWrapper,
    record: OutboxRecord,
    tenant: str | None,
    following: OutboxRecord | None,
) -> list[OutboxRecord]:
    """Return the records that replace `record`. They may be parked again.

    A placeholder gives any number of records, and every other record exactly one.

    Args:
        connection: The connection to the record's database.
        record: The parked record.
        tenant: The tenant to give a record that has none.
        following: The next unreadable record of the same row, if any.
    """
    if record.reason == ParkReason.UNREADABLE and not record.row_key:
        return [record]  # The write's rows are unknown, so it can only be discarded.
    if tenant and not record.event.tenant_id:
        record = _replace_tenant(record, tenant)
    records = [record]
    # A primary key can be the empty string.
    if record.row_key or record.reason in (ParkReason.HOOK, ParkReason.PAYLOAD):
        records = rebuild_in_scope(
            connection, records, partial(_rebuild_record, connection, following)
        )
    elif record.event.tenant_id:
        record.reason = ""
    for result in records:
        if not result.reason:
            result.error = ""
    return records


def _rebuild_record(
    connection: BaseDatabaseWrapper,
    following: OutboxRecord | None,
    reader: RowReader,
    records: list[OutboxRecord],
) -> list[OutboxRecord]:
    """Finalize the committed body if it is usable, and otherwise build it from the current row."""
    [record] = records
    if _is_placeholder(record):
        return _classify_placeholder(connection, reader, record, following)
    if record.event.body and record.reason not in (ParkReason.PAYLOAD, ParkReason.UNREADABLE):
        if not record.event.tenant_id:  # The tenant may be a column that has been corrected.
            [current] = rebuild_records(connection, reader, [record])
            record = _replace_tenant(record, current.event.tenant_id)
        record.reason = "" if record.event.tenant_id else ParkReason.TENANT.value
        finalize_record(connection, record)
        if record.reason != ParkReason.TOO_LARGE:
            return [record]
    [record] = rebuild_records(connection, reader, [record])
    finalize_record(connection, record)
    return [record]


def _classify_placeholder(
    connection: BaseDatabaseWrapper,
    reader: RowReader,
    placeholder: OutboxRecord,
    following: OutboxRecord | None,
) -> list[OutboxRecord]:
    row_key = reader.mapping.key_field.to_python(placeholder.row_key)
    context = WriteContext.from_record(placeholder)
    is_readable = False

    def select_events(snapshots: dict[RowKey, RowSnapshot]) -> list[PendingEvent]:
        nonlocal is_readable
        snapshot = snapshots.get(row_key)
        if snapshot is None or snapshot.state is None:
            placeholder.park(ParkReason.UNREADABLE, get_unreadable_error(snapshot))
            return []
        is_readable = True
        after: RowState | None = snapshot.state
        if following and _is_placeholder(following):
            after = _get_state_before(following)
        before, has_parent = _get_state_before(placeholder), snapshot.parent is not None
        events: list[PendingEvent] = []
        for key, state in reader.mapping.classify_transition(
            Transition(before, after, has_parent=has_parent)
        ):
            # Only the first event keeps the placeholder's id.
            event_context = context._replace(event_id="") if events else context
            events.append(PendingEvent(key, row_key, state, event_context, snapshot))
        return events

    records = build_events(connection, reader, context.scope, [row_key], select_events)
    if records:
        records[0].id = placeholder.id
    return records if is_readable else [placeholder]


def _get_state_before(placeholder: OutboxRecord) -> RowState | None:
    values = placeholder.event.data[STATE_BEFORE]
    return RowState(*values) if values else None


def _is_placeholder(record: OutboxRecord) -> bool:
    return record.event.body.startswith(f'{{"{STATE_BEFORE}"'.encode())


def _replace_tenant(record: OutboxRecord, tenant: str) -> OutboxRecord:
    if not tenant:
        return record
    event = record.event
    resource, name = event.key.split(".")
    data_schema = event.headers.get(headers.DATA_SCHEMA, "")
    event_type = EventType(
        resource, name, schema_version=event.schema_version, data_schema=data_schema
    )
    root_id = event.partition_key if conf.partition_key == "transaction" else ""
    context = WriteContext.from_record(record).with_tenant(tenant)
    composed = compose_record(
        event_type, context, event.subject, event.body, record.ordering_key, root_id
    )
    return msgspec.structs.replace(record, event=composed.event)
