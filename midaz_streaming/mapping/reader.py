"""Reads stored rows through a mapping."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

from django.core.exceptions import ValidationError
from django.db import DataError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import CharField, DateTimeField, F, QuerySet, TextField, UUIDField, Value
from django.db.models.functions import Cast

from midaz_streaming import tenancy
from midaz_streaming.db.capabilities import prefers_text_results, preserves_subquery_order
from midaz_streaming.mapping.base import ModelMapping, RowKey, RowSnapshot, RowState, Values
from midaz_streaming.mapping.collections import RelatedCollection
from midaz_streaming.mapping.columns import ID, PARENT, TENANT, Column
from midaz_streaming.mapping.serializers import AnyField
from midaz_streaming.orm.compiled_query import (
    CompiledQuery,
    FetchResult,
    Selection,
    get_row_lock_sql,
)
from midaz_streaming.orm.connections import (
    SavepointRolledBack,
    call_in_savepoint,
    get_current_read_sql,
)

#: The state of a row that exists only in the tracked model's parent table.
UNTRACKED = RowState("not a tracked row")
#: The state of a row whose state can't be read.
UNKNOWN = RowState("")
_MAX_ANCESTRY_DEPTH = 100
_IDENTITY_PATHS = (PARENT, ID, TENANT)


class KeyedQuery:
    """Selects columns by key. If one row's value fails the query, only that key has the error.

    Each row has its key, and then the value of each column. A column of `None` is NULL.
    """

    def __init__(
        self,
        queryset: QuerySet[Any],
        lookup: str,
        key_field: AnyField,
        columns: Sequence[Column | None],
        convert_key: Callable[[Any], RowKey] | None = None,
    ) -> None:
        self.may_raise = any(column.may_raise for column in columns if column)
        self.has_joins = any(column.has_joins for column in columns if column)
        casts_to_text = prefers_text_results(connections[queryset.db])
        selections = [Selection(F(lookup), convert=convert_key)]
        selections += [_build_selection(column, casts_to_text) for column in columns]
        self.statement = CompiledQuery(queryset, lookup, key_field, selections)

    def fetch_rows(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey], lock: str = ""
    ) -> FetchResult:
        try:
            if not self.may_raise:
                return self.statement.fetch_by_keys(connection, keys, lock)
            fetch = partial(self.statement.fetch_by_keys, connection, keys, lock)
            return call_in_savepoint(connection, fetch)
        except SavepointRolledBack as failure:
            return self._isolate_failing_keys(connection, list(keys), lock, failure.error)
        except (DataError, ValueError) as error:  # The driver can't load a value.
            return self._isolate_failing_keys(connection, list(keys), lock, error)

    def _isolate_failing_keys(
        self, connection: BaseDatabaseWrapper, keys: list[RowKey], lock: str, error: Exception
    ) -> FetchResult:
        if len(keys) <= 1:
            return FetchResult([], dict.fromkeys(keys, error))
        middle = len(keys) // 2
        first = self.fetch_rows(connection, keys[:middle], lock)
        second = self.fetch_rows(connection, keys[middle:], lock)
        return FetchResult(first.rows + second.rows, first.errors | second.errors)


class RowReader:
    """A mapping's compiled queries for one database. Threads share it, each with its connection."""

    def __init__(self, mapping: ModelMapping, using: str) -> None:
        self.mapping = mapping
        self._using = using
        self.per_schema = tenancy.is_per_schema(connections[using], mapping.model)
        self._state_query = self._compile_paths(*mapping.state_paths)
        self._row_query = self._compile_paths(*mapping.paths)
        self._collection_queries = list(map(self._compile_collection, mapping.collections.values()))
        # The state's paths come first in both queries.
        self._state_slice = slice(1, 1 + len(mapping.state_paths))
        self._parent_index, self._id_index, self._tenant_index = (
            mapping.column_indexes.get(path) for path in _IDENTITY_PATHS
        )
        # A lock through a join takes other tables' rows too, and a savepoint's rollback frees one.
        self._locks_while_reading = mapping.owner is mapping.model and not (
            self._state_query.has_joins or self._state_query.may_raise
        )
        self._reads_list_with_row = (
            preserves_subquery_order(connections[using])
            and len(self._collection_queries) == 1
            and not any(query.may_raise for query in (self._row_query, *self._collection_queries))
        )

    @cached_property
    def missing_context(self) -> str:
        """Why the tables need a tenant context that the project lacks. It is empty otherwise."""
        return tenancy.describe_missing_context(connections[self._using], self.mapping.tables)

    def lock_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, RowState]:
        """Read states under the lock that an UPDATE of the rows would take."""
        if self._locks_while_reading:
            return self.read_states(connection, keys, get_row_lock_sql(connection))
        locked_keys = self.lock_rows(connection, keys)
        return self.read_states(connection, locked_keys, get_current_read_sql(connection))

    def lock_rows(
        self,
        connection: BaseDatabaseWrapper,
        keys: Collection[RowKey],
        *,
        skip_locked: bool = False,
    ) -> list[RowKey]:
        """Take the lock that an UPDATE of the rows would take, and return the locked keys."""
        lock = get_row_lock_sql(connection, skip_locked=skip_locked)
        return [key for (key,) in self._lock_query.fetch_by_keys(connection, keys, lock).rows]

    def read_matching_states(
        self, connection: BaseDatabaseWrapper, queryset: QuerySet[Any], suffix: str
    ) -> dict[RowKey, RowState] | None:
        """Read the states of a single-table queryset in one statement, which ends in `suffix`.

        Return `None` if the mapping's state can't be read under a row lock.
        """
        if not self._locks_while_reading:
            return None
        states: dict[RowKey, RowState] = {}
        for batch in self._state_query.statement.fetch_matching(connection, queryset, suffix):
            states |= self._compute_states(batch)
        return states

    def read_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey], lock: str = ""
    ) -> dict[RowKey, RowState]:
        return self._compute_states(self._state_query.fetch_rows(connection, keys, lock))

    def read_tenants(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, object]:
        """Return each row's tenant, or the error of reading it."""
        rows, errors = self._identity_queries[TENANT].fetch_rows(connection, keys)
        tenants: dict[RowKey, object] = {key: tenant for key, tenant in rows}  # noqa: C416
        return tenants | errors

    def read_rows(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, RowSnapshot]:
        """Read rows, without their lists."""
        return self._build_snapshots(connection, self._row_query.fetch_rows(connection, keys))

    def load_collections(
        self, connection: BaseDatabaseWrapper, snapshots: dict[RowKey, RowSnapshot]
    ) -> None:
        """Read the lists of the readable rows into their snapshots, unless they have them."""
        pending = {
            key: snapshot
            for key, snapshot in snapshots.items()
            if snapshot.row and not snapshot.lists
        }
        self._fill_lists(connection, pending)

    def read_collections(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, RowSnapshot]:
        """Read only the lists of these rows, whether or not the rows exist."""
        snapshots = {key: RowSnapshot(None) for key in keys}
        self._fill_lists(connection, snapshots)
        return snapshots

    def add_marks(
        self, connection: BaseDatabaseWrapper, snapshots: dict[RowKey, RowSnapshot]
    ) -> None:
        if self.mapping.marks and snapshots:
            for key, *values in self._marks_query.fetch_rows(connection, snapshots).rows:
                snapshots[key].marks = hash(tuple(values))

    def read_snapshots(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, RowSnapshot]:
        """Read rows with their lists."""
        if len(keys) == 1 and self._reads_list_with_row:
            with suppress(DataError, ValueError):  # Separate queries isolate the invalid value.
                return self._read_row_with_list(connection, list(keys))
        snapshots = self.read_rows(connection, keys)
        self.load_collections(connection, snapshots)
        return snapshots

    def read_ancestries(
        self, connection: BaseDatabaseWrapper, parents: Collection[object]
    ) -> dict[object, list[str]]:
        """Follow reversals of reversals: for each parent's id, the ids from it to the original."""
        ancestries = {parent: [str(parent)] for parent in parents}
        incomplete = list(ancestries.values())
        id_field = self.mapping.columns[ID].field
        for _ in range(_MAX_ANCESTRY_DEPTH):
            if not incomplete or self._parent_query is None:
                break
            row_ids = set()
            for ancestry in incomplete:
                with suppress(ValidationError):  # The parent may be in another system.
                    row_ids.add(id_field.to_python(ancestry[-1]))
            parent_ids = {
                str(row_id): str(parent_id)
                for row_id, parent_id in self._parent_query.fetch_rows(connection, row_ids).rows
                if normalize_optional(parent_id) is not None
            }
            incomplete = [ancestry for ancestry in incomplete if ancestry[-1] in parent_ids]
            for ancestry in incomplete:
                ancestry.append(parent_ids[ancestry[-1]])
        return ancestries

    def _build_snapshots(
        self, connection: BaseDatabaseWrapper, result: FetchResult
    ) -> dict[RowKey, RowSnapshot]:
        rows, errors = result
        parent_index, id_index, tenant_index = (
            self._parent_index,
            self._id_index,
            self._tenant_index,
        )
        snapshots = {
            row[0]: RowSnapshot(
                state=self._compute_state(row),
                parent=normalize_optional(row[parent_index]) if parent_index else None,
                id=row[id_index] if id_index else None,
                tenant=row[tenant_index] if tenant_index else None,
                row=row,
            )
            for row in rows
        }
        if errors:
            snapshots |= self._read_identities(connection, errors)
        if lock := get_current_read_sql(connection):
            # After a save that changed nothing, a plain read still shows the older row version.
            for key, state in self.read_states(connection, snapshots, lock).items():
                snapshots[key].state = state
        return snapshots

    def _fill_lists(
        self, connection: BaseDatabaseWrapper, snapshots: dict[RowKey, RowSnapshot]
    ) -> None:
        if snapshots and self._collection_queries:
            results = [
                query.fetch_rows(connection, snapshots) for query in self._collection_queries
            ]
            _assign_lists(snapshots, results)

    def _read_row_with_list(
        self, connection: BaseDatabaseWrapper, keys: list[RowKey]
    ) -> dict[RowKey, RowSnapshot]:
        [list_query] = self._collection_queries
        rows, items = self._row_query.statement.fetch_with(list_query.statement, connection, keys)
        snapshots = self._build_snapshots(connection, rows)
        _assign_lists(snapshots, [items])
        return snapshots

    def _read_identities(
        self, connection: BaseDatabaseWrapper, errors: dict[RowKey, Exception]
    ) -> dict[RowKey, RowSnapshot]:
        """For rows whose payload can't be read, read what names their events and ordering keys."""
        parents, row_ids, tenants = (
            {key: value for key, value in query.fetch_rows(connection, errors).rows}  # noqa: C416
            for query in self._identity_queries.values()
        )
        states = self.read_states(connection, errors)
        snapshots = {}
        for key, error in errors.items():
            state = states.get(key, UNKNOWN)
            if state is UNKNOWN or key not in parents:
                snapshots[key] = RowSnapshot(None, error=error)
            else:
                parent = normalize_optional(parents[key])
                snapshots[key] = RowSnapshot(
                    state, parent, row_ids.get(key), tenants.get(key), error=error
                )
        return snapshots

    def _compute_states(self, result: FetchResult) -> dict[RowKey, RowState]:
        states = {row[0]: self._compute_state(row) or UNKNOWN for row in result.rows}
        for key in result.errors:
            states[key] = UNKNOWN
        return states

    def _compute_state(self, row: Values) -> RowState | None:
        try:
            return self.mapping.compute_state(row[self._state_slice])
        except Exception:  # Such as a status that is a JSON object, which is not hashable.
            return None

    @cached_property
    def _lock_query(self) -> CompiledQuery:
        key_field = self.mapping.key_field
        queryset: QuerySet[Any] = QuerySet(self.mapping.owner, using=self._using).order_by()
        return CompiledQuery(queryset, key_field.attname, key_field, [F(key_field.attname)])

    @cached_property
    def _parent_query(self) -> KeyedQuery | None:
        """Selects the parent's id by the row's own published id, if that is indexed."""
        row_id, parent = self.mapping.columns[ID], self.mapping.columns.get(PARENT)
        if parent is None or not (row_id.lookup and row_id.field.unique):
            return None
        queryset = self.mapping.get_queryset(self._using).order_by()
        return KeyedQuery(queryset, row_id.lookup, row_id.field, [parent])

    @cached_property
    def _identity_queries(self) -> dict[str, KeyedQuery]:
        return {path: self._compile_paths(path) for path in _IDENTITY_PATHS}

    @cached_property
    def _marks_query(self) -> KeyedQuery:
        return self._compile_columns(self.mapping.marks)

    def _compile_paths(self, *paths: str) -> KeyedQuery:
        return self._compile_columns([self.mapping.columns.get(path) for path in paths])

    def _compile_columns(self, columns: Sequence[Column | None]) -> KeyedQuery:
        key_field = self.mapping.key_field
        queryset = self.mapping.get_queryset(self._using).order_by()
        return KeyedQuery(queryset, key_field.attname, key_field, columns)

    def _compile_collection(self, collection: RelatedCollection) -> KeyedQuery:
        key_field = self.mapping.key_field
        return KeyedQuery(
            collection.queryset.using(self._using),
            collection.owner_key_lookup,
            collection.object_id_field or key_field,
            list(collection.columns.values()),
            convert_key=key_field.to_python if collection.object_id_field else None,
        )


