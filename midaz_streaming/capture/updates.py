"""Captures `update()`: locks and reads the rows of its filter, then runs it on those rows."""

from functools import partial
from typing import Any

from django.db.models import Model, QuerySet

from midaz_streaming.capture import deletes
from midaz_streaming.capture.changes import RowBatches
from midaz_streaming.capture.recorder import (
    ChangeRecorder,
    create_recorders,
    exclude_untracked_rows,
    execute_on_hidden_rows,
    get_watched_tables,
    run_in_write_transaction,
)
from midaz_streaming.capture.tables import ReadRefused
from midaz_streaming.contract.lifecycle import APPROVED, CANCELED
from midaz_streaming.mapping.transactions import TransactionMapping
from midaz_streaming.orm.connections import mark_for_rollback_on_error
from midaz_streaming.orm.querysets import bypass_cache
from midaz_streaming.orm.updates import Update

_KEY_CHANGE_ERROR = "the primary key of a published transaction was changed"


def capture_update(update: Update) -> int:
    """Run `update`, record its changes, and return the number of rows that it matched."""
    connection = update.connection
    tables = get_watched_tables(update.model, connection.alias)
    affected_tables = [table for table in tables if table.is_affected_by(update.values)]
    if not affected_tables:
        return update.execute()
    # Lock parent tables first, as a save does.
    affected_tables.sort(key=lambda table: len(table.owner._meta.all_parents))
    write = partial(_execute_update, update, create_recorders(connection, affected_tables))
    return run_in_write_transaction(connection, write, read_table=affected_tables[0].owner)


def _execute_update(update: Update, recorders: list[ChangeRecorder]) -> int:
    first_recorder, *other_recorders = recorders
    locked_table = first_recorder.table.owner
    try:
        with mark_for_rollback_on_error(update.connection, unless=ReadRefused):
            locked_rows = first_recorder.lock_matching_states(
                update.build_table_queryset(locked_table)
            )
            states = {first_recorder: locked_rows}
            for recorder in other_recorders:
                states[recorder] = _lock_same_rows(update, locked_table, locked_rows, recorder)
    except ReadRefused as refusal:
        row_count = update.execute()
        for recorder in recorders if row_count else []:
            recorder.record_unknown_rows(refusal.error)
        return row_count
    for recorder in recorders:
        for table in (recorder.table.owner, recorder.table.model):
            if update.find_assigned_name(table._meta.pk):
                return _execute_key_change(update, locked_table, states, table)
    if update.can_reach_hidden_rows(locked_table):
        row_count = execute_on_hidden_rows(update.execute, recorders, len(locked_rows))
    else:
        row_count = update.execute_on_keys(locked_table, locked_rows)
    for recorder, before_images in states.items():
        recorder.record_changes(before_images)
    return row_count


def _lock_same_rows(
    update: Update,
    locked_table: type[Model],
    locked_rows: RowBatches[Any],
    recorder: ChangeRecorder,
) -> RowBatches[Any]:
    """Return the states that `recorder` needs of the rows that are locked in `locked_table`."""
    table = recorder.table.owner
    states = RowBatches[Any]()
    for batch in locked_rows:
        keys = list(batch)
        if table is not locked_table:  # The parent tables of one model can have different keys.
            rows: QuerySet[Any] = bypass_cache(
                QuerySet(update.model, using=update.connection.alias)
            )
            rows = rows.filter(**{f"{locked_table._meta.pk.attname}__in": keys})
            keys = list(rows.order_by().values_list(table._meta.pk.attname, flat=True))
        states.add_batch(recorder.lock_states(keys))
    return states


def _execute_key_change(
    update: Update,
    locked_table: type[Model],
    states: dict[ChangeRecorder, RowBatches[Any]],
    changed_table: type[Model],
) -> int:
    """Record an update of the primary key as a delete of each old key and an insert of each new."""
    locked_rows = next(iter(states.values()))
    before_images = {}
    for recorder, recorder_states in states.items():
        before_images[recorder] = RowBatches[Any]()
        for batch in exclude_untracked_rows(recorder_states):
            before_images[recorder].add_batch(deletes.read_before_images(recorder, batch))
    row_count, new_keys = update.execute_with_new_keys(locked_table, locked_rows, changed_table)
    for recorder, images in before_images.items():
        deletes.record_removed_and_kept_rows(recorder, images, detects_marks=False)
        if issubclass(recorder.table.model, changed_table):
            old_keys = {key for batch in states[recorder] for key in batch}
            inserted_keys = [key for key in new_keys if key not in old_keys]
            if recorder.table.model is not changed_table:  # Some exist in the parent table only.
                inserted_keys = list(recorder.table.read_states(update.connection, inserted_keys))
            if inserted_keys and _has_published_transaction(recorder, states[recorder]):
                recorder.record_unknown_rows(LookupError(_KEY_CHANGE_ERROR))
            else:
                recorder.record_inserts(inserted_keys)
    return row_count


def _has_published_transaction(recorder: ChangeRecorder, states: RowBatches[Any]) -> bool:
    """Return whether `states` has an approved or canceled transaction.

    Consumers have its event, and would book it a second time under a new key.
    """
    return isinstance(recorder.mapping, TransactionMapping) and any(
        state.code in (APPROVED, CANCELED) for batch in states for state in batch.values()
    )
