"""Reads rows, builds their events and runs the payload hook.

An event that can't be sent is returned as a parked record; it never raises.
"""

from collections.abc import Callable, Collection, Sequence

import msgspec
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming import tenancy
from midaz_streaming.capture.write_context import WriteContext, compose_record, validate_subject
from midaz_streaming.conf import conf
from midaz_streaming.context import convert_to_text
from midaz_streaming.contract import headers
from midaz_streaming.contract.ordering import hash_ordering_key
from midaz_streaming.contract.serialization import InvalidEvent, check_payload_size, encode_payload
from midaz_streaming.db.capabilities import can_store_value
from midaz_streaming.mapping.base import TENANT, RowKey, RowSnapshot, RowState
from midaz_streaming.mapping.reader import RowReader
from midaz_streaming.mapping.registry import get_mapping_by_label
from midaz_streaming.models import ParkReason
from midaz_streaming.orm.connections import SavepointRolledBack, call_in_savepoint
from midaz_streaming.outbox.record import OutboxRecord

# The only key in the body of a placeholder.
STATE_BEFORE = "stateBefore"


class PendingEvent(msgspec.Struct):
    """An event that has been classified, and has no payload yet."""

    key: str
    row_key: RowKey
    state: RowState
    context: WriteContext
    snapshot: RowSnapshot
    # `snapshot` was read before the row was deleted, and already has its lists.
    is_deleted: bool = False
    is_draft: bool = False


def build_events(
    connection: BaseDatabaseWrapper,
    reader: RowReader,
    scope: tenancy.TenantScope,
    row_keys: Collection[RowKey],
    select_events: Callable[[dict[RowKey, RowSnapshot]], Sequence[PendingEvent]],
    *,
    expects_events: bool = False,
) -> list[OutboxRecord]:
    """Read rows in a tenant's scope, and return one record for each selected event.

    Args:
        connection: The connection to read with.
        reader: The reader of the rows' mapping.
        scope: The scope of the reads and of the payload hook.
        row_keys: The primary keys of the rows.
        select_events: Given the rows that exist, returns the events to build.
        expects_events: Read the lists with the rows, which can save a statement. Otherwise they
            are read only for the rows that have an event.

    Raises:
        TenantScopeError: The rows can't be read in `scope`.
    """

    def read_and_build() -> list[OutboxRecord]:
        read = reader.read_snapshots if expects_events else reader.read_rows
        events = select_events(read(connection, row_keys))
        if reader.mapping.collections:
            snapshots = {event.row_key: event.snapshot for event in events if not event.is_deleted}
            reader.load_collections(connection, snapshots)
        return build_records(connection, reader, events, finalize=True)

    return read_in_scope(connection, reader, scope, read_and_build)


def read_in_scope[T](
    connection: BaseDatabaseWrapper,
    reader: RowReader,
    scope: tenancy.TenantScope,
    function: Callable[[], T],
) -> T:
    """Call `function` in `scope`, in a savepoint if that runs the project's tenant context.

    Raises:
        TenantScopeError: The tenant context is missing, or it or `function` raised inside it.
    """

    def enter_and_call() -> T:
        with tenancy.enter_tenant_scope(connection, scope):
            return function()

    if reader.missing_context:
        raise tenancy.TenantScopeError(ImproperlyConfigured(reader.missing_context))
    if not conf.tenant_context:
        return enter_and_call() if scope.schema else function()
    try:
        return call_in_savepoint(connection, enter_and_call)
    except SavepointRolledBack as failure:
        raise tenancy.TenantScopeError(failure.error) from failure.error


def build_records(
    connection: BaseDatabaseWrapper,
    reader: RowReader,
    events: Sequence[PendingEvent],
    *,
    finalize: bool = False,
) -> list[OutboxRecord]:
    """Return one record for each of `events`, whose snapshots must have their lists.

    Call it in the tenant's scope. With `finalize`, each event that is not a draft is finalized.
    """
    parent_ids = {event.snapshot.parent for event in events} - {None}
    ancestries = reader.read_ancestries(connection, parent_ids) if parent_ids else {}
    records = []
    for event in events:
        record = _build_record(reader, event, ancestries)
        if not can_store_value(connection, record.event.body):
            record.park(ParkReason.TOO_LARGE, InvalidEvent("the payload is too large to store"))
            record.event.body = b""
        if event.is_draft:
            mark_as_draft(record)
        elif finalize:
            finalize_record(connection, record)
        records.append(record)
    return records


