"""Runs handlers in the database transaction that records their events as handled."""

from collections import defaultdict
from collections.abc import Awaitable, Collection, Sequence
from contextlib import nullcontext
from hashlib import blake2b
from inspect import isasyncgen, isawaitable, isgenerator
from time import time
from uuid import UUID

from asgiref.sync import async_to_sync
from django.db import InternalError, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Q, QuerySet

from midaz_streaming import telemetry
from midaz_streaming.conf import conf
from midaz_streaming.consumer.registry import GENERATOR_MESSAGE, Handler
from midaz_streaming.context import tenant
from midaz_streaming.contract import headers
from midaz_streaming.contract.event import Event
from midaz_streaming.db import sql
from midaz_streaming.db.sqlite_lock import acquire_write_lock
from midaz_streaming.db.vendors import build_insert_ignore_sql
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.models import InboxMark
from midaz_streaming.orm.connections import is_transaction_intact

PRUNE_BATCH_SIZE = 5000
# Each of these events replaces the whole state of its entity.
_STATE_EVENT_SUFFIXES = (".created", ".updated", ".deleted")
_MAX_SEQUENCE = 2**63 - 1
_NO_STATE_SQL = "NULL, NULL, NULL, NULL"
_BROKEN_TRANSACTION_MESSAGE = (
    "The handler caught a database error, which left its transaction unusable. Put the query that "
    "may fail in an atomic() block of its own, and catch the error outside that block."
)


class InboxUnavailableError(StreamingError):
    """The database failed before any handler ran."""


class CommitCallbackError(StreamingError):
    """The handlers' writes were committed, and then an `on_commit` callback failed."""


