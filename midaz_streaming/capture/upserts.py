"""Captures `bulk_create(update_conflicts=True)`, which has no filter to read before it runs."""

from collections.abc import Sequence
from typing import Any

from django.db import ProgrammingError, transaction
from django.db.models import Field, Model, QuerySet

from midaz_streaming.capture.changes import RowBatches
from midaz_streaming.capture.recorder import ChangeRecorder
from midaz_streaming.db.sql import build_in_condition, execute_sql
from midaz_streaming.mapping.base import RowKey
from midaz_streaming.orm.inserts import Insert, InsertResult
from midaz_streaming.orm.querysets import bypass_cache


def execute_upsert(insert: Insert, recorders: list[ChangeRecorder]) -> list[Any]:
    """Lock the rows that are likely to conflict, run the upsert, and record its changes.

    If it updated a row that was not locked, roll it back, lock that row too, and run it again.
    """
    connection = insert.connection
    likely_keys = _find_conflicting_keys(insert)
    states = {recorder: recorder.lock_states(likely_keys) for recorder in recorders}
    needs_verification = True
    while True:
        with transaction.atomic(connection.alias):
            result = insert.execute_with_keys()
            unread_keys = set(result.keys).difference([None], *states.values())
            if not (needs_verification and unread_keys) or _are_all_new(
                insert, result, unread_keys
            ):
                break
            transaction.set_rollback(True, connection.alias)
        has_found_rows = False
        for recorder in recorders:
            if new_states := recorder.lock_states(unread_keys):
                states[recorder] |= new_states
                has_found_rows = True
        # On SQLite no other connection can insert a row while we hold the write lock.
        needs_verification = has_found_rows and connection.vendor != "sqlite"
    for recorder, before_images in states.items():
        updated = {key: before_images[key] for key in result.keys if key in before_images}
        recorder.record_changes(RowBatches(updated))
        if issubclass(insert.model, recorder.table.model):
            recorder.record_inserts([key for key in result.keys if key not in before_images])
    return result.returned_rows


def _find_conflicting_keys(insert: Insert) -> list[RowKey]:
    """Return the keys of stored rows with the instances' unique values. A miss costs a retry."""
    options = insert.model._meta
    constraints = [insert.unique_fields]
    if not insert.unique_fields:
        constraints = [[field] for field in options.concrete_fields if field.unique]
    rows: QuerySet[Any] = bypass_cache(
        QuerySet(insert.model, using=insert.connection.alias)
    ).order_by()
    keys = []
    for fields in constraints:
        if any(field.generated for field in fields):
            continue
        unique_values = {_get_unique_values(instance, fields) for instance in insert.instances}
        unique_values.discard(())
        names = [field.attname for field in fields]
        lookups = {
            f"{name}__in": {values[index] for values in unique_values}
            for index, name in enumerate(names)
        }
        for key, *values in rows.filter(**lookups).values_list("pk", *names):
            if tuple(values) in unique_values:
                keys.append(key)
    return keys


def _get_unique_values(instance: Model, fields: Sequence[Field[Any, Any]]) -> tuple[Any, ...]:
    """Return the values of `fields`, or an empty tuple if one cannot be compared in Python."""
    values = [getattr(instance, field.attname) for field in fields]
    for value in values:
        if isinstance(value, dict | list) or hasattr(value, "resolve_expression"):
            return ()
    return tuple(field.to_python(value) for field, value in zip(fields, values, strict=True))


def _are_all_new(insert: Insert, result: InsertResult, keys: set[RowKey]) -> bool:
    """Return whether the upsert is known to have inserted all `keys`. SQLite cannot tell."""
    connection = insert.connection
    if connection.vendor == "mysql":
        known_key_count = len(result.keys) - result.keys.count(None)
        return known_key_count - result.conflict_count == len(keys)
    if connection.vendor != "postgresql":
        return False
    # A row that the upsert updated has its row lock in `xmax`.
    key_field = insert.model._meta.pk
    table, column = map(connection.ops.quote_name, (insert.model._meta.db_table, key_field.column))
    values = [key_field.get_db_prep_value(key, connection) for key in keys]
    condition, params = build_in_condition(connection, values)
    sql = f"SELECT 1 FROM {table} WHERE {column} {condition} AND NOT xmax = 0 LIMIT 1"
    try:
        return not execute_sql(connection, sql, params)
    except ProgrammingError:  # A view has no `xmax`. The caller's rollback also clears the error.
        return False