def _build_record(
    reader: RowReader, event: PendingEvent, ancestries: dict[object, list[str]]
) -> OutboxRecord:
    mapping, context, snapshot = reader.mapping, event.context, event.snapshot
    if TENANT in mapping.columns:
        row_context = context.with_tenant(snapshot.tenant)
        if row_context.tenant or not context.tenant:
            context = row_context
    subject, body, payload_error = "", b"", None
    try:
        subject = validate_subject(convert_to_text(snapshot.id))
        payload = mapping.build_payload(event.key, snapshot, event.state, context.time)
        custom_subject = mapping.get_custom_subject(event.key, payload)
        if custom_subject is not None:
            context = context._replace(extensions=(*context.extensions, (headers.ROW, subject)))
            subject = validate_subject(custom_subject)
        body = msgspec.json.encode(payload)
    except Exception as error:
        payload_error = error
    root_id = subject if snapshot.parent is None else ancestries[snapshot.parent][-1]
    ordering_key = compute_ordering_key(reader, context, root_id)
    event_type = mapping.event_types[event.key]
    record = compose_record(event_type, context, subject, body, ordering_key, root_id)
    record.mapping_label, record.row_key = mapping.label, str(event.row_key)
    if payload_error is not None:
        record.park(ParkReason.PAYLOAD, payload_error)
    return record


def compute_ordering_key(reader: RowReader, context: WriteContext, root_id: str) -> int:
    """Return the stored ordering key of a row's events.

    It includes the schema or the tenant only where two tenants can use the same id. Elsewhere a
    row's events stay in order even if its tenant changes or is missing.
    """
    schema, tenant = context.scope
    return hash_ordering_key(
        reader.mapping.resource,
        root_id,
        schema=schema if reader.per_schema else "",
        tenant=tenant,
    )


def build_placeholder(
    reader: RowReader,
    row_key: RowKey,
    before: RowState | None,
    context: WriteContext,
    error: Exception,
) -> OutboxRecord:
    """Return a parked record for a write whose row can't be read. A requeue classifies it."""
    event_key = reader.mapping.get_placeholder_event_key(created=before is None)
    event_type = reader.mapping.event_types[event_key]
    body = msgspec.json.encode({STATE_BEFORE: before})
    subject = str(row_key) if str(row_key).isprintable() else ""
    ordering_key = compute_ordering_key(reader, context, subject)
    record = compose_record(event_type, context, subject, body, ordering_key)
    record.mapping_label, record.row_key = reader.mapping.label, str(row_key)
    record.park(ParkReason.UNREADABLE, error)
    return record


def get_unreadable_error(snapshot: RowSnapshot | None) -> Exception:
    """Return the error to park with when `snapshot` is missing or has no state."""
    if snapshot is None:
        return LookupError("the row was deleted by SQL, or is hidden from this connection")
    return snapshot.error or ValueError("the row's state can't be read")


def mark_as_draft(record: OutboxRecord) -> None:
    """Make `record` a draft. It is not parked, because later writes may correct the error."""
    if record.reason != ParkReason.TENANT:
        record.error = ""
    record.is_draft, record.reason = True, ""


def finalize_record(connection: BaseDatabaseWrapper, record: OutboxRecord) -> None:
    """Run the payload hook and check the size. If either fails, park the original body."""
    if record.reason:
        return
    body = record.event.body
    mapping = get_mapping_by_label(record.mapping_label)
    if mapping and (hook := mapping.payload_hook):

        def run_hook() -> bytes:
            return encode_payload(hook(msgspec.json.decode(record.event.body)))

        try:
            body = call_in_savepoint(connection, run_hook)
        except SavepointRolledBack as failure:
            record.park(ParkReason.HOOK, failure.error)
            return
    try:
        check_payload_size(body)
    except InvalidEvent as error:
        record.park(ParkReason.TOO_LARGE, error)
    else:
        record.event.body, record.mapping_label, record.row_key = body, "", ""
