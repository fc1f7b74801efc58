"""The background thread of one database and source: a loop over periodic tasks."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from math import inf
from time import sleep
from typing import Protocol

from django.db import Error, connections, reset_queries

from midaz_streaming.backends import get_backend_class
from midaz_streaming.contract import headers
from midaz_streaming.db import vendors
from midaz_streaming.db.clock import monotonic
from midaz_streaming.db.sqlite_lock import DatabaseBusy
from midaz_streaming.logs import ErrorLog
from midaz_streaming.orm.connections import open_dedicated_connection
from midaz_streaming.outbox import table
from midaz_streaming.outbox.client import BackendClient, BestEffortSender
from midaz_streaming.outbox.delivery_errors import DeliveryErrorRecorder
from midaz_streaming.outbox.poller import IDLE_SECONDS, OutboxPoller, ReleaseTracker
from midaz_streaming.outbox.pruning import EventLogPruner
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.repository import OutboxRepository
from midaz_streaming.outbox.sender import OutboxSender
from midaz_streaming.redaction import describe_error

# A commit of more events is left to the poller, so that no process has to hold it in memory.
MAX_RESERVED_RECORDS = 100
# How often the backend is polled for reports: normally, and while something waits for them.
_POLL_SECONDS = 0.025
_URGENT_POLL_SECONDS = 0.001
_BACKEND_FLUSH_SECONDS = 0.005
_BUSY_RETRY_SECONDS = 0.05
_UNUSABLE_RETRY_SECONDS = 5

# A fork copies SQLite's in-memory record of its locks, so none may be held during one.
fork_lock = threading.RLock()


class PeriodicTask(Protocol):
    """Work that runs on the relay's thread and connection."""

    @property
    def run_at(self) -> float:
        """The `monotonic()` time at which `run` is next due, or infinity."""

    @property
    def is_busy(self) -> bool:
        """Whether `flush()` has to wait for this task."""

    def run(self, repository: OutboxRepository | None) -> None:
        """Do a short piece of work. `repository` is None if the relay stores nothing."""


