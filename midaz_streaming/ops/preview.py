"""Describes one tracked row: the event that it would publish, and the timeline of its events."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db import connections, router

from midaz_streaming.capture.builder import (
    PendingEvent,
    build_events,
    compute_ordering_key,
    read_in_scope,
)
from midaz_streaming.capture.write_context import WriteContext
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.mapping.base import TENANT, RowKey, RowSnapshot, RowState
from midaz_streaming.mapping.reader import RowReader
from midaz_streaming.mapping.registry import get_mappings_for_resource, get_reader
from midaz_streaming.ops import tenants
from midaz_streaming.ops.lookup import EventLookup, EventState, StoredKey, TimelineEvent
from midaz_streaming.outbox import table
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.redaction import describe_error
from midaz_streaming.tenancy import TenantScopeError

_UNSENT_FIELDS = ("event_id", "event_key", "attempts", "reason", "last_error")


class RowLookupError(StreamingError):
    """The row can't be read, or neither it nor any event of it exists."""


class _Preview(NamedTuple):
    # None if the row's state implies no event.
    event_key: str | None
    record: OutboxRecord


def describe_row(
    resource: str, row_id: str, using: str | None, tenant: str | None
) -> dict[str, Any]:
    """Return what `streaming_status --row` prints. A deleted row has only a timeline.

    Raises:
        RowLookupError: The row can't be read, or is unknown.
    """
    mappings = get_mappings_for_resource(resource)
    deleted_row_report = None
    for mapping in mappings:
        alias = using or router.db_for_write(mapping.model)
        reader = get_reader(mapping, alias)
        context = _build_context(reader, alias, tenant)
        preview = _build_preview(reader, alias, context, row_id)
        report = _describe_preview(preview, has_tenant=TENANT in mapping.columns or bool(tenant))
        report |= _describe_timeline(reader, alias, context, row_id, preview)
        if preview is not None:
            return report
        if report["timeline"]:
            deleted_row_report = report
    if deleted_row_report is None:
        labels = " or ".join(dict.fromkeys(mapping.model._meta.label for mapping in mappings))
        raise RowLookupError(f"No {labels} has the id {row_id!r}, and no event has that subject.")
    return deleted_row_report


def _build_context(reader: RowReader, using: str, tenant: str | None) -> WriteContext:
    context = WriteContext(datetime.now(UTC), {})
    if reader.per_schema or conf.tenant_context:
        if tenant is None:
            raise ImproperlyConfigured("Each tenant has its own rows. Name one with --tenant.")
        [context] = tenants.build_write_contexts(reader, using, [tenant])
    elif TENANT not in reader.mapping.columns:
        context = context.with_tenant(tenant or headers.DEFAULT_TENANT)
    return context


def _build_preview(
    reader: RowReader, using: str, context: WriteContext, row_id: str
) -> _Preview | None:
    mapping, connection = reader.mapping, connections[using]
    implied_keys: list[str] = []

    def find_row_keys() -> list[RowKey]:
        rows = mapping.get_queryset(using).alias(streamed=mapping.columns["id"].expression)
        try:
            return list(
                rows.filter(streamed=row_id).values_list(mapping.key_field.attname, flat=True)[:1]
            )
        except ValidationError, ValueError:
            return []

    def select_events(snapshots: dict[RowKey, RowSnapshot]) -> Sequence[PendingEvent]:
        events = []
        for row_key, snapshot in snapshots.items():
            implied_keys.extend(mapping.infer_event_keys(snapshot))
            event_key = next(iter(implied_keys), mapping.get_placeholder_event_key(created=True))
            state = snapshot.state or RowState("")
            events.append(PendingEvent(event_key, row_key, state, context, snapshot))
        return events

    try:
        row_keys = read_in_scope(connection, reader, context.scope, find_row_keys)
        records = build_events(connection, reader, context.scope, row_keys, select_events)
    except TenantScopeError as error:
        raise RowLookupError(f"The row can't be read: {describe_error(error.error)}") from error
    return _Preview(next(iter(implied_keys), None), records[0]) if records else None


def _describe_preview(preview: _Preview | None, has_tenant: bool) -> dict[str, Any]:
    if preview is None:
        return dict.fromkeys(("fact", "tenant", "problem", "payload"))
    record = preview.record
    return {
        "fact": preview.event_key,
        "tenant": record.event.tenant_id if has_tenant else None,
        "problem": record.error or None,
        "payload": None if record.reason else msgspec.json.decode(record.event.body),
    }


def _describe_timeline(
    reader: RowReader, using: str, context: WriteContext, row_id: str, preview: _Preview | None
) -> dict[str, Any]:
    if not (table.can_hold_outbox(using) and table.is_migrated(connections[using])):
        return {"unsent": [], "published": None, "timeline": []}
    if preview is None:
        key_hash = compute_ordering_key(reader, context, row_id)
    else:
        event = preview.record.event
        key_hash = preview.record.ordering_key
        row_id = event.headers.get(headers.ROW, event.subject)
    resource = reader.mapping.tracked.resource
    schema = context.schema if reader.per_schema else ""
    lookup = EventLookup(using, schema, resource, context.scope.tenant)
    timeline = lookup.build_timeline(row_id, [StoredKey(resource, key_hash)])

    # The timeline also has other rows' events, such as those of a transaction's reversals.
    own_states = {
        TimelineEvent.from_entry(entry).state
        for entry in timeline.entries
        if (entry.row_id or entry.subject) in (row_id, row_id.lower())
    }
    is_published: bool | None = EventState.DELIVERED in own_states
    if not own_states and not lookup.has_full_history():
        is_published = None
    return {
        "unsent": [
            {name: getattr(row, name) for name in _UNSENT_FIELDS} for row in timeline.unsent_rows
        ],
        "published": is_published,
        "timeline": [event.serialize() for event in timeline.list_events()],
    }
