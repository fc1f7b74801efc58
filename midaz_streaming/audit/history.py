"""Reads the events of rows from the event logs and the outboxes of all databases."""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cmp_to_key
from itertools import batched
from math import inf
from typing import Any
from uuid import UUID

import msgspec
from django.db import connections

from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.contract.ordering import get_resource
from midaz_streaming.contract.serialization import generate_uuid7
from midaz_streaming.db.capabilities import prefers_text_results
from midaz_streaming.db.queues import select_by_index
from midaz_streaming.db.sql import BATCH_SIZE, build_id_list, build_in_condition, execute_sql
from midaz_streaming.mapping.digests import compute_digest
from midaz_streaming.models import EntryKind, OutboxEvent, ParkReason
from midaz_streaming.models.base import unescape_text
from midaz_streaming.outbox import event_log, repository
from midaz_streaming.outbox.record import OutboxRecord, OutboxStatus
from midaz_streaming.outbox.table import get_outbox_table

# The id, partition, offset and `logged_at` of a published event.
type EntryPosition = tuple[str, int | None, int | None, int]

PUBLISHED_KINDS = frozenset({EntryKind.DELIVERED.value, EntryKind.IMPORTED.value})
EPOCH = datetime.fromtimestamp(0, UTC)
_PAGE_SIZE = 10 * BATCH_SIZE
_QUEUE_FIELDS = ("id", "event_key", "ordering_key")
_MAX_COMMIT_MS = 5000
# Two writers' clocks are assumed to differ by less than this.
_MAX_CLOCK_SKEW_MICROSECONDS = 60_000_000


class Entry(msgspec.Struct, gc=False):
    """An event log entry, or an event in the outbox in the same form."""

    row_id: str
    event_id: str
    key: str
    schema_version: str
    tenant: str
    schema: str
    kind: int
    sequence: int  # 0 if the event has none.
    event_time: int  # In microseconds.
    logged_at: int  # In milliseconds.
    partition: int | None
    offset: int | None
    digest: bytes | None
    database: str
    outbox_status: OutboxStatus | None = None

    @property
    def is_published(self) -> bool:
        """Whether consumers have received the event or will. Otherwise it is a marker."""
        return self.kind in PUBLISHED_KINDS

    @property
    def is_imported(self) -> bool:
        """Whether only the topic shows the event, so that another deployment may have sent it."""
        return self.kind == EntryKind.IMPORTED

    @property
    def is_draft(self) -> bool:
        return self.outbox_status is OutboxStatus.DRAFT

    @property
    def is_parked(self) -> bool:
        """Whether the event was parked before its payload was final."""
        return self.outbox_status is OutboxStatus.PARKED


class History:
    """The event logs and the outboxes of the databases `aliases`."""

    def __init__(self, aliases: Sequence[str]) -> None:
        self.aliases = aliases
        self._outboxes = [_OutboxIndex(alias) for alias in aliases]

    def read_outboxes(self, row_ids: Collection[str]) -> list[Entry]:
        """Return the events in the outboxes with one of `row_ids` as their row id or primary key.

        Call it before `read_logs`, because an event moves from the outbox to the log.
        """
        return [entry for outbox in self._outboxes for entry in outbox.read_entries(row_ids)]

    def register_records(self, alias: str, records: Sequence[OutboxRecord]) -> None:
        """Name the rows of records that this process has stored, which saves reading them."""
        self._outboxes[self.aliases.index(alias)].register_records(records)

    def read_logs(self, row_ids: Collection[str]) -> list[Entry]:
        """Return the entries of `row_ids`, of every resource and tenant."""
        hashes = list(map(event_log.hash_row_id, row_ids))
        return [
            entry for alias in self.aliases for entry in _select_entries(alias, "row_hash", hashes)
        ]

    def find_entries(self, event_ids: Collection[str]) -> list[Entry]:
        """Return the log entries with these ids."""
        return [
            entry
            for alias in self.aliases
            for entry in _select_entries(alias, "event_id", _prepare_ids(event_ids))
        ]

    def iter_positions(self, since: datetime | None) -> Iterator[list[EntryPosition]]:
        """Yield the position of every published event, in pages."""
        for alias in self.aliases:
            connection, last_id = connections[alias], _get_first_id(since)
            select = (
                f"SELECT {_get_id_sql(alias)}, {_quote(alias, 'partition', 'offset')}, logged_at "
                f"FROM {get_outbox_table(alias).event_log} log WHERE {_build_window_sql(since)} "
                f"ORDER BY log.event_id LIMIT {_PAGE_SIZE}"
            )
            while rows := execute_sql(connection, select, [conf.source, *_prepare_ids([last_id])]):
                positions = _format_ids(rows, 0)
                last_id = positions[-1][0]
                yield positions

    def list_tenants(self, since: datetime | None) -> set[tuple[str, str, bool]]:
        """Return each event key with each of its tenants, and whether the entry is imported."""
        combinations: set[tuple[str, str, bool]] = set()
        for alias in self.aliases:
            rows = execute_sql(
                connections[alias],
                f"SELECT DISTINCT event_key, tenant, kind FROM {get_outbox_table(alias).event_log} "
                f"WHERE {_build_window_sql(since)}",
                [conf.source, *_prepare_ids([_get_first_id(since)])],
            )
            combinations.update(
                (key, unescape_text(tenant), kind == EntryKind.IMPORTED)
                for key, tenant, kind in rows
            )
        return combinations

    def list_deliverable_ids(self) -> set[str]:
        """Return the ids of the outboxes' events that a process may be sending now."""
        return {event_id for outbox in self._outboxes for event_id in outbox.list_deliverable_ids()}

    def adopt_entries(self, entries: Collection[Entry]) -> None:
        """Record that imported events are this database's own."""
        for alias in {entry.database for entry in entries}:
            event_ids = [entry.event_id for entry in entries if entry.database == alias]
            rows = event_log.EventLog(alias, conf.source).entries.filter(event_id__in=event_ids)
            rows.update(kind=EntryKind.DELIVERED)


