"""The listener of `orm.writes`: locks and reads the rows of each write, runs it, and records it."""

from functools import partial
from typing import Any

from django.db.models import Model

from midaz_streaming.capture import deletes, updates, upserts
from midaz_streaming.capture.changes import RowBatches
from midaz_streaming.capture.recorder import (
    AnyTable,
    ChangeRecorder,
    create_recorders,
    get_watched_tables,
    run_in_write_transaction,
)
from midaz_streaming.capture.tables import clear_verifications
from midaz_streaming.mapping.registry import cache_with_mappings, get_mappings
from midaz_streaming.orm import writes
from midaz_streaming.orm.inserts import Insert
from midaz_streaming.orm.saves import Save


class CaptureListener:
    """Captures each write."""

    handle_update = staticmethod(updates.capture_update)
    handle_delete = staticmethod(deletes.capture_delete)
    prepare_cascade = staticmethod(deletes.prepare_cascade)

    def handle_save(self, save: Save) -> bool:
        """Capture the write of one table by `save()`."""
        connection = save.connection
        tables = _get_saved_tables(save.table, connection.alias)
        if save.update_fields is not None:
            tables = [table for table in tables if table.is_affected_by(save.update_fields)]
        if not tables:
            return save.execute()
        recorders = create_recorders(connection, tables, is_raw=save.is_raw)
        key = save.get_key() if save.may_update() else None
        return run_in_write_transaction(
            connection,
            partial(_execute_save, save, recorders, key),
            read_table=None if key is None else save.table,
            undo=save.restore_instance,
        )

    def handle_insert(self, insert: Insert) -> list[Any]:
        """Capture one batch of `bulk_create()`."""
        connection, table = insert.connection, insert.model._meta.concrete_model
        tables = get_watched_tables(insert.model, connection.alias)
        if not insert.is_upsert:  # A new row of a parent table is no row of its tracked child.
            tables = tuple(watched for watched in tables if watched.model is table)
        if not tables:
            return insert.execute()
        recorders = create_recorders(connection, tables)
        if insert.is_upsert:
            write = partial(upserts.execute_upsert, insert, recorders)
            return run_in_write_transaction(connection, write, read_table=table)
        write = partial(_execute_insert, insert, recorders)
        return run_in_write_transaction(connection, write, read_table=None)


def start_capture() -> None:
    """Capture the writes of every table that the mappings depend on."""
    models = {*deletes.get_database_rules()}
    for mapping in get_mappings():
        models.add(mapping.owner)
        models.update(source.model for source in mapping.collection_sources)
    writes.register_listener(CaptureListener(), models)


def stop_capture() -> None:
    """Let every write pass."""
    writes.unregister_listener()
    clear_verifications()


@cache_with_mappings
def _get_saved_tables(table: type[Model], alias: str) -> list[AnyTable]:
    """Return the watched tables for which `table` is the model's, the owner's or one between."""
    tables = get_watched_tables(table, alias)
    return [watched for watched in tables if issubclass(watched.model, table)]


def _execute_save(save: Save, recorders: list[ChangeRecorder], key: Any) -> bool:
    """Django saves a model's tables from the topmost parent down, and a raw save writes only one.

    So an update is recorded at the owner's table, before any watched field has changed, and an
    insert at the model's own table.
    """
    locked_states = {}
    for recorder in recorders:
        if key is not None and (save.table is recorder.table.owner or save.is_raw):
            locked_states[recorder] = recorder.lock_states([key])
    is_updated = save.execute()
    for recorder in recorders:
        if not is_updated:
            if save.table is recorder.table.model:
                recorder.record_inserts([save.get_key()])
        elif states := locked_states.get(recorder):
            recorder.record_changes(RowBatches(states))
        elif save.table is recorder.table.owner:
            if key is not None:
                # Another connection inserted the row after our read. Without this app, the save
                # fails in the same way if that happens just after its UPDATE.
                raise save.build_conflict_error()
            recorder.record_unknown_rows(LookupError("the row's key is an expression"))
    return is_updated


def _execute_insert(insert: Insert, recorders: list[ChangeRecorder]) -> list[Any]:
    result = insert.execute_with_keys()
    for recorder in recorders:
        recorder.record_inserts(result.keys)
    return result.returned_rows
