"""Detects the events that the inbox lacks but that must not reach a handler.

An entity's events first arrive in order, so most need no query. The exceptions are an event that
a snapshot already includes, one that `--from-time` reads again, and a dead letter's duplicate.
"""

from threading import Lock

from django.db import Error
from django.db.models import Q

from midaz_streaming.consumer.dead_letters import get_dead_letters
from midaz_streaming.consumer.failures import Cause
from midaz_streaming.consumer.inbox import Inbox, InboxUnavailableError, parse_sequence
from midaz_streaming.consumer.schedule import Record
from midaz_streaming.consumer.snapshots import read_snapshots
from midaz_streaming.contract.event import Event
from midaz_streaming.models import DeadLetterEvent, InboxSnapshot, Resolution


class StaleEventFilter:
    """Filters one group's records before they enter the inbox. It is thread-safe."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._lock = Lock()
        self._is_outdated = True
        self._snapshots: dict[str, InboxSnapshot] = {}
        # The inbox ids of dead letters that only a replay may run.
        self._excluded_ids: set[str] = set()
        self._letter_entities: set[int] = set()

    def request_reload(self) -> None:
        """Read the database again before the next record, as another process may have written."""
        self._is_outdated = True

    def exclude_dead_letter(self, letter: DeadLetterEvent) -> None:
        """Filter the duplicates of a new dead letter, if later events can supersede it."""
        if letter.cause == Cause.HANDLER and letter.entity is not None and letter.inbox_id:
            with self._lock:
                self._excluded_ids.add(letter.inbox_id.hex)
                self._letter_entities.add(letter.entity)

    def find_replayable_entities(self, events: list[Event]) -> set[int]:
        """Return the entities of `events` that have a dead letter, whose replay may be running."""
        if not self._letter_entities:
            return set()
        return self._letter_entities.intersection(map(self._inbox.compute_entity, events))

    def select_events(self, records: list[Record]) -> list[Event]:
        """Return the events of `records` that are not stale.

        Raises:
            InboxUnavailableError: A query failed.
        """
        try:
            with self._lock:
                if self._is_outdated:
                    self._reload()
            return [
                record.event
                for record in records
                if record.event and not self._is_stale(record.event, record.is_reread)
            ]
        except Error as error:
            raise InboxUnavailableError from error

    def _reload(self) -> None:
        self._is_outdated = False  # First, so that a request during the queries is not lost.
        try:
            letters = get_dead_letters().filter(
                Q(entity__isnull=False) | Q(resolution=Resolution.DISCARDED),
                group=self._inbox.group,
                cause=Cause.HANDLER,
            )
            rows = list(letters.values_list("inbox_id", "entity"))
            self._excluded_ids |= {inbox_id.hex for inbox_id, _ in rows if inbox_id}
            self._letter_entities |= {entity for _, entity in rows if entity is not None}
            self._snapshots = read_snapshots(self._inbox.group)
        except Error:
            self._is_outdated = True
            raise

    def _is_stale(self, event: Event, is_reread: bool) -> bool:
        if self._excluded_ids and self._inbox.compute_id(event) in self._excluded_ids:
            return True
        if not (is_reread or self._may_be_in_snapshot(event)):
            return False
        if (entity := self._inbox.compute_entity(event)) is None:
            return False
        sequence = parse_sequence(event)
        if sequence is None and is_reread and self._inbox.has_later_record(entity, event):
            return True
        return self._inbox.has_newer_state(entity, sequence)

    def _may_be_in_snapshot(self, event: Event) -> bool:
        snapshot = self._snapshots.get(event.source)
        if snapshot is None or not snapshot.is_complete:
            return False
        if (sequence := parse_sequence(event)) is None:
            return event.time.timestamp() * 1000 <= snapshot.created
        return sequence <= snapshot.max_sequence
