"""Queries that Django compiles once, and that are executed many times with different keys."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import batched
from typing import Any, NamedTuple

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db import connections
from django.db.models import ExpressionWrapper, Field, QuerySet
from django.db.models.expressions import Col, RawSQL

from midaz_streaming.contract.serialization import unwrap_enum
from midaz_streaming.db.sql import BATCH_SIZE, build_in_list
from midaz_streaming.exceptions import StreamingError

_KEYS_PLACEHOLDER = "%s/* keys */"
_KEYS = sentinel("_KEYS")
# MySQL sorts whole JSON values, and fails if one exceeds this buffer. It is allocated on demand.
_SELECT_WITH_SORT_BUFFER = "SELECT /*+ SET_VAR(sort_buffer_size = 268435456) */"

type Converter = Callable[[Any, Any, Any], Any]


class Selection(NamedTuple):
    """One selected value, and how the driver's result is converted."""

    expression: Any
    #: Converts the result in place of the expression's own output field.
    output_field: Field[Any, Any] | None = None
    #: Applied last, to values that are not `None`.
    convert: Callable[[Any], Any] | None = None


class FetchResult(NamedTuple):
    #: Each row starts with its key.
    rows: list[list[Any]]
    #: By key, why a row could not be read. Such a row is not in `rows`.
    errors: dict[Any, Exception]


class CompiledQuery:
    """Selects from the rows of `queryset` whose `lookup`, a value of `key_field`, is a given key.

    `selections` has expressions or `Selection`s, of which the first must be the key.
    """

    def __init__(
        self,
        queryset: QuerySet[Any],
        lookup: str,
        key_field: Field[Any, Any],
        selections: Sequence[Any],
    ) -> None:
        selections = [
            item if isinstance(item, Selection) else Selection(item) for item in selections
        ]
        annotations = {
            f"streamed_{index}": item.expression for index, item in enumerate(selections)
        }
        queryset = queryset.filter(**{f"{lookup}__in": RawSQL(_KEYS_PLACEHOLDER, [_KEYS])})
        queryset = queryset.annotate(**annotations).values_list(*annotations)
        # A filter that can match nothing, such as `type__in=[]`, becomes a false condition.
        compiler = queryset.query.get_compiler(queryset.db, elide_empty=False)
        sql, params = compiler.as_sql()
        connection: Any = compiler.connection
        if connection.vendor == "mysql" and not connection.mysql_is_mariadb:
            sql = sql.replace("SELECT", _SELECT_WITH_SORT_BUFFER, 1)
        self._matches_nothing = _KEYS_PLACEHOLDER not in sql
        self._sql_before_keys, _, self._sql_after_keys = sql.partition(_KEYS_PLACEHOLDER)
        keys_index = next((index for index, param in enumerate(params) if param is _KEYS), 0)
        self._params_before_keys = params[:keys_index]
        self._params_after_keys = params[keys_index + 1 :]
        self._converters = list(_list_converters(compiler, selections))
        self._column_count = len(selections)
        self._key_field = key_field

    def fetch_by_keys(self, connection: Any, keys: Iterable[Any], suffix: str = "") -> FetchResult:
        """Fetch the rows with these keys. `suffix` is appended to the SQL, such as a lock."""
        if self._matches_nothing:
            return FetchResult([], {})
        rows = []
        for batch in batched(keys, BATCH_SIZE, strict=False):
            sql, params = self._build_statement(connection, batch)
            rows += _fetch_all(connection, sql + suffix, params)
        return self._convert_rows(connection, rows)

    def fetch_with(
        self, other: CompiledQuery, connection: Any, keys: Sequence[Any]
    ) -> tuple[FetchResult, FetchResult]:
        """Run this query and `other` in one statement, which saves a round trip.

        Only for PostgreSQL, which keeps a subquery's order through the join.
        """
        if self._matches_nothing or other._matches_nothing:
            return self.fetch_by_keys(connection, keys), other.fetch_by_keys(connection, keys)
        own_sql, own_params = self._build_statement(connection, keys)
        other_sql, other_params = other._build_statement(connection, keys)
        width = self._column_count
        # Each side has NULL in the columns of the other, so a row's first column tells its side.
        # A UNION ALL gives the same rows, but takes much longer to plan.
        sql = f"SELECT * FROM ({own_sql}) own_rows FULL JOIN ({other_sql}) other_rows ON FALSE"
        rows = _fetch_all(connection, sql, own_params + other_params)
        return (
            self._convert_rows(connection, [row[:width] for row in rows if row[0] is not None]),
            other._convert_rows(connection, [row[width:] for row in rows if row[0] is None]),
        )

    def fetch_matching(
        self, connection: Any, queryset: QuerySet[Any], suffix: str = ""
    ) -> Iterator[FetchResult]:
        """Fetch in batches the rows of a single-table `queryset`, compiling only its filter."""
        query = queryset.query
        try:
            where, params = query.get_compiler(connection=connection).compile(query.where)
        except EmptyResultSet:
            return
        except FullResultSet:
            where, params = "1 = 1", []
        select = self._sql_before_keys.rpartition(" WHERE ")[0]
        with connection.cursor() as cursor:
            # The SQL after the keys starts with the parenthesis that closes their list.
            cursor.execute(
                f"{select} WHERE ({where}{self._sql_after_keys}{suffix}",
                [*self._params_before_keys, *params, *self._params_after_keys],
            )
            while rows := cursor.fetchmany(BATCH_SIZE):
                yield self._convert_rows(connection, rows)

    def _build_statement(self, connection: Any, keys: Sequence[Any]) -> tuple[str, list[Any]]:
        prepare = self._key_field.get_db_prep_value
        in_list, key_params = build_in_list([prepare(key, connection) for key in keys])
        sql = f"{self._sql_before_keys}{in_list}{self._sql_after_keys}"
        return sql, [*self._params_before_keys, *key_params, *self._params_after_keys]

    def _convert_rows(self, connection: Any, fetched: Iterable[Sequence[Any]]) -> FetchResult:
        rows = list(map(list, fetched))
        errors: dict[Any, Exception] = {}
        for index, converter, expression in self._converters:
            for row in rows:
                try:
                    row[index] = converter(row[index], expression, connection)
                except Exception as error:
                    errors.setdefault(row[0], error)
        if errors:
            rows = [row for row in rows if row[0] not in errors]
        return FetchResult(rows, errors)


