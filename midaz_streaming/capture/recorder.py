"""What every kind of write shares: a recorder for each table, and one transaction."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import batched
from typing import Any

from django.db import DatabaseError, NotSupportedError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet

from midaz_streaming import tenancy
from midaz_streaming.capture.builder import build_placeholder
from midaz_streaming.capture.changes import ChangeRecord, RowBatches, SharedItems
from midaz_streaming.capture.commit import get_change_log
from midaz_streaming.capture.drafts import refresh_drafts
from midaz_streaming.capture.related import ListedTable
from midaz_streaming.capture.tables import (
    STALE_SCHEMA_NOTE,
    MappedTable,
    ReadRefused,
    get_mapped_table,
)
from midaz_streaming.capture.write_context import WriteContext
from midaz_streaming.conf import conf
from midaz_streaming.context import suppressed
from midaz_streaming.db.locks import acquire_database_write_lock, acquire_view_lock
from midaz_streaming.db.queues import set_read_committed
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.mapping.base import TENANT, RowKey, RowSnapshot
from midaz_streaming.mapping.reader import UNKNOWN, UNTRACKED
from midaz_streaming.mapping.registry import cache_with_mappings, get_mappings
from midaz_streaming.mapping.transactions import TransactionMapping
from midaz_streaming.orm.callers import is_loading_fixtures
from midaz_streaming.orm.compiled_query import get_row_lock_sql
from midaz_streaming.orm.connections import may_exceed_read_committed
from midaz_streaming.orm.selection import fetch_key_batches
from midaz_streaming.orm.transactions import is_in_transaction
from midaz_streaming.orm.writes import is_autocommit_write

# A driver holds a whole result in memory, so a read of more rows than this selects only keys.
MAX_DIRECT_READ_ROWS = 10_000

type AnyTable = MappedTable | ListedTable


class ChangeRecorder:
    """Records one write to the table of a tracked model.

    Create it before our own transaction begins, because it calls the project's tenant resolver.
    """

    def __init__(
        self, connection: BaseDatabaseWrapper, table: AnyTable, *, is_suppressed: bool
    ) -> None:
        self.connection = connection
        self.table = table
        # The table whose rows get the events.
        self.mapped_table = table.parent if isinstance(table, ListedTable) else table
        self.mapping = self.mapped_table.mapping
        self._is_suppressed = is_suppressed
        self._is_draft = bool(self.mapping.collections) and is_autocommit_write(connection)
        self._has_tenant_column = TENANT in self.mapping.columns
        self._context = WriteContext.capture_current(
            connection, "" if self._has_tenant_column else None
        )

    def lock_states(self, keys: Collection[RowKey]) -> dict[RowKey, Any]:
        """Lock rows before the write, and return the states of those that exist."""
        return self._prepare_rows(self.table.lock_states(self.connection, keys))

    def lock_matching_states(self, queryset: QuerySet[Any]) -> RowBatches[Any]:
        """Like `lock_states`, for a queryset of `table.owner` that has no join.

        Raises:
            ReadRefused: Not even the keys of the rows can be read.
        """
        connection, table = self.connection, self.table
        states = table.try_lock_matching_states(connection, queryset, MAX_DIRECT_READ_ROWS)
        if states is not None:
            batches = batched(states.items(), BATCH_SIZE, strict=False)
            return RowBatches(*(self._prepare_rows(dict(batch)) for batch in batches))
        try:
            key_batches = self._read_keys(queryset, get_row_lock_sql(connection))
        except ReadRefused as refusal:
            if not isinstance(refusal.error, NotSupportedError):
                raise
            acquire_view_lock(connection, table.owner)
            key_batches = self._read_keys(queryset, "")
        all_states = RowBatches[Any]()
        for keys in key_batches:
            states = self._prepare_rows(table.read_states(connection, keys))
            all_states.add_batch(dict.fromkeys(keys, UNTRACKED) | states)
        return all_states

    def record_changes(self, before_images: RowBatches[Any]) -> None:
        """Add the write to the change log. Call it after the statement has succeeded."""
        if self.table.owner is not self.table.model:
            before_images = exclude_untracked_rows(before_images)
        if before_images:
            get_change_log(self.connection).entries += self._build_records(before_images)

    def record_inserts(self, keys: Collection[RowKey]) -> None:
        """Record that the write inserted these rows. A key is `None` if it is not known."""
        before_images = dict.fromkeys(keys)
        if None in before_images:
            del before_images[None]
            self.record_unknown_rows(LookupError("the database did not return the row's key"))
        self.record_changes(RowBatches(before_images))

    def record_unknown_rows(self, error: Exception) -> None:
        """Park one placeholder for a write whose rows cannot be identified."""
        if not self._is_suppressed:
            record = build_placeholder(self.mapped_table.reader, "", UNKNOWN, self._context, error)
            get_change_log(self.connection).entries.append(record)

    def _read_keys(self, queryset: QuerySet[Any], lock: str) -> RowBatches[None]:
        return self.table.run_read(
            self.connection, partial(read_key_batches, self.connection, queryset, lock)
        )

    def _prepare_rows(self, states: dict[RowKey, Any]) -> dict[RowKey, Any]:
        """Let a transaction's draft keep what its unit of work stored, before this write."""
        if isinstance(self.mapping, TransactionMapping):
            refresh_drafts(self.connection, self.mapped_table.reader, states)
        return states

    def _build_records(
        self, before_images: RowBatches[Any], *, is_list_change: bool = False
    ) -> list[ChangeRecord]:
        groups = [(self._context, before_images)]
        if self._has_tenant_column and conf.tenant_context:
            groups = self._group_by_tenant(before_images)
        table, is_draft = self.mapped_table, self._is_draft and not is_list_change
        return [
            ChangeRecord(table, context, images, self._is_suppressed, is_draft, is_list_change)
            for context, images in groups
        ]

    def _group_by_tenant(
        self, before_images: RowBatches[Any]
    ) -> list[tuple[WriteContext, RowBatches[Any]]]:
        """Read each row's tenant now: the read at the commit needs that tenant's context."""
        table = self.mapped_table
        groups: dict[object, RowBatches[Any]] = defaultdict(RowBatches)
        for batch in before_images:
            try:
                read = partial(table.reader.read_tenants, self.connection, batch)
                tenants = table.run_read(self.connection, read)
            except ReadRefused as refusal:
                tenants = dict.fromkeys(batch, refusal.error)
            batches_by_tenant: dict[object, dict[RowKey, Any]] = defaultdict(dict)
            for key, image in batch.items():
                tenant = image.tenant if isinstance(image, RowSnapshot) else tenants.get(key)
                batches_by_tenant[tenant][key] = image
            for tenant, tenant_batch in batches_by_tenant.items():
                groups[tenant].add_batch(tenant_batch)
        return [(self._context.with_tenant(tenant), images) for tenant, images in groups.items()]


