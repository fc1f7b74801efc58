"""Writes and reads the event log of one source."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from hashlib import blake2b
from itertools import batched
from typing import Any, NamedTuple
from uuid import NAMESPACE_URL, UUID, uuid5

from django.db import connections
from django.db.models import Q, QuerySet
from django.db.models.expressions import RawSQL

from midaz_streaming.contract import headers
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.ordering import get_resource
from midaz_streaming.db import vendors
from midaz_streaming.db.clock import build_time_sql
from midaz_streaming.db.sql import (
    BATCH_SIZE,
    build_id_list,
    build_in_list,
    execute_sql,
    insert_rows,
)
from midaz_streaming.mapping.digests import compute_digest
from midaz_streaming.models import EntryKind, EventLogEntry
from midaz_streaming.models.base import escape_text, unescape_text
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.table import get_outbox_table

# A sequence is a database time in milliseconds, followed by this many low bits of a row id.
SEQUENCE_ID_BITS = 20
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
PUBLISHED_KINDS_SQL = f"({EntryKind.DELIVERED}, {EntryKind.IMPORTED})"
# The columns whose values `_build_rows` returns.
_COLUMNS = frozendict(
    event_id="uuid",
    row_hash="bigint",
    ordering_key="bigint",
    event_time="bigint",
    offset="bigint",
    partition="integer",
    event_key="text",
    schema_version="text",
    subject="text",
    row_id="text",
    tenant="text",
    schema_name="text",
    digest="bytea",
    sequence="bigint",
)
# The columns that change when a repair delivers an event again.
_DELIVERY_COLUMNS = ("kind", "logged_at", "retention_start", "offset", "partition", "digest")


class ImportedEvent(NamedTuple):
    """An event that was read from the topic, with its `partition` and `offset` set."""

    event: Event
    timestamp_ms: int
    ordering_key: int = 0
    schema: str = ""


class LastDelivery(NamedTuple):
    """The newest published entry of an ordering key."""

    sequence: int
    partition: int | None
    tenant: str


def hash_row_id(row_id: str) -> int:
    """Return the `row_hash` of the entries whose `ce-rowid`, or else subject, is `row_id`."""
    digest = blake2b(row_id.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


@lru_cache(maxsize=1024)
def _hash_resource(source: str, resource: str) -> int:
    return hash_row_id(f"{source}:{resource}")


def compute_entry_key(source: str, resource: str, ordering_key: int) -> int:
    """Return the `ordering_key` of the entries whose outbox rows had `ordering_key`."""
    return ordering_key ^ _hash_resource(source, resource)


def to_entry_id(event_id: str) -> UUID:
    """Return the primary key of an event's entry. Another producer's id may be no UUID."""
    try:
        return UUID(event_id)
    except ValueError:
        return uuid5(NAMESPACE_URL, event_id.encode(errors="replace"))


def filter_discards(entries: QuerySet[EventLogEntry]) -> QuerySet[EventLogEntry]:
    """Return the discards among `entries`, newest first."""
    return entries.filter(kind=EntryKind.DISCARDED).order_by("-logged_at")


class EventLog:
    """One source's entries in one database. Uses the calling thread's connection."""

    def __init__(self, using: str, source: str) -> None:
        self.connection, self.source = connections[using], source
        tables = get_outbox_table(using)
        self._table, self._stores_unicode = tables.event_log, tables.stores_unicode

    @property
    def entries(self) -> QuerySet[EventLogEntry]:
        """The source's entries. A discard that was migrated without settings has no source."""
        entries = EventLogEntry.objects.using(self.connection.alias)
        return entries.filter(Q(source=self.source) | Q(source=""))

    def find_entries(self, row_ids: Collection[str]) -> list[EventLogEntry]:
        """Return the entries whose `ce-rowid`, or else subject, is in `row_ids`, oldest first."""
        entries = self.entries.filter(row_hash__in=build_id_list(map(hash_row_id, row_ids)))
        matches = [entry for entry in entries if (entry.row_id or entry.subject) in row_ids]
        return sorted(matches, key=lambda entry: (entry.sequence, entry.logged_at))

    def find_last_deliveries(self, entry_keys: Collection[int]) -> dict[int, LastDelivery]:
        """Return the newest published entry of each of `entry_keys` that has one."""
        select = vendors.build_latest_rows_select(
            self.connection,
            self._table,
            columns=("ordering_key", "sequence", "partition", "tenant"),
            keys=entry_keys,
            condition=f"kind + 0 IN {PUBLISHED_KINDS_SQL}",
            primary_key="event_id",
            index="midaz_log_ordering",
        )
        rows = execute_sql(self.connection, select)
        return {
            entry_key: LastDelivery(sequence, partition, unescape_text(tenant))
            for entry_key, sequence, partition, tenant in rows
        }

    def has_entry(self, event_id: str) -> bool:
        """Return whether the log has an entry for `event_id`."""
        select = f"SELECT 1 FROM {self._table} WHERE event_id = %s"
        return bool(execute_sql(self.connection, select, [to_entry_id(event_id).hex]))

    def add_delivered(self, records: Sequence[OutboxRecord]) -> None:
        """Add acknowledged records. Only an event with `ce-repaired` replaces an earlier entry."""
        repaired = [record for record in records if headers.REPAIRED in record.event.headers]
        if repaired:
            records = [record for record in records if headers.REPAIRED not in record.event.headers]
            self._insert_entries(self._build_rows(repaired), EntryKind.DELIVERED, replace=True)
        self._insert_entries(self._build_rows(records), EntryKind.DELIVERED)

    def add_discarded(self, record: OutboxRecord, actor: str) -> None:
        """Add the parked `record`, which `actor` has discarded."""
        [row] = self._build_rows([record], has_payload=not record.row_key)
        self._insert_entries(
            [(*row, escape_text(actor), record.reason)],
            EntryKind.DISCARDED,
            extra_columns={"actor": "text", "reason": "text"},
        )

    def add_unpublished(self, records: Sequence[OutboxRecord], kind: EntryKind) -> None:
        """Add the `records` that a write would have published, in that write's transaction."""
        # The events of one ordering key are ranked, so that their sequences keep their order.
        counts = Counter[int]()
        records_by_rank = defaultdict(list)
        for record in records:
            records_by_rank[counts[record.ordering_key]].append(record)
            counts[record.ordering_key] += 1
        now = build_time_sql(self.connection)
        for rank, group in records_by_rank.items():
            rows = self._build_rows(group, has_payload=False)
            sequence_sql = f"{now} * {1 << SEQUENCE_ID_BITS} + {rank}"
            self._insert_entries(rows, kind, sequence_sql=sequence_sql)

    def add_imported(self, events: Iterable[ImportedEvent]) -> int:
        """Add the `events` that have no entry yet, and return their number."""
        rows: dict[UUID, tuple[Any, ...]] = {}
        for event, timestamp_ms, ordering_key, schema in events:
            sequence = headers.parse_sequence(event.sequence)
            record = OutboxRecord(event, ordering_key, schema=schema, sequence=sequence)
            [(_, *values)] = self._build_rows([record], is_trusted=False)
            entry_id = to_entry_id(event.id)
            rows.setdefault(entry_id, (entry_id.hex, *values, timestamp_ms))
        entries = EventLogEntry.objects.using(self.connection.alias)
        existing = entries.filter(event_id__in=RawSQL(*build_in_list(list(rows))))
        for entry_id in existing.values_list("event_id", flat=True):
            del rows[entry_id]
        self._insert_entries(
            list(rows.values()), EntryKind.IMPORTED, extra_columns={"logged_at": "bigint"}
        )
        return len(rows)

    def _build_rows(
        self, records: Iterable[OutboxRecord], *, has_payload: bool = True, is_trusted: bool = True
    ) -> list[tuple[Any, ...]]:
        """Return the values of `_COLUMNS`. Untrusted headers may contain control characters."""
        needs_escaping = not (is_trusted and self._stores_unicode)
        rows = []
        for record in records:
            event = record.event
            get_header, event_key = event.headers.get, event.key
            subject, row_id = get_header(headers.SUBJECT, ""), get_header(headers.ROW, "")
            texts: Iterable[str] = (
                event_key,
                event.schema_version,
                subject,
                row_id,
                get_header(headers.TENANT, ""),
            )
            digest = record.digest if has_payload else b""
            if needs_escaping:
                texts = map(escape_text, texts)
            rows.append(
                (
                    event.id.replace("-", ""),
                    hash_row_id(row_id or subject),
                    record.entry_key
                    or compute_entry_key(self.source, get_resource(event_key), record.ordering_key),
                    (event.time - _EPOCH) // _MICROSECOND,
                    event.offset,
                    event.partition,
                    *texts,
                    record.schema,
                    compute_digest(event) if digest is None else digest,
                    record.sequence,
                )
            )
        return rows

    def _insert_entries(
        self,
        rows: Sequence[tuple[Any, ...]],
        kind: EntryKind,
        *,
        extra_columns: dict[str, str] | None = None,
        sequence_sql: str = "",
        replace: bool = False,
    ) -> None:
        """Insert `rows`, which have the values of `_COLUMNS` and then of `extra_columns`."""
        columns = dict(_COLUMNS) | (extra_columns or {})
        now = build_time_sql(self.connection)
        # A source matches `SOURCE_PATTERN`, so it needs no escaping.
        expressions = {"kind": str(kind.value), "source": f"'{self.source}'"}
        if "logged_at" not in columns:
            expressions["logged_at"] = now
        if sequence_sql:
            del columns["sequence"]
            expressions["sequence"] = sequence_sql
            rows = [row[:-1] for row in rows]
        suffix = vendors.build_conflict_clause(
            self.connection, "event_id", _DELIVERY_COLUMNS if replace else ()
        )
        key_index = list(_COLUMNS).index("event_key")
        permanent, prunable = [], []
        for row in rows:
            if row[key_index] in STATUS_AFTER or kind is EntryKind.DISCARDED:
                permanent.append(row)
            else:
                prunable.append(row)
        for group, retention_start in ((permanent, "NULL"), (prunable, now)):
            expressions["retention_start"] = retention_start
            for batch in batched(group, BATCH_SIZE, strict=False):
                insert_rows(
                    self.connection,
                    self._table,
                    columns,
                    batch,
                    expressions=expressions,
                    suffix=suffix,
                )