def sort_entries(entries: list[Entry]) -> list[Entry]:
    """Return one row's entries in commit order, each event once."""
    unique: dict[str, Entry] = {}
    for entry in entries:
        if entry.event_id not in unique or unique[entry.event_id].is_imported:
            unique[entry.event_id] = entry
    return sorted(unique.values(), key=cmp_to_key(_compare_entries))


def _compare_entries(entry: Entry, other: Entry) -> int:
    time_difference = entry.event_time - other.event_time
    if entry.sequence and other.sequence:
        if _may_share_commit(entry, other) or _may_share_commit(other, entry):
            return time_difference
        return entry.sequence - other.sequence
    # An event without a sequence. Offsets are exact, but only until the topic is recreated.
    if (
        abs(time_difference) < _MAX_CLOCK_SKEW_MICROSECONDS
        and entry.partition == other.partition
        and entry.offset is not None
        and other.offset is not None
    ):
        return entry.offset - other.offset
    return time_difference


def _may_share_commit(marker: Entry, event: Entry) -> bool:
    """A commit stores its markers after its events, so only their times give the write order."""
    if marker.kind not in (EntryKind.SUPPRESSED, EntryKind.CANCELED) or not event.is_published:
        return False
    bits = event_log.SEQUENCE_ID_BITS
    return 0 <= (marker.sequence >> bits) - (event.sequence >> bits) < _MAX_COMMIT_MS


