"""Builds events from stored rows: new ones for a repair, and logged ones under their own ids."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from hashlib import blake2b

import msgspec
from django.db import transaction

from midaz_streaming.audit.history import EPOCH, Entry
from midaz_streaming.audit.tables import RowIdentity, TrackedTable
from midaz_streaming.capture import builder
from midaz_streaming.capture.builder import PendingEvent
from midaz_streaming.capture.write_context import WriteContext, compose_record
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers, lifecycle
from midaz_streaming.contract.serialization import generate_uuid7
from midaz_streaming.mapping.base import TENANT, RowSnapshot, RowState
from midaz_streaming.mapping.digests import compute_digest, get_digester
from midaz_streaming.mapping.entities import EntityMapping
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.tenancy import TenantScope

type Extensions = tuple[tuple[str, str], ...]

REPAIRED: Extensions = ((headers.REPAIRED, "true"),)
_UNKNOWN_TENANT_ERROR = "nothing says which tenant this row belongs to"
_GONE = RowSnapshot(RowState(""))


class EventFactory:
    """Builds the events of one table."""

    def __init__(self, table: TrackedTable) -> None:
        self._table, self._mapping = table, table.mapping
        self._source, self._now = conf.source, datetime.now(UTC)

    def prepare_new_event(
        self,
        key: str,
        identity: RowIdentity,
        row: RowSnapshot | None,
        entries: Sequence[Entry],
        created: datetime | None,
    ) -> PendingEvent:
        """Return an event whose id derives from the row and its last event, so it never varies."""
        table = self._table
        published = [entry for entry in entries if entry.is_published]
        tenant = identity.tenant
        if entries and (row is None or TENANT not in self._mapping.columns):
            tenant = entries[-1].tenant or tenant
        scope = filter(None, (table.context.schema, tenant if conf.tenant_context else ""))
        names = [self._source, key, identity.row_id, *scope]
        if table.is_per_tenant and len(names) == 3:
            names.append(identity.tenant)
        if self._mapping.major_version != 1:
            names.append(f"v{self._mapping.major_version}")
        seed = " ".join(names) + (published[-1].event_id if published else "")
        event_id = generate_uuid7(created or EPOCH, blake2b(seed.encode(), digest_size=10).digest())
        time = self._now if published else created or self._now
        context = self._create_context(time, tenant, event_id, REPAIRED)
        row = row or msgspec.structs.replace(_GONE, id=identity.row_id)
        assert row.state is not None
        return PendingEvent(key, identity.key, row.state, context, row)

    def prepare_logged_event(
        self, entry: Entry, identity: RowIdentity, row: RowSnapshot | None, extensions: Extensions
    ) -> PendingEvent:
        """Return an event with the id, time, tenant and status of `entry`."""
        row = row or msgspec.structs.replace(_GONE, id=identity.row_id)
        state = row.state
        assert state is not None
        status = lifecycle.STATUS_AFTER.get(entry.key, state.code)
        if status != state.code:
            state = RowState(status)
        time = EPOCH + timedelta(0, 0, entry.event_time)
        context = self._create_context(time, entry.tenant, entry.event_id, extensions)
        return PendingEvent(entry.key, identity.key, state, context, row)

    def build_records(self, events: Sequence[PendingEvent]) -> list[OutboxRecord]:
        """Return a record for each event, in order. Each hook runs in its own tenant's scope."""
        if not events:
            return []
        table_scope = self._table.context.scope
        if not conf.tenant_context:
            return self._table.call_in_scope(self._build_in_scope, events)
        indexes_by_scope: dict[TenantScope, list[int]] = defaultdict(list)
        for index, event in enumerate(events):
            scope = event.context.scope if event.context.tenant else table_scope
            indexes_by_scope[scope].append(index)
        records: dict[int, OutboxRecord] = {}
        for scope, indexes in indexes_by_scope.items():
            group = [events[index] for index in indexes]
            built = self._table.call_in_scope(self._build_in_scope, group, scope=scope)
            records.update(zip(indexes, built, strict=True))
        return [records[index] for index in range(len(events))]

    def digest_row(self, row: RowSnapshot, key: str) -> bytes | None:
        """Return the digest of the row's payload without the hook, or `None` if it is invalid."""
        digester = get_digester(key, self._mapping.tracked.schema_version)
        assert digester is not None
        assert row.state is not None
        try:
            payload = self._mapping.build_payload(key, row, row.state, self._now)
            return digester.digest_body(msgspec.json.encode(payload))
        except Exception:  # A value is unreadable, or does not fit the payload.
            return None

    def digest_hooked_row(self, tenant: str, row: RowSnapshot, key: str) -> bytes | None:
        """Return the digest of the row's payload after the hook, and undo the hook's writes."""
        if self._mapping.payload_hook is None or not row.row:
            return self.digest_row(row, key)
        assert row.state is not None
        context = self._create_context(self._now, tenant or headers.DEFAULT_TENANT, "", ())
        alias = self._table.connection.alias
        with transaction.atomic(alias):
            [record] = self.build_records([PendingEvent(key, row.row[0], row.state, context, row)])
            transaction.set_rollback(True, alias)
        return None if record.reason else compute_digest(record.event)

    def _create_context(
        self, time: datetime, tenant: str, event_id: str, extensions: Extensions
    ) -> WriteContext:
        schema = self._table.context.schema
        return WriteContext(
            time, {}, schema, tenant, _UNKNOWN_TENANT_ERROR, event_id, self._source, extensions
        )

    def _build_in_scope(self, events: Sequence[PendingEvent]) -> list[OutboxRecord]:
        connection, reader = self._table.connection, self._table.reader
        stored = [event for event in events if event.row_key is not None]
        records = iter(builder.build_records(connection, reader, stored, finalize=True))
        return [
            self._build_deletion(event) if event.row_key is None else next(records)
            for event in events
        ]

    def _build_deletion(self, event: PendingEvent) -> OutboxRecord:
        """Return the `deleted` record of a row that is gone, of which only the id is known."""
        mapping, context, row_id = self._mapping, event.context, str(event.snapshot.id)
        assert isinstance(mapping, EntityMapping)
        body = msgspec.json.encode(mapping.build_missing_row_payload(row_id, context.time))
        ordering_key = builder.compute_ordering_key(self._table.reader, context, row_id)
        record = compose_record(mapping.event_types[event.key], context, row_id, body, ordering_key)
        record.mapping_label = mapping.label
        builder.finalize_record(self._table.connection, record)
        return record
