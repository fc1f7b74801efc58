"""The rows that the filter of an UPDATE or a DELETE selects.

One locking read evaluates the filter. The statement then runs once, restricted to the keys that
the read returned, so it changes no row whose previous values are unknown.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db.models import Aggregate, F, Func, Lookup, Model, QuerySet, Subquery, Window
from django.db.models.expressions import Col, RawSQL, Ref
from django.db.models.functions import UUID4, UUID7, Random
from django.db.models.sql import Query
from django.db.models.sql.where import AND, OR, WhereNode

from midaz_streaming.db.keys import KeyCondition, open_key_condition
from midaz_streaming.db.policies import can_write_hidden_rows
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.orm.connections import open_unbuffered_cursor

# Expressions whose value depends on more than the row, or differs at each evaluation.
_UNREPEATABLE = (Aggregate, Query, Random, RawSQL, Ref, Subquery, UUID4, UUID7, Window)
_TRUE: Any = RawSQL("1 = 1", ())


class RowSelection:
    """The filter of a write, without the custom classes of its queryset.

    A write drops a custom query class too, and with it any filter that the class adds late.
    """

    def __init__(self, connection: Any, queryset: QuerySet[Any]) -> None:
        self.connection = connection
        self.model: type[Model] = queryset.model
        self._queryset = queryset

    def can_reach_hidden_rows(self, table: type[Model]) -> bool:
        """Return whether the statement can reach rows of `table` that no read of ours can see.

        PostgreSQL applies the SELECT policies to a write only if it reads a column.
        """
        return not self._queryset.query.where and can_write_hidden_rows(self.connection, table)

    def build_table_queryset(self, table: type[Model]) -> QuerySet[Any]:
        """Return the same rows as a queryset that joins nothing to `table`, so it can be locked.

        `table` is the concrete model of the write, or one of its parents. Use only its filter.
        """
        query = self._queryset.query
        if (
            self.model._meta.concrete_model is table
            and query.count_active_tables() <= 1
            and not (query.where.contains_aggregate or query.where.contains_over_clause)
        ):
            return self._queryset if type(query) is Query else self._copy_queryset()
        keys = self._copy_queryset().order_by().values(table._meta.pk.attname)
        return QuerySet(table, using=self.connection.alias).filter(pk__in=keys)

    @contextmanager
    def restrict_to_keys(
        self, table: type[Model], key_batches: Iterable[Iterable[Any]]
    ) -> Iterator[QuerySet[Any]]:
        """Yield a queryset of the rows of `table` that the locking read returned.

        A condition on the locked row alone stays, because its result cannot change. If all stay,
        the database uses the same plan, and so the same row order, as without the keys. Any other
        condition becomes `TRUE OR condition`: the database still validates it, but does not
        evaluate it again.
        """
        queryset = self._copy_queryset()
        query, where = queryset.query, queryset.query.where
        is_conjunction = where.connector == AND and not where.negated
        conditions: list[Any] = where.children if is_conjunction else [where]
        alias = self.model._meta.db_table
        query.where = WhereNode()
        uses_index = False
        for condition in conditions:
            if _is_repeatable(condition, alias):
                query.where.children.append(condition)
                continue
            uses_index = True
            if not (condition.contains_aggregate or condition.contains_over_clause):
                query.where.children.append(WhereNode([_TRUE, condition], OR))
        key_field = table._meta.pk
        with open_key_condition(self.connection, key_field, key_batches) as key_condition:
            column: Any = key_field.cached_col
            if table is not self.model._meta.concrete_model:
                column = F(key_field.attname).resolve_expression(query)
            query.where.add(_HasKey(column, key_condition, uses_index), AND)
            yield queryset

    def _copy_queryset(self) -> QuerySet[Any]:
        return QuerySet(self.model, self._queryset.query.chain(Query), self.connection.alias)


def fetch_key_batches(connection: Any, queryset: QuerySet[Any], lock: str) -> Iterator[list[Any]]:
    """Yield the primary keys of a queryset that has no join, with the locking clause `lock`.

    Execute no other statement until the iterator is exhausted.
    """
    query = Query(queryset.model)
    query.where = queryset.query.where
    query.clear_ordering(force=True)
    query.set_values(["pk"])
    compiler = query.get_compiler(connection=connection)
    try:
        sql, params = compiler.as_sql()
    except EmptyResultSet:
        return
    with open_unbuffered_cursor(connection) as cursor:
        cursor.execute(sql + lock, params)
        while rows := cursor.fetchmany(BATCH_SIZE):
            yield [row[0] for row in compiler.results_iter([rows])]


def _is_repeatable(node: Any, alias: str) -> bool:
    """Return whether the value of `node` depends only on the row of the table `alias`."""
    if isinstance(node, Col):
        return bool(node.alias == alias)
    is_known = type(node).__module__.startswith("django.db.") and type(node) is not Func
    if not is_known or isinstance(node, _UNREPEATABLE):
        return False
    if not hasattr(node, "get_source_expressions"):  # Such as the SQL of `extra()`.
        return False
    children: Sequence[Any] = node.get_source_expressions()
    return all(_is_repeatable(child, alias) for child in children if child is not None)


class _HasKey(Lookup):
    """Tests a column against a `KeyCondition`, without the ORM's cost of resolving each key."""

    prepare_rhs = False

    def __init__(self, column: Any, condition: KeyCondition, uses_index: bool) -> None:
        super().__init__(column, None)
        self._condition = condition
        self._uses_index = uses_index

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column_sql, _ = compiler.compile(self.lhs)
        sql = self._condition.build_sql(column_sql, uses_index=self._uses_index)
        return sql, tuple(self._condition.params)
