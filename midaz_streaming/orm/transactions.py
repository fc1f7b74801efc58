"""A buffer that follows a database transaction, and is processed just before its COMMIT.

Django has no hook before a commit, so this module wraps the connection's methods that end
transactions and savepoints. A rollback discards the entries that it undoes.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.orm.connections import is_transaction_aborted, list_initialized_connections
from midaz_streaming.orm.patches import wrap_method

logger = logging.getLogger("midaz_streaming")


class TransactionBuffer[Entry](ABC):
    """The entries of the transaction that is open on a connection."""

    #: While true, an atomic block directly inside those of a `TestCase` counts as a transaction.
    simulates_commits: ClassVar[bool] = False

    def __init__(self, connection: Any) -> None:
        self.connection: BaseDatabaseWrapper = connection
        self.entries: list[Entry] = []
        self._is_flushing = False
        self._is_committed = False
        # Each savepoint's id, and the number of entries that precede it.
        self._savepoints: list[tuple[str, int]] = []
        # With autocommit off, Django might never run an `on_commit` callback.
        self._uses_callback = connection.in_atomic_block and connection.commit_on_exit
        connection.streaming_buffer = self
        if self._uses_callback and not TransactionBuffer.simulates_commits:
            connection.on_commit(self._handle_commit_callback, robust=True)

    @abstractmethod
    def run_before_commit(self, entries: list[Entry], *, is_simulated: bool) -> None:
        """Process `entries` inside their transaction. If `is_simulated`, no COMMIT follows."""

    @abstractmethod
    def run_after_commit(self) -> None:
        """Act on the processed entries, which are now committed."""

    def _flush_entries(self, *, is_simulated: bool = False) -> None:
        self._is_flushing = True
        try:
            while self.entries:  # A payload hook can add entries.
                entries, self.entries = self.entries, []
                self.run_before_commit(entries, is_simulated=is_simulated)
        finally:
            _discard_buffer(self.connection)

    def _handle_commit_callback(self) -> None:
        connection = self.connection
        if self._is_committed:
            self._is_committed = False
            self.run_after_commit()
        elif get_transaction_buffer(connection) is not self:
            return
        elif connection.in_atomic_block:  # The caller is `captureOnCommitCallbacks`.
            simulate_commit(connection)
        else:
            logger.error("A commit on %r bypassed this app. Storing its events.", connection.alias)
            with transaction.atomic(connection.alias):
                self._flush_entries()
            self.run_after_commit()

    def _find_savepoint(self, savepoint_id: str) -> int | None:
        """Return the index of the newest match, because `clean_savepoints()` lets ids repeat."""
        for index in reversed(range(len(self._savepoints))):
            if self._savepoints[index][0] == savepoint_id:
                return index
        return None


def get_transaction_buffer(connection: Any) -> TransactionBuffer[Any] | None:
    """Return the buffer of the connection's open transaction, if it has one."""
    return getattr(connection, "streaming_buffer", None)


def is_in_transaction(connection: Any) -> bool:
    """Return whether a write on `connection` would be part of a larger transaction."""
    if TransactionBuffer.simulates_commits and _is_at_test_level(connection):
        buffer = get_transaction_buffer(connection)
        return buffer is not None and buffer._is_flushing
    return bool(connection.in_atomic_block or not connection.get_autocommit())


@contextmanager
def simulate_commits() -> Iterator[None]:
    """Under `TestCase`, process a buffer where production would commit. Skip earlier writes."""
    for connection in list_initialized_connections():
        if _is_at_test_level(connection):
            _discard_buffer(connection)
    was_simulating = TransactionBuffer.simulates_commits
    TransactionBuffer.simulates_commits = True
    try:
        yield
    finally:
        TransactionBuffer.simulates_commits = was_simulating


def simulate_commit(connection: Any) -> None:
    """Process the buffer as a commit would, if only the atomic blocks of a `TestCase` are open."""
    buffer = get_transaction_buffer(connection)
    if buffer is not None and _is_at_test_level(connection) and not buffer._is_flushing:
        buffer._flush_entries(is_simulated=True)
        buffer.run_after_commit()


def simulate_pending_commits() -> None:
    """Under `simulate_commits()`, complete a block of Django's that had no savepoint to release."""
    if TransactionBuffer.simulates_commits:
        for connection in list_initialized_connections():
            simulate_commit(connection)


