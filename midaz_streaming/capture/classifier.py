"""Decides, just before a commit, which events its change records amount to."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import msgspec
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.capture.builder import (
    PendingEvent,
    build_events,
    build_placeholder,
    get_unreadable_error,
)
from midaz_streaming.capture.changes import BeforeImage, ChangeRecord, MarkedRow
from midaz_streaming.capture.drafts import find_absorbed_keys
from midaz_streaming.capture.tables import MappedTable, ReadRefused
from midaz_streaming.contract import lifecycle
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.mapping.base import RowKey, RowSnapshot, RowState, Transition
from midaz_streaming.mapping.declarations import DELETED
from midaz_streaming.mapping.entities import is_live
from midaz_streaming.mapping.reader import UNKNOWN
from midaz_streaming.mapping.transactions import TransactionMapping
from midaz_streaming.models import EntryKind
from midaz_streaming.orm.connections import is_read_committed
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.tenancy import TenantScope, TenantScopeError


class UnpublishedRecord(NamedTuple):
    """An event that is deliberately not published, and only gets an event log entry."""

    kind: EntryKind
    record: OutboxRecord


type Result = OutboxRecord | UnpublishedRecord


class RowHistory(msgspec.Struct):
    """The before-images of one row from each write of this commit, oldest first."""

    images: list[BeforeImage]
    # The number of those writes that have been visited.
    visited_count: int = 0
    is_changed: bool = False
    has_updated_event: bool = False


class RowChange(msgspec.Struct):
    """One write to one row, and the records that result from it."""

    write: ChangeRecord
    key: RowKey
    history: RowHistory
    # Its index in `history.images`. A list change has none there.
    index: int
    results: list[Result] = []
    # They follow the results of the write's other rows: an original precedes its reversal, and an
    # id that moves to another row is deleted before it is created.
    deferred_results: list[Result] = []
    changes_id: bool = False

    def add_record(self, record: OutboxRecord, kind: EntryKind | None) -> None:
        """Add the record of one of its events, which is unpublished if it has a `kind`."""
        event_key = record.event.key
        is_deferred = event_key == lifecycle.REVERTED or (
            self.changes_id and not event_key.endswith(f".{DELETED}")
        )
        results = self.deferred_results if is_deferred else self.results
        results.append(record if kind is None else UnpublishedRecord(kind, record))

    def add_placeholder(self, error: Exception) -> None:
        """Park the change, because its row cannot be read."""
        write = self.write
        if not write.is_suppressed:
            before = (
                UNKNOWN if write.is_list_change else _get_state(self.history.images[self.index])
            )
            reader = write.table.reader
            self.results = [build_placeholder(reader, self.key, before, write.context, error)]


class UnreadableRow(StreamingError):
    """The row's events cannot be determined."""

    def __init__(self, snapshot: RowSnapshot | None) -> None:
        self.error = get_unreadable_error(snapshot)


def iter_outbox_records(
    connection: BaseDatabaseWrapper, entries: Sequence[ChangeRecord | OutboxRecord]
) -> Iterator[Result]:
    """Yield the records of a commit in the order of its writes, reading rows in batches."""
    deferred_results: list[Result] = []
    current_write = None
    for batch in batched(_iter_row_changes(entries), BATCH_SIZE, strict=False):
        groups: dict[tuple[MappedTable, TenantScope, bool], list[RowChange]] = defaultdict(list)
        for change in batch:
            if isinstance(change, RowChange):
                table, scope = change.write.table, change.write.context.scope
                groups[table, scope, _is_removed(change.history)].append(change)
        for (table, scope, are_removed), changes in groups.items():
            stored_keys = {} if are_removed else {change.key: None for change in changes}
            _build_results(connection, table, scope, changes, stored_keys)
        for change in batch:
            write = change.write if isinstance(change, RowChange) else None
            if write is not current_write:
                yield from deferred_results
                deferred_results, current_write = [], write
            if isinstance(change, RowChange):
                yield from change.results
                deferred_results += change.deferred_results
            else:
                yield change
    yield from deferred_results


