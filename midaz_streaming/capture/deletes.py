"""Captures a delete: reads its rows before the statement, then finds out which ones it removed."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet
from msgspec.structs import replace

from midaz_streaming.capture.changes import MarkedRow, RowBatches
from midaz_streaming.capture.drafts import refresh_drafts
from midaz_streaming.capture.recorder import (
    ChangeRecorder,
    ListRecorder,
    create_recorders,
    execute_on_hidden_rows,
    get_watched_tables,
    read_key_batches,
    run_in_write_transaction,
)
from midaz_streaming.capture.tables import ReadRefused, clear_verifications, run_read
from midaz_streaming.db.locks import (
    acquire_database_write_lock,
    acquire_view_lock,
    get_delete_lock_sql,
)
from midaz_streaming.db.schema import TableAccess, inspect_table_access
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.mapping.base import RowKey, RowSnapshot
from midaz_streaming.mapping.reader import UNKNOWN
from midaz_streaming.mapping.registry import cache_with_mappings, get_mappings
from midaz_streaming.orm.connections import mark_for_rollback_on_error
from midaz_streaming.orm.deletes import (
    DatabaseRule,
    Delete,
    DeleteByKeys,
    DeletionPlan,
    find_database_rules,
)
from midaz_streaming.orm.selection import RowSelection
from midaz_streaming.orm.statements import collect_returned_keys
from midaz_streaming.orm.transactions import get_transaction_buffer

type KeysByTable = dict[type[Model], set[RowKey]]


@dataclass(slots=True)
class LockedRows:
    """The rows of one table that a delete will reach."""

    access: TableAccess
    key_batches: RowBatches[None] = field(default_factory=RowBatches)
    # Those that the role may not lock, so another transaction can still delete them first.
    unlocked_keys: set[RowKey] = field(default_factory=set)


@cache_with_mappings
def get_database_rules() -> dict[type[Model], list[DatabaseRule]]:
    """Return the rules by which the database extends a delete to a watched table."""
    tables = set()
    for mapping in get_mappings():
        tables.add(mapping.model)
        tables.update(source.model for source in mapping.collection_sources)
    return find_database_rules(tables)


def prepare_cascade(plan: DeletionPlan) -> None:
    """Read the collected rows while the rows in their lists and aggregates still exist."""
    connection = plan.connection
    for table, keys in plan.get_keys_by_table().items():
        recorders = [
            recorder
            for recorder in _create_table_recorders(connection, table)
            if not isinstance(recorder, ListRecorder)
        ]
        if not recorders:
            continue
        acquire_database_write_lock(connection, table)
        with suppress(ReadRefused):  # The statement's own read is refused too, and parks an event.
            rows = _lock_rows(connection, table, _filter_by_keys(table, "pk", keys), plan)
            for recorder in recorders:
                saved_images = plan.saved_reads.setdefault(recorder.table, {})
                for batch in rows.key_batches:
                    saved_images |= read_before_images(
                        recorder, batch, needs_snapshots=plan.has_intermediate_writes()
                    )


def capture_delete(delete: Delete) -> int:
    """Run `delete`, record what it removed or changed, and return its row count."""
    recorders = _create_table_recorders(delete.connection, delete.table)
    if not recorders and delete.table not in get_database_rules():
        return delete.execute()
    write = partial(_execute_delete, delete, recorders)
    return run_in_write_transaction(delete.connection, write, read_table=delete.table)


def read_before_images(
    recorder: ChangeRecorder, keys: Collection[RowKey], *, needs_snapshots: bool = False
) -> dict[RowKey, Any]:
    """Return the before-images of locked rows that are about to be removed.

    They are whole snapshots if an event may have to show them, and otherwise states.
    """
    connection, mapping = recorder.connection, recorder.mapping
    if isinstance(recorder, ListRecorder):
        return recorder.table.read_states(connection, keys)
    has_changes = get_transaction_buffer(connection) is not None
    images: dict[RowKey, Any]
    if needs_snapshots or has_changes or mapping.watches_deletes:
        images = _read_snapshots(recorder, keys)
        states = {key: snapshot.state or UNKNOWN for key, snapshot in images.items()}
    else:
        images = states = recorder.table.read_states(connection, keys)
    if mapping.collections:
        refresh_drafts(connection, recorder.mapped_table.reader, states)
    return images


def record_removed_and_kept_rows(
    recorder: ChangeRecorder,
    before_images: RowBatches[Any],
    *,
    ignored_keys: Container[RowKey] = (),
    detects_marks: bool = True,
) -> None:
    """Read which rows still exist after the statement, and record each as removed or as updated.

    Args:
        recorder: The recorder of the rows' table.
        before_images: The result of `read_before_images`.
        ignored_keys: If one of these rows is missing, another transaction has removed it.
        detects_marks: Whether a kept row counts as soft-deleted if any of its columns changed.
    """
    if isinstance(recorder, ListRecorder):
        recorder.record_changes(before_images)
        return
    outcomes = RowBatches[Any]()
    for batch in before_images:
        kept_keys = recorder.table.read_states(recorder.connection, batch)
        marked_keys = _find_marked_keys(recorder, batch, kept_keys) if detects_marks else set()
        images: dict[RowKey, Any] = {}
        for key, image in batch.items():
            if key in kept_keys:
                state = (image.state or UNKNOWN) if isinstance(image, RowSnapshot) else image
                images[key] = MarkedRow(state) if key in marked_keys else state
            elif isinstance(image, RowSnapshot) and key not in ignored_keys:
                images[key] = image
        outcomes.add_batch(images)
    recorder.record_changes(outcomes)


def _create_table_recorders(
    connection: BaseDatabaseWrapper, table: type[Model]
) -> list[ChangeRecorder]:
    """A row stops being one of a model when it is removed from that model's own table."""
    tables = get_watched_tables(table, connection.alias)
    return create_recorders(connection, [watched for watched in tables if watched.model is table])


