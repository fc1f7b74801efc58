"""Locks that last until the end of the transaction, in each database's own syntax."""

from collections.abc import Collection
from typing import Any
from zlib import crc32

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from midaz_streaming.db.sql import execute_sql

# The first key of this package's advisory locks on PostgreSQL.
_SLOT_NAMESPACE = 0x4D445A31
_TABLE_NAMESPACE = 0x4D445A32
_NEVER_EXPIRES = 2**62


def acquire_database_write_lock(connection: BaseDatabaseWrapper, model: type[Model]) -> None:
    """On SQLite, take the write lock now. After a read, SQLite would fail instead of waiting."""
    if connection.vendor == "sqlite":
        table = connection.ops.quote_name(model._meta.db_table)
        execute_sql(connection, f"DELETE FROM {table} WHERE 0")


def get_delete_lock_sql(connection: Any) -> str:
    """Return the locking clause that takes the same row lock as a DELETE."""
    return " FOR UPDATE" if connection.features.has_select_for_update else ""


def acquire_view_lock(connection: BaseDatabaseWrapper, model: type[Model]) -> None:
    """Serialize the writers of a view whose rows PostgreSQL refuses to lock."""
    table_hash = crc32(model._meta.db_table.encode()) >> 1
    execute_sql(connection, f"SELECT pg_advisory_xact_lock({_TABLE_NAMESPACE}, {table_hash})")


def acquire_commit_locks(
    connection: BaseDatabaseWrapper, slots: Collection[int], lease_table: str
) -> None:
    """Lock the numbered `slots` in ascending order, just before COMMIT.

    The holder must not wait for a row lock, because its owner may be waiting for a slot. So on
    PostgreSQL the deferred constraints, which lock referenced rows, are checked first. MySQL has
    no advisory lock that ends with the transaction, and locks rows of `lease_table` instead.
    SQLite has only one writer.
    """
    if connection.vendor == "postgresql":
        array = ",".join(map(str, sorted(slots)))
        execute_sql(
            connection,
            "DO $$ BEGIN SET CONSTRAINTS ALL IMMEDIATE; "
            f"PERFORM pg_advisory_xact_lock({_SLOT_NAMESPACE}, unnest(ARRAY[{array}])); END $$",
        )
    elif connection.vendor == "mysql":
        rows = ", ".join(f"('commit:{slot}', '', {_NEVER_EXPIRES})" for slot in sorted(slots))
        execute_sql(
            connection,
            f"INSERT INTO {lease_table} (name, holder, expires) VALUES {rows} "
            "ON DUPLICATE KEY UPDATE holder = holder",
        )