def _iter_row_changes(
    entries: Sequence[ChangeRecord | OutboxRecord],
) -> Iterator[RowChange | OutboxRecord]:
    histories = _collect_histories(entries) if len(entries) > 1 else {}
    for entry in entries:
        if isinstance(entry, OutboxRecord):
            yield entry
            continue
        table_histories = histories.get(_get_key_space(entry), {}) if histories else {}
        for batch in entry.before_images:
            for key, image in batch.items():
                history = table_histories.get(key)
                if history is None:
                    history = RowHistory([] if entry.is_list_change else [image])
                yield RowChange(entry, key, history, history.visited_count)
                if not entry.is_list_change:
                    history.visited_count += 1


def _collect_histories(
    entries: Sequence[ChangeRecord | OutboxRecord],
) -> dict[object, dict[RowKey, RowHistory]]:
    """Return the history of each row, except those that only the largest write reached."""
    writes = [entry for entry in entries if isinstance(entry, ChangeRecord)]
    if len(writes) < 2:
        return {}
    largest_write = max(writes, key=lambda write: len(write.before_images))
    histories: dict[object, dict[RowKey, RowHistory]] = defaultdict(dict)
    for write in writes:
        if write is not largest_write:
            table_histories = histories[_get_key_space(write)]
            for batch in write.before_images:
                table_histories.update((key, RowHistory([])) for key in batch)
    for write in writes:
        if not write.is_list_change:
            table_histories = histories[_get_key_space(write)]
            for batch in write.before_images:
                for key in batch.keys() & table_histories.keys():
                    table_histories[key].images.append(batch[key])
    return histories


def _get_key_space(write: ChangeRecord) -> object:
    """Return a value that is equal for the writes in which equal keys mean the same row."""
    schema, tenant = write.context.scope
    return write.table, schema if write.table.reader.per_schema else "", tenant


def _build_results(
    connection: BaseDatabaseWrapper,
    table: MappedTable,
    scope: TenantScope,
    changes: list[RowChange],
    stored_keys: Collection[RowKey],
) -> None:
    """Read the rows of `stored_keys`, classify each change, and set its `results`."""
    sources: list[tuple[RowChange, EntryKind | None]] = []

    def select_events(snapshots: dict[RowKey, RowSnapshot]) -> list[PendingEvent]:
        events = []
        absorbed_keys = _find_absorbed_keys(connection, table, changes)
        for change in changes:
            snapshot = snapshots.get(change.key)
            try:
                if not change.write.is_list_change:
                    new_events, kind = _classify_row_change(change, snapshot)
                elif change.key not in absorbed_keys:
                    new_events, kind = _classify_list_change(connection, change, snapshot)
                else:
                    continue
            except UnreadableRow as unreadable:
                change.add_placeholder(unreadable.error)
                continue
            for event in new_events:
                event.is_draft |= kind is not None  # A draft's payload hook is not run.
                events.append(event)
                sources.append((change, kind))
        return events

    read = partial(
        build_events,
        connection,
        table.reader,
        scope,
        stored_keys,
        select_events,
        expects_events=len(stored_keys) == 1 and not _was_approved(changes[0].history),
    )
    try:
        records = table.run_read(connection, read)
    except (ReadRefused, TenantScopeError) as failure:
        for change in changes:
            change.add_placeholder(failure.error)
        return
    for (change, kind), record in zip(sources, records, strict=True):
        change.add_record(record, kind)


def _find_absorbed_keys(
    connection: BaseDatabaseWrapper, table: MappedTable, changes: list[RowChange]
) -> set[RowKey]:
    """Return the parents whose list changes need no event, because a draft will show them."""
    keys = {change.key for change in changes if not change.history.images}
    return find_absorbed_keys(connection, table.reader, keys) if keys else set()