def _execute_delete(delete: Delete, recorders: list[ChangeRecorder]) -> int:
    connection, table = delete.connection, delete.table
    if isinstance(delete, DeleteByKeys):
        querysets = _filter_by_keys(table, "pk", delete.keys)
    else:
        querysets = [delete.build_table_queryset(table)]
    try:
        with mark_for_rollback_on_error(connection, unless=ReadRefused):
            rows = _lock_rows(connection, table, querysets, delete.plan)
            before_images = {
                recorder: _collect_before_images(recorder, rows.key_batches, delete.plan)
                for recorder in recorders
            }
    except ReadRefused as refusal:
        row_count = delete.execute()
        for recorder in recorders if row_count else []:
            recorder.record_unknown_rows(refusal.error)
        return row_count
    cascade = _DatabaseCascade(connection, table, rows.key_batches)

    ignored_keys: set[RowKey] = set()
    reaches_hidden_rows = (
        rows.access.has_row_security
        and isinstance(delete, RowSelection)
        and delete.can_reach_hidden_rows(table)
    )
    if reaches_hidden_rows:
        row_count = execute_on_hidden_rows(delete.execute, recorders, len(rows.key_batches))
    elif rows.unlocked_keys and rows.access.is_plain_table and recorders:
        with collect_returned_keys(connection, table, "DELETE FROM") as removed_keys:
            row_count = delete.execute_on_keys(rows.key_batches)
        ignored_keys = rows.unlocked_keys.difference(removed_keys)
    else:
        row_count = delete.execute_on_keys(rows.key_batches)

    # If the statement reaches no other rows, its count can prove that it removed all of these.
    are_all_removed = (
        rows.access.is_plain_table
        and not reaches_hidden_rows
        and row_count == len(rows.key_batches)
    )
    for recorder, images in before_images.items():
        if are_all_removed:
            _record_removed_rows(recorder, images)
        else:
            record_removed_and_kept_rows(recorder, images, ignored_keys=ignored_keys)
    cascade.record_changes()
    return row_count


