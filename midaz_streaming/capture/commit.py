"""Stores a transaction's events just before its COMMIT, and passes them to the relay after it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import batched
from time import sleep

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.backends import uses_outbox
from midaz_streaming.capture.changes import ChangeRecord, SharedItems
from midaz_streaming.capture.classifier import UnpublishedRecord, iter_outbox_records
from midaz_streaming.capture.drafts import get_finalizer
from midaz_streaming.capture.tables import ReadRefused, compute_lock_slots, run_read
from midaz_streaming.capture.unit_of_work import UnitOfWork, get_current_unit
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.db.locks import acquire_commit_locks
from midaz_streaming.db.schema import does_error_abort_transaction
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.mapping.base import ModelMapping, RowKey
from midaz_streaming.models import EntryKind, Lease
from midaz_streaming.orm.connections import is_in_memory_database
from midaz_streaming.orm.transactions import TransactionBuffer, get_transaction_buffer
from midaz_streaming.outbox import process
from midaz_streaming.outbox.event_log import EventLog
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.relay import Relay
from midaz_streaming.outbox.reports import report_unsendable
from midaz_streaming.outbox.repository import OutboxRepository
from midaz_streaming.outbox.table import can_hold_outbox
from midaz_streaming.redaction import describe_error

logger = logging.getLogger("midaz_streaming")

# The resolution of the time in a sequence.
_SEQUENCE_TICK_SECONDS = 0.001

type Entry = ChangeRecord | SharedItems | OutboxRecord

_commit_contexts: list[Callable[[], AbstractContextManager[object]]] = []


class ChangeLog(TransactionBuffer[Entry]):
    """The changes and the custom events of one transaction, in order."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        super().__init__(connection)
        self._relay: Relay | None = None
        # The unit of work, if the transaction has stored drafts.
        self._unit: UnitOfWork | None = None
        # The records that this process sends itself after the commit.
        self._reserved_records: list[OutboxRecord] = []
        self._parked_records: list[OutboxRecord] = []
        self._uses_outbox = False
        self._has_pending_records = False

    def add(self, record: OutboxRecord) -> None:
        """Publish `record` if the transaction commits."""
        self.entries.append(record)

    def run_before_commit(self, entries: list[Entry], *, is_simulated: bool) -> None:
        """Classify `entries`, and insert the resulting records into the outbox."""
        self._uses_outbox = (
            not is_simulated and uses_outbox() and not is_in_memory_database(self.connection)
        )
        if not _commit_contexts:
            return self._process_entries(entries)
        with ExitStack() as stack:
            for create_context in _commit_contexts:
                stack.enter_context(create_context())
            self._process_entries(entries)

    def run_after_commit(self) -> None:
        """Send the reserved records, and have the relay poll for the others."""
        relay = self._relay
        if relay is not None and not self._uses_outbox:
            get_finalizer(relay).send_or_hold(self._reserved_records)
        elif relay is not None:
            if self._reserved_records:
                relay.send(self._reserved_records)
            if self._has_pending_records:
                relay.request_poll()
            if self._unit is not None:
                get_finalizer(relay).register_unit(self._unit)
            process.start_polling()
        for record in self._parked_records:
            report_unsendable(record, self._uses_outbox)
        if process.has_exited():
            process.close_relays()

    def _process_entries(self, entries: list[Entry]) -> None:
        results = iter_outbox_records(self.connection, self._lock_parents(entries))
        for batch in batched(results, BATCH_SIZE, strict=False):
            records: list[OutboxRecord] = []
            unpublished: list[UnpublishedRecord] = []
            ordering_keys: set[int] = set()
            for result in batch:
                if isinstance(result, OutboxRecord):
                    records.append(result)
                    ordering_keys.add(result.ordering_key)
                    continue
                if result.record.ordering_key in ordering_keys:  # Its entry must be the later one.
                    self._write_results(unpublished, records)
                    records, unpublished, ordering_keys = [], [], set()
                unpublished.append(result)
            self._write_results(unpublished, records)

    def _write_results(
        self, unpublished: list[UnpublishedRecord], records: list[OutboxRecord]
    ) -> None:
        if unpublished and self._uses_outbox:
            if self._relay is not None:
                # Within one millisecond, an entry would sort before the records already stored.
                sleep(_SEQUENCE_TICK_SECONDS)
            self._log_unpublished(unpublished)
        if records:
            self._store_records(records)

    def _lock_parents(self, entries: list[Entry]) -> list[ChangeRecord | OutboxRecord]:
        """Wait for the other transactions that change the same entities' lists to commit.

        The writers of different rows in one list share no row lock. Without this one, each would
        read the list without the other's change. Return the entries that are left to classify.
        """
        changes: list[ChangeRecord | OutboxRecord] = []
        shared_items = []
        for entry in entries:
            if isinstance(entry, SharedItems):
                shared_items.append(entry)
            else:
                changes.append(entry)
        if not self._uses_outbox:  # Best effort promises no order.
            return changes
        if shared_items:
            _acquire_slots(self.connection, set().union(*(s.lock_slots for s in shared_items)))
            for items in shared_items:
                if items.find_parents is not None:
                    changes += items.find_parents()
        slots: set[int] = set()
        for change in changes:
            if isinstance(change, ChangeRecord) and change.table.mapping.collection_sources:
                for batch in change.before_images:
                    # No other transaction can see a row that this one has inserted.
                    keys = (key for key in batch if change.is_list_change or batch[key] is not None)
                    slots |= compute_lock_slots(change.table.model, keys)
        if slots:
            _acquire_slots(self.connection, slots)
        return changes

    def _store_records(self, records: list[OutboxRecord]) -> None:
        alias = self.connection.alias
        if self._relay is None:
            if self._uses_outbox and not can_hold_outbox(alias):
                raise ImproperlyConfigured(
                    f"The database {alias!r} can't hold an outbox, so its events could be lost. "
                    "Let your router migrate midaz_streaming there, or use another database."
                )
            self._relay = process.get_relay(alias, stores=self._uses_outbox)
        sendable_records = []
        for record in records:
            if record.reason:
                self._parked_records.append(record)
            elif not (record.is_draft and self._uses_outbox):
                sendable_records.append(record)
            elif self._unit is None:
                # Its heartbeat starts now, so that the drafts of a long commit are not abandoned.
                self._unit = get_current_unit()
                get_finalizer(self._relay).register_unit(self._unit)
        if not self._uses_outbox:
            self._reserved_records += sendable_records
            return
        # Once some records are left to the poller, the later ones must not overtake them.
        reserve = not self._has_pending_records and self._relay.can_reserve(
            len(self._reserved_records) + len(sendable_records)
        )
        repository = OutboxRepository(alias, headers.get_topic_name(conf.source))
        unit_id = self._unit.id if self._unit else None
        repository.add_records(records, reserve=reserve, unit_id=unit_id)
        if reserve:
            self._reserved_records += sendable_records
        elif sendable_records:
            self._has_pending_records = True

    def _log_unpublished(self, results: Iterable[UnpublishedRecord]) -> None:
        """Add event log entries, so that the audit does not report these rows as missing."""
        connection = self.connection
        if not can_hold_outbox(connection.alias):
            return
        records_by_kind: dict[EntryKind, list[OutboxRecord]] = defaultdict(list)
        for kind, record in results:
            records_by_kind[kind].append(record)
        event_log = EventLog(connection.alias, conf.source)
        for kind, records in records_by_kind.items():
            try:  # A data migration can run before the one that creates the event log.
                run_read(
                    connection,
                    partial(event_log.add_unpublished, records, kind),
                    use_savepoint=does_error_abort_transaction(connection),
                )
            except ReadRefused as refusal:
                logger.warning("The event log was not written: %s", describe_error(refusal.error))


def get_change_log(connection: BaseDatabaseWrapper) -> ChangeLog:
    """Return the change log of the connection's open transaction."""
    buffer = get_transaction_buffer(connection)
    return buffer if isinstance(buffer, ChangeLog) else ChangeLog(connection)


def register_commit_context(create_context: Callable[[], AbstractContextManager[object]]) -> None:
    """Run this package's statements before each COMMIT inside `create_context()`."""
    if create_context not in _commit_contexts:
        _commit_contexts.append(create_context)


def lock_entities(
    connection: BaseDatabaseWrapper, mapping: ModelMapping, keys: Iterable[RowKey]
) -> None:
    """Keep the writers of these rows' lists from committing until this transaction ends.

    Call it once, after the transaction's last row lock and before it reads the lists.
    """
    if mapping.collection_sources and (slots := compute_lock_slots(mapping.model, keys)):
        _acquire_slots(connection, slots)


def _acquire_slots(connection: BaseDatabaseWrapper, slots: set[int]) -> None:
    acquire_commit_locks(connection, slots, Lease._meta.db_table)