class ListRecorder(ChangeRecorder):
    """Records one write to a listed table, as a change of the lists of its rows' parents."""

    table: ListedTable

    def record_changes(self, before_images: RowBatches[Any], *, are_removed: bool = False) -> None:
        """Add a list change for each parent. `are_removed` says that the rows no longer exist."""
        table = self.table
        parent_keys: set[RowKey] = set()
        item_keys: set[RowKey] = set()
        for batch in before_images:
            try:
                changes = table.compare_rows(self.connection, batch, are_removed=are_removed)
            except ReadRefused as refusal:
                self.record_unknown_rows(refusal.error)
                continue
            parent_keys |= changes.parent_keys
            item_keys |= changes.item_keys
        entries: list[ChangeRecord | SharedItems] = [*self._build_list_changes(parent_keys)]
        if item_keys and not table.source.link_fields:
            find_parents = partial(self._find_parents_again, item_keys)
            entries.append(SharedItems(table.compute_item_slots(item_keys), find_parents))
        elif item_keys and table.has_shared_items:
            entries.append(SharedItems(table.compute_item_slots(item_keys)))
        if entries:
            get_change_log(self.connection).entries += entries

    def record_inserts(self, keys: Collection[RowKey]) -> None:
        """Record inserted rows. One without a link joins a list only by a write of its link."""
        if self.table.source.link_fields:
            super().record_inserts(keys)

    def _build_list_changes(self, parent_keys: Iterable[RowKey]) -> list[ChangeRecord]:
        batches = map(dict.fromkeys, batched(parent_keys, BATCH_SIZE, strict=False))
        parents = RowBatches(*batches)
        return self._build_records(parents, is_list_change=True) if parents else []

    def _find_parents_again(self, item_keys: Collection[RowKey]) -> list[ChangeRecord]:
        """Another transaction may have linked the items to more parents since the write."""
        with tenancy.use_schema(self.connection, self._context.schema):
            return self._build_list_changes(self.table.find_parent_keys(self.connection, item_keys))


