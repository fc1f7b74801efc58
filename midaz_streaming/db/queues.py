"""Transactions on tables that are used as queues."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.db.capabilities import can_combine_statements
from midaz_streaming.db.sql import execute_sql
from midaz_streaming.db.sqlite_lock import acquire_write_lock

# A queue's statistics are always stale, so PostgreSQL's planner is restricted to index scans.
_PLANNER_SETTINGS = ("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit")
# A process that stalls inside the transaction loses its locks as soon as it would lose a lease.
_CONFIGURE_SQL = "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), " + (
    ", ".join(f"set_config('{name}', 'off', true)" for name in _PLANNER_SETTINGS)
)
_RESET_PLANNER_SQL = "SELECT " + ", ".join(
    f"set_config('{name}', NULL, true)" for name in _PLANNER_SETTINGS
)


@contextmanager
def open_queue_transaction(
    connection: BaseDatabaseWrapper, *, wait: bool = False, set_isolation: bool = False
) -> Iterator[None]:
    """Open a short transaction for background work on a queue.

    Args:
        connection: The connection to use.
        wait: On SQLite, wait several seconds for the write lock before raising `DatabaseBusy`.
        set_isolation: Select READ COMMITTED, for a connection that may have a stricter level.
    """
    is_outermost = connection.get_autocommit()
    with acquire_write_lock(connection, wait=wait), transaction.atomic(connection.alias):
        if set_isolation and is_outermost and connection.vendor != "sqlite":
            set_read_committed(connection)
        if connection.vendor == "postgresql":
            execute_sql(connection, _CONFIGURE_SQL)
        yield


def open_queue_read(connection: BaseDatabaseWrapper) -> AbstractContextManager[None]:
    """Return a context manager for queries on a queue. It takes no lock on SQLite."""
    if can_combine_statements(connection) and connection.get_autocommit():
        return connection.execute_wrapper(_execute_with_settings)
    if connection.vendor == "postgresql":
        return open_queue_transaction(connection)
    return nullcontext()


def select_by_index(connection: BaseDatabaseWrapper, sql: str, params: Sequence[Any]) -> list[Any]:
    """Run one query for many keys, for which PostgreSQL might otherwise scan the whole table."""
    with open_queue_read(connection):
        rows = execute_sql(connection, sql, params)
    if not connection.get_autocommit():
        reset_planner(connection)
    return rows


def _execute_with_settings(
    execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]
) -> Any:
    """Run both statements in one implicit transaction, which saves three round trips."""
    result = execute(f"{_CONFIGURE_SQL}; {sql}", params, many, context)
    context["cursor"].set_result(-1)
    return result


def set_read_committed(connection: BaseDatabaseWrapper) -> None:
    """Set the isolation level of a transaction that has run no statement yet."""
    # It must be the transaction's first statement, so no wrapper may execute one before it.
    wrappers, connection.execute_wrappers = connection.execute_wrappers, []
    try:
        execute_sql(connection, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
    finally:
        connection.execute_wrappers = wrappers


def reset_planner(connection: BaseDatabaseWrapper) -> None:
    """Restore the planner's settings, before a queue transaction queries the project's tables."""
    if connection.vendor == "postgresql":
        execute_sql(connection, _RESET_PLANNER_SQL)