class _DatabaseCascade:
    """The rows that the database itself deletes or updates, by rules such as `DB_CASCADE`."""

    def __init__(
        self, connection: BaseDatabaseWrapper, table: type[Model], key_batches: RowBatches[None]
    ) -> None:
        self._connection = connection
        self._before_images: list[tuple[ChangeRecorder, RowBatches[Any]]] = []
        self._states: list[tuple[ChangeRecorder, RowBatches[Any]]] = []
        self._refusals: list[tuple[type[Model], Exception]] = []
        if table in get_database_rules():
            with mark_for_rollback_on_error(connection):
                self._read_rows(table, {key for batch in key_batches for key in batch})

    def record_changes(self) -> None:
        """Record what the statement did to the rows. A trigger may have kept their parent."""
        for recorder, before_images in self._before_images:
            record_removed_and_kept_rows(recorder, before_images)
        for recorder, states in self._states:
            recorder.record_changes(states)
        for table, error in self._refusals:
            for recorder in _create_table_recorders(self._connection, table):
                recorder.record_unknown_rows(error)

    def _read_rows(self, root_table: type[Model], root_keys: set[RowKey]) -> None:
        deleted_keys, updated_keys = self._follow_rules(root_table, root_keys)
        for table, keys in updated_keys.items():
            tables = get_watched_tables(table, self._connection.alias)
            for recorder in create_recorders(self._connection, tables):
                batches = batched(keys - deleted_keys[table], BATCH_SIZE, strict=False)
                self._states.append((recorder, RowBatches(*map(recorder.lock_states, batches))))
        deleted_keys[root_table] -= root_keys
        for table, keys in deleted_keys.items():
            for recorder in _create_table_recorders(self._connection, table):
                key_batches = batched(keys, BATCH_SIZE, strict=False)
                self._before_images.append(
                    (recorder, _collect_before_images(recorder, key_batches, None))
                )

    def _follow_rules(
        self, root_table: type[Model], root_keys: set[RowKey]
    ) -> tuple[KeysByTable, KeysByTable]:
        """Lock the rows that the rules reach, and return the deleted and the updated ones."""
        deleted_keys: KeysByTable = defaultdict(set, {root_table: set(root_keys)})
        updated_keys: KeysByTable = defaultdict(set)
        pending = [(root_table, root_keys)]
        while pending:
            parent_table, parent_keys = pending.pop()
            for rule in get_database_rules().get(parent_table, []) if parent_keys else []:
                table = rule.field.model
                querysets = [
                    RowSelection(self._connection, queryset).build_table_queryset(table)
                    for queryset in _filter_by_keys(table, f"{rule.field.name}__pk", parent_keys)
                ]
                try:
                    rows = _lock_rows(self._connection, table, querysets, None)
                except ReadRefused as refusal:
                    self._refusals.append((table, refusal.error))
                    continue
                keys = {key for batch in rows.key_batches for key in batch}
                if rule.deletes_row:
                    pending.append((table, keys - deleted_keys[table]))
                    deleted_keys[table] |= keys
                else:
                    updated_keys[table] |= keys
        return deleted_keys, updated_keys


def _filter_by_keys(table: type[Model], lookup: str, keys: Iterable[RowKey]) -> list[QuerySet[Any]]:
    batches = batched(dict.fromkeys(keys), BATCH_SIZE, strict=False)
    return [QuerySet(table).filter(**{f"{lookup}__in": batch}) for batch in batches]


def _lock_rows(
    connection: BaseDatabaseWrapper,
    table: type[Model],
    querysets: list[QuerySet[Any]],
    plan: DeletionPlan | None,
) -> LockedRows:
    """Find the rows of one-table `querysets`, and lock those that the role may lock.

    Where a locking read could miss rows that the DELETE reaches, a plain read finds the rows.
    """
    saved_reads = plan.saved_reads if plan else {}
    if table not in saved_reads:
        saved_reads[table] = inspect_table_access(connection, table)
    rows = LockedRows(saved_reads[table])
    access, lock = rows.access, get_delete_lock_sql(connection)
    if not access.has_all_columns:
        clear_verifications()
    is_direct = access.locks_all_rows
    for queryset in querysets:
        read = partial(read_key_batches, connection, queryset, lock if is_direct else "")
        for batch in run_read(connection, read, use_savepoint=not (is_direct or access.can_lock)):
            rows.key_batches.add_batch(batch)
            if not is_direct:
                rows.unlocked_keys |= batch.keys() - _try_lock_keys(
                    connection, table, batch, access
                )
    return rows


