"""The statements of the poller, the sender and the operators' commands."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from django.db import transaction

from midaz_streaming.db import vendors
from midaz_streaming.db.clock import build_time_sql
from midaz_streaming.db.sql import (
    build_in_condition,
    build_in_list,
    execute_sql,
)
from midaz_streaming.models import ParkReason, decode_stored_event
from midaz_streaming.outbox.event_log import SEQUENCE_ID_BITS
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.repository.base import START, Cursor
from midaz_streaming.outbox.repository.drafts import DraftRepository
from midaz_streaming.outbox.repository.encoding import (
    BLOCKED_SECONDS,
    DRAFT_BASE,
    IS_SENDABLE_SQL,
    MAX_DELAY_SECONDS,
    RESERVATION_SECONDS,
    compute_sequence,
    escape_error,
)


class QueueRow(NamedTuple):
    """A row in the queue of an ordering key."""

    ordering_key: int
    id: int
    event_id: str
    created: int
    is_parked: bool
    is_pending: bool


class Backlog(NamedTuple):
    """The size of a source's outbox."""

    waiting_count: int
    oldest_age_seconds: float
    parked_by_reason: dict[str, int]


class OutboxRepository(DraftRepository):
    """All statements on the outbox rows of `topic`. Uses the calling thread's connection."""

    # The poller and the sender.

    def peek_rows(self) -> tuple[bool, bool]:
        """Return whether any row is pending, and whether any is a draft."""
        due = f"SELECT due FROM {self._name} WHERE topic = %s AND due IS NOT NULL ORDER BY due"
        select = f"SELECT ({due} LIMIT 1) <= {self._now}, ({due} DESC LIMIT 1) >= {DRAFT_BASE}"
        [(has_pending, has_drafts)] = execute_sql(self.connection, select, [self.topic] * 2)
        return bool(has_pending), bool(has_drafts)

    def read_pending(self, cursor: Cursor, limit: int) -> tuple[list[OutboxRecord], Cursor]:
        """Return the pending records after `cursor`, and the next cursor: `START` at the end."""
        condition = f"{self._build_cursor_sql(cursor)} AND due <= {self._now}"
        rows = self._select_rows(condition, limit=limit, columns="created, schema_name, digest")
        records, cursor = [], START
        for row, body in self._load_bodies(rows):
            due, row_id, _, _, stored_headers, key, ordering_key, created, schema, digest = row
            event = decode_stored_event(stored_headers, body, self.topic, key)
            record = OutboxRecord(event, ordering_key, row_id, schema)
            record.sequence = compute_sequence(created, row_id)
            record.digest = digest and bytes(digest)
            records.append(record)
            cursor = due, row_id
        return records, cursor

    def filter_unpreceded(self, records: Sequence[OutboxRecord]) -> list[OutboxRecord]:
        """Return `records` that no row precedes. Each must have an ordering key of its own.

        This is a fast, conservative check: `read_queues` decides about the other records.
        """
        ids = [record.id for record in records]
        keys, _ = build_in_condition(self.connection, [record.ordering_key for record in records])
        own_ids, _ = build_in_condition(self.connection, ids)
        rows = execute_sql(
            self.connection,
            f"SELECT family FROM {self._name} WHERE family {keys} AND id <= {max(ids)} "
            f"AND NOT (id + 0 {own_ids}) ORDER BY family, id LIMIT {len(ids)}",
        )
        if len(rows) == len(ids):
            return []
        preceded_keys = {key for (key,) in rows}
        return [record for record in records if record.ordering_key not in preceded_keys]

    def read_queues(
        self, resource: str, ordering_keys: Collection[int], max_id: int, limit: int
    ) -> dict[int, list[QueueRow]]:
        """Return the first rows, up to `max_id`, of each ordering key of `resource`.

        One query reads at most `limit` rows, so a long queue may be truncated.
        """
        rows_by_key = defaultdict(list)
        remaining_keys = sorted(ordering_keys)
        while remaining_keys:
            rows = self._execute(
                f"SELECT family, id, event_id, created, due IS NULL, due <= {self._now} "
                f"FROM {self._name} WHERE LOWER(topic) = %s "
                f"AND family {build_in_condition(self.connection, remaining_keys)[0]} "
                f"AND id <= {max_id} AND {self._build_resource_sql(resource)} "
                f"ORDER BY family, id LIMIT {limit}"
            )
            for row in map(QueueRow._make, rows):
                rows_by_key[row.ordering_key].append(row)
            if len(rows) < limit:
                break
            remaining_keys = [key for key in remaining_keys if key > rows[-1][0]]
        return rows_by_key

    def advance_sequence(self, record: OutboxRecord, previous_sequence: int) -> None:
        """Store a sequence for `record` that is greater than `previous_sequence`."""
        created = (previous_sequence >> SEQUENCE_ID_BITS) + 1
        self._change_records(f"UPDATE {self._name} SET created = {created}", [record])
        record.sequence = compute_sequence(created, record.id)

    def acknowledge_records(self, records: Sequence[OutboxRecord]) -> None:
        """Move delivered `records` to the event log. Call this in a transaction."""
        if records:
            self.event_log.add_delivered(records)
            self.delete_records(records)

    def delete_records(self, records: Sequence[OutboxRecord]) -> None:
        """Delete the rows of `records`, without an entry in the event log."""
        self._change_records(f"DELETE FROM {self._name}", records)

    def reschedule_records(self, records: Sequence[OutboxRecord], delay_seconds: float) -> None:
        """Make `records` pending after `delay_seconds`."""
        due = build_time_sql(self.connection, delay_seconds)
        self._change_records(f"UPDATE {self._name} SET due = {due}", records, IS_SENDABLE_SQL)

    def retry_records(
        self, records: Sequence[OutboxRecord], error: str, delay_seconds: float
    ) -> None:
        """Count a failed attempt of `records`, and make them pending after `delay_seconds`."""
        self._count_attempt(records, error, build_time_sql(self.connection, delay_seconds), "")

    def park_refused_records(self, records: Sequence[OutboxRecord], error: str) -> None:
        """Count a failed attempt of `records`, and park them as refused."""
        self._count_attempt(records, error, "NULL", ParkReason.REFUSED.value)

    def _count_attempt(
        self, records: Sequence[OutboxRecord], error: str, due: str, reason: str
    ) -> None:
        update = (
            f"UPDATE {self._name} SET due = {due}, attempts = attempts + 1, last_error = %s, "
            "reason = %s"
        )
        self._change_records(update, records, IS_SENDABLE_SQL, [escape_error(error), reason])

    def block_records(self, records: Sequence[OutboxRecord], parked_id: int) -> None:
        """Block `records` behind a parked row, whose lock keeps a requeue from missing them."""
        select = f"SELECT id FROM {self._name} WHERE id = {parked_id} AND due IS NULL"
        with transaction.atomic(self.connection.alias, savepoint=False):
            lock = vendors.build_lock_clause(self.connection)
            is_still_parked = execute_sql(self.connection, select + lock)
            self.reschedule_records(records, BLOCKED_SECONDS if is_still_parked else 0)

    def align_queues(self, ordering_keys: Sequence[int]) -> None:
        """Make the keys' pending and delayed rows available together, to be polled by id."""
        if ordering_keys:
            self._execute(
                f"UPDATE {self._name} SET due = {self._now} WHERE LOWER(topic) = %s "
                f"AND due + 0 <= {build_time_sql(self.connection, 1)} "
                f"AND family IN ({build_in_list(ordering_keys)[0]})"
            )

    def get_max_id(self) -> int:
        """Return the id of the newest row of any topic, or 0."""
        return execute_sql(self.connection, f"SELECT MAX(id) FROM {self._name}")[0][0] or 0

    def find_sendable_id(
        self, *, max_id: int = 0, max_created: int = 0, skip_behind_drafts: bool = False
    ) -> int | None:
        """Return the id of the next pending or reserved row that is within the given limits.

        With `skip_behind_drafts`, ignore a row that a draft of its ordering key precedes.
        """
        condition = f"due <= {build_time_sql(self.connection, MAX_DELAY_SECONDS)}"
        condition += f" AND created <= {max_created}" if max_created else f" AND id <= {max_id}"
        if skip_behind_drafts:
            condition += (
                f" AND NOT EXISTS (SELECT 1 FROM {self._name} draft "
                f"WHERE draft.family = {self._name}.family AND draft.id < {self._name}.id "
                f"AND LOWER(draft.topic) = {self._name}.topic AND draft.due + 0 >= {DRAFT_BASE})"
            )
        return self._find_first_id(condition)

    # Operators.

    def requeue_records(self, records: Sequence[OutboxRecord]) -> None:
        """Make parked `records` pending, unless they have a `reason`. Insert those without id."""
        self._rewrite_records([record for record in records if record.id], "due IS NULL")
        self.add_records([record for record in records if not record.id])

    def discard_record(self, record: OutboxRecord, actor: str) -> None:
        """Move the parked `record` to the event log as discarded. Call this in a transaction."""
        self.event_log.add_discarded(record, actor)
        self.delete_records([record])

    def unblock_records(self, ordering_key: int) -> None:
        """Make the blocked rows of `ordering_key` pending. The sender blocks them again if due."""
        self._execute(
            f"UPDATE {self._name} SET due = {self._now} WHERE LOWER(topic) = %s "
            f"AND family = {ordering_key} AND {IS_SENDABLE_SQL} "
            f"AND due + 0 > {build_time_sql(self.connection, RESERVATION_SECONDS)}"
        )

    def measure_backlog(self, limit: int | None = None, schema: str = "") -> Backlog:
        """Count the rows, up to `limit` of each kind. With `schema`, count only that tenant's."""
        limit_sql = f" LIMIT {limit}" if limit else ""
        rows = f"FROM {self._name} WHERE topic = %s"
        params = []
        if schema:
            rows += " AND schema_name = %s"
            params.append(schema)
        waiting = f"{rows} AND due IS NOT NULL"
        [(waiting_count,)] = self._execute(
            f"SELECT COUNT(*) FROM (SELECT due {waiting}{limit_sql}) counted", params
        )
        oldest = f"SELECT {self._now} - created {waiting} ORDER BY id LIMIT 1"
        ages = self._execute(oldest, params) if waiting_count else []
        parked = f"SELECT reason {rows} AND due IS NULL{limit_sql}"
        reasons = self._execute(
            f"SELECT reason, COUNT(*) FROM ({parked}) counted GROUP BY reason", params
        )
        return Backlog(waiting_count, max(0, ages[0][0] / 1000) if ages else 0, dict(reasons))
