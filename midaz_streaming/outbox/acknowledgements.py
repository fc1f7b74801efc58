"""Stores delivery reports: on the relay's connection, or on a second one during a backlog."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from midaz_streaming.backends import PartitionUnavailable, Refused
from midaz_streaming.orm.connections import open_dedicated_connection
from midaz_streaming.outbox.reports import DeliveryReport
from midaz_streaming.outbox.repository import OutboxRepository
from midaz_streaming.redaction import describe_error

RETRY_SECONDS = 1
# Longer, so that the rows of an unavailable partition leave the poller time for the others.
PARTITION_RETRY_SECONDS = 5


def get_retry_delay(error: Exception) -> float:
    """Return the seconds after which an event that failed with `error` is sent again."""
    return PARTITION_RETRY_SECONDS if isinstance(error, PartitionUnavailable) else RETRY_SECONDS


def store_reports(
    repository: OutboxRepository, reports: Sequence[DeliveryReport], *, delay_retries: bool = True
) -> None:
    """In one transaction, move delivered records to the event log and park or retry the others."""
    delivered = []
    failures = defaultdict(list)
    errors = {}
    for report in reports:
        if report.error is None:
            delivered.append(report.record)
        else:
            error_key = (type(report.error), str(report.error))
            errors[error_key] = report.error
            failures[error_key].append(report.record)
    with repository.open_transaction():
        repository.acknowledge_records(delivered)
        for error_key, records in failures.items():
            error = errors[error_key]
            if isinstance(error, Refused):
                repository.park_refused_records(records, describe_error(error))
            else:
                delay = get_retry_delay(error) if delay_retries else 0
                repository.retry_records(records, describe_error(error), delay)


class ReportWriter:
    """A thread that runs `store_reports` on its own connection, while the relay reads and sends.

    Unlike a `ThreadPoolExecutor`, it doesn't delay the exit of a process whose database hangs.
    The constructor raises `RuntimeError` if the interpreter is exiting.
    """

    def __init__(self, using: str, topic: str) -> None:
        self._jobs: SimpleQueue[tuple[Sequence[DeliveryReport], Future[None]] | None] = (
            SimpleQueue()
        )
        # A reference, so that a forked child doesn't collect and close the parent's connection.
        self._repository: OutboxRepository | None = None
        name = "midaz-streaming-reports"
        threading.Thread(target=self._run, args=(using, topic), name=name, daemon=True).start()

    def submit_reports(self, reports: Sequence[DeliveryReport]) -> Future[None]:
        """Start storing `reports`."""
        future = Future[None]()
        self._jobs.put((reports, future))
        return future

    def close(self) -> None:
        """End the thread, and close its connection, after the submitted reports."""
        self._jobs.put(None)

    def _run(self, using: str, topic: str) -> None:
        with open_dedicated_connection(using) as connection:
            for reports, future in iter(self._jobs.get, None):
                try:
                    self._repository = self._repository or OutboxRepository(using, topic)
                    store_reports(self._repository, reports)
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(None)
                connection.queries_log.clear()
