"""The last delivery error of a topic, stored where any process can read it."""

from typing import NamedTuple

from midaz_streaming.db.clock import build_time_sql, monotonic
from midaz_streaming.db.sql import execute_sql, insert_rows
from midaz_streaming.db.vendors import build_conflict_clause
from midaz_streaming.outbox.poller import OutboxPoller
from midaz_streaming.outbox.repository import OutboxRepository, escape_error
from midaz_streaming.outbox.sender import OutboxSender

_INTERVAL_SECONDS = 1
# A failing sender stores its error at each interval, so an older one is a dead process's.
_MAX_AGE_SECONDS = 60


class DeliveryFailure(NamedTuple):
    """The last delivery error, and the seconds since it was last stored."""

    message: str
    age_seconds: float


def get_delivery_error(using: str, topic: str) -> DeliveryFailure | None:
    """Return the recent error of `topic`, while an event that existed at its time is unsent."""
    repository = OutboxRepository(using, topic)
    rows = execute_sql(
        repository.connection,
        f"SELECT message, failed_at, {build_time_sql(repository.connection)} - failed_at "
        f"FROM {repository.table.delivery_errors} WHERE topic = %s",
        [topic],
    )
    for message, failed_at, age_ms in rows:
        if age_ms < _MAX_AGE_SECONDS * 1000 and repository.find_sendable_id(max_created=failed_at):
            return DeliveryFailure(message, age_ms / 1000)
    return None


def store_delivery_error(repository: OutboxRepository, message: str) -> None:
    """Store `message` as the current error of the repository's topic."""
    connection = repository.connection
    with repository.open_transaction():
        insert_rows(
            connection,
            repository.table.delivery_errors,
            {"topic": "text", "message": "text"},
            [(repository.topic, escape_error(message))],
            expressions={"failed_at": build_time_sql(connection)},
            suffix=build_conflict_clause(connection, "topic", ("message", "failed_at")),
        )


class DeliveryErrorRecorder:
    """A periodic task that stores the sender's error, and deletes it after a later delivery."""

    is_busy = False

    def __init__(self, sender: OutboxSender, poller: OutboxPoller) -> None:
        self.run_at = 0.0
        self._sender, self._poller = sender, poller
        # When this process last stored an error, or became the leader and so inherited any.
        self._responsible_since: float | None = None
        self._was_leader = False

    def run(self, repository: OutboxRepository | None) -> None:
        """Update the stored error. A sender without errors needs no statement."""
        assert repository is not None
        now = monotonic()
        self.run_at = now + _INTERVAL_SECONDS
        if self._poller.is_leader and not self._was_leader:
            self._responsible_since = now
        self._was_leader = self._poller.is_leader
        if message := self._sender.describe_failure():
            store_delivery_error(repository, message)
            self._responsible_since = now
        elif self._responsible_since and self._sender.delivered_at > self._responsible_since:
            delete = f"DELETE FROM {repository.table.delivery_errors} WHERE topic = %s"
            with repository.open_transaction():
                execute_sql(repository.connection, delete, [repository.topic])
            self._responsible_since = None
