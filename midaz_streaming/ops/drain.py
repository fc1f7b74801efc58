"""Runs a source's relays for a command, and waits for its outbox to empty."""

import threading
from time import monotonic
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import reset_queries

from midaz_streaming.contract import headers
from midaz_streaming.ops import databases
from midaz_streaming.outbox import process, table
from midaz_streaming.outbox.repository import OutboxRepository

IDLE_TIMEOUT_SECONDS = 25
STALL_SECONDS = 30
_CHECK_INTERVAL_SECONDS = 0.05


class _DrainTarget(NamedTuple):
    """The rows that one database had when the drain started."""

    repository: OutboxRepository
    max_id: int
    unit_ids: set[int]

    def find_remaining_work(self) -> tuple[set[int], int | None]:
        """Return the units of work that have abandoned drafts, and the next row to be sent."""
        # In this order, so that a draft can't be finalized unseen between the two queries.
        unit_ids = self.unit_ids and self.unit_ids & self.repository.get_draft_ages().keys()
        abandoned_ids = self.repository.filter_units_without_lease(unit_ids)
        # A running process may keep its draft for any time, and the rows behind it must wait.
        row_id = self.repository.find_sendable_id(max_id=self.max_id, skip_behind_drafts=True)
        return abandoned_ids, row_id


def relay_until_stopped(source: str, stop: threading.Event) -> None:
    """Poll every database for `source`, in preference to other processes, until `stop` is set."""
    for alias in table.list_outbox_aliases():
        process.get_relay(alias, stores=True, source=source, preferred=True)
    stop.wait()


def relay_until_empty(
    source: str, stop: threading.Event, idle_timeout: float = IDLE_TIMEOUT_SECONDS
) -> bool:
    """Wait until any process has sent the rows that can be sent now.

    Return False if `stop` is set first, or after `idle_timeout` seconds without progress.
    """
    if not (aliases := databases.list_outbox_databases()):
        raise ImproperlyConfigured("No database has the outbox table. Run manage.py migrate.")
    relays = [process.get_relay(alias, stores=True, source=source) for alias in aliases]
    targets = []
    for alias in aliases:
        repository = OutboxRepository(alias, headers.get_topic_name(source))
        targets.append(
            _DrainTarget(repository, repository.get_max_id(), set(repository.get_draft_ages()))
        )
    previous_work, progress_at = None, monotonic()
    while monotonic() - progress_at < idle_timeout:
        if any(relay.poller.has_backlog and relay.sender.is_healthy for relay in relays):
            progress_at = max(progress_at, *(relay.sender.delivered_at for relay in relays))
            if monotonic() - progress_at < 1 and not stop.wait(_CHECK_INTERVAL_SECONDS):
                continue
        work = [target.find_remaining_work() for target in targets]
        if not any(unit_ids or row_id for unit_ids, row_id in work):
            return True
        if work != previous_work:
            previous_work, progress_at = work, monotonic()
        reset_queries()
        if stop.wait(_CHECK_INTERVAL_SECONDS):
            break
    return False


def is_making_progress(started_at: float) -> bool:
    """Return whether every relay that has ever reached its database has done so recently.

    The broker doesn't matter. Until any relay has reached one, `started_at` counts instead.
    """
    times = [relay.progress_at for relay in process.list_relays() if relay.progress_at]
    return monotonic() - min(times, default=started_at) < STALL_SECONDS
