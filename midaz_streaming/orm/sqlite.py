"""Makes a SQLite connection hold the shared lock of `db.sqlite_lock` while it is in use."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from midaz_streaming.db.sqlite_lock import LockFile
from midaz_streaming.orm.patches import wrap_method


def register_sqlite_lock(connection: Any, **_: Any) -> None:
    """Attach a lock file to an open SQLite connection. Receives `connection_created`."""
    if connection.vendor != "sqlite" or connection.connection is None:
        return
    if not hasattr(connection, "streaming_lock_file"):
        connection.streaming_lock_file = LockFile()
        _patch_connection(connection, connection.streaming_lock_file)
    connection.streaming_lock_file.open(connection)


def _patch_connection(connection: Any, lock_file: LockFile) -> None:
    open_cursors: WeakSet[Any] = WeakSet()  # `QuerySet.iterator()` keeps its snapshot.

    def call_and_release(function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        finally:
            if connection.connection and not (open_cursors or connection.connection.in_transaction):
                lock_file.release_shared()

    def execute_with_lock(execute: Callable[..., Any], *args: Any) -> Any:
        lock_file.acquire_shared()
        return call_and_release(execute, *args)

    def close_connection(close: Callable[[], None]) -> None:
        try:
            close()
        finally:
            lock_file.close()

    def create_chunked_cursor(create_cursor: Callable[[], Any]) -> Any:
        cursor = create_cursor()
        driver_cursor = cursor.cursor

        def close_cursor() -> None:
            open_cursors.discard(driver_cursor)
            driver_cursor.close()

        open_cursors.add(driver_cursor)
        cursor.close = lambda: call_and_release(close_cursor)
        return cursor

    # First in the list, because an `execute_wrapper()` block pops the last one.
    connection.execute_wrappers.insert(0, execute_with_lock)
    wrap_method(connection, "_commit", call_and_release)
    wrap_method(connection, "_rollback", call_and_release)
    wrap_method(connection, "_close", close_connection)
    wrap_method(connection, "chunked_cursor", create_chunked_cursor)
