"""A SQL condition that tests a column against any number of primary keys.

A long list would exceed a statement's size limit on MySQL, and drivers copy a statement several
times. So it is first uploaded in chunks to session variables, which needs no privilege.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, chain
from typing import Any, NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Field

from midaz_streaming.db.sql import build_in_condition, execute_sql

# The most keys that one statement contains.
MAX_INLINE_KEYS = 10_000

type KeyChunks = Iterable[Sequence[Any]]


class KeyCondition(NamedTuple):
    """The SQL before and after the tested column, and its parameters."""

    prefix: str
    suffix: str
    params: Sequence[Any] = ()
    # MariaDB would scan an uploaded list once for each row if the planner could not see it.
    can_hide: bool = True

    def build_sql(self, column_sql: str, *, uses_index: bool) -> str:
        """Return the condition on `column_sql`. Unless `uses_index`, hide it from the planner."""
        sql = f"{self.prefix}{column_sql}{self.suffix}"
        if uses_index or not self.can_hide:
            return sql
        return f"CASE WHEN {sql} THEN 1 ELSE 0 END = 1"


@contextmanager
def open_key_condition(
    connection: BaseDatabaseWrapper, field: Field[Any, Any], key_batches: Iterable[Iterable[Any]]
) -> Iterator[KeyCondition]:
    """Yield a condition that is true for the keys, which are values of `field`.

    It is valid inside the block, which must be inside a transaction.
    """
    keys = (field.get_db_prep_value(key, connection) for batch in key_batches for key in batch)
    chunks = batched(keys, MAX_INLINE_KEYS, strict=False)
    first_chunk, second_chunk = next(chunks, ()), next(chunks, ())
    all_chunks = chain([first_chunk, second_chunk], chunks)
    if not second_chunk:
        sql, params = build_in_condition(connection, first_chunk)
        yield KeyCondition("", f" {sql}", params)
    elif connection.vendor == "postgresql":
        yield _upload_to_settings(connection, field, all_chunks)
    elif connection.vendor == "mysql":
        names = _upload_to_variables(connection, all_chunks)
        yield _build_variable_condition(connection, field, names)
        execute_sql(connection, "SET " + ", ".join(f"{name} = NULL" for name in names))
    else:
        array = "[" + ",".join(map(_encode_elements, all_chunks)) + "]"
        yield KeyCondition("", " IN (SELECT value FROM json_each(%s))", [array])


def _encode_elements(keys: Sequence[Any]) -> str:
    """Return `keys` as the elements of a JSON array."""
    return json.dumps(keys, default=str)[1:-1]


def _upload_to_settings(
    connection: BaseDatabaseWrapper, field: Field[Any, Any], chunks: KeyChunks
) -> KeyCondition:
    """Store the keys in PostgreSQL settings that last until the end of the transaction."""
    chunk_count = 0
    for chunk_count, chunk in enumerate(chunks, 1):
        execute_sql(
            connection,
            "SELECT set_config(%s, %s, true) IS NULL",
            [f"midaz_streaming.keys_{chunk_count}", f"[{_encode_elements(chunk)}]"],
        )
    return KeyCondition(
        "",
        f" IN (SELECT value::{field.rel_db_type(connection)} "
        f"FROM generate_series(1, {chunk_count}) chunk, "
        "json_array_elements_text(current_setting('midaz_streaming.keys_' || chunk)::json))",
    )


def _upload_to_variables(connection: BaseDatabaseWrapper, chunks: KeyChunks) -> list[str]:
    """Store the keys in MySQL user variables, and return the names of those."""
    names: list[str] = []
    for chunk in chunks:
        names.append(f"@midaz_keys_{len(names)}")
        execute_sql(connection, f"SET {names[-1]} = %s", [f"[{_encode_elements(chunk)}]"])
    return names


def _build_variable_condition(
    connection: BaseDatabaseWrapper, field: Field[Any, Any], names: list[str]
) -> KeyCondition:
    key_type = field.rel_db_type(connection) or ""
    prefix, suffix = "", ""
    if "char" in key_type or key_type == "uuid":
        # Compare the bytes, because the column's collation need not be the connection's.
        key_type = f"VARBINARY({4 * (field.max_length or 255) + 4})"
        prefix, suffix = "CAST(CONVERT(", " USING utf8mb4) AS BINARY)"
    selects = [
        f"SELECT k FROM JSON_TABLE({name}, '$[*]' COLUMNS (k {key_type} PATH '$')) chunk"
        for name in names
    ]
    suffix += f" IN (SELECT k FROM ({' UNION ALL '.join(selects)}) all_chunks)"
    return KeyCondition(prefix, suffix, can_hide=False)
