"""The threads that run handlers, each on its own database connection."""

import logging
import sys
import threading
import traceback
from asyncio import CancelledError
from collections.abc import Callable
from datetime import UTC, datetime
from time import monotonic

from django.conf import settings
from django.db import Error, connections, reset_queries

from midaz_streaming.consumer.failures import (
    Cause,
    Failure,
    RetryState,
    format_error_location,
    format_frames,
)
from midaz_streaming.consumer.inbox import (
    PRUNE_BATCH_SIZE,
    CommitCallbackError,
    Inbox,
    InboxUnavailableError,
)
from midaz_streaming.consumer.schedule import Record, Schedule
from midaz_streaming.consumer.stale_events import StaleEventFilter
from midaz_streaming.db import sql
from midaz_streaming.db.errors import is_conflict, is_disconnect
from midaz_streaming.logs import ErrorLog
from midaz_streaming.orm.connections import list_initialized_connections
from midaz_streaming.redaction import describe_error

logger = logging.getLogger("midaz_streaming")

# A worker closes its connections after this long without a record.
_IDLE_SECONDS = 30
_PRUNE_INTERVAL_SECONDS = 60
_DATABASE_RETRY_SECONDS = 1


class Worker(threading.Thread):
    """Takes records from `schedule` and handles them until `stop` is set.

    Attributes:
        fatal_error: What ended the thread early, such as a handler's `SystemExit`.
    """

    def __init__(
        self,
        inbox: Inbox,
        stale_filter: StaleEventFilter,
        schedule: Schedule,
        add_dead_letter: Callable[[Record, Failure], None],
        error_log: ErrorLog,
        stop: threading.Event,
        *,
        prunes_inbox: bool,
    ) -> None:
        # A daemon, so that a handler that hangs can't keep the process from exiting.
        super().__init__(name="midaz-streaming-handler", daemon=True)
        self._inbox, self._stale_filter, self._schedule = inbox, stale_filter, schedule
        self._add_dead_letter, self._error_log, self._stop_event = add_dead_letter, error_log, stop
        self._prune_at = 0.0 if prunes_inbox else float("inf")
        # The start time and the records of the running attempt.
        self._attempt: tuple[float, list[Record]] | None = None
        self.handled_count = self.duplicate_count = 0
        self.fatal_error: BaseException | None = None

    def run(self) -> None:
        try:
            while not self._stop_event.is_set():
                if monotonic() >= self._prune_at:
                    self._prune_inbox()
                self._process_next_records()
        except BaseException as error:
            self.fatal_error = error
            self._stop_event.set()
        finally:
            connections.close_all()

    def get_busy_seconds(self) -> float:
        """Return how long the current attempt has run, or 0 if there is none."""
        attempt = self._attempt
        return monotonic() - attempt[0] if attempt else 0

    def abandon_attempt(self) -> str:
        """Dead-letter the records of a handler that hangs, and return the handler's stack."""
        attempt = self._attempt
        top_frame = sys._current_frames().get(self.ident or 0)  # noqa: SLF001
        frames = list(traceback.walk_stack(top_frame)) if top_frame else []
        stack = format_frames(reversed(frames))
        module_names = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        # A wait for the database is not caused by the event.
        if attempt and not any(name.startswith("django.db.backends") for name in module_names):
            seconds = self.get_busy_seconds()
            error = TimeoutError(f"The handler was still running after {seconds:.0f} s.")
            for record in attempt[1]:
                self._add_dead_letter(record, Failure(Cause.HANDLER, error, datetime.now(UTC)))
        return stack

    def _process_next_records(self) -> None:
        for connection in list_initialized_connections():
            if connection.settings_dict["OPTIONS"].get("pool"):
                connection.close()  # The pool may be smaller than the concurrency.
        if settings.DEBUG:
            reset_queries()
        records = self._schedule.take_records(min(_IDLE_SECONDS, self._prune_at - monotonic()))
        if not records:
            connections.close_all()
            return
        if self._stop_event.is_set():
            return
        started_at = monotonic()
        self._attempt = started_at, records
        try:
            self._handle_records(records)
        except (Exception, CancelledError) as error:
            self._attempt = None
            self._handle_error(records, error, monotonic() - started_at)
        else:
            self._attempt = self._schedule.paused_since = None
            self._schedule.finish_records(records)

    def _handle_records(self, records: list[Record]) -> None:
        events = self._stale_filter.select_events(records)
        entities = self._stale_filter.find_replayable_entities(events)
        new_count = 0
        try:
            if events:
                handlers = records[0].handlers
                new_count = self._inbox.handle(events, handlers, locked_entities=entities)
        except CommitCallbackError as error:
            new_count = len(events)
            location = format_error_location(error.__cause__ or error)
            logger.error("A handler's on_commit callback failed: %s", location)
        self.handled_count += new_count
        self.duplicate_count += len(records) - new_count

    def _handle_error(self, records: list[Record], error: BaseException, seconds: float) -> None:
        for record in records:  # The handler may have modified the parsed payload.
            record.event = record.event and record.event.copy_unparsed()
        if isinstance(error, InboxUnavailableError) and not is_conflict(error):
            self._pause_for_database(records, describe_error(error.__cause__ or error))
            return
        if is_disconnect(error) and not _can_reconnect():
            # The message of a handler's error may quote the payload.
            self._pause_for_database(records, type(error).__name__)
            return
        self._schedule.paused_since = None
        if len(records) > 1:  # Bisect the batch until the failing event is alone.
            self._schedule.requeue_records(records, len(records) // 2)
            return
        [record] = records
        retry_state = record.retry_state = record.retry_state or RetryState()
        if failure := retry_state.record_error(error):
            self._add_dead_letter(record, failure)
        else:
            location = format_error_location(error)
            self._error_log.log_error_once("Retrying an event, whose handler raised %s", location)
            self._schedule.delay_record(record, retry_state.get_backoff_seconds(), seconds)

    def _pause_for_database(self, records: list[Record], cause: str) -> None:
        self._schedule.requeue_records(records)
        self._schedule.paused_since = self._schedule.paused_since or monotonic()
        self._error_log.log_error_once("Paused until the database works: %s", cause)
        connections.close_all()
        self._stop_event.wait(_DATABASE_RETRY_SECONDS)

    def _prune_inbox(self) -> None:
        try:
            has_more = self._inbox.prune_records() == PRUNE_BATCH_SIZE
        except Error:
            has_more = False
            connections.close_all()
        self._prune_at = monotonic() + (0 if has_more else _PRUNE_INTERVAL_SECONDS)


def _can_reconnect() -> bool:
    """Reconnect to each database that this thread has used, and return whether all respond."""
    connections.close_all()
    try:
        for connection in list_initialized_connections():
            sql.execute_sql(connection, "SELECT 1")
    except Error:
        return False
    return True