@cache
def install_transaction_patches() -> None:
    """Wrap the methods that end transactions and savepoints, once."""
    wrap_method(BaseDatabaseWrapper, "commit", _commit_with_buffer)
    wrap_method(BaseDatabaseWrapper, "set_autocommit", _set_autocommit)
    wrap_method(BaseDatabaseWrapper, "savepoint", _create_savepoint)
    wrap_method(BaseDatabaseWrapper, "savepoint_commit", _release_savepoint)
    wrap_method(BaseDatabaseWrapper, "savepoint_rollback", _roll_back_to_savepoint)
    for name in ("rollback", "close", "connect"):
        wrap_method(BaseDatabaseWrapper, name, _end_without_commit)


def _discard_buffer(connection: Any) -> None:
    connection.streaming_buffer = None


def _is_at_test_level(connection: Any) -> bool:
    blocks = connection.atomic_blocks
    return bool(blocks) and all(block._from_testcase for block in blocks)


def _commit_with_buffer(original: Callable[[Any], None], connection: Any) -> None:
    buffer = get_transaction_buffer(connection)
    if buffer is None or connection.in_atomic_block:  # Django refuses to commit inside a block.
        return original(connection)
    if is_transaction_aborted(connection):  # This COMMIT will roll back, and raise no error.
        _discard_buffer(connection)
        return original(connection)
    connection.needs_rollback = False  # Only a manual commit gets here with the flag set.
    try:
        buffer._flush_entries()
    except BaseException:
        # `atomic` rolls back only on a `DatabaseError`, and some drivers would then commit.
        connection.rollback()
        raise
    original(connection)
    if buffer._uses_callback:
        # Run first, because a callback that raises makes Django drop the later ones.
        buffer._is_committed = True
        connection.run_on_commit.insert(0, (set(), buffer._handle_commit_callback, True))
    else:
        buffer.run_after_commit()


def _set_autocommit(
    original: Callable[..., None], connection: Any, autocommit: bool, *args: Any, **kwargs: Any
) -> None:
    # MySQL and SQLite commit when autocommit is switched on. PostgreSQL's drivers raise instead.
    commits = autocommit and connection.vendor != "postgresql" and not connection.in_atomic_block
    if commits and get_transaction_buffer(connection):
        connection.commit()
    original(connection, autocommit, *args, **kwargs)


def _create_savepoint(original: Callable[[Any], str | None], connection: Any) -> str | None:
    # With autocommit off, a SQLite savepoint can begin the transaction. Its release then commits.
    begins_transaction = connection.vendor == "sqlite" and not (
        connection.connection and connection.connection.in_transaction
    )
    savepoint_id = original(connection)
    if begins_transaction:
        connection.streaming_outermost_savepoint = savepoint_id
    buffer = get_transaction_buffer(connection)
    if savepoint_id and buffer is not None:
        buffer._savepoints.append((savepoint_id, len(buffer.entries)))
    return savepoint_id


def _release_savepoint(original: Callable[[Any, str], None], connection: Any, sid: str) -> None:
    commits = bool(sid) and sid == getattr(connection, "streaming_outermost_savepoint", None)
    if commits:
        connection.streaming_outermost_savepoint = None
    buffer = get_transaction_buffer(connection)
    if buffer is None or not sid:  # Django passes `None` where it made no savepoint.
        original(connection, sid)
    elif commits:
        buffer._flush_entries()
        original(connection, sid)
        buffer.run_after_commit()
    else:
        original(connection, sid)
        del buffer._savepoints[buffer._find_savepoint(sid) or 0 :]
        if TransactionBuffer.simulates_commits:
            simulate_commit(connection)


def _roll_back_to_savepoint(
    original: Callable[[Any, str], None], connection: Any, sid: str
) -> None:
    original(connection, sid)
    buffer = get_transaction_buffer(connection)
    if buffer is None or not sid:
        return
    index = buffer._find_savepoint(sid)
    if index is None:  # The savepoint is older than the buffer.
        _discard_buffer(connection)
    else:
        _, entry_count = buffer._savepoints[index]
        del buffer.entries[entry_count:]
        del buffer._savepoints[index + 1 :]


def _end_without_commit(original: Callable[[Any], None], connection: Any) -> None:
    try:
        original(connection)
    except transaction.TransactionManagementError:  # Django refused, so the transaction continues.
        raise
    except BaseException:
        _discard_buffer(connection)
        raise
    _discard_buffer(connection)
