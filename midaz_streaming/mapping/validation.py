"""Refuses the models, queries and constraints whose changes can't be captured exactly."""

from collections.abc import Iterator, Mapping
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import DB_CASCADE, DB_SET_DEFAULT, DB_SET_NULL, DO_NOTHING, Model, QuerySet

from midaz_streaming.exceptions import StreamingError
from midaz_streaming.mapping.base import ModelMapping
from midaz_streaming.mapping.columns import Column
from midaz_streaming.mapping.declarations import TRANSACTION
from midaz_streaming.orm.compiled_query import ConnectionRequiredError, compile_queryset

# The rules by which the database itself changes a referencing row.
_DATABASE_RULES: dict[object, str] = {
    DB_CASCADE: "CASCADE",
    DB_SET_NULL: "SET NULL",
    DB_SET_DEFAULT: "SET DEFAULT",
}


class UnsupportedModelError(StreamingError, ImproperlyConfigured):
    """A model has a shape whose writes can't be captured exactly."""


def validate_model(model: type[Model]) -> None:
    """Raise `UnsupportedModelError` unless one stored key identifies a row in all its tables."""
    label, primary_key = model._meta.label, model._meta.pk
    if model._meta.is_composite_pk:
        raise UnsupportedModelError(
            f"{label} has a composite primary key, which a tracked model can't have. Give it a "
            "primary key of one field, and make the others a UniqueConstraint."
        )
    if primary_key.generated:
        raise UnsupportedModelError(
            f"{label}.{primary_key.name} is a generated primary key, which a tracked model can't "
            "have. Give it an ordinary primary key, and map 'id' to the generated field."
        )
    _validate_inheritance(model)


def validate_collection_sources(mapping: ModelMapping) -> None:
    for source in mapping.collection_sources:
        if source.model._meta.is_composite_pk:
            raise UnsupportedModelError(
                f"{mapping.tracked.describe_option('fields')} lists rows through "
                f"{source.model._meta.label}, whose changes can't be captured because it has a "
                "composite primary key. Give it a primary key of one field, or set "
                'facts={"updated": None}.'
            )
        _validate_inheritance(source.model)


def _validate_inheritance(model: type[Model]) -> None:
    for child in (model, *model._meta.all_parents):
        for link in filter(None, child._meta.parents.values()):
            if not link.primary_key:
                raise UnsupportedModelError(
                    f"{child._meta.label}.{link.name} links to a parent model, but is not the "
                    f"primary key, as with multiple inheritance. One row of {model._meta.label} "
                    "then has two keys. Track the parent models instead, or replace that "
                    "inheritance with a OneToOneField or an abstract model."
                )


def compile_mapping(mapping: ModelMapping, using: str) -> None:
    """Raise `ImproperlyConfigured` if the database `using` has no SQL for a part of `mapping`."""
    tracked = mapping.tracked
    columns = {mapping.describe_path(path): column for path, column in mapping.columns.items()}
    _compile_columns(QuerySet(mapping.model, using=using), columns)
    for path, collection in mapping.collections.items():
        if mapping.resource == TRANSACTION:
            filter_option = tracked.describe_option("operation_filter")
            option, prefix = tracked.describe_option("operation_fields"), ""
        else:
            filter_option = mapping.describe_path(path)
            option, prefix = tracked.describe_option("fields"), f"{path}."
        queryset = collection.queryset.using(using)
        _compile_option(filter_option, queryset.values_list("pk"))
        columns = {
            f"{option}[{(prefix + name).removesuffix('.')!r}]": column
            for name, column in collection.columns.items()
        }
        _compile_columns(queryset, columns)


def _compile_columns(queryset: QuerySet[Any], columns: Mapping[str, Column]) -> None:
    for option, column in columns.items():
        if not column.is_stored:  # Every backend can select a column.
            _compile_option(
                option, queryset.annotate(streamed=column.expression).values_list("streamed")
            )


def _compile_option(option: str, queryset: QuerySet[Any]) -> None:
    try:
        compile_queryset(queryset)
    except ConnectionRequiredError:
        pass  # It depends on the server's version or data, so `check --database` compiles it.
    except Exception as error:
        raise ImproperlyConfigured(
            f"{option} does not work on the database {queryset.db!r}: {error}"
        ) from None


def find_undeclared_delete_rules(
    connection: BaseDatabaseWrapper, mappings: list[ModelMapping]
) -> Iterator[str]:
    """Describe each ON DELETE rule that changes published rows without Django's knowledge."""
    pending = [
        model
        for mapping in mappings
        if mapping.watches_deletes
        for model in (mapping.model, *(source.model for source in mapping.collection_sources))
    ]
    tables = set(connection.introspection.table_names())
    while pending:
        model = pending.pop()
        pending += model._meta.all_parents
        if model._meta.db_table not in tables:
            continue
        tables.remove(model._meta.db_table)
        for field in model._meta.local_concrete_fields:
            # A rule further up would start the declared cascade unseen.
            if field.related_model and _get_declared_rule(field) in _DATABASE_RULES:
                pending.append(field.related_model)
        yield from _compare_delete_rules(connection, model)


def _compare_delete_rules(connection: Any, model: type[Model]) -> Iterator[str]:
    table = model._meta.db_table
    with connection.cursor() as cursor:
        relations = connection.introspection.get_relations(cursor, table)
        constraints = connection.introspection.get_constraints(cursor, table)
    for field in model._meta.local_concrete_fields:
        if field.column not in relations:
            continue
        *_, stored_rule = relations[field.column]
        # With a rule in Python, Django has changed the rows before the database would.
        is_captured = _get_declared_rule(field) not in {DO_NOTHING, *_DATABASE_RULES} - {
            stored_rule
        }
        if stored_rule in _DATABASE_RULES and not is_captured:
            names = [
                name
                for name, constraint in constraints.items()
                if constraint["foreign_key"] and field.column in constraint["columns"]
            ]
            action = _DATABASE_RULES[stored_rule]
            yield (
                f"The constraint {', '.join(names)} on {connection.alias!r} has ON DELETE "
                f"{action}, which {model._meta.label}.{field.name} does not declare, so the rows "
                "that it changes get no event. Make that field a ForeignKey with "
                f"on_delete=models.DB_{action.replace(' ', '_')}."
            )


def _get_declared_rule(field: Any) -> object:
    return field.remote_field.on_delete if field.is_relation else DO_NOTHING
