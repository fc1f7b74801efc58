"""Sends outbox records in id order for each ordering key, and stores the delivery reports."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import pairwise
from math import inf

from midaz_streaming.backends import PartitionUnavailable, Refused
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.db.clock import monotonic
from midaz_streaming.db.vendors import allows_concurrent_writes
from midaz_streaming.logs import ErrorLog
from midaz_streaming.models import ParkReason
from midaz_streaming.outbox.acknowledgements import (
    RETRY_SECONDS,
    ReportWriter,
    get_retry_delay,
    store_reports,
)
from midaz_streaming.outbox.client import BackendClient
from midaz_streaming.outbox.event_log import compute_entry_key
from midaz_streaming.outbox.queues import plan_sends, set_sequence_header
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.reports import DeliveryReport, report_deliveries, report_parked
from midaz_streaming.outbox.repository import OutboxRepository
from midaz_streaming.redaction import describe_error

# The number of records that are read, sent or stored together during a backlog. Several batches
# are in flight at once, so a larger one saves few statements and costs much memory.
BACKLOG_BATCH_SIZE = 500
# The relay's statements take time from the project's threads, so work is batched. Reports are
# stored after this delay, and queue lookups are limited by a token bucket.
_STORE_DELAY_SECONDS = 0.05
_LOOKUP_INTERVAL_SECONDS = 0.02
_LOOKUP_BURST = 3
_UNRESPONSIVE_SECONDS = 2
# During an outage, a process holds few records: for little memory, and few duplicates at its exit.
_OUTAGE_CAPACITY = 100


class OutboxSender:
    """A periodic task that owns each record from `add_records` until its report is stored.

    A record is new, then waiting for its queue to be looked up, then sent. At most one record of
    an ordering key is sent at a time, so that a failure stops its successors. Only `add_records`
    and the methods that change nothing may be called from other threads than the relay's.

    Attributes:
        in_flight: The records that the sender owns, by event id.
        release_count: Increases whenever records are left to the poller.
        failed_at: The time of the last retriable failure that was not limited to one partition.
        delivered_at: The time of the last acknowledgement.
    """

    def __init__(self, client: BackendClient, topic: str) -> None:
        self.in_flight: dict[str, OutboxRecord] = {}
        self.release_count = 0
        self.failed_at = self.delivered_at = -inf
        self._client, self._topic = client, topic
        self._new: deque[OutboxRecord] = deque()
        # Both by `entry_key`. A key stays active until the report of its last record is stored.
        self._waiting: dict[int, list[OutboxRecord]] = defaultdict(list)
        self._active: dict[int, OutboxRecord] = {}
        self._unreported_count = self._successor_count = 0
        self._needs_flush = False
        self._unstored: list[DeliveryReport] = []
        self._writer: ReportWriter | None = None
        self._write: tuple[list[DeliveryReport], Future[None]] | None = None
        self._store_at = self._lookup_at = inf
        self._bucket_full_at = self._reported_at = 0.0
        self._last_failure: DeliveryReport | None = None
        self._error_log = ErrorLog()

    @property
    def is_busy(self) -> bool:
        """Whether any record is in flight."""
        return bool(self.in_flight)

    @property
    def is_unresponsive(self) -> bool:
        """Whether the backend has had records for a while, and has reported on none."""
        idle_seconds = monotonic() - self._reported_at
        return self._unreported_count > 0 and idle_seconds > _UNRESPONSIVE_SECONDS

    @property
    def is_healthy(self) -> bool:
        """Whether the backend is responsive and has not failed recently."""
        has_failed = monotonic() < self.failed_at + RETRY_SECONDS + _UNRESPONSIVE_SECONDS
        return not (has_failed or self.is_unresponsive)

    @property
    def is_urgent(self) -> bool:
        """Whether records are waiting for a delivery report."""
        has_successors = self._successor_count > 0 or bool(self._waiting)
        return has_successors and self._unreported_count > 0 and not self.is_unresponsive

    @property
    def run_at(self) -> float:
        """The `monotonic()` time at which the sender next needs the database."""
        return min(self._get_lookup_time(), inf if self._write else self._store_at)

    def _get_lookup_time(self) -> float:
        token_at = self._bucket_full_at - _LOOKUP_BURST * _LOOKUP_INTERVAL_SECONDS
        return token_at if self._new else max(self._lookup_at, token_at)

    def get_available_capacity(self) -> int:
        """Return how many more records the sender should be given."""
        capacity = conf.max_buffered_records
        if self.is_unresponsive or self.failed_at > self.delivered_at:
            capacity = min(capacity, _OUTAGE_CAPACITY)
        return capacity - len(self.in_flight)

    def describe_failure(self) -> str:
        """Return the reason why deliveries are failing now, or "" if they are not."""
        failure, error = self._last_failure, None
        if failure and failure.error:
            expires_at = failure.reported_at + get_retry_delay(failure.error)
            if monotonic() < expires_at + _UNRESPONSIVE_SECONDS:
                error = failure.error
        if error is None and not self.is_unresponsive:
            return ""
        error = self._client.backend.get_error() or error
        return describe_error(error or TimeoutError("the backend has not acknowledged any event"))

    def add_records(self, records: Iterable[OutboxRecord]) -> None:
        """Take over committed `records`, except those that are already in flight."""
        source = headers.get_source_name(self._topic)
        for record in records:
            if self.in_flight.setdefault(record.event.id, record) is record:
                record.resource = record.event.headers[headers.RESOURCE_TYPE]
                record.entry_key = compute_entry_key(source, record.resource, record.ordering_key)
                self._new.append(record)

    def take_flush_request(self) -> bool:
        """Return whether a lookup has sent records since the last call.

        A lookup is a batch already, so the backend should not wait for more records.
        """
        is_requested, self._needs_flush = self._needs_flush, False
        return is_requested

    def skip_delays(self) -> None:
        """Stop batching the work that is ready, because a caller is waiting for it."""
        self._bucket_full_at = 0
        if self._unstored and not self._unreported_count:
            self._store_at = 0

    def run(self, repository: OutboxRepository | None) -> None:
        """Store the reports and look up the queues, each if it is due."""
        assert repository is not None
        if monotonic() >= self._store_at and not self._write:
            self._store_reports(repository)
        if monotonic() >= self._get_lookup_time():
            self._bucket_full_at = max(self._bucket_full_at, monotonic()) + _LOOKUP_INTERVAL_SECONDS
            self.send_ready_records(repository)

    def send_ready_records(self, repository: OutboxRepository) -> None:
        """Send each waiting record that heads its queue, and release those that are held back."""
        waiting = self._waiting
        for _ in range(len(self._new)):
            record = self._new.popleft()
            waiting[record.entry_key].append(record)
        candidates = {key: records for key, records in waiting.items() if key not in self._active}
        if self._unstored and len(candidates) < len(waiting):
            self._store_at = 0
        self._lookup_at = 0  # The lookup is repeated if the database fails.
        plan = plan_sends(repository, candidates)
        # Now the database has succeeded, so the sender's own state may change.
        if plan.released:
            self.release_count += 1
        for record in plan.released:
            waiting.pop(record.entry_key, None)
            self.in_flight.pop(record.event.id, None)
        self._client.restart_backend()
        now = monotonic()
        if not self._unreported_count:
            self._reported_at = now
        for chain in plan.chains:
            self._start_chain(chain, now)
        self._needs_flush = bool(plan.chains)
        has_candidates = any(key not in self._active for key in waiting)
        self._lookup_at = now + _LOOKUP_INTERVAL_SECONDS if has_candidates else inf

    def _start_chain(self, chain: list[OutboxRecord], now: float) -> None:
        entry_key = chain[0].entry_key
        records = self._waiting.pop(entry_key)
        if len(records) > 1:
            if remaining := set(records).difference(chain):
                self._waiting[entry_key] += remaining
            for record, successor in pairwise(chain):
                record.successor = successor
            self._successor_count += len(chain) - 1
        self._send_record(chain[0], now)

    def _send_record(self, record: OutboxRecord, now: float) -> None:
        set_sequence_header(record)
        self._active[record.entry_key] = record
        self._unreported_count += 1
        self._client.send_record(record, now)

    def collect_reports(self) -> bool:
        """Send the successors of acknowledged records. Return whether any report has arrived."""
        if self._write and self._write[1].done():
            self._finish_write()
        reports = self._client.take_reports()
        if not reports:
            return False
        self._unreported_count -= len(reports)
        self._reported_at = now = monotonic()
        self._unstored += reports
        self._store_at = min(self._store_at, now + _STORE_DELAY_SECONDS)
        if len(self._unstored) >= BACKLOG_BATCH_SIZE:
            self._store_at = 0
        for report in reports:
            record = report.record
            if report.error is None:
                self.delivered_at = now
            if record.successor:
                self._continue_chain(report, now)
            if record.entry_key in self._waiting and self._active.get(record.entry_key) is record:
                self._store_at = 0
        return True

    def _continue_chain(self, report: DeliveryReport, now: float) -> None:
        """Send the successor of an acknowledged record, or else return the chain to waiting."""
        record = report.record
        successor, record.successor = record.successor, None
        if successor and report.error is None and now < successor.reserved_until:
            if successor.event.partition_key == record.event.partition_key:
                successor.event.partition = record.event.partition
            self._successor_count -= 1
            self._send_record(successor, now)
            return
        while successor:
            self._successor_count -= 1
            self._waiting[successor.entry_key].append(successor)
            successor.successor, successor = None, successor.successor

    def _store_reports(self, repository: OutboxRepository) -> None:
        reports = self._unstored
        is_backlog = BACKLOG_BATCH_SIZE <= len(reports) < len(self.in_flight)
        if is_backlog and not self._writer and allows_concurrent_writes(repository.connection):
            with suppress(RuntimeError):
                self._writer = ReportWriter(repository.connection.alias, self._topic)
        if self._writer:
            self._write = reports, self._writer.submit_reports(reports)
        else:
            store_reports(repository, reports)
            self._finish_records(reports)
        self._unstored, self._store_at = [], inf

    def _finish_write(self) -> None:
        """Process the writer's result. After an error, the reports are stored again."""
        assert self._write is not None
        assert self._writer is not None
        (reports, future), self._write = self._write, None
        if error := future.exception():
            self._error_log.log_error_once(
                "Delivery reports will be stored again: %s", describe_error(error)
            )
            self._unstored, self._store_at = reports + self._unstored, 0
        else:
            self._finish_records(reports)
        if error or not self.in_flight:
            self._writer.close()
            self._writer = None

    def _finish_records(self, reports: Sequence[DeliveryReport]) -> None:
        """Announce the stored `reports`, and let the next records of their keys proceed."""
        report_deliveries(self._topic, reports)
        for report in reports:
            record = report.record
            if report.error is not None:
                self._handle_failure(report, report.error)
            if self._active.get(record.entry_key) is record:
                del self._active[record.entry_key]
                if record.entry_key in self._waiting:
                    self._lookup_at = 0
            self.in_flight.pop(record.event.id, None)

    def _handle_failure(self, report: DeliveryReport, error: Exception) -> None:
        if isinstance(error, Refused):
            report_parked(report.record.event, ParkReason.REFUSED.value)
            return
        if not (self._last_failure and self._last_failure.error is error):
            self._error_log.log_error_once("Events will be sent again: %s", describe_error(error))
        self._last_failure = report
        self.release_count += 1
        if not isinstance(error, PartitionUnavailable):
            self.failed_at = report.reported_at

    def release_records(self, repository: OutboxRepository) -> None:
        """Store the reports so far, and make the other reserved rows pending at once."""
        if self._write:
            wait([self._write[1]])
            self._finish_write()
        reports = self._unstored + self._client.take_reports()
        if reports:
            store_reports(repository, reports, delay_retries=False)
            self._finish_records(reports)
        records = list(self.in_flight.values())
        if reserved := [record for record in records if record.reserved_until < inf]:
            with repository.open_transaction():
                repository.reschedule_records(reserved, 0)

    def close_writer(self) -> None:
        """End the second connection's thread, if there is one."""
        if self._writer:
            self._writer.close()
