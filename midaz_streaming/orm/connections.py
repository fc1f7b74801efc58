"""Connections, transactions and savepoints, where they need Django's or a driver's internals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
lazy from django.db.backends.postgresql.psycopg_any import IsolationLevel

from midaz_streaming.exceptions import StreamingError

# Values of libpq's `PQtransactionStatus`.
_PQTRANS_INTRANS = 2
_PQTRANS_INERROR = 3


class SavepointRolledBack(StreamingError):
    """A function raised inside `call_in_savepoint`. The enclosing transaction is still usable."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"The call raised {type(error).__name__}")
        self.error = error


def list_initialized_connections() -> list[BaseDatabaseWrapper]:
    """Return the connections that this thread has used, without creating the others."""
    return list(connections.all(initialized_only=True))


def is_in_memory_database(connection: Any) -> bool:
    """Return whether the database is one that neither outlives the process nor suits threads."""
    return connection.vendor == "sqlite" and bool(connection.is_in_memory_db())


def uses_snapshot_reads(connection: Any) -> bool:
    """Return whether a plain read can be older than a locking read, as on MySQL."""
    return bool(connection.vendor == "mysql" and connection.isolation_level != "read committed")


def get_current_read_sql(connection: Any) -> str:
    """Return the clause that makes a read see the latest commit, where a plain read would not."""
    return " LOCK IN SHARE MODE" if uses_snapshot_reads(connection) else ""


def is_read_committed(connection: Any) -> bool:
    """Return whether each statement of a transaction sees what was committed before it."""
    if connection.vendor == "postgresql":
        return bool(connection.isolation_level <= IsolationLevel.READ_COMMITTED)
    return not uses_snapshot_reads(connection)


def is_transaction_intact(connection: Any) -> bool:
    """Return whether the open transaction is known to be usable. Only PostgreSQL can tell."""
    return not connection.needs_rollback and _get_libpq_status(connection) == _PQTRANS_INTRANS


def is_transaction_aborted(connection: Any) -> bool:
    """Return whether an error has aborted the open transaction, as it does on PostgreSQL."""
    return _get_libpq_status(connection) == _PQTRANS_INERROR


def _get_libpq_status(connection: Any) -> int | None:
    if connection.vendor != "postgresql" or connection.connection is None:
        return None
    return int(connection.connection.info.transaction_status)


@contextmanager
def open_dedicated_connection(alias: str) -> Iterator[BaseDatabaseWrapper]:
    """Give this thread a connection outside Django's pool, in autocommit, at READ COMMITTED."""
    connection = connections.create_connection(alias)
    options = dict(connection.settings_dict["OPTIONS"])
    options.pop("pool", None)
    if connection.vendor == "postgresql":
        options["isolation_level"] = IsolationLevel.READ_COMMITTED
    elif connection.vendor == "mysql":
        options["isolation_level"] = "read committed"
    connection.settings_dict = connection.settings_dict | {"OPTIONS": options, "AUTOCOMMIT": True}
    previous_connection = connections[alias]
    connections[alias] = connection
    try:
        yield connection
    finally:
        connections[alias] = previous_connection
        connection.close()


def may_exceed_read_committed(connection: Any) -> bool:
    """Return whether the project has set an isolation level for the transaction just begun."""
    is_configured = "isolation_level" in connection.settings_dict["OPTIONS"]
    return is_configured and connection.vendor != "sqlite" and not connection.savepoint_ids


@contextmanager
def mark_for_rollback_on_error(
    connection: Any, *, unless: type[Exception] | tuple[()] = ()
) -> Iterator[None]:
    """Make an error of our reads break the project's atomic block, as a failed write does."""
    try:
        yield
    except unless:
        raise
    except Exception:
        with transaction.mark_for_rollback_on_error(connection.alias):
            raise


def call_in_savepoint[T](connection: Any, function: Callable[[], T]) -> T:
    """Call `function` so that its failure cannot abort the project's transaction.

    If `function` catches a database error of its own, its writes are rolled back and its result
    is still returned.

    Raises:
        SavepointRolledBack: `function` raised the exception in its `error` attribute. If the
            rollback fails too, the transaction is lost and the original exception propagates.
    """
    results: list[T] = []
    was_broken = connection.needs_rollback
    try:
        if was_broken or connection.get_autocommit():
            return function()
        with transaction.atomic(connection.alias):
            results.append(function())
    except Exception as error:
        if connection.needs_rollback and not was_broken:
            raise
        if not results:
            raise SavepointRolledBack(error) from error
    return results[0]


def open_unbuffered_cursor(connection: Any) -> Any:
    """Return a cursor of Django's that fetches rows on demand on MySQL.

    Its drivers otherwise convert a whole result to Python objects at once. Fetch every row before
    the connection's next statement.
    """
    if connection.vendor != "mysql":
        return connection.cursor()
    connection.ensure_connection()
    driver_connection = connection.connection
    default_class = driver_connection.cursorclass
    driver_connection.cursorclass = connection.Database.cursors.SSCursor
    try:
        return connection.cursor()
    finally:
        driver_connection.cursorclass = default_class
