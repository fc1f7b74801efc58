"""One call of `QuerySet.update()`."""

from collections.abc import Callable, Iterable
from itertools import batched
from typing import Any

from django.db.models import Field, Model, QuerySet, Value

from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.orm.querysets import bypass_cache
from midaz_streaming.orm.selection import RowSelection
from midaz_streaming.orm.statements import collect_returned_keys

type KeyBatches = Iterable[Iterable[Any]]


class Update(RowSelection):
    """The filter and the values of the call. Each `execute` method runs its statement once."""

    def __init__(
        self,
        connection: Any,
        queryset: QuerySet[Any],
        values: dict[str, Any],
        original: Callable[..., int],
    ) -> None:
        super().__init__(connection, queryset)
        self.values = values
        self._original = original

    def execute(self) -> int:
        """Run the update as it is, and return the number of rows that it matched."""
        return self._original(self._queryset, **self.values)

    def execute_on_keys(self, table: type[Model], key_batches: KeyBatches) -> int:
        """Run the update on the locked rows of `table` that have these keys."""
        with self.restrict_to_keys(table, key_batches) as queryset:
            return self._original(queryset, **self.values)

    def find_assigned_name(self, field: Field[Any, Any]) -> str | None:
        """Return the name under which the update assigns `field`, if it does."""
        return next((name for name in (field.name, field.attname) if name in self.values), None)

    def execute_with_new_keys(
        self, table: type[Model], key_batches: KeyBatches, changed_table: type[Model]
    ) -> tuple[int, list[Any]]:
        """Like `execute_on_keys`, if it assigns the primary key of `changed_table`.

        Also return the new keys. MySQL has no RETURNING for an UPDATE, so there they are computed
        beforehand, and those of a volatile expression such as `UUID4()` match no row.
        """
        if self.connection.features.can_return_rows_from_update:
            with collect_returned_keys(self.connection, changed_table, "UPDATE") as new_keys:
                return self.execute_on_keys(table, key_batches), new_keys
        old_keys = [key for batch in key_batches for key in batch]
        new_keys = self._compute_new_keys(table, old_keys, changed_table._meta.pk)
        return self.execute_on_keys(table, [old_keys]), new_keys

    def _compute_new_keys(
        self, table: type[Model], old_keys: list[Any], key_field: Field[Any, Any]
    ) -> list[Any]:
        value = self.values[self.find_assigned_name(key_field) or ""]
        if not hasattr(value, "resolve_expression"):
            value = Value(value.pk if isinstance(value, Model) else value, key_field)
        new_keys: list[Any] = []
        for batch in batched(old_keys, BATCH_SIZE, strict=False):
            with self.restrict_to_keys(table, [batch]) as queryset:
                values = bypass_cache(queryset).values_list(value, flat=True)
                new_keys += map(key_field.to_python, values)
        return new_keys
