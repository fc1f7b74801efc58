"""The statements of a delete, the cascade that they belong to, and the database's own rules."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from django.db.models import Field, Model, QuerySet
from django.db.models.signals import post_delete

from midaz_streaming.orm.selection import RowSelection


class DeletionPlan:
    """One call of `delete()` for which Django has collected several tables."""

    def __init__(self, connection: Any, collector: Any) -> None:
        self.connection = connection
        self._collector = collector
        # The listener's reads from before the first statement, for it to use at each later one.
        self.saved_reads: dict[object, Any] = {}

    def has_intermediate_writes(self) -> bool:
        """Return whether a collected row can be written before the statement that deletes it."""
        has_receivers = any(map(post_delete.has_listeners, self._collector.data))
        return has_receivers or bool(self._collector.field_updates)

    def get_keys_by_table(self) -> dict[type[Model], list[Any]]:
        """Return the primary keys of the collected instances, by concrete model."""
        keys_by_table: dict[type[Model], list[Any]] = defaultdict(list)
        for model, instances in self._collector.data.items():
            keys_by_table[model._meta.concrete_model] += [instance.pk for instance in instances]
        return keys_by_table


class DeleteByKeys:
    """The statements that delete collected instances of one table."""

    def __init__(
        self,
        connection: Any,
        table: type[Model],
        plan: DeletionPlan | None,
        keys: list[Any],
        original: Callable[[list[Any]], int],
    ) -> None:
        self.connection = connection
        self.table = table
        self.plan = plan
        self.keys = keys
        self._original = original

    def execute(self) -> int:
        """Run the delete as it is, and return the number of rows that it removed."""
        return self._original(self.keys)

    def execute_on_keys(self, key_batches: Iterable[Iterable[Any]]) -> int:
        """Run the delete on the rows that were found. Another could be inserted meanwhile."""
        found_keys = {key for batch in key_batches for key in batch}
        if len(found_keys) == len(set(self.keys)):
            return self.execute()
        to_python = self.table._meta.pk.to_python
        return self._original([key for key in self.keys if to_python(key) in found_keys])


class DeleteByFilter(RowSelection):
    """The statement that deletes the rows of a queryset without loading them."""

    def __init__(
        self,
        connection: Any,
        table: type[Model],
        plan: DeletionPlan | None,
        queryset: QuerySet[Any],
        original: Callable[[QuerySet[Any]], int],
    ) -> None:
        super().__init__(connection, queryset)
        self.table = table
        self.plan = plan
        self._original = original

    def execute(self) -> int:
        """Run the delete as it is, and return the number of rows that it removed."""
        return self._original(self._queryset)

    def execute_on_keys(self, key_batches: Iterable[Iterable[Any]]) -> int:
        """Run the delete on the rows that the filter returned when it was read."""
        with self.restrict_to_keys(self.table, key_batches) as queryset:
            return self._original(queryset)


type Delete = DeleteByKeys | DeleteByFilter


class DatabaseRule(NamedTuple):
    """A foreign key whose `on_delete` the database executes, such as `DB_CASCADE`."""

    field: Field[Any, Any]
    deletes_row: bool


def find_database_rules(tables: Collection[type[Model]]) -> dict[type[Model], list[DatabaseRule]]:
    """Return the rules through which a delete can reach `tables`, by the table they refer to."""
    rules: dict[type[Model], list[DatabaseRule]] = {}
    pending_tables = list(tables)
    while pending_tables:
        fields: Any = pending_tables.pop()._meta.local_concrete_fields
        for field in fields:
            operation = getattr(getattr(field.remote_field, "on_delete", None), "operation", "")
            if not operation:
                continue
            parent = field.related_model._meta.concrete_model
            if parent not in rules and parent not in tables:
                pending_tables.append(parent)
            rules.setdefault(parent, []).append(DatabaseRule(field, operation == "CASCADE"))
    return rules
