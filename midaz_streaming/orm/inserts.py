"""One batch of `bulk_create()`, executed so that it reports which rows it wrote."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import AutoField, Field, Model
from django.db.models.constants import OnConflict

from midaz_streaming.db.sql import execute_sql
from midaz_streaming.orm.statements import collect_returned_keys, intercept_statements

_ON_DUPLICATE_KEY = "ON DUPLICATE KEY UPDATE "


class InsertResult(NamedTuple):
    """What a batch wrote."""

    # The values that Django asked the statement to return.
    returned_rows: list[Any]
    # The key of each inserted or updated row. It is `None` if MySQL computed it by an expression.
    keys: list[Any]
    # How many objects conflicted with a stored row. Only MySQL and MariaDB count them.
    conflict_count: int = 0


class Insert:
    """One call of `QuerySet._insert` by `bulk_create()`."""

    def __init__(
        self,
        connection: Any,
        model: type[Model],
        instances: list[Model],
        options: dict[str, Any],
        original: Callable[..., Any],
    ) -> None:
        self.connection = connection
        self.model = model
        self.instances = instances
        self.is_upsert: bool = options["on_conflict"] == OnConflict.UPDATE
        self.unique_fields: list[Field[Any, Any]] = options.get("unique_fields") or []
        self._ignores_conflicts = options["on_conflict"] == OnConflict.IGNORE
        self._returning_fields = options.get("returning_fields") or []
        self._options = options
        self._original = original
        self._key_field: Any = model._meta.pk

    def execute(self) -> list[Any]:
        """Run the insert as it is, and return what Django asked for."""
        return self._insert_instances(self.instances, self._returning_fields)

    def execute_with_keys(self) -> InsertResult:
        """Run the insert, and find the keys of the rows that it wrote."""
        if not self.connection.features.can_return_rows_from_bulk_insert:
            if self.is_upsert or self._ignores_conflicts:
                return self._insert_each_row()
            return self._insert_and_compute_keys()
        if self._ignores_conflicts:  # Django can't return values from such a statement.
            with collect_returned_keys(self.connection, self.model, "INTO") as keys:
                return InsertResult(self.execute(), keys)
        if self.is_upsert and self.connection.vendor == "mysql":
            with self._count_conflicts():
                result = self._insert_and_return_keys()
            conflict_count, _ = self._read_conflicts()
            return result._replace(conflict_count=conflict_count)
        keys = list(map(self._get_instance_key, self.instances))
        if self.is_upsert or self._key_field in self._returning_fields or None in keys:
            return self._insert_and_return_keys()
        return InsertResult(self.execute(), keys)

    def _insert_and_return_keys(self) -> InsertResult:
        rows = self._insert_instances(self.instances, [*self._returning_fields, self._key_field])
        return InsertResult([row[:-1] for row in rows], [row[-1] for row in rows])

    def _insert_and_compute_keys(self) -> InsertResult:
        """MySQL has no RETURNING, but the keys that it generates for one INSERT are consecutive."""
        if not self._has_generated_keys():
            return InsertResult(self.execute(), list(map(self._get_instance_key, self.instances)))
        first_keys: list[int] = []
        with self._intercept_inserts(
            read_cursor=lambda cursor: first_keys.append(cursor.lastrowid)
        ):
            returned_rows = self.execute()
        [(step,)] = execute_sql(self.connection, "SELECT @@auto_increment_increment")
        keys = [first_keys[0] + step * index for index in range(len(self.instances))]
        return InsertResult(returned_rows, keys)

    def _insert_each_row(self) -> InsertResult:
        """With conflicts, MySQL reports what happened to a row only for a single-row INSERT."""
        keys: list[Any] = []
        outcomes: list[tuple[int, int]] = []
        conflict_count = 0
        with (
            transaction.atomic(self.connection.alias),
            self._count_conflicts(),
            self._intercept_inserts(
                read_cursor=lambda cursor: outcomes.append((cursor.rowcount, cursor.lastrowid))
            ),
        ):
            for instance in self.instances:
                self._insert_instances([instance], [])
                row_count, generated_key = outcomes.pop()
                new_count, conflict_key = self._read_conflicts() if self.is_upsert else (0, None)
                if new_count > conflict_count:
                    keys.append(self._key_field.to_python(conflict_key))
                elif row_count and self._has_generated_keys():
                    keys.append(generated_key)
                elif row_count:
                    keys.append(self._get_instance_key(instance))
                conflict_count = new_count
        return InsertResult([], keys, conflict_count)

    @contextmanager
    def _count_conflicts(self) -> Iterator[None]:
        """Count conflicts and keep the last one's key in user variables, by a no-op assignment."""
        quote_name = self.connection.ops.quote_name
        key = f"{quote_name(self.model._meta.db_table)}.{quote_name(self._key_field.column)}"
        count = f"LENGTH(CONCAT(@midaz_count := @midaz_count + 1, @midaz_key := {key}))"
        clause = f"{_ON_DUPLICATE_KEY}{key} = IF({count}, {key}, {key}), "
        execute_sql(self.connection, "SET @midaz_count = 0")
        with self._intercept_inserts(edit_sql=lambda sql: sql.replace(_ON_DUPLICATE_KEY, clause)):
            yield

    def _read_conflicts(self) -> tuple[int, Any]:
        [(count, key)] = execute_sql(
            self.connection, "SELECT CAST(@midaz_count AS SIGNED), @midaz_key"
        )
        return count, key

    def _intercept_inserts(self, **callbacks: Any) -> AbstractContextManager[None]:
        return intercept_statements(self.connection, self.model, "INTO", **callbacks)

    def _has_generated_keys(self) -> bool:
        key_field = self._key_field
        return isinstance(key_field, AutoField) and key_field not in self._options["fields"]

    def _get_instance_key(self, instance: Model) -> Any:
        if instance.pk is None or hasattr(instance.pk, "resolve_expression"):
            return None
        self._key_field.get_prep_value(instance.pk)  # An invalid key raises Django's own error.
        return self._key_field.to_python(instance.pk)

    def _insert_instances(self, instances: list[Model], returning_fields: list[Any]) -> list[Any]:
        options = self._options | {"returning_fields": returning_fields or None}
        return list(self._original(instances, **options))