def _assign_lists(snapshots: dict[RowKey, RowSnapshot], results: list[FetchResult]) -> None:
    """Distribute the rows of each collection's result to the snapshots of their owners."""
    for snapshot in snapshots.values():
        snapshot.lists = [[] for _ in results]
    for index, (rows, errors) in enumerate(results):
        for row in rows:
            if owner := snapshots.get(row[0]):
                owner.lists[index].append(row)
        for key in errors.keys() & snapshots.keys():
            snapshots[key].error = errors[key]


class _TimeAsText(Cast):
    """Reads a time as text. Django's own conversion is slow, and wrong after `SET TIME ZONE`."""

    def convert_value(self, text: str | None, *_: object) -> datetime | None:
        return None if text is None else datetime.fromisoformat(text).astimezone(UTC)


def _build_selection(column: Column | None, casts_to_text: bool) -> Selection:
    if column is None:
        return Selection(Value(None, CharField()))
    if serializer := column.serializer:
        return Selection(
            column.expression, serializer.stored_field, serializer.value_type.serialize
        )
    if casts_to_text and column.is_output_only and type(column.field) is UUIDField:
        return Selection(Cast(column.expression, TextField()))  # Avoids creating a UUID object.
    if casts_to_text and column.lookup and type(column.field) is DateTimeField:
        return Selection(_TimeAsText(column.expression, TextField()))
    return Selection(column.expression)


def normalize_optional(value: object) -> object:
    """Return `None` for an empty reference, which a text column stores as `""`."""
    return None if value == "" else value
