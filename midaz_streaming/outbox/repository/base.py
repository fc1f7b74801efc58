"""Inserts outbox rows, and the statements that the other parts of the repository share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import batched, groupby
from operator import itemgetter
from typing import Any

from django.db import connections

from midaz_streaming.contract import headers
from midaz_streaming.db import queues, vendors
from midaz_streaming.db.clock import build_time_sql, monotonic
from midaz_streaming.db.sql import (
    BATCH_SIZE,
    batch_by_size,
    build_in_condition,
    build_in_list,
    execute_and_count,
    execute_sql,
    insert_and_get_ids,
    insert_rows,
)
from midaz_streaming.mapping.digests import compute_digest
from midaz_streaming.outbox.event_log import EventLog
from midaz_streaming.outbox.record import OutboxRecord, OutboxStatus
from midaz_streaming.outbox.repository.encoding import (
    DRAFT_BASE,
    RESERVATION_SECONDS,
    SEND_WINDOW_SECONDS,
    escape_error,
)
from midaz_streaming.outbox.table import get_outbox_table

_MAX_INSERT_ROWS = 500
_MAX_INSERT_BYTES = 2 << 20
_MAX_READ_BYTES = 8 << 20
_MAX_INLINE_BODY_BYTES = 16_384
_COLUMNS = frozendict(
    body="bytea", family="bigint", event_id="text", event_key="text", topic="text", headers="text",
    partition_key="text",
)  # fmt: skip
# These have defaults, and are left out of an insert that needs none of them.
OPTIONAL_COLUMNS = ("schema_name", "model_label", "row_key", "reason", "last_error")

# The `due` value and id of a row, by which the poller pages through the outbox.
type Cursor = tuple[int, int]
START: Cursor = (-1, 0)


def _get_body_size(record: OutboxRecord) -> int:
    return len(record.event.body)


def _get_insert_status(record: OutboxRecord) -> OutboxStatus:
    if record.reason:
        return OutboxStatus.PARKED
    return OutboxStatus.DRAFT if record.is_draft else OutboxStatus.PENDING


class BaseRepository:
    """The part of `OutboxRepository` that writers use."""

    def __init__(self, using: str, topic: str) -> None:
        self.connection, self.topic = connections[using], topic
        self.table = get_outbox_table(using)
        self._name, self._now = self.table.name, build_time_sql(self.connection)

    @property
    def source(self) -> str:
        """The source that publishes to `topic`."""
        return headers.get_source_name(self.topic)

    @property
    def event_log(self) -> EventLog:
        """The source's event log in the same database."""
        return EventLog(self.connection.alias, self.source)

    def open_transaction(
        self, *, wait: bool = False, set_isolation: bool = False
    ) -> AbstractContextManager[None]:
        """Open a short transaction for background work, as `open_queue_transaction` does."""
        return queues.open_queue_transaction(
            self.connection, wait=wait, set_isolation=set_isolation
        )

    def open_read(self) -> AbstractContextManager[None]:
        """Surround the queries of background work that writes nothing."""
        return queues.open_queue_read(self.connection)

    def add_records(
        self, records: Sequence[OutboxRecord], *, reserve: bool = False, unit_id: int | None = None
    ) -> None:
        """Insert `records` in order.

        Args:
            records: Each is parked if it has a `reason`, and else a draft if `is_draft` is set.
            reserve: Reserve the others for this process, and set their `id`. Otherwise they are
                pending. Pass the reserved records to `Relay.send` after the commit.
            unit_id: The unit of work of the drafts.
        """
        for status, group in groupby(records, _get_insert_status):
            is_reserved = reserve and status is OutboxStatus.PENDING
            if status is OutboxStatus.DRAFT:
                assert unit_id is not None
                due = str(DRAFT_BASE + unit_id)
            else:
                due = self._build_due_sql(status, is_reserved=is_reserved)
            for batch in batch_by_size(
                group, _get_body_size, max_count=_MAX_INSERT_ROWS, max_bytes=_MAX_INSERT_BYTES
            ):
                self._insert_batch(batch, due, is_reserved=is_reserved)

    def _build_due_sql(self, status: OutboxStatus, *, is_reserved: bool) -> str:
        if status is OutboxStatus.PARKED:
            return "NULL"
        if status is OutboxStatus.DRAFT:
            return "due"
        return build_time_sql(self.connection, RESERVATION_SECONDS) if is_reserved else self._now

    def _insert_batch(self, records: list[OutboxRecord], due: str, *, is_reserved: bool) -> None:
        has_optional = any(
            record.schema or record.mapping_label or record.reason for record in records
        )
        columns = _COLUMNS | dict.fromkeys(OPTIONAL_COLUMNS, "text") if has_optional else _COLUMNS
        is_final = _get_insert_status(records[0]) is OutboxStatus.PENDING
        if is_final:
            columns |= {"digest": "bytea"}
        rows = []
        for record in records:
            event = record.event
            row: tuple[Any, ...] = (
                *(event.body, record.ordering_key, event.id, event.key, event.topic),
                *self.table.encode_envelope(event),
            )
            if has_optional:
                row += (record.schema, record.mapping_label, record.row_key)
                row += (record.reason, escape_error(record.error))
            if is_final:
                record.digest = compute_digest(event)
                row += (record.digest,)
            rows.append(row)
        expressions = {"created": self._now, "due": due, "opens": "FALSE"}
        is_unicode = self.table.stores_unicode
        if not is_reserved:
            insert_rows(
                self.connection,
                self._name,
                columns,
                rows,
                expressions=expressions,
                is_unicode=is_unicode,
            )
            return
        reserved_until = monotonic() + SEND_WINDOW_SECONDS
        ids = insert_and_get_ids(
            self.connection,
            self._name,
            columns,
            rows,
            expressions=expressions,
            is_unicode=is_unicode,
        )
        for record, row_id in zip(records, ids, strict=True):
            record.id, record.reserved_until = row_id, reserved_until

    def _execute(self, statement: str, params: Sequence[Any] = ()) -> list[Any]:
        """Execute a statement whose first parameter is the topic."""
        return execute_sql(self.connection, statement, [self.topic, *params])

    def _build_cursor_sql(self, cursor: Cursor) -> str:
        return vendors.build_keyset_condition(self.connection, ("due", "id"), cursor)

    def _build_resource_sql(self, resource: str) -> str:
        # `EventType` allows only letters, digits, `_` and `-` in a resource.
        return f"SUBSTR(event_key, 1, {len(resource) + 1}) = '{resource}.'"

    def _find_first_id(self, condition: str) -> int | None:
        select = f"SELECT id FROM {self._name} WHERE topic = %s AND {condition}"
        rows = self._execute(f"{select} ORDER BY due, id LIMIT 1")
        return rows[0][0] if rows else None

    def _build_body_sql(self) -> str:
        return vendors.build_text_select(
            self.connection, "body", is_unicode=self.table.stores_unicode
        )

    def _select_rows(
        self,
        condition: str,
        params: Sequence[Any] = (),
        *,
        limit: int = BATCH_SIZE,
        columns: str,
        suffix: str = "",
    ) -> list[tuple[Any, ...]]:
        """Select (due, id, small body, body size, headers, partition key, family, `columns`)."""
        is_small = f"LENGTH(body) <= {_MAX_INLINE_BODY_BYTES}"
        body = f"CASE WHEN {is_small} THEN {self._build_body_sql()} END, LENGTH(body)"
        return self._execute(
            f"SELECT due, id, {body}, headers, partition_key, family, {columns} FROM {self._name} "
            f"WHERE topic = %s AND {condition} ORDER BY due, id LIMIT {limit}{suffix}",
            params,
        )

    def _load_bodies(self, rows: list[tuple[Any, ...]]) -> list[tuple[Any, bytes]]:
        """Pair the leading `rows` that fit `_MAX_READ_BYTES` with their bodies."""
        if sum(map(itemgetter(3), rows)) > _MAX_READ_BYTES:
            batches = batch_by_size(
                rows, itemgetter(3), max_count=len(rows), max_bytes=_MAX_READ_BYTES
            )
            rows = next(batches)
        large_bodies = {}
        if large_ids := [row[1] for row in rows if row[2] is None]:
            select = f"SELECT id, {self._build_body_sql()} FROM {self._name}"
            large_bodies = dict(
                execute_sql(
                    self.connection, f"{select} WHERE id IN ({build_in_list(large_ids)[0]})"
                )
            )
        pairs = []
        for row in rows:
            body = large_bodies.get(row[1]) if row[2] is None else row[2]
            if body is not None:  # Otherwise another process has deleted the row meanwhile.
                pairs.append((row, body.encode() if type(body) is str else bytes(body)))
        return pairs

    def _rewrite_records(
        self, records: Iterable[OutboxRecord], condition: str, *, reserve: bool = False
    ) -> None:
        """Store the events of `records` over the rows that still meet `condition`."""
        reserved_until = monotonic() + SEND_WINDOW_SECONDS
        params_by_status = defaultdict(list)
        for record in records:
            status, event = _get_insert_status(record), record.event
            if reserve and status is OutboxStatus.PENDING:
                record.reserved_until = reserved_until
            record.digest = compute_digest(event) if status is OutboxStatus.PENDING else None
            params_by_status[status].append(
                (
                    *(event.body, event.key, *self.table.encode_envelope(event)),
                    *(record.ordering_key, record.reason, escape_error(record.error)),
                    *(record.row_key, record.digest, record.id, event.id),
                )
            )
        for status, params in params_by_status.items():
            due = self._build_due_sql(status, is_reserved=reserve)
            with self.connection.cursor() as cursor:
                cursor.executemany(
                    f"UPDATE {self._name} SET due = {due}, body = %s, event_key = %s, "
                    "headers = %s, partition_key = %s, family = %s, reason = %s, last_error = %s, "
                    f"row_key = %s, digest = %s WHERE id = %s AND event_id = %s AND {condition}",
                    params,
                )

    def _change_records(
        self,
        statement: str,
        records: Sequence[OutboxRecord],
        condition: str = "1 = 1",
        params: Sequence[Any] = (),
    ) -> None:
        """Match rows by event id too, because a restore or a failover reuses row ids."""
        for batch in batched(records, 5 * BATCH_SIZE, strict=False):
            ids, _ = build_in_condition(self.connection, [record.id for record in batch])
            event_ids, event_params = build_in_condition(
                self.connection, [record.event.id for record in batch]
            )
            execute_and_count(
                self.connection,
                f"{statement} WHERE {condition} AND id {ids} AND event_id {event_ids}",
                [*params, *event_params],
            )
