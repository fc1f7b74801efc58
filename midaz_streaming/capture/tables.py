"""The tables whose writes can cause events, and the reads that surround those writes.

A read of ours must not fail the project's write. If the database refuses one, as when a deploy has
not added a mapped column yet, the state is `UNKNOWN` and the event is parked.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from functools import partial
from math import inf
from typing import Any
from zlib import crc32

from django.db import DatabaseError, NotSupportedError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet

from midaz_streaming import tenancy
from midaz_streaming.db.clock import monotonic
from midaz_streaming.db.locks import acquire_view_lock
from midaz_streaming.db.schema import does_error_abort_transaction, is_schema_error
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.mapping.base import ModelMapping, RowKey, RowState
from midaz_streaming.mapping.reader import UNKNOWN, UNTRACKED
from midaz_streaming.mapping.registry import cache_with_mappings, get_reader
from midaz_streaming.orm.compiled_query import get_row_lock_sql
from midaz_streaming.orm.connections import (
    SavepointRolledBack,
    call_in_savepoint,
    get_current_read_sql,
)
from midaz_streaming.orm.selection import fetch_key_batches

STALE_SCHEMA_NOTE = "This read by midaz_streaming has worked before: the schema has changed."
# Reads keep their savepoint for this long after a failed verification.
_VERIFY_INTERVAL_SECONDS = 60
_LOCK_SLOT_COUNT = 1024

# By table and schema: infinity if its reads work, else the `monotonic()` time to verify them again.
_verifications: dict[tuple[WatchedTable, str], float] = {}


class ReadRefused(StreamingError):
    """The database refused a read for its schema or privileges. The transaction is usable."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"The read raised {type(error).__name__}")
        self.error = error


def run_read[T](
    connection: BaseDatabaseWrapper, read: Callable[[], T], *, use_savepoint: bool
) -> T:
    """Return the result of `read`, or raise `ReadRefused`.

    On PostgreSQL a refusal without a savepoint aborts the transaction. Its error then propagates
    with `STALE_SCHEMA_NOTE`, and every table is verified again before its next read.
    """
    try:
        return call_in_savepoint(connection, read) if use_savepoint else read()
    except SavepointRolledBack as failure:
        error = failure.error
        if is_schema_error(connection, error):
            raise ReadRefused(error) from error
    except DatabaseError as database_error:
        error = database_error
        if is_schema_error(connection, error):
            if not does_error_abort_transaction(connection):
                raise ReadRefused(error) from error
            clear_verifications()
            error.add_note(STALE_SCHEMA_NOTE)
    raise error


def clear_verifications() -> None:
    """Verify each table again before its next read."""
    _verifications.clear()


