"""Helpers for hand-written SQL: execution, `IN` lists, batching and multi-row inserts."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.expressions import RawSQL

# The number of rows that one statement reads or writes.
BATCH_SIZE = 1000
_LITERAL_PATTERN = re.compile(r"[0-9A-Za-z_-]*")
# Above this row count, an insert on PostgreSQL passes one parameter for each column.
_MAX_VALUES_ROWS = 20
_SEPARATOR = "\x1f"


def batch_by_size[T](
    items: Iterable[T], get_size: Callable[[T], int], *, max_count: int, max_bytes: int
) -> Iterator[list[T]]:
    """Split `items` into batches within both limits. An oversized item is a batch of its own."""
    batch: list[T] = []
    byte_count = 0
    for item in items:
        size = get_size(item)
        byte_count += size
        if batch and (byte_count > max_bytes or len(batch) == max_count):
            yield batch
            batch, byte_count = [], size
        batch.append(item)
    if batch:
        yield batch


def execute_sql(connection: BaseDatabaseWrapper, sql: str, params: Sequence[Any] = ()) -> list[Any]:
    """Execute one statement, and return its rows if it has any."""
    with connection.cursor() as cursor:
        cursor.execute(sql, params or None)
        return list(cursor.fetchall()) if cursor.description else []


def execute_and_count(connection: BaseDatabaseWrapper, sql: str, params: Sequence[Any] = ()) -> int:
    """Execute one statement, and return the number of rows that it matched."""
    with connection.cursor() as cursor:
        cursor.execute(sql, params or None)
        return int(cursor.rowcount)


def build_in_list(values: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Return the SQL between the parentheses of an `IN`, and its parameters.

    Values that need no escaping become literals, which is several times faster than binding them.
    """
    if not values:
        return "NULL", ()
    value_types = set(map(type, values))
    if value_types == {int}:
        return ",".join(map(str, values)), ()
    if value_types == {UUID}:
        return ",".join([f"'{value.hex}'" for value in values]), ()
    if value_types == {str} and _LITERAL_PATTERN.fullmatch("".join(values)):
        return "'" + "','".join(values) + "'", ()
    return ",".join(["%s"] * len(values)), values


def build_id_list(ids: Iterable[int]) -> RawSQL:
    """Return `ids` as the right-hand side of an `__in` lookup."""
    return RawSQL(*build_in_list(list(ids)))


def build_in_condition(
    connection: BaseDatabaseWrapper, values: Sequence[Any]
) -> tuple[str, Sequence[Any]]:
    """Return the SQL that follows a column to test it for `values`, and its parameters."""
    in_list, params = build_in_list(values)
    if params or connection.vendor != "postgresql":
        return f"IN ({in_list})", params
    # PostgreSQL parses one array faster than a thousand literals.
    return "= ANY('{" + in_list.replace("'", '"') + "}')", ()


def insert_rows(
    connection: BaseDatabaseWrapper,
    table: str,
    columns: Mapping[str, str],
    rows: Sequence[Sequence[Any]],
    *,
    expressions: Mapping[str, str] = frozendict(),
    suffix: str = "",
    is_unicode: bool = False,
) -> int:
    """Insert `rows` in order with one statement, and return the number that it inserted.

    Args:
        connection: The connection to use.
        table: The quoted name of the table.
        columns: The PostgreSQL type of each column, by name, in the order of each row's values.
        rows: The values, as the driver takes them. A "uuid" is a string of 32 hexadecimal digits.
        expressions: SQL for further columns that is the same in every row, by column name.
        suffix: SQL that ends the statement, such as a conflict clause.
        is_unicode: The result of `stores_unicode`. If true, a "bytea" of UTF-8 is sent as text.
    """
    if not rows:
        return 0
    statement, params = _build_insert(
        connection, table, columns, rows, expressions, is_unicode=is_unicode
    )
    return execute_and_count(connection, statement + suffix, params)