class Relay:
    """Sends one source's events from one database.

    Args:
        using: The alias of the database.
        source: The source whose rows it sends.
        stores: Whether events are in the outbox. Otherwise they are sent at best effort.
        preferred: Take the poller's lease over from a process that is not preferred.

    Attributes:
        periodic_tasks: The tasks of other packages, which run after the relay's own.
        progress_at: The `monotonic()` time at which the database last worked, if it ever has.
    """

    def __init__(self, using: str, source: str, *, stores: bool, preferred: bool = False) -> None:
        self.using, self.stores, self.topic = using, stores, headers.get_topic_name(source)
        self.backend_class = get_backend_class()
        self.delivers = self.backend_class.delivers
        self.periodic_tasks: list[PeriodicTask] = []
        self.progress_at: float | None = None
        self._client = BackendClient(self.backend_class)
        self._best_effort = BestEffortSender(self._client, self.topic)
        self.sender = OutboxSender(self._client, self.topic)
        self.poller = OutboxPoller(self.sender, source, preferred=preferred)
        self._releases = ReleaseTracker(self.sender)
        self._error_recorder = DeliveryErrorRecorder(self.sender, self.poller)
        self._pruner = EventLogPruner(self.poller)
        self._repository: OutboxRepository | None = None
        self._error_log = ErrorLog()
        self._retry_at = 0.0  # After a database error, no task runs before this time.
        self._wake_at = inf
        self._flush_callers: set[int] = set()
        self._is_closing = self._is_stopped = False
        self._needs_final_poll = self._is_caught_up = False
        self._wake_event, self._start_lock = threading.Event(), threading.RLock()
        self._thread = threading.Thread(target=self._run_loop, name="midaz-streaming", daemon=True)

    @property
    def is_busy(self) -> bool:
        """Whether any event that this process must send may be unsent."""
        # In the direction in which records move, so that none passes unseen between two checks.
        return (
            any(task.is_busy for task in self.periodic_tasks)
            or bool(self._best_effort.in_flight)
            or self.sender.is_busy
            or self._must_poll
        )

    @property
    def _must_poll(self) -> bool:
        return self._releases.is_busy or (self._needs_final_poll and not self._is_caught_up)

    def can_reserve(self, record_count: int) -> bool:
        """Return whether this process should itself send a commit of `record_count` events."""
        return record_count <= min(MAX_RESERVED_RECORDS, self.sender.get_available_capacity())

    def send(self, records: Sequence[OutboxRecord]) -> None:
        """Send `records` after their commit. With an outbox, they must have been reserved."""
        if self.stores:
            self.sender.add_records(records)
            self.wake(self.sender.run_at - monotonic())
            return
        self._client.restart_backend()
        self._best_effort.add_records(records)
        if self.delivers:
            self.wake(2 * _POLL_SECONDS)
        else:
            self._best_effort.collect_reports()

    def request_poll(self) -> None:
        """Tell the relay that this process has committed pending rows."""
        self.sender.release_count += 1
        self.poller.run_at = 0
        self.wake()

    def wake(self, within: float = 0) -> None:
        """Make the thread run within `within` seconds."""
        if self._wake_at > monotonic() + max(within, 0):
            self._wake_event.set()

    def start(self) -> None:
        """Start the thread. At interpreter exit none can start, and `flush` runs the loop."""
        with self._start_lock, suppress(RuntimeError):
            if self._thread.ident is None and not self._is_stopped:
                self._thread.start()

    def flush(self, get_deadline: Callable[[], float]) -> bool:
        """Wait until the relay is not busy, at most until `get_deadline()`. Return that result."""

        def is_finished() -> bool:
            return not self.is_busy or monotonic() >= get_deadline()

        self._flush_callers.add(threading.get_ident())
        try:
            if not (is_finished() or self._thread.is_alive() or self._is_stopped):
                self._run_loop(is_finished)
            while not is_finished() and self._thread.is_alive():
                self.wake(_POLL_SECONDS / 5)
                sleep(0.002)
        finally:
            self._flush_callers.discard(threading.get_ident())
        return not self.is_busy

    def begin_close(self, *, poll_first: bool) -> None:
        """Stop polling for other processes' rows, after one more pass if `poll_first` is set."""
        self._is_closing = True
        self._needs_final_poll = (
            poll_first and self.stores and (self.is_busy or self._repository is not None)
        )

    def stop(self) -> None:
        """Make the thread release its records and its lease, and end."""
        self._is_stopped = True
        self._wake_event.set()

    def join(self, deadline: float) -> None:
        """Wait for the thread to end. A database that never responded doesn't delay the exit."""
        if self._thread.is_alive():
            timeout = deadline - monotonic() if self._repository else 0
            self._thread.join(max(timeout, 0.25))

    def _run_loop(self, is_finished: Callable[[], bool] = lambda: False) -> None:
        with open_dedicated_connection(self.using) if self.stores else nullcontext():
            while not (self._is_stopped or is_finished()):
                self._wake_at = inf  # Unknown, so that every `wake()` sets the event.
                self._wake_event.clear()
                try:
                    self._wake_at = self._run_iteration()
                except Exception as error:
                    self._log_error(error)
                    self._wake_at = monotonic() + IDLE_SECONDS
                if (timeout := self._wake_at - monotonic()) > 0:
                    self._wake_event.wait(timeout)
                else:
                    sleep(0)  # With cooperative threads, nothing else runs unless this one yields.
            self._release_resources()

    def _run_iteration(self) -> float:
        """Collect the backend's reports, run the tasks that are due, and return when to wake."""
        sender = self.sender if self.stores else self._best_effort
        backend = self._client.backend
        if self._is_urgent() and monotonic() < self._get_next_task_time():
            backend.flush(_BACKEND_FLUSH_SECONDS)
        backend.poll()
        has_reports = sender.collect_reports()
        if self._flush_callers:
            self.sender.skip_delays()
            self._releases.request_check()
        if monotonic() >= self._get_next_task_time():
            self._run_due_tasks()
            if self.sender.take_flush_request() and not self._is_urgent():
                backend.flush(_URGENT_POLL_SECONDS)
        if not sender.in_flight:
            delay = IDLE_SECONDS
        elif self._is_urgent():
            delay = 0 if has_reports else _URGENT_POLL_SECONDS
        else:
            delay = _POLL_SECONDS
        return min(monotonic() + delay, self._get_next_task_time())

    def _is_urgent(self) -> bool:
        """Return whether a caller, a later record or the poller is waiting for the backend."""
        if self.sender.is_unresponsive:
            return False
        return bool(self._flush_callers) or self.sender.is_urgent or self.poller.has_backlog

    def _list_tasks(self) -> list[PeriodicTask]:
        if not self.stores:
            return self.periodic_tasks
        tasks: list[PeriodicTask] = [self.sender, self._releases]
        if not self._is_closing:
            tasks += (self.poller, self._pruner)
        elif self._must_poll:
            tasks.append(self.poller)
        return [*tasks, self._error_recorder, *self.periodic_tasks]

    def _get_next_task_time(self) -> float:
        return max(min([task.run_at for task in self._list_tasks()], default=inf), self._retry_at)

    def _run_due_tasks(self) -> None:
        connection = connections[self.using]
        with self._get_fork_guard():
            try:
                if self._open_repository():
                    self._run_tasks()
            except DatabaseBusy:
                self._retry_at = monotonic() + _BUSY_RETRY_SECONDS
            except Exception as error:
                self._log_error(error)
                self._repository, self._retry_at = None, monotonic() + IDLE_SECONDS
            reset_queries()
            is_reusable = self._repository and vendors.allows_concurrent_writes(connection)
            if self.stores and not is_reusable:
                with suppress(Error):
                    connection.close()

    def _run_tasks(self) -> None:
        has_polled = False
        for task in self._list_tasks():
            if monotonic() >= task.run_at:
                task.run(self._repository)
                has_polled = has_polled or task is self.poller
        if has_polled:  # After the other tasks, which finalize the drafts that the poller saw.
            self._is_caught_up = not self.poller.has_backlog
        self.progress_at = monotonic()

    def _open_repository(self) -> bool:
        """Return False if the relay needs an outbox, and the database has no writable one."""
        if self.stores and self._repository is None:
            connection = connections[self.using]
            if not table.is_migrated(connection) or vendors.is_replica(connection):
                if self.sender.is_busy:
                    self._log_error(Error("it is read-only, or `migrate` has not run on it"))
                self._retry_at = monotonic() + _UNUSABLE_RETRY_SECONDS
                return False
            self._repository = OutboxRepository(self.using, self.topic)
        return True

    def _get_fork_guard(self) -> AbstractContextManager[object]:
        has_row_locks = vendors.allows_concurrent_writes(connections[self.using])
        return nullcontext() if has_row_locks else fork_lock

    def _release_resources(self) -> None:
        self._client.backend.close()
        if not self.stores:
            self._best_effort.drop_unreported()
            if threading.current_thread() is self._thread:
                connections.close_all()
        elif repository := self._repository:
            # After an error, the rows and the lease pass to other processes when they expire.
            with self._get_fork_guard(), suppress(Exception):
                self._error_recorder.run(repository)
                self.sender.release_records(repository)
                self.poller.lease.release(repository.connection)
            self._repository = None
        self.sender.close_writer()

    def _log_error(self, error: Exception) -> None:
        self._error_log.log_error_once(
            "Delivery from the database %r is delayed, and will be retried: %s",
            self.using,
            describe_error(error),
        )
