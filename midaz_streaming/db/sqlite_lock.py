"""Lets background work write to SQLite without failing the project's transactions.

A SQLite transaction that reads and then writes fails at once if another connection is writing. So
each connection holds a shared lock on an empty file beside the database while it is in use, and
background writes take that lock exclusively. The project then waits instead of failing.
`orm.sqlite` makes Django's connections take the shared lock.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from django.db import OperationalError

from midaz_streaming.db.clock import monotonic
from midaz_streaming.exceptions import StreamingError

_SHARED_TIMEOUT_MS = 60_000
_EXCLUSIVE_TIMEOUT_MS = 100
_LONG_EXCLUSIVE_TIMEOUT_MS = 5000
# Waiting for the exclusive lock blocks the project's writers, so after a lock timeout it is
# requested with `busy_timeout=0` for this long.
_BACKOFF_SECONDS = 5


class DatabaseBusy(StreamingError, OperationalError):
    """The project is using the SQLite database. Retry shortly."""


class LockFile:
    """One connection's handle on the lock file. Does nothing in a read-only directory."""

    def __init__(self) -> None:
        self._handle: sqlite3.Connection | None = None
        self._is_exclusive = False
        self._backoff_until = 0.0

    def open(self, connection: Any) -> None:
        """Open the lock file of the database that the open `connection` uses."""
        if self._handle is not None:
            return
        # The settings may give a URI or a relative path instead.
        path = connection.connection.execute("PRAGMA database_list").fetchall()[0][2]
        if path and os.access(os.path.dirname(path), os.W_OK):
            self._handle = sqlite3.connect(
                f"{path}-streaming-lock",
                timeout=_SHARED_TIMEOUT_MS / 1000,
                isolation_level=None,
                check_same_thread=False,
            )
            self._handle.execute("PRAGMA journal_mode=OFF")

    @contextmanager
    def acquire_exclusive(self, *, wait: bool) -> Iterator[None]:
        """Hold the exclusive lock, unless this connection already holds either lock."""
        if self._handle is None or self._handle.in_transaction:
            yield
            return
        timeout_ms = _EXCLUSIVE_TIMEOUT_MS if monotonic() > self._backoff_until else 0
        if wait:
            timeout_ms = _LONG_EXCLUSIVE_TIMEOUT_MS
        self._handle.execute(f"PRAGMA busy_timeout={timeout_ms}")
        try:
            self._handle.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            if timeout_ms:
                self._backoff_until = monotonic() + _BACKOFF_SECONDS
            raise DatabaseBusy("the database is in use") from None
        finally:
            self._handle.execute(f"PRAGMA busy_timeout={_SHARED_TIMEOUT_MS}")
        self._is_exclusive, self._backoff_until = True, 0
        try:
            yield
        finally:
            self._is_exclusive = False
            self.release_shared()

    def acquire_shared(self) -> None:
        """Take the shared lock, waiting for any background write to end."""
        if self._handle is not None and not self._handle.in_transaction:
            self._handle.execute("BEGIN")
            self._handle.execute("PRAGMA schema_version").fetchall()

    def release_shared(self) -> None:
        """Release the lock, except inside `acquire_exclusive`."""
        if self._handle is not None and not self._is_exclusive:
            self._handle.rollback()

    def close(self) -> None:
        """Close the file, which releases any lock."""
        if self._handle is not None:
            self._handle.close()
            self._handle = None


@contextmanager
def acquire_write_lock(
    connection: Any,
    *,
    wait: bool = False,
) -> Iterator[None]:
    """Be the only user of a SQLite database, or raise `DatabaseBusy`. Other vendors need no lock.

    Args:
        connection: The connection that will write.
        wait: Wait several seconds for the lock, instead of a tenth of a second at most.
    """
    if connection.vendor != "sqlite":
        yield
        return
    connection.ensure_connection()
    if lock_file := getattr(connection, "streaming_lock_file", None):
        lock_file.open(connection)
        with lock_file.acquire_exclusive(wait=wait):
            yield
    else:
        with closing(LockFile()) as lock_file:
            lock_file.open(connection)
            connection.streaming_lock_file = lock_file  # A nested call finds the lock held.
            try:
                with lock_file.acquire_exclusive(wait=wait):
                    yield
            finally:
                del connection.streaming_lock_file