class _OutboxIndex:
    """Finds an outbox's events by row, which no column holds. It parses each row's headers once."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self.rows = OutboxEvent.objects.using(alias).filter(
            topic=headers.get_topic_name(conf.source)
        )
        # The row id and the primary key of the tracked row, by outbox row id and event id.
        self._names: dict[tuple[int, str], tuple[str, str]] = {}

    def read_entries(self, row_ids: Collection[str]) -> list[Entry]:
        self._refresh_names()
        outbox_ids = [
            outbox_id
            for (outbox_id, _), (row_id, row_key) in self._names.items()
            if row_id in row_ids or row_key in row_ids
        ]
        return [
            self._build_entry(row, row_ids)
            for batch in batched(outbox_ids, 100, strict=False)
            for row in repository.annotate_status(self.rows.filter(pk__in=batch))
        ]

    def list_deliverable_ids(self) -> list[str]:
        """Omit each event behind a draft, which waits for as long as that unit of work runs."""
        drafts = repository.filter_by_status(self.rows, OutboxStatus.DRAFT).order_by("-id")
        first_draft_ids = {
            (get_resource(event_key), ordering_key): outbox_id
            for outbox_id, event_key, ordering_key in drafts.values_list(*_QUEUE_FIELDS)
        }
        rows = repository.filter_by_status(self.rows, OutboxStatus.PENDING, OutboxStatus.RESERVED)
        return [
            event_id
            for outbox_id, event_key, ordering_key, event_id in rows.values_list(
                *_QUEUE_FIELDS, "event_id"
            )
            if outbox_id < first_draft_ids.get((get_resource(event_key), ordering_key), inf)
        ]

    def register_records(self, records: Sequence[OutboxRecord]) -> None:
        for record in records:
            row_id = _get_row_id(record.event.headers)
            self._names[record.id, record.event.id] = row_id, record.row_key

    def _refresh_names(self) -> None:
        identities = set(self.rows.values_list("id", "event_id"))
        self._names = {key: names for key, names in self._names.items() if key in identities}
        new_ids = [outbox_id for outbox_id, _ in identities - self._names.keys()]
        for batch in batched(new_ids, BATCH_SIZE, strict=False):
            rows = self.rows.filter(pk__in=build_id_list(batch))
            for outbox_id, event_id, text, row_key in rows.values_list(
                "id", "event_id", "headers", "row_key"
            ):
                self._names[outbox_id, event_id] = _get_row_id(msgspec.json.decode(text)), row_key

    def _build_entry(self, row: Any, row_ids: Collection[str]) -> Entry:
        record = repository.load_record(row)
        event, status = record.event, OutboxStatus(row.status)
        if record.reason == ParkReason.REFUSED:  # The only parked event with a final payload.
            status = OutboxStatus.BLOCKED
        row_id = _get_row_id(event.headers)
        return Entry(
            row_id=row_id if row_id in row_ids else record.row_key,
            event_id=event.id,
            key=event.key,
            schema_version=event.schema_version,
            tenant=event.tenant_id,
            schema=record.schema,
            kind=EntryKind.DELIVERED,
            sequence=int(event.sequence or record.sequence),
            event_time=(event.time - EPOCH) // timedelta(microseconds=1),
            logged_at=0,
            partition=None,
            offset=None,
            digest=compute_digest(event),
            database=self._alias,
            outbox_status=status,
        )


def _get_row_id(event_headers: dict[str, str]) -> str:
    return event_headers.get(headers.ROW) or event_headers.get(headers.SUBJECT, "")


def _select_entries(alias: str, column: str, values: Sequence[Any]) -> list[Entry]:
    """Return the entries with one of `values`. A migrated discard has no version.

    Entries of every source count, so that renaming the source publishes no change a second time.
    """
    if not values:
        return []
    connection = connections[alias]
    condition, parameters = build_in_condition(connection, values)
    rows = select_by_index(
        connection,
        f"SELECT COALESCE(NULLIF(row_id, ''), subject), {_get_id_sql(alias)}, event_key, "
        "COALESCE(NULLIF(schema_version, ''), '1.0.0'), "
        "tenant, schema_name, kind, sequence, event_time, logged_at, "
        f"{_quote(alias, 'partition', 'offset')}, digest FROM {get_outbox_table(alias).event_log} "
        f"WHERE {column} {condition}",
        parameters,
    )
    entries = [Entry(*row, alias) for row in _format_ids(rows, 1)]  # type: ignore[call-arg]
    if not get_outbox_table(alias).stores_unicode:
        for entry in entries:
            entry.row_id, entry.tenant = unescape_text(entry.row_id), unescape_text(entry.tenant)
    return entries


def _build_window_sql(since: datetime | None) -> str:
    """Return a condition on published entries. Its parameters are the source and an event id."""
    since_ms = int(since.timestamp() * 1000) if since else 0
    kinds = ", ".join(map(str, PUBLISHED_KINDS))
    return f"source = %s AND event_id > %s AND kind IN ({kinds}) AND logged_at >= {since_ms}"


def _get_first_id(since: datetime | None) -> str:
    """Return a lower bound for the ids of a window. A UUIDv7 starts with its time."""
    return generate_uuid7(since, bytes(10)) if since else str(UUID(int=0))


def _get_id_sql(alias: str) -> str:
    """Return SQL for the event id as text. A driver is slow at building `UUID` objects."""
    return "CAST(event_id AS text)" if prefers_text_results(connections[alias]) else "event_id"


def _prepare_ids(event_ids: Collection[str]) -> list[str]:
    return [event_id.replace("-", "") for event_id in event_ids]


def _format_ids(rows: list[Any], index: int) -> list[Any]:
    """Add the hyphens to the event ids of a database that has no UUID type."""
    if not rows or "-" in rows[0][index]:
        return rows
    return [(*row[:index], str(UUID(row[index])), *row[index + 1 :]) for row in rows]


def _quote(alias: str, *columns: str) -> str:
    return ", ".join(map(connections[alias].ops.quote_name, columns))