def insert_and_get_ids(
    connection: BaseDatabaseWrapper,
    table: str,
    columns: Mapping[str, str],
    rows: Sequence[Sequence[Any]],
    *,
    expressions: Mapping[str, str] = frozendict(),
    is_unicode: bool = False,
) -> list[int]:
    """Insert like `insert_rows`, and return the generated `id` of each row."""
    with connection.cursor() as cursor:
        if connection.features.can_return_rows_from_bulk_insert:
            statement, params = _build_insert(
                connection, table, columns, rows, expressions, is_unicode=is_unicode
            )
            cursor.execute(f"{statement} RETURNING id", params)
            return sorted([row_id for (row_id,) in cursor.fetchall()])
        ids = []
        for row in rows:
            cursor.execute(*_build_insert(connection, table, columns, [row], expressions))
            ids.append(cursor.lastrowid)
        return ids


def _build_insert(
    connection: BaseDatabaseWrapper,
    table: str,
    columns: Mapping[str, str],
    rows: Sequence[Sequence[Any]],
    expressions: Mapping[str, str],
    *,
    is_unicode: bool = False,
) -> tuple[str, list[Any]]:
    quote = "`" if connection.vendor == "mysql" else '"'
    names = f"{quote}, {quote}".join([*expressions, *columns])
    insert = f"INSERT INTO {table} ({quote}{names}{quote})"
    if connection.vendor == "postgresql" and len(rows) > _MAX_VALUES_ROWS:
        codec = "utf-8" if is_unicode else "ascii"  # Every database encoding includes ASCII.
        select = _build_array_select(columns, rows, expressions, codec)
        if select is not None:
            return f"{insert} {select[0]}", select[1]
    row_sql = ", ".join([*expressions.values(), *["%s"] * len(columns)])
    values = ", ".join([f"({row_sql})"] * len(rows))
    return f"{insert} VALUES {values}", [value for row in rows for value in row]


def _build_array_select(
    columns: Mapping[str, str],
    rows: Sequence[Sequence[Any]],
    expressions: Mapping[str, str],
    codec: str,
) -> tuple[str, list[Any]] | None:
    """Select `rows` from one delimited string per column: psycopg is slow over many parameters.

    Return None if a text value contains the separator or is NULL.
    """
    outputs = list(expressions.values())
    inputs, params = [], []
    for index, (column_type, values) in enumerate(
        zip(columns.values(), zip(*rows, strict=True), strict=True)
    ):
        alias, null_text = f"c{index}", "NULL"
        # A value that all rows share is passed once. The first column gives the row count.
        if index > 0 and values[0] == values[-1] and values.count(values[0]) == len(rows):
            outputs.append(alias)
            inputs.append(f"CAST(%s AS {column_type}) AS {alias}")
            params.append(values[0])
            continue
        if column_type == "bytea":
            text, encoding = _join_bytes(values, codec)
            outputs.append(encoding.format(alias))
        elif column_type == "text":
            try:
                text = _SEPARATOR.join(values)
            except TypeError:
                return None
            if text.count(_SEPARATOR) >= len(rows):
                return None
            outputs.append(alias)
        else:
            text, null_text = _SEPARATOR.join(map(str, values)), "'None'"
            outputs.append(f"{alias}::{column_type}")
        # In a FROM clause, PostgreSQL would first copy each array to a temporary table.
        inputs.append(f"unnest(string_to_array(%s, '{_SEPARATOR}', {null_text})) AS {alias}")
        params.append(text)
    return f"SELECT {', '.join(outputs)} FROM (SELECT {', '.join(inputs)}) rows", params


def _join_bytes(values: Sequence[bytes], codec: str) -> tuple[str, str]:
    """Return `values` as one delimited string, and the template of SQL that decodes an element."""
    separator = _SEPARATOR.encode()
    joined = separator.join(values)
    if b"\0" not in joined and joined.count(separator) < len(values):
        with suppress(UnicodeDecodeError):  # Text is half the size of hexadecimal.
            return joined.decode(codec), "convert_to({}, 'UTF8')"
    return _SEPARATOR.join([value.hex() for value in values]), "decode({}, 'hex')"
