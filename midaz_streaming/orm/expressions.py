"""Analyzes ORM expressions and managers, without running a query."""

from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS
from django.db.models import Field, Model, Q, QuerySet, Value
from django.db.models.expressions import Col
from django.db.models.sql.constants import LOUTER

_LITERAL_TYPES = (str, bytes, int, float, Decimal, UUID, date, time, timedelta, Enum, type(None))


class ExpressionInfo(NamedTuple):
    output_field: Field[Any, Any]
    is_aggregate: bool
    follows_to_many: bool
    has_joins: bool
    is_nullable: bool
    #: Whether the value is a table's column as it is stored, with no transform.
    is_column: bool
    #: Whether the value can change without a write to the model's own row.
    reads_other_rows: bool
    #: The columns of the model's own row that the value depends on.
    source_fields: frozenset[Field[Any, Any]]


def analyze_expression(model: type[Model], expression: Any) -> ExpressionInfo:
    """Resolve `expression` against `model`. Raises what `annotate()` would."""
    query: Any = QuerySet(model).annotate(streamed=expression).query
    resolved = query.annotations["streamed"]
    output_field = resolved.output_field
    if output_field.generated:
        output_field = output_field.output_field
    while output_field.is_relation:
        output_field = output_field.target_field

    # The aliases of the model's table and its parents', and the foreign keys that leave them.
    own_aliases = {query.base_table if query.alias_map else None}
    source_fields = set()
    for alias, table in query.alias_map.items():
        if table.parent_alias in own_aliases and getattr(table.join_field, "concrete", False):
            if table.join_field.remote_field.parent_link:
                own_aliases.add(alias)
            elif query.alias_refcount[alias]:
                source_fields.add(table.join_field)
    for column in query._gen_cols([resolved], include_external=True):
        if hasattr(column, "target") and column.alias in own_aliases:
            source_fields.add(column.target)

    join_fields = [getattr(table, "join_field", None) for table in query.alias_map.values()]
    active_aliases = {alias for alias, count in query.alias_refcount.items() if count}
    has_subquery = any(getattr(node, "subquery", False) for node in resolved.flatten())
    return ExpressionInfo(
        output_field,
        is_aggregate=resolved.contains_aggregate,
        follows_to_many=any(
            field and (field.one_to_many or field.many_to_many) for field in join_fields
        ),
        has_joins=len(active_aliases) > 1,
        is_nullable=_is_nullable(query, resolved),
        is_column=isinstance(resolved, Col),
        reads_other_rows=has_subquery or not active_aliases <= own_aliases,
        source_fields=frozenset(source_fields),
    )


def _is_nullable(query: Any, resolved: Any) -> bool:
    if isinstance(resolved, Value):
        return resolved.value is None
    if isinstance(resolved, Col):
        column: Any = resolved
        is_outer_join = query.alias_map[column.alias].join_type == LOUTER
        return bool(column.target.null or column.target.generated or is_outer_join)
    return True


def describe_expression(value: Any) -> str:
    """Return text that identifies an expression or a `Q`, and is equal in every process.

    `repr()` is not: it has memory addresses, has sets in hash order, and evaluates querysets.
    A subquery is described only by its type.
    """
    match value:
        case type():
            return value.__name__
        case Field():
            return type(value).__name__
        case Model():
            return describe_expression([type(value), value.pk])
        case Q():
            return describe_expression([value.connector, value.negated, value.children])
        case dict():
            return describe_expression(set(map(describe_expression, value.items())))
        case set() | frozenset():
            return describe_expression(sorted(map(describe_expression, value)))
        case list() | tuple():
            return f"({','.join(map(describe_expression, value))})"
        case _ if isinstance(value, _LITERAL_TYPES):
            return str(value)
        case _ if hasattr(value, "_constructor_args"):
            return describe_expression([type(value), *value._constructor_args])
    return getattr(value, "__qualname__", type(value).__name__)


def has_filtering_manager(model: type[Model]) -> bool:
    """Return whether the default manager excludes rows, as those of soft deletion do."""
    try:
        query = model._default_manager.all().query
        query.get_compiler(DEFAULT_DB_ALIAS)  # Some managers add their filter only at this point.
    except Exception:  # It needs a request, so it filters by tenant or user.
        return False
    return bool(query.where)