def _try_lock_keys(
    connection: BaseDatabaseWrapper,
    table: type[Model],
    keys: Collection[RowKey],
    access: TableAccess,
) -> set[RowKey]:
    """Lock as many of the rows as the role may, and return their keys."""
    if not access.can_lock:
        return set()
    queryset: QuerySet[Any] = QuerySet(table).filter(pk__in=keys)
    read = partial(read_key_batches, connection, queryset, get_delete_lock_sql(connection))
    try:
        batches = run_read(connection, read, use_savepoint=not access.is_plain_table)
    except ReadRefused:
        acquire_view_lock(connection, table)
        return set()
    return {key for batch in batches for key in batch}


def _collect_before_images(
    recorder: ChangeRecorder, key_batches: Iterable[Collection[RowKey]], plan: DeletionPlan | None
) -> RowBatches[Any]:
    """Prefer what `prepare_cascade` read, but take the state from after any later write."""
    saved_images = plan.saved_reads.get(recorder.table, {}) if plan else {}
    are_outdated = bool(saved_images) and plan is not None and plan.has_intermediate_writes()
    before_images = RowBatches[Any]()
    for keys in key_batches:
        images = {key: saved_images[key] for key in keys if key in saved_images}
        unread_keys = [key for key in keys if are_outdated or key not in images]
        if unread_keys:
            latest_images = read_before_images(recorder, unread_keys, needs_snapshots=are_outdated)
            for key, latest in latest_images.items():
                if key in images:
                    latest = replace(images[key], state=latest.state, marks=latest.marks)
                images[key] = latest
        before_images.add_batch(images)
    return before_images


def _read_snapshots(
    recorder: ChangeRecorder, keys: Collection[RowKey]
) -> dict[RowKey, RowSnapshot]:
    """Return a snapshot for each key. If a row is unreadable, it has only the state and the id."""
    connection, table = recorder.connection, recorder.mapped_table

    def read_with_marks() -> dict[RowKey, RowSnapshot]:
        snapshots = table.reader.read_snapshots(connection, keys)
        table.reader.add_marks(connection, snapshots)
        return snapshots

    error: Exception = LookupError("the row is hidden from this transaction's reads")
    try:
        snapshots = table.run_read(connection, read_with_marks)
    except ReadRefused as refusal:
        snapshots, error = {}, refusal.error
    if unread_keys := [key for key in keys if key not in snapshots]:
        key_field = table.model._meta.pk
        is_id_key = table.mapping.columns["id"].lookup in ("pk", key_field.name, key_field.attname)
        for key, state in table.read_states(connection, unread_keys).items():
            snapshots[key] = RowSnapshot(state, id=key if is_id_key else state.id, error=error)
    return snapshots


def _find_marked_keys(
    recorder: ChangeRecorder, before_images: Mapping[RowKey, Any], kept_keys: Iterable[RowKey]
) -> set[RowKey]:
    """Return the kept rows that the delete changed, for a mapping with no `deleted` condition."""
    connection, table = recorder.connection, recorder.mapped_table
    if not table.mapping.marks:
        return set()
    current = {key: RowSnapshot(None) for key in kept_keys if before_images[key].marks is not None}
    table.reader.add_marks(connection, current)
    return {key for key, snapshot in current.items() if snapshot.marks != before_images[key].marks}


def _record_removed_rows(recorder: ChangeRecorder, before_images: RowBatches[Any]) -> None:
    if isinstance(recorder, ListRecorder):
        recorder.record_changes(before_images, are_removed=True)
        return
    snapshots = RowBatches[Any]()
    for batch in before_images:  # A row with only a state has no event to show it.
        snapshots.add_batch(
            {key: image for key, image in batch.items() if isinstance(image, RowSnapshot)}
        )
    recorder.record_changes(snapshots)