def _classify_row_change(
    change: RowChange, stored: RowSnapshot | None
) -> tuple[list[PendingEvent], EntryKind | None]:
    """Return the events of one write to one row, and the kind of entry if they are unpublished."""
    write, history, mapping = change.write, change.history, change.write.table.mapping
    image = history.images[change.index]
    before = _get_state(image)
    later_states = _iter_states_after(history, change.index, stored)
    after = next(later_states)
    if after is None and not isinstance(image, RowSnapshot):
        raise UnreadableRow(stored)
    is_marked = isinstance(image, MarkedRow)
    if before == after and not is_marked:
        return [], None

    # A row that this commit removes is shown as the delete found it.
    snapshot = _find_next_removal(history, change.index)
    is_deleted = snapshot is not None
    snapshot = snapshot or stored
    if snapshot is None:
        raise UnreadableRow(None)
    has_parent = snapshot.parent is not None
    if before is not None and after is not None and _has_other_id(before, after):
        change.changes_id = True
        transitions = [(before, Transition(before, None)), (after, Transition(None, after))]
    else:
        transition = Transition(
            before, after, later_states, is_marked, history.is_changed, has_parent
        )
        transitions = [(after or before or UNKNOWN, transition)]

    kind = EntryKind.SUPPRESSED if write.is_suppressed else None
    events = []
    for row_state, transition in transitions:
        shown = snapshot
        if row_state.id is not None and row_state.id != (snapshot.state or UNKNOWN).id:
            shown = mapping.replace_id(snapshot, row_state.id)
        for event_key, state in mapping.classify_transition(transition):
            if event_key == mapping.updated_event_key and kind is None:
                if history.has_updated_event:
                    continue
                history.has_updated_event = True
            is_draft = write.is_draft and not is_deleted
            events.append(
                PendingEvent(
                    event_key, change.key, state, write.context, shown, is_deleted, is_draft
                )
            )
    history.is_changed |= kind is None
    if before is None and after is not None and _is_canceled(write.table, after):
        event = PendingEvent(
            lifecycle.CANCELLATION, change.key, after, write.context, snapshot, is_deleted
        )
        return [event], EntryKind.CANCELED
    return events, kind


def _classify_list_change(
    connection: BaseDatabaseWrapper, change: RowChange, stored: RowSnapshot | None
) -> tuple[list[PendingEvent], EntryKind | None]:
    """Return the parent's `updated`, unless the commit has one, or creates or deletes it."""
    write, history = change.write, change.history
    if stored is None or history.has_updated_event:
        return [], None
    if stored.state is None:
        raise UnreadableRow(stored)
    for image in (*history.images, stored.state):
        if (
            not isinstance(image, RowState)
            or not is_live(image)
            or _has_other_id(image, stored.state)
        ):
            return [], None
    history.has_updated_event = not write.is_suppressed
    event = PendingEvent(
        write.table.mapping.updated_event_key or "",
        change.key,
        stored.state,
        write.context,
        stored,
        # In a snapshot, the lists lack what concurrent writers committed. A draft reads them again.
        is_draft=not is_read_committed(connection),
    )
    return [event], EntryKind.SUPPRESSED if write.is_suppressed else None


def _iter_states_after(
    history: RowHistory, first_index: int, stored: RowSnapshot | None
) -> Iterator[RowState | None]:
    """Yield the state that each write left, starting with the write at `first_index`."""
    images = history.images
    for index in range(first_index, len(images)):
        if isinstance(images[index], RowSnapshot):
            yield None
        elif index + 1 < len(images):
            yield _get_state(images[index + 1])
        else:
            yield stored.state if stored else None


def _find_next_removal(history: RowHistory, first_index: int) -> RowSnapshot | None:
    for index in range(first_index, len(history.images)):
        image = history.images[index]
        if isinstance(image, RowSnapshot):
            return image
    return None


def _is_removed(history: RowHistory) -> bool:
    return bool(history.images) and isinstance(history.images[-1], RowSnapshot)


def _get_state(image: BeforeImage) -> RowState | None:
    if isinstance(image, RowSnapshot | MarkedRow):
        return image.state or UNKNOWN
    return image


def _has_other_id(before: RowState, after: RowState) -> bool:
    return before.id is not None and after.id is not None and before.id != after.id


def _was_approved(history: RowHistory) -> bool:
    """Most writes to an approved transaction have no event, so they need no list."""
    image = history.images[0] if history.images else None
    return isinstance(image, RowState) and image.code == lifecycle.APPROVED


def _is_canceled(table: MappedTable, state: RowState) -> bool:
    return isinstance(table.mapping, TransactionMapping) and state.code == lifecycle.CANCELED