class Inbox:
    """The inbox records of one consumer group. It is thread-safe."""

    def __init__(self, group: str, using: str | None = None) -> None:
        self.group = group
        self.using = using or router.db_for_write(InboxMark)
        connection = connections[self.using]
        self._table = connection.ops.quote_name(InboxMark._meta.db_table)
        columns = "id, created, entity, sequence, record_partition, record_offset"
        self._insert_sql = build_insert_ignore_sql(
            connection, f"{self._table} ({columns}) VALUES {{}}"
        )

    def handle(
        self,
        events: Sequence[Event],
        handlers: Sequence[Handler],
        created_ms: int | None = None,
        *,
        locked_entities: Collection[int] = (),
    ) -> int:
        """Run `handlers` on the new `events` in one transaction, and return how many were new.

        Args:
            events: One event, or several if every handler takes a batch.
            handlers: The handlers that match all of `events`.
            created_ms: The time to record instead of the current one.
            locked_entities: Results of `compute_entity()`. Two calls that share one run in turn.

        Raises:
            InboxUnavailableError: No handler ran.
            CommitCallbackError: The events are handled.
            Exception: What a handler or the commit raised. The transaction is rolled back.
        """
        connection = connections[self.using]
        events_by_id: dict[str, Event] = {}
        for event in events:
            events_by_id.setdefault(self.compute_id(event), event)
        new_ids: list[str] | None = None
        commits: list[bool] = []
        try:
            with acquire_write_lock(connection, wait=True), transaction.atomic(self.using):
                for entity in sorted(locked_entities):
                    self._lock_entity(connection, entity)
                new_ids = self._insert_records(connection, events_by_id, created_ms)
                if new_ids:
                    transaction.on_commit(lambda: commits.append(True), self.using)
                    self._run_handlers([events_by_id[inbox_id] for inbox_id in new_ids], handlers)
                    self._require_intact_transaction(connection, new_ids[0])
        except Exception as error:
            if commits:
                raise CommitCallbackError from error
            if new_ids is None:
                raise InboxUnavailableError from error
            raise
        return len(new_ids)

    def has_record(self, inbox_id: UUID) -> bool:
        """Whether the group has handled the event with this result of `compute_id()`."""
        return self._get_queryset().filter(id=inbox_id).exists()

    def has_newer_state(
        self, entity: int, sequence: int | None, failed_at_ms: int | None = None
    ) -> bool:
        """Whether the group has handled a later `created`, `updated` or `deleted` of `entity`.

        Args:
            entity: The earlier event's result of `compute_entity()`.
            sequence: Its sequence. An event without one precedes those that have one.
            failed_at_ms: When it first failed, if it did. The entity's later events waited until
                then, so this orders it against those that have no sequence.
        """
        # A snapshot's state has the sequence of the last event that it includes, hence `gte`.
        is_newer = Q(sequence__gte=sequence or 0)
        if failed_at_ms is not None:
            is_newer |= Q(sequence=None, created__gt=failed_at_ms)
        return self._get_queryset().filter(is_newer, entity=entity).exists()

    def has_later_record(self, entity: int, event: Event) -> bool:
        """Whether the group has handled a state of `entity` from after `event` on its partition.

        This orders the events that have no sequence.
        """
        records = self._get_queryset().filter(entity=entity, record_partition=event.partition)
        # A topic that was created again reuses offsets, so an earlier inbox record doesn't count.
        records = records.filter(created__gte=int(event.time.timestamp() * 1000))
        return records.filter(record_offset__gt=event.offset).exists()

    def prune_records(self) -> int:
        """Delete one batch of records that are past the retention, if any, and count them."""
        if (expiry_ms := compute_expiry_ms()) is None:
            return 0
        expired = f"SELECT id FROM {self._table} WHERE created < {expiry_ms} ORDER BY created"
        batch = f"SELECT id FROM ({expired} LIMIT {PRUNE_BATCH_SIZE}) expired"
        connection = connections[self.using]
        with acquire_write_lock(connection):
            return sql.execute_and_count(
                connection, f"DELETE FROM {self._table} WHERE id IN ({batch})"
            )

    def compute_id(self, event: Event) -> str:
        """Return the primary key of the record of `event`."""
        return compute_uuid(f"{self.group}\n{event.source}\n{event.id}")

    def compute_entity(self, event: Event) -> int | None:
        """Return a hash of the entity whose state `event` replaces, or `None` for other events."""
        key = event.key
        if not key.endswith(_STATE_EVENT_SUFFIXES):
            return None
        # Several tracked rows can have one subject.
        if not (row_id := event.headers.get(headers.ROW) or event.subject):
            return None
        resource = key.rpartition(".")[0]
        name = f"{self.group}\n{event.source}\n{event.tenant_id}\n{resource}\n{row_id}"
        return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)

    def _get_queryset(self) -> QuerySet[InboxMark]:
        return InboxMark.objects.using(self.using)

    def _lock_entity(self, connection: BaseDatabaseWrapper, entity: int) -> None:
        """Insert and delete a record. Another insert of its id waits for this transaction."""
        lock_id = compute_uuid(f"lock {entity}")
        sql.execute_sql(connection, self._insert_sql.format(f"('{lock_id}', 0, {_NO_STATE_SQL})"))
        sql.execute_sql(connection, f"DELETE FROM {self._table} WHERE id = '{lock_id}'")

    def _insert_records(
        self, connection: BaseDatabaseWrapper, events: dict[str, Event], created_ms: int | None
    ) -> list[str]:
        """Insert the missing records and return their ids. Wait for uncommitted duplicates."""
        created_ms = created_ms or int(time() * 1000)
        # Every value is a hash or an integer. Sorted, so that concurrent batches can't deadlock.
        values = ", ".join(
            f"('{inbox_id}', {created_ms}, {self._format_state_columns(events[inbox_id])})"
            for inbox_id in sorted(events)
        )
        inserted_count = sql.execute_and_count(connection, self._insert_sql.format(values))
        if inserted_count == len(events):
            return list(events)
        if not inserted_count:
            return []
        # MySQL has no RETURNING, so the inserted rows are identified by their time.
        id_list, _ = sql.build_in_list(list(events))
        rows = sql.execute_sql(
            connection,
            f"SELECT id FROM {self._table} WHERE id IN ({id_list}) AND created = {created_ms}",
        )
        inserted_ids = {str(inbox_id).replace("-", "") for (inbox_id,) in rows}
        if len(inserted_ids) != inserted_count:
            raise StreamingError("Another consumer inserted a part of the batch at the same time.")
        return [inbox_id for inbox_id in events if inbox_id in inserted_ids]

    def _format_state_columns(self, event: Event) -> str:
        if (entity := self.compute_entity(event)) is None:
            return _NO_STATE_SQL
        if (sequence := parse_sequence(event)) or event.offset is None:
            return f"{entity}, {sequence or 'NULL'}, NULL, NULL"
        return f"{entity}, NULL, {event.partition}, {event.offset}"

    def _require_intact_transaction(self, connection: BaseDatabaseWrapper, inbox_id: str) -> None:
        """Raise if a handler caught a database error, after which a commit would store nothing."""
        if is_transaction_intact(connection):
            return
        query = f"SELECT 1 FROM {self._table} WHERE id = '{inbox_id}'"
        try:
            rows = sql.execute_sql(connection, query)
        except (transaction.TransactionManagementError, InternalError) as error:
            raise transaction.TransactionManagementError(_BROKEN_TRANSACTION_MESSAGE) from error
        if not rows:  # After a deadlock, MySQL continues in a new transaction.
            raise transaction.TransactionManagementError(_BROKEN_TRANSACTION_MESSAGE)

    def _run_handlers(self, events: list[Event], handlers: Sequence[Handler]) -> None:
        mixes_tenants = all(handler.forwards for handler in handlers)
        events_by_tenant = defaultdict(list)
        for event in events:
            events_by_tenant["" if mixes_tenants else event.tenant_id].append(event)
        tenant_context = nullcontext if mixes_tenants else conf.tenant_context or nullcontext
        for tenant_id, batch in events_by_tenant.items():
            with (
                tenant(tenant_id),
                tenant_context(tenant_id),
                telemetry.start_handler_span(batch, self.group),
            ):
                for handler in handlers:
                    result = handler.function(list(batch) if handler.batch else batch[0])
                    # Only its result reveals an `async def` under a synchronous decorator.
                    if result is not None:
                        _complete_call(result)


def compute_uuid(name: str) -> str:
    """Return a hash of `name` that is a valid UUID, in 32 hexadecimal digits."""
    digest = blake2b(name.encode(), digest_size=15).hexdigest()
    return f"{digest[:12]}4{digest[12:15]}8{digest[15:]}"  # MariaDB validates these two digits.


def compute_expiry_ms() -> int | None:
    """Return the time before which inbox records are pruned, or `None` if none ever is."""
    if conf.consumer_inbox_retention_days is None:
        return None
    return int((time() - conf.consumer_inbox_retention_days * 86_400) * 1000)


def parse_sequence(event: Event) -> int | None:
    """Return `event.sequence` as a positive 64-bit integer, or `None` if it is not one."""
    text = event.sequence
    if text.isdecimal() and len(text) <= 20 and 0 < (sequence := int(text)) <= _MAX_SEQUENCE:
        return sequence
    return None


def _complete_call(result: object) -> None:
    """Await a handler's `result`, and reject a generator, whose body has not run."""
    while isawaitable(result):
        # Django's async ORM runs on this thread, and therefore in this transaction.
        result = async_to_sync(_await_result)(result)
    if isgenerator(result) or isasyncgen(result):
        raise TypeError(GENERATOR_MESSAGE)


async def _await_result(awaitable: Awaitable[object]) -> object:
    return await awaitable