def _fetch_all(connection: Any, sql: str, params: list[Any]) -> list[Sequence[Any]]:
    with connection.cursor() as cursor:
        # Without parameters, the driver skips its search for placeholders.
        cursor.execute(sql, params if "%" in sql else None)
        return list(cursor.fetchall())


def _list_converters(
    compiler: Any, selections: Sequence[Selection]
) -> Iterator[tuple[int, Converter, Any]]:
    """Yield (column index, converter, expression) in the order of application."""
    for index, selection in enumerate(selections):
        expression = compiler.select[index][0]
        if selection.output_field is not None:
            expression = _replace_output_field(expression, selection.output_field)
        for converters, _ in compiler.get_converters([expression]).values():
            for converter in converters:
                yield index, converter, expression
        if selection.convert is not None:
            yield index, _adapt_converter(selection.convert), expression
        elif index > 0 and _may_return_enum(expression):  # A key stays as the ORM has it.
            yield index, _adapt_converter(unwrap_enum), expression


def _may_return_enum(expression: Any) -> bool:
    field = expression.output_field
    while field.is_relation:
        field = field.target_field
    return hasattr(field, "from_db_value")


def _replace_output_field(expression: Any, output_field: Field[Any, Any]) -> Any:
    if isinstance(expression, Col):  # It would also apply the converters of its own field.
        return ExpressionWrapper(expression, output_field)
    expression = copy(expression)
    expression.output_field = output_field
    return expression


def _adapt_converter(convert: Callable[[Any], Any]) -> Converter:
    return lambda value, expression, connection: None if value is None else convert(value)


def fetch_column_batches(queryset: QuerySet[Any]) -> Iterator[list[Any]]:
    """Fetch the values of one column in batches, bypassing any package that caches querysets."""
    compiler = queryset.query.get_compiler(queryset.db)
    try:
        sql, params = compiler.as_sql()
    except EmptyResultSet:
        return
    with connections[queryset.db].cursor() as cursor:
        cursor.execute(sql, params)
        while rows := cursor.fetchmany(BATCH_SIZE):
            yield [row[0] for row in compiler.results_iter([rows])]


def get_row_lock_sql(connection: Any, *, skip_locked: bool = False) -> str:
    """Return the clause that takes the row lock of an UPDATE. SQLite has none."""
    if not connection.features.has_select_for_update:
        return ""
    no_key = connection.features.has_select_for_no_key_update
    skip_locked = skip_locked and connection.features.has_select_for_update_skip_locked
    return f" {connection.ops.for_update_sql(skip_locked=skip_locked, no_key=no_key)}"


def compile_queryset(queryset: QuerySet[Any]) -> None:
    """Raise what the database's backend raises for SQL that it can't generate."""
    queryset.query.get_compiler(queryset.db, elide_empty=False).as_sql()


class ConnectionRequiredError(StreamingError):
    """Code inside `forbid_connections()` needs the database server."""


@contextmanager
def forbid_connections() -> Iterator[None]:
    """Give this thread connections that can compile SQL, but raise instead of connecting."""

    def refuse_connection() -> None:
        raise ConnectionRequiredError

    originals = {alias: connections[alias] for alias in connections}
    try:
        for alias, original in originals.items():
            offline: Any = type(original)(original.settings_dict, alias)
            offline.ensure_connection = refuse_connection
            connections[alias] = offline
        yield
    finally:
        for alias, original in originals.items():
            connections[alias] = original
