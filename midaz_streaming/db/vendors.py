"""Catalog queries and SQL fragments that differ by database vendor."""

from collections.abc import Collection, Sequence

from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.db.clock import NOW_SQL
from midaz_streaming.db.sql import build_in_list, execute_sql

SUPPORTED_VENDORS = frozenset(NOW_SQL)

_READ_ONLY_SQL = frozendict(
    postgresql="SELECT current_setting('transaction_read_only') = 'on'",
    # An Aurora reader sets only `innodb_read_only`.
    mysql="SELECT @@read_only <> 0 OR @@innodb_read_only <> 0",
    sqlite="SELECT 0",
)
_TABLE_SCHEMA_SQL = """
SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace, pg_settings
WHERE relname = %s AND name = 'search_path'
ORDER BY array_position(regexp_split_to_array(reset_val, '[ ",]+'), nspname::text), relnamespace
"""
_CHARACTER_SET_SQL = """
SELECT DISTINCT character_set_name FROM information_schema.columns
WHERE table_schema = DATABASE() AND table_name IN ({}) AND character_set_name IS NOT NULL
"""


def is_replica(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the database is read-only."""
    return bool(execute_sql(connection, _READ_ONLY_SQL[connection.vendor])[0][0])


def allows_concurrent_writes(connection: BaseDatabaseWrapper) -> bool:
    """Return whether two connections can write at once. SQLite locks the whole file instead."""
    return connection.vendor != "sqlite"


def stores_unicode(connection: BaseDatabaseWrapper, *tables: str) -> bool:
    """Return whether the text columns of `tables` can store every character."""
    if connection.vendor == "postgresql":
        return execute_sql(connection, "SELECT current_setting('server_encoding')") == [("UTF8",)]
    if connection.vendor == "mysql":
        names, params = build_in_list(tables)
        return execute_sql(connection, _CHARACTER_SET_SQL.format(names), params) == [("utf8mb4",)]
    return True


def list_table_schemas(connection: BaseDatabaseWrapper, table: str) -> list[str]:
    """Return the schemas that have `table`, starting with those of the default search path.

    A database without schemas gives `[""]` if it has the table.
    """
    if connection.vendor == "postgresql":
        return [schema for (schema,) in execute_sql(connection, _TABLE_SCHEMA_SQL, [table])]
    return [""] if table in connection.introspection.table_names() else []


def build_keyset_condition(
    connection: BaseDatabaseWrapper, columns: tuple[str, str], values: tuple[int, int]
) -> str:
    """Return a condition, usable by an index, for the rows that sort after `values`."""
    if connection.vendor == "mysql":  # It can't seek by a row comparison.
        first, second = columns
        return f"({first} > {values[0]} OR {first} = {values[0]} AND {second} > {values[1]})"
    return f"({', '.join(columns)}) > {values}"


def build_latest_rows_select(
    connection: BaseDatabaseWrapper,
    table: str,
    *,
    columns: Sequence[str],
    keys: Collection[int],
    condition: str,
    primary_key: str,
    index: str,
) -> str:
    """Return a query for the last row of each of `keys`, with one index seek for each.

    Args:
        connection: The connection that will run it.
        table: The quoted name of the table.
        columns: The result's columns. The first holds the key, and the second orders its rows.
        keys: The keys.
        condition: SQL that a row must satisfy.
        primary_key: The table's primary key column.
        index: The name of an index on the first two `columns`.
    """
    literals = ",".join(map(str, keys))
    names = ", ".join([f"latest.{connection.ops.quote_name(column)}" for column in columns])
    # MySQL needs the hint if its statistics show few keys, and both columns in the ORDER BY.
    hint = f" FORCE INDEX ({index})" if connection.vendor == "mysql" else ""
    last_row = (
        f"FROM {table}{hint} WHERE {columns[0]} = item.value AND {condition} "
        f"ORDER BY {columns[0]} DESC, {columns[1]} DESC LIMIT 1"
    )
    if connection.vendor == "postgresql":
        items = f"unnest('{{{literals}}}'::bigint[]) item (value)"
        return f"SELECT {names} FROM {items}, LATERAL (SELECT * {last_row}) latest"
    if connection.vendor == "mysql":
        items = f"JSON_TABLE('[{literals}]', '$[*]' COLUMNS (value BIGINT PATH '$')) item"
        join = "STRAIGHT_JOIN"
    else:
        items, join = f"json_each('[{literals}]') item", "CROSS JOIN"
    return (
        f"SELECT {names} FROM {items} {join} {table} latest "
        f"ON latest.{primary_key} = (SELECT {primary_key} {last_row})"
    )


def build_conflict_clause(
    connection: BaseDatabaseWrapper, key_column: str, updated_columns: Sequence[str] = ()
) -> str:
    """Return the suffix of an INSERT that updates only `updated_columns` of an existing row."""
    names = [connection.ops.quote_name(column) for column in updated_columns]
    if connection.vendor == "mysql":
        assignments = ", ".join(f"{name} = VALUES({name})" for name in names)
        return f" ON DUPLICATE KEY UPDATE {assignments or f'{key_column} = {key_column}'}"
    if not names:
        return " ON CONFLICT DO NOTHING"
    assignments = ", ".join(f"{name} = excluded.{name}" for name in names)
    return f" ON CONFLICT ({key_column}) DO UPDATE SET {assignments}"


def build_lock_clause(connection: BaseDatabaseWrapper, *, skip_locked: bool = False) -> str:
    """Return the suffix of a SELECT that locks its rows, where the database has row locks."""
    if skip_locked and connection.features.has_select_for_update_skip_locked:
        return " FOR UPDATE SKIP LOCKED"
    return " FOR UPDATE" if connection.features.has_select_for_update else ""


def build_text_select(connection: BaseDatabaseWrapper, column: str, *, is_unicode: bool) -> str:
    """Return SQL that reads a binary column of UTF-8: as `str` where that is faster, else as is."""
    if connection.vendor == "postgresql" and is_unicode:  # `bytea` is sent as hexadecimal.
        return f"convert_from({column}, 'UTF8')"
    return column


def build_insert_ignore_sql(connection: BaseDatabaseWrapper, table_and_values: str) -> str:
    """Return an INSERT that skips duplicate keys, and whose row count excludes them."""
    if connection.vendor == "mysql":
        return f"INSERT IGNORE INTO {table_and_values}"
    return f"INSERT INTO {table_and_values} ON CONFLICT DO NOTHING"
