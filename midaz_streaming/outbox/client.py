"""Passes records to the backend and collects its delivery reports. Also best-effort sending."""

import threading
from collections import deque
from collections.abc import Iterable
from functools import partial
from math import inf

from midaz_streaming.backends import Backend, Done
from midaz_streaming.conf import conf
from midaz_streaming.db.clock import monotonic
from midaz_streaming.logs import ErrorLog
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.reports import DeliveryReport, report_deliveries, report_dropped
from midaz_streaming.redaction import describe_error

_CONSTRUCTOR_RETRY_SECONDS = 1


class _FailedBackend(Backend):
    """Replaces a backend whose constructor raised `error`, until the next attempt."""

    def __init__(self, error: Exception) -> None:
        self.retry_at = monotonic() + _CONSTRUCTOR_RETRY_SECONDS
        self._error = error

    def send(self, event: object, done: Done) -> None:
        done(self._error)


class BackendClient:
    """Turns each failure of the project's backend class into a delivery report.

    `send_record` may be called from any thread.
    """

    def __init__(self, backend_class: type[Backend]) -> None:
        self._backend_class = backend_class
        self._reports: deque[DeliveryReport] = deque()
        self._error_log = ErrorLog()
        self.backend = self._create_backend()

    def _create_backend(self) -> Backend:
        try:
            return self._backend_class()
        except Exception as error:
            self._error_log.log_error_once(
                "The backend could not be started: %s", describe_error(error)
            )
            return _FailedBackend(error)

    def restart_backend(self) -> None:
        """Call the backend's constructor again, if it has failed and the retry is due."""
        if isinstance(self.backend, _FailedBackend) and monotonic() >= self.backend.retry_at:
            self.backend = self._create_backend()

    def send_record(self, record: OutboxRecord, now: float) -> None:
        """Start sending `record`. `now` is the current `monotonic()` time."""
        record.sent_at = now
        done = partial(self._add_report, record)
        try:
            self.backend.send(record.event, done)
        except Exception as error:
            done(error)

    def _add_report(self, record: OutboxRecord, error: Exception | None) -> None:
        self._reports.append(DeliveryReport(record, error, monotonic()))

    def take_reports(self) -> list[DeliveryReport]:
        """Remove and return the reports that have arrived."""
        pop_report = self._reports.popleft
        return [pop_report() for _ in range(len(self._reports))]


class BestEffortSender:
    """Sends events that no outbox holds: at once, in no defined order, and without retries."""

    is_urgent = False
    run_at = inf

    def __init__(self, client: BackendClient, topic: str) -> None:
        self.in_flight: dict[str, OutboxRecord] = {}
        self._client, self._topic = client, topic
        self._lock = threading.RLock()

    def add_records(self, records: Iterable[OutboxRecord]) -> None:
        """Send `records`, or drop them if the buffer is full. May be called from any thread."""
        is_full = len(self.in_flight) >= conf.max_buffered_records
        for record in records:
            if is_full:
                report_dropped(record.event, "too many events are already waiting for the broker")
            else:
                self.in_flight[record.event.id] = record
                self._client.send_record(record, monotonic())

    def collect_reports(self) -> bool:
        """Process the delivery reports that have arrived, and return whether there were any."""
        with self._lock:
            reports = self._client.take_reports()
            report_deliveries(self._topic, reports)
            for report in reports:
                if report.error is not None:
                    report_dropped(report.record.event, describe_error(report.error))
                self.in_flight.pop(report.record.event.id, None)
        return bool(reports)

    def drop_unreported(self) -> None:
        """Report the events that are still in flight as dropped."""
        self.collect_reports()
        for record in list(self.in_flight.values()):
            report_dropped(record.event, "the process closed before the backend answered")
        self.in_flight.clear()