@cache_with_mappings
def get_watched_tables(model: type[Model], alias: str) -> tuple[AnyTable, ...]:
    """Return the tables that a write through `model` on the database `alias` can reach."""
    tables: list[AnyTable] = []
    for mapping in get_mappings():
        if issubclass(model, mapping.owner):
            tables.append(get_mapped_table(mapping, alias))
        for source in mapping.collection_sources:
            if issubclass(model, source.model):
                tables.append(ListedTable(get_mapped_table(mapping, alias), source, alias))
    return tuple(tables)


def create_recorders(
    connection: BaseDatabaseWrapper, tables: Iterable[AnyTable], *, is_raw: bool = False
) -> list[ChangeRecorder]:
    """Return a recorder for each of `tables`. A raw save by `loaddata` counts as suppressed."""
    is_suppressed = suppressed.get() or (is_raw and is_loading_fixtures())
    recorders = []
    for table in tables:
        recorder_class = ListRecorder if isinstance(table, ListedTable) else ChangeRecorder
        recorders.append(recorder_class(connection, table, is_suppressed=is_suppressed))
    return recorders


def run_in_write_transaction[T](
    connection: BaseDatabaseWrapper,
    write: Callable[[], T],
    *,
    read_table: type[Model] | None,
    undo: Callable[[], None] | None = None,
) -> T:
    """Run `write` in the project's transaction, or else in one that also stores its events.

    Args:
        connection: The connection that writes.
        write: Reads, executes the statement and records the changes.
        read_table: A table that `write` reads before it writes, if there is one.
        undo: Is called if our own transaction is rolled back after `write` has returned.
    """
    if is_in_transaction(connection):
        if read_table is not None:
            acquire_database_write_lock(connection, read_table)
        return write()
    try:
        return _run_in_own_transaction(connection, write, read_table, undo)
    except DatabaseError as error:
        if STALE_SCHEMA_NOTE not in getattr(error, "__notes__", ()):
            raise
    return _run_in_own_transaction(connection, write, read_table, undo)


def _run_in_own_transaction[T](
    connection: BaseDatabaseWrapper,
    write: Callable[[], T],
    read_table: type[Model] | None,
    undo: Callable[[], None] | None,
) -> T:
    has_written = False
    try:
        with transaction.atomic(connection.alias):
            if may_exceed_read_committed(connection):
                set_read_committed(connection)  # Conflict no more than an autocommit statement.
            if read_table is not None:
                acquire_database_write_lock(connection, read_table)
            result = write()
            has_written = True
    except BaseException:
        # In autocommit, a deferred constraint fails the statement itself, and not a later commit.
        if has_written and undo is not None:
            undo()
        raise
    return result


def execute_on_hidden_rows(
    execute: Callable[[], int], recorders: Iterable[ChangeRecorder], visible_row_count: int
) -> int:
    """Run a statement unrestricted, and park a placeholder if it reached rows we can't read."""
    row_count = execute()
    if row_count > visible_row_count:
        error = LookupError("row-level security hides some of the written rows from this role")
        for recorder in recorders:
            recorder.record_unknown_rows(error)
    return row_count


def read_key_batches(
    connection: BaseDatabaseWrapper, queryset: QuerySet[Any], lock: str
) -> RowBatches[None]:
    """Return the primary keys of a queryset that has no join, read with the clause `lock`."""
    keys = RowBatches[None]()
    for batch in fetch_key_batches(connection, queryset, lock):
        keys.add_batch(dict.fromkeys(batch))
    return keys


def exclude_untracked_rows(before_images: Iterable[Mapping[RowKey, Any]]) -> RowBatches[Any]:
    """Return the before-images without the rows that exist only in a parent table."""
    tracked = RowBatches[Any]()
    for batch in before_images:
        tracked.add_batch(
            {
                key: image
                for key, image in batch.items()
                if isinstance(image, RowSnapshot) or image != UNTRACKED
            }
        )
    return tracked
