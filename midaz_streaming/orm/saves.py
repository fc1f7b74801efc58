"""The write of one table by `save()`. A model with parent tables has one for each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from django.db import IntegrityError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model


@dataclass(slots=True)
class Save:
    """One call of `Model._save_table`, which Django makes between `pre_save` and `post_save`."""

    connection: BaseDatabaseWrapper
    instance: Model
    # The concrete model of the table: the instance's own, or a parent.
    table: type[Model]
    is_raw: bool
    force_insert: bool
    force_update: bool
    update_fields: Iterable[str] | None
    _original: Callable[..., bool]
    _attributes: dict[str, Any]

    def execute(self) -> bool:
        """Write the table, and return whether that updated a row instead of inserting one."""
        return self._original(
            self.instance,
            self.is_raw,
            self.table,
            self.force_insert,
            self.force_update,
            self.connection.alias,
            self.update_fields,
        )

    def may_update(self) -> bool:
        """Return whether Django tries an UPDATE before it inserts."""
        if self.force_insert:
            return False
        if self.is_raw or self.force_update or not self.instance._state.adding:
            return True
        key_field = self.table._meta.pk
        return not (key_field.has_default() or key_field.has_db_default())

    def get_key(self) -> Any:
        """Return the instance's primary key in this table, or `None` if it is not known."""
        key_field = self.table._meta.pk
        # Django defers a key that the database computed and did not return.
        value = vars(self.instance).get(key_field.attname)
        if value is None or hasattr(value, "resolve_expression"):
            return None
        key_field.get_prep_value(value)  # An invalid key raises the same error as in Django.
        return key_field.to_python(value)

    def build_conflict_error(self) -> Exception:
        """Return the error of a save whose row another connection inserted a moment too late."""
        if self.force_update or self.update_fields:
            error_class: type[Exception] = getattr(self.instance, "NotUpdated")  # noqa: B009
            return error_class("Forced update did not affect any rows.")
        return IntegrityError(f"Another connection created this {self.instance._meta.label}.")

    def restore_instance(self) -> None:
        """Undo what the database returned to the instance, after the write was rolled back."""
        attributes = vars(self.instance)
        for field in self.table._meta.local_concrete_fields:
            value = self._attributes.get(field.attname)
            if field.attname not in self._attributes:
                attributes.pop(field.attname, None)
            elif field.db_returning or hasattr(value, "resolve_expression"):
                attributes[field.attname] = value