class WatchedTable(ABC):
    """What one mapping reads from one model's rows on one database. Threads share it."""

    def __init__(self, model: type[Model], owner: type[Model], watched: Iterable[str] | None):
        self.model = model
        # The table that is locked: that of `model`, or the topmost parent with a watched field.
        self.owner = owner
        key_fields = (model._meta.pk, owner._meta.pk)
        key_names = {name for field in key_fields for name in (field.name, field.attname)}
        self._watched = None if watched is None else frozenset({*watched, *key_names})

    def is_affected_by(self, field_names: Iterable[str] | None) -> bool:
        """Return whether a write of these fields, or of all if `None`, can cause an event."""
        if field_names is None or self._watched is None:
            return True
        return not self._watched.isdisjoint(field_names)

    def run_read[T](self, connection: BaseDatabaseWrapper, read: Callable[[], T]) -> T:
        """Like `run_read`, with a savepoint only if one is needed for this table."""
        use_savepoint = does_error_abort_transaction(connection) and not self._verify(connection)
        return run_read(connection, read, use_savepoint=use_savepoint)

    def lock_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, Any]:
        """Lock rows as an UPDATE would, and return the states of those that exist."""
        try:
            return self.run_read(connection, partial(self._lock_states, connection, keys))
        except ReadRefused as refusal:
            if isinstance(refusal.error, NotSupportedError):
                acquire_view_lock(connection, self.owner)
            return self.read_states(connection, keys)

    def read_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, Any]:
        """Return the latest states of rows that this transaction has locked."""
        lock = get_current_read_sql(connection)
        try:
            return self.run_read(connection, partial(self._read_states, connection, keys, lock))
        except ReadRefused:
            return self._read_partial_states(connection, keys)

    def try_lock_matching_states(
        self, connection: BaseDatabaseWrapper, queryset: QuerySet[Any], max_row_count: int
    ) -> dict[RowKey, Any] | None:
        """Lock the rows of a one-table `queryset` and return their states, if one read can."""
        suffix = f" LIMIT {max_row_count + 1}{get_row_lock_sql(connection)}"
        read = partial(self._read_matching_states, connection, queryset, suffix)
        try:
            states = self.run_read(connection, read)
        except ReadRefused:
            return None
        return states if states is not None and len(states) <= max_row_count else None

    def _verify(self, connection: BaseDatabaseWrapper) -> bool:
        """Return whether the reads work. One trial spares each later read a savepoint."""
        cache_key = (self, tenancy.get_current_schema(connection))
        valid_until = _verifications.get(cache_key, 0)
        if valid_until != inf and valid_until < monotonic():
            try:
                run_read(connection, partial(self._run_all_reads, connection), use_savepoint=True)
                valid_until = inf
            except ReadRefused:
                valid_until = monotonic() + _VERIFY_INTERVAL_SECONDS
            _verifications[cache_key] = valid_until
        return valid_until == inf

    @abstractmethod
    def _lock_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, Any]: ...

    @abstractmethod
    def _read_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey], lock: str
    ) -> dict[RowKey, Any]: ...

    @abstractmethod
    def _read_matching_states(
        self, connection: BaseDatabaseWrapper, queryset: QuerySet[Any], suffix: str
    ) -> dict[RowKey, Any] | None: ...

    @abstractmethod
    def _read_partial_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, Any]:
        """Return what is known of the rows if the read of their states is refused."""

    @abstractmethod
    def _run_all_reads(self, connection: BaseDatabaseWrapper) -> None:
        """Run each statement once, for a key that matches no row."""


class MappedTable(WatchedTable):
    """The table of a tracked model."""

    def __init__(self, mapping: ModelMapping, alias: str) -> None:
        super().__init__(mapping.model, mapping.owner, mapping.watched)
        self.mapping = mapping
        self.reader = get_reader(mapping, alias)

    def _lock_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, RowState]:
        if self.owner is self.model:
            return self.reader.lock_states(connection, keys)
        queryset: QuerySet[Any] = QuerySet(self.owner).filter(pk__in=keys)
        batches = fetch_key_batches(connection, queryset, get_row_lock_sql(connection))
        states = {key: UNTRACKED for batch in batches for key in batch}
        return states | self._read_states(connection, states, get_current_read_sql(connection))

    def _read_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey], lock: str
    ) -> dict[RowKey, RowState]:
        return self.reader.read_states(connection, keys, lock)

    def _read_matching_states(
        self, connection: BaseDatabaseWrapper, queryset: QuerySet[Any], suffix: str
    ) -> dict[RowKey, RowState] | None:
        return self.reader.read_matching_states(connection, queryset, suffix)

    def _read_partial_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, RowState]:
        queryset: QuerySet[Any] = QuerySet(self.model).filter(pk__in=keys)
        try:
            batches = self.run_read(
                connection, lambda: list(fetch_key_batches(connection, queryset, ""))
            )
        except ReadRefused:
            batches = [list(keys)]
        return {key: UNKNOWN for batch in batches for key in batch}

    def _run_all_reads(self, connection: BaseDatabaseWrapper) -> None:
        self.reader.lock_states(connection, [None])
        self.reader.read_rows(connection, [None])
        self.reader.read_collections(connection, [None])


@cache_with_mappings
def get_mapped_table(mapping: ModelMapping, alias: str) -> MappedTable:
    """Return the table of `mapping` on the database `alias`."""
    return MappedTable(mapping, alias)


def compute_lock_slots(model: type[Model], keys: Iterable[RowKey]) -> set[int]:
    """Return the commit lock of each row. Rows share locks, which bounds the number of those."""
    table_hash = crc32(model._meta.db_table.encode())
    return {crc32(str(key).encode(errors="replace"), table_hash) % _LOCK_SLOT_COUNT for key in keys}
