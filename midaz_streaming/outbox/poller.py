"""Passes pending rows to the sender, in the one process that holds the lease of their source."""

from math import inf

from midaz_streaming.db.clock import monotonic
from midaz_streaming.outbox.acknowledgements import RETRY_SECONDS
from midaz_streaming.outbox.lease import LEASE_SECONDS, RENEW_SECONDS, Lease
from midaz_streaming.outbox.repository import START, OutboxRepository
from midaz_streaming.outbox.sender import BACKLOG_BATCH_SIZE, OutboxSender

POLLER_LEASE_PREFIX = "sweep:"
IDLE_SECONDS = 1.0
# The poller leaves the rest of the sender's capacity to this process's own writes.
_MAX_RECORDS = 4 * BACKLOG_BATCH_SIZE
_MAX_BYTES = 16 << 20
_CHECK_INTERVAL_SECONDS = 0.02
# After a failure, the poller pauses until the failed rows are pending again.
_FAILURE_PAUSE_SECONDS = RETRY_SECONDS + 0.1


class OutboxPoller:
    """A periodic task that reads one batch of pending rows each time it runs.

    Attributes:
        is_leader: Whether this process holds the lease.
        has_drafts: Whether it is the leader, and its last query saw a draft.
    """

    is_busy = False

    def __init__(self, sender: OutboxSender, source: str, *, preferred: bool) -> None:
        self.lease = Lease(POLLER_LEASE_PREFIX + source, preferred=preferred)
        self.is_leader = self.has_drafts = False
        self.run_at = 0.0
        self._sender = sender
        self._cursor = START
        self._healthy_at = monotonic()

    @property
    def has_backlog(self) -> bool:
        """Whether a pass over the pending rows is in progress."""
        return self._cursor != START

    def run(self, repository: OutboxRepository | None) -> None:
        """Read and send one batch, if this process has the lease and the sender has capacity."""
        assert repository is not None
        sender = self._sender
        self.run_at = monotonic() + IDLE_SECONDS
        self.is_leader = self._renew_lease(repository)
        if not self.is_leader:
            self._cursor, self.has_drafts = START, False
            return
        if monotonic() < (resume_at := sender.failed_at + _FAILURE_PAUSE_SECONDS):
            self.run_at = resume_at
            return
        if (limit := self._get_batch_limit()) <= 0:
            self.run_at = monotonic() + (0.05 if sender.is_unresponsive else 0.002)
            return
        if not self.has_backlog:
            has_pending, self.has_drafts = repository.peek_rows()
            if not has_pending:
                return
        with repository.open_read():
            records, self._cursor = repository.read_pending(self._cursor, limit)
        if records:
            self.run_at = 0
            sender.add_records(records)
            sender.send_ready_records(repository)
        else:
            # The pass is over, but rows may have become pending behind the cursor.
            self.run_at = monotonic() + (0.25 if sender.in_flight else 0.05)

    def _renew_lease(self, repository: OutboxRepository) -> bool:
        """Take or keep the lease. A process that can't deliver lets another one try."""
        now, sender = monotonic(), self._sender
        # On a slow host, the pause between two failed attempts must not count as a recovery.
        has_recovered = sender.is_healthy and now > sender.failed_at + LEASE_SECONDS
        if not self.is_leader or has_recovered:
            self._healthy_at = now
        release_at = max(self._healthy_at, sender.delivered_at) + LEASE_SECONDS
        if now > release_at and not sender.is_healthy:
            self.lease.release(repository.connection)
            self.lease.preferred = False
            self.run_at = now + RENEW_SECONDS
            return False
        return self.lease.acquire(repository.connection)

    def _get_batch_limit(self) -> int:
        if len(self._sender.in_flight) > _MAX_RECORDS - BACKLOG_BATCH_SIZE:
            return 0
        records = list(self._sender.in_flight.values())
        if sum([len(record.event.body) for record in records]) > _MAX_BYTES:
            return 0
        return min(BACKLOG_BATCH_SIZE, self._sender.get_available_capacity())


class ReleaseTracker:
    """A periodic task that tells `flush()` when the rows left to any poller have been sent."""

    def __init__(self, sender: OutboxSender) -> None:
        self.run_at = inf
        self._sender = sender
        # Values of `release_count`: up to which rows are sent, and at which `_max_id` was read.
        self._sent_count = self._checked_count = self._max_id = 0

    @property
    def is_busy(self) -> bool:
        """Whether a row that this process has left to the poller may be unsent."""
        return self._sender.release_count != self._sent_count

    def request_check(self) -> None:
        """Schedule a query, if there is anything to wait for."""
        if self.is_busy:
            self.run_at = min(self.run_at, monotonic() + _CHECK_INTERVAL_SECONDS)

    def run(self, repository: OutboxRepository | None) -> None:
        """Check whether any sendable row is as old as the last one that was released."""
        assert repository is not None
        self.run_at, release_count = inf, self._sender.release_count
        with repository.open_read():
            if release_count != self._checked_count:
                self._max_id, self._checked_count = repository.get_max_id(), release_count
            if repository.find_sendable_id(max_id=self._max_id) is None:
                self._sent_count = release_count
