"""Drafts: the events of autocommit writes, whose operations or list items may be saved later.

A draft belongs to a unit of work. It is read again and finalized when one of these holds:

- Its unit has ended.
- Its unit is a script, and it has been complete and unchanged for `STABLE_SECONDS`, or is older
  than `MAX_SCRIPT_DRAFT_SECONDS`.
- Its unit's heartbeat has expired. The process that holds the poller lease finalizes it.
"""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import takewhile
from math import inf
from typing import Any, override

import msgspec
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming import tenancy
from midaz_streaming.backends import uses_outbox
from midaz_streaming.backends.local import MemoryBackend, NoopBackend
from midaz_streaming.capture.builder import finalize_record, mark_as_draft
from midaz_streaming.capture.rebuilding import (
    copy_record,
    decode_payload,
    find_record_mapping,
    park_as_unreadable,
    parse_row_key,
    parse_row_keys,
    rebuild_from_snapshots,
    rebuild_in_scope,
    rebuild_records,
    restore_unmapped_keys,
)
from midaz_streaming.capture.unit_of_work import (
    UnitOfWork,
    end_current_unit,
    find_current_unit,
    get_current_unit,
)
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers, lifecycle
from midaz_streaming.contract.event import Event
from midaz_streaming.db.clock import monotonic
from midaz_streaming.db.queues import reset_planner
from midaz_streaming.mapping.base import RowKey, RowState
from midaz_streaming.mapping.declarations import CREATED, TRANSACTION
from midaz_streaming.mapping.reader import RowReader
from midaz_streaming.mapping.registry import get_mappings_for_resource
from midaz_streaming.mapping.transactions import OPERATIONS
from midaz_streaming.models import ParkReason
from midaz_streaming.orm.connections import (
    SavepointRolledBack,
    call_in_savepoint,
    is_in_memory_database,
)
from midaz_streaming.outbox import lease, process, reports, table
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.relay import Relay
from midaz_streaming.outbox.repository import OutboxRepository, get_unit_lease_name

# Given a stored draft and the record built from it now, returns whether to finalize it.
type FinalizationRule = Callable[[OutboxRecord, OutboxRecord], bool]

STABLE_SECONDS = 1.0
MAX_SCRIPT_DRAFT_SECONDS = 60
# How long a draft waits for a process that has its mapping, as during a rolling deploy.
UNKNOWN_MAPPING_TIMEOUT_SECONDS = 3600
# The minimum pause between two scans of the drafts of scripts and of expired units.
_SCAN_INTERVAL_SECONDS = 0.5
# Units that end within this time are finalized in one transaction.
_LINGER_SECONDS = 0.02


# How a draft is read again.


def _reread_drafts(
    connection: BaseDatabaseWrapper,
    drafts: Sequence[OutboxRecord],
    is_final: FinalizationRule,
    *,
    is_own: bool,
) -> list[OutboxRecord]:
    """Return a new record for each of `drafts`: finalized if `is_final` holds, or still a draft.

    `is_own` says that this process wrote the drafts, and so that they have its mappings.
    """

    def reread_group(reader: RowReader, group: list[OutboxRecord]) -> list[OutboxRecord]:
        if reader.mapping.resource == TRANSACTION:
            records = _reread_transactions(connection, reader, group, is_own=is_own)
        else:
            records = _reread_entities(connection, reader, group, is_own=is_own)
        for draft, record in zip(group, records, strict=True):
            if is_final(draft, record):
                finalize_record(connection, record)
            else:
                mark_as_draft(record)
        return records

    groups = defaultdict(list)
    results = {}
    for draft in drafts:
        if find_record_mapping(draft) or draft.age_seconds > UNKNOWN_MAPPING_TIMEOUT_SECONDS:
            scope = tenancy.make_tenant_scope(draft.schema, draft.event.tenant_id)
            groups[draft.mapping_label, scope, find_record_mapping(draft)].append(draft)
        else:
            results[draft] = draft
    for group in groups.values():
        results.update(zip(group, rebuild_in_scope(connection, group, reread_group), strict=True))
    return [results[draft] for draft in drafts]


def _reread_entities(
    connection: BaseDatabaseWrapper, reader: RowReader, drafts: list[OutboxRecord], *, is_own: bool
) -> list[OutboxRecord]:
    """Keep the values of each draft's own commit, and read only its lists again."""
    existing_keys = reader.read_states(connection, parse_row_keys(reader, drafts))
    snapshots = reader.read_collections(connection, existing_keys)
    records = []
    for draft in drafts:
        record = copy_record(draft)
        if record.reason:  # A later write of the unit may have corrected the value or the tenant.
            [record] = rebuild_records(connection, reader, [draft])
        elif snapshot := snapshots.get(parse_row_key(reader, draft)):
            try:
                if snapshot.error:
                    raise snapshot.error
                payload = decode_payload(draft.event.body)
                reader.mapping.replace_collections(draft.event.key, payload, snapshot)
                record.event.body = msgspec.json.encode(payload)
            except Exception as error:
                record.park(ParkReason.PAYLOAD, error)
            if not is_own:
                restore_unmapped_keys(reader.mapping, draft, record)
        records.append(record)
    return records


def _reread_transactions(
    connection: BaseDatabaseWrapper, reader: RowReader, drafts: list[OutboxRecord], *, is_own: bool
) -> list[OutboxRecord]:
    """Read each draft's whole row again, unless another writer has changed its status."""
    snapshots = reader.read_snapshots(connection, parse_row_keys(reader, drafts))
    records = rebuild_from_snapshots(connection, reader, drafts, snapshots)
    # The status that each unit has last given each row.
    unit_statuses = {
        (draft.unit_id, draft.row_key): lifecycle.STATUS_AFTER[draft.event.key] for draft in drafts
    }
    for index, (draft, record) in enumerate(zip(drafts, records, strict=True)):
        snapshot = snapshots.get(parse_row_key(reader, draft))
        if not (snapshot and snapshot.state and draft.event.body):
            continue
        own_statuses = (
            lifecycle.STATUS_AFTER[draft.event.key],
            unit_statuses[draft.unit_id, draft.row_key],
        )
        if snapshot.state.code not in own_statuses:
            records[index] = _add_new_operations(draft, record)
        elif record.event.body and not is_own:
            restore_unmapped_keys(reader.mapping, draft, record)
    return records


def _add_new_operations(draft: OutboxRecord, current: OutboxRecord) -> OutboxRecord:
    """Return a copy of `draft` with the operations of `current` that its unit may have added."""
    record = copy_record(draft)
    payload = decode_payload(draft.event.body)
    operations = payload[OPERATIONS]
    # If those of the draft are balanced, the new ones belong to the change of status.
    if current.event.body and 0 not in _compute_balances(operations):
        known_ids = {operation["id"] for operation in operations}
        for operation in decode_payload(current.event.body)[OPERATIONS]:
            if operation["id"] not in known_ids:
                operations.append(operation)
        record.event.body = msgspec.json.encode(payload)
    return record


def _count_operations(event: Event) -> int:
    """Return the number of operations in `event`, which is 0 for an entity's event."""
    if event.key in lifecycle.STATUS_AFTER and event.body:
        return len(decode_payload(event.body)[OPERATIONS])
    return 0


def _is_complete(body: bytes) -> bool:
    """Return whether a transaction has operations, and its debits equal its credits."""
    operations = decode_payload(body)[OPERATIONS] if body else []
    balances = _compute_balances(operations)
    return bool(operations) and (not balances or 0 in balances)


def _compute_balances(operations: list[dict[str, Any]]) -> list[Decimal]:
    """Return debits minus credits by `direction` and by `type`, for each that names a side."""
    balances = defaultdict[str, Decimal](Decimal)
    for operation in operations:
        amount = operation["amount"]["value"]
        for key in ("direction", "type"):
            side = operation.get(key, "").lower()
            if amount is not None and side in ("debit", "credit"):
                balances[key] += abs(Decimal(amount)) * (1 if side == "debit" else -1)
    return list(balances.values())


# When a draft is finalized.


class DraftFinalizer(ABC):
    """A periodic task of one relay. `register_unit` is called from the project's threads."""

    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        # The units that may have drafts, with the time of their last registration.
        self.units: dict[UnitOfWork, float] = {}
        self._scan_at = 0.0
        # For each script draft that waits: the hash of its body, and when that was first read.
        self._observations: dict[object, tuple[int, float]] = {}

    @property
    def is_busy(self) -> bool:
        """Whether `flush()` must wait. It doesn't wait for other requests or tasks to end."""
        return any(unit.has_ended or unit.script_thread for unit in list(self.units))

    def register_unit(self, unit: UnitOfWork) -> None:
        """Take responsibility for the drafts of `unit`."""
        self.units[unit] = monotonic()
        unit.end_callbacks.add(self.handle_unit_end)

    def send_or_hold(self, records: list[OutboxRecord]) -> None:
        """Send the `records` of a commit that no outbox stores, unless they wait for a draft."""
        self.relay.send(records)

    def handle_unit_end(self) -> None:
        """Schedule the finalization of the drafts of the units that have ended."""
        self.relay.wake(_LINGER_SECONDS)

    @property
    @abstractmethod
    def run_at(self) -> float:
        """The `monotonic()` time at which `run` is next due."""

    @abstractmethod
    def run(self, repository: OutboxRepository | None) -> None:
        """Finalize the drafts that are due. The relay's thread calls it."""

    def _is_script_draft_final(self, draft: OutboxRecord, current: OutboxRecord) -> bool:
        """The `FinalizationRule` of scripts. It must see a row's drafts in order."""
        is_overdue = draft.age_seconds >= MAX_SCRIPT_DRAFT_SECONDS
        event = current.event
        if event.key in lifecycle.STATUS_AFTER:
            is_stable = self._observe_body(event.id, event.body)
            is_final = is_overdue or (is_stable and _is_complete(event.body))
            observation_key: object = event.id
        else:
            observation_key = draft.unit_id, draft.mapping_label, draft.ordering_key
            if not _is_created(draft):
                # After the row's `created` is final, each change of a list has its own event.
                return is_overdue or observation_key not in self._observations
            is_final = self._observe_body(observation_key, event.body) or is_overdue
        if is_final:
            del self._observations[observation_key]
        return is_final

    def _observe_body(self, key: object, body: bytes) -> bool:
        """Record `body` under `key`, and return whether it has been stable for long enough."""
        body_hash, observed_at = self._observations.get(key, (None, inf))
        if body_hash != hash(body):
            self._observations[key] = hash(body), monotonic()
            return False
        return monotonic() >= observed_at + STABLE_SECONDS

    def _remove_unit(self, unit: UnitOfWork) -> None:
        self.units.pop(unit, None)
        if not self.units:
            self._observations.clear()


def _is_created(record: OutboxRecord) -> bool:
    return record.event.key.endswith(f".{CREATED}")


def _finalize_always(draft: OutboxRecord, current: OutboxRecord) -> bool:
    return True


def _keep_as_draft(draft: OutboxRecord, current: OutboxRecord) -> bool:
    return False


def _is_expired_draft_final(draft: OutboxRecord, current: OutboxRecord) -> bool:
    """Wait only while operations keep arriving: a script of version 0.2.0 has no heartbeat."""
    if draft.age_seconds >= MAX_SCRIPT_DRAFT_SECONDS:
        return True
    return _count_operations(current.event) <= _count_operations(draft.event)


class OutboxDraftFinalizer(DraftFinalizer):
    """Finalizes drafts that are stored in the outbox: this process's, and those of dead ones."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(relay)
        self._heartbeats: dict[UnitOfWork, tuple[lease.Lease, float]] = {}
        self._ran_at = self._ended_units_delay = 0.0
        self._scan: Iterator[bool] | None = None

    @property
    @override
    def run_at(self) -> float:
        if self._scan:
            return 0
        if any(unit.has_ended for unit in list(self.units)):
            return min(self._scan_at, self._ran_at + self._ended_units_delay)
        if self.units:  # A heartbeat must not wait for the pause after a long scan.
            return min(self._scan_at, self._ran_at + _SCAN_INTERVAL_SECONDS)
        return self._scan_at if self.relay.poller.has_drafts else inf

    @override
    def register_unit(self, unit: UnitOfWork) -> None:
        if not process.has_exited():  # The unit would never end, so leave its drafts to expire.
            super().register_unit(unit)

    @override
    def run(self, repository: OutboxRepository | None) -> None:
        assert repository is not None
        self._ran_at = monotonic()
        self._renew_heartbeats(repository.connection)
        if ended := {unit: at for unit, at in list(self.units.items()) if unit.has_ended}:
            unit_ids = [unit.id for unit in ended]
            last = self._finalize_batch(repository, unit_ids, None, _finalize_always, is_own=True)
            has_more = self._remove_finished_units(repository, ended) and last is not None
            self._ended_units_delay = 0 if has_more else _LINGER_SECONDS
        if self._scan or monotonic() >= self._scan_at:
            # Cleared first, so that a scan that raises starts again from the beginning.
            scan, self._scan = self._scan or self._scan_drafts(repository), None
            if next(scan, False):
                self._scan = scan

    def _renew_heartbeats(self, connection: BaseDatabaseWrapper) -> None:
        """Keep a lease for each unit that has had drafts for `RENEW_SECONDS`."""
        for unit in list(self.units):
            if unit not in self._heartbeats:
                heartbeat = lease.Lease(get_unit_lease_name(unit.id))
                self._heartbeats[unit] = heartbeat, monotonic() + lease.RENEW_SECONDS
            heartbeat, start_at = self._heartbeats[unit]
            if monotonic() >= start_at:
                heartbeat.acquire(connection)

    def _scan_drafts(self, repository: OutboxRepository) -> Iterator[bool]:
        """Read the drafts of scripts and of expired units once, and yield after each batch."""
        started_at = monotonic()
        self._scan_at = started_at + _SCAN_INTERVAL_SECONDS
        scripts = {unit: at for unit, at in list(self.units.items()) if unit.script_thread}
        for unit_ids, is_final, is_own in (
            (self._list_expired_unit_ids(repository), _is_expired_draft_final, False),
            ([unit.id for unit in scripts], self._is_script_draft_final, True),
        ):
            last = None
            while unit_ids:
                last = self._finalize_batch(repository, unit_ids, last, is_final, is_own=is_own)
                if last is None:
                    break
                yield True
        # A unit that has just registered may not have committed its drafts yet.
        idle = {unit: at for unit, at in scripts.items() if at < started_at - STABLE_SECONDS}
        if idle:
            self._remove_finished_units(repository, idle)
        # A large scan takes at most half of the thread's time.
        self._scan_at = monotonic() + max(_SCAN_INTERVAL_SECONDS, monotonic() - started_at)

    def _list_expired_unit_ids(self, repository: OutboxRepository) -> list[int]:
        if not self.relay.poller.has_drafts:
            return []
        own_ids = {unit.id for unit in list(self.units)}
        with repository.open_read():
            ages = repository.get_draft_ages()
            old_ids = {unit_id for unit_id, age in ages.items() if age > lease.LEASE_SECONDS}
            expired_ids = list(repository.filter_units_without_lease(old_ids - own_ids))
        if expired_ids:
            lease.prune_expired_leases(repository.connection)
        return expired_ids

    def _finalize_batch(
        self,
        repository: OutboxRepository,
        unit_ids: Sequence[int],
        after: OutboxRecord | None,
        is_final: FinalizationRule,
        *,
        is_own: bool,
    ) -> OutboxRecord | None:
        """Read the next batch of drafts again, store it, and return its last draft, if any."""
        connection = repository.connection
        with repository.open_transaction():
            drafts = repository.read_drafts(unit_ids, after=after, lock=True)
            if not drafts:
                return None
            reset_planner(connection)
            records = _reread_drafts(connection, drafts, is_final, is_own=is_own)
            ready = [record for record in records if not record.is_draft and not record.reason]
            reserve = self.relay.can_reserve(len(ready))
            _store_drafts(repository, drafts, records, reserve=reserve)
        if ready and reserve:
            self.relay.send(ready)
        elif ready:
            self.relay.request_poll()
        for record in records:
            if record.reason:
                reports.report_parked(record.event, record.reason)
        return drafts[-1]

    def _remove_finished_units(
        self, repository: OutboxRepository, units: dict[UnitOfWork, float]
    ) -> bool:
        """Remove those of `units` that have no drafts, and return whether any is left."""
        with repository.open_read():
            ages = repository.get_draft_ages()
        for unit, registered_at in units.items():
            if unit.id not in ages and self.units.get(unit) == registered_at:
                self._remove_unit(unit)
                if entry := self._heartbeats.pop(unit, None):
                    entry[0].release(repository.connection)
        return any(unit in self.units for unit in units)


def _store_drafts(
    repository: OutboxRepository,
    drafts: Sequence[OutboxRecord],
    records: Sequence[OutboxRecord],
    *,
    reserve: bool = False,
) -> None:
    """Replace each of the locked `drafts` with the record that was built from it."""
    changed, moved = [], []
    for draft, record in zip(drafts, records, strict=True):
        if record.ordering_key != draft.ordering_key:
            moved.append((draft, record))
        elif not record.is_draft or record.event.body != draft.event.body:
            changed.append(record)
    repository.update_drafts(changed, reserve=reserve)
    # A transaction that has got a parent needs an id after those of its original's events.
    for draft, record in moved:
        repository.delete_records([draft])
        repository.add_records([record], reserve=reserve, unit_id=draft.unit_id)


class MemoryDraftFinalizer(DraftFinalizer):
    """Finalizes drafts without an outbox. A unit's events queue behind its first draft."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(relay)
        self._queues: dict[UnitOfWork, list[OutboxRecord]] = defaultdict(list)
        self._created_at: dict[str, float] = {}  # By event id.
        self._lock = threading.RLock()
        # Another thread can't see an in-memory database, and must not use a test's database.
        self._is_inline = is_in_memory_database(connections[relay.using]) or issubclass(
            relay.backend_class, MemoryBackend | NoopBackend
        )

    @property
    @override
    def run_at(self) -> float:
        if self._is_inline or not self.units:
            return inf
        return 0 if any(unit.has_ended for unit in list(self.units)) else self._scan_at

    @override
    def send_or_hold(self, records: list[OutboxRecord]) -> None:
        has_draft = any(record.is_draft for record in records)
        if not has_draft and find_current_unit() not in self._queues:
            super().send_or_hold(records)
            return
        with self._lock:
            unit = get_current_unit()
            self._queues[unit] += records
            self._created_at |= {record.event.id: monotonic() for record in records}
            self.register_unit(unit)
        if not self._is_inline:
            self.relay.start()
        elif monotonic() >= self._scan_at:
            self._finalize_queues()

    def list_records(self) -> list[OutboxRecord]:
        """Return the queued records of all units."""
        with self._lock:
            return [record for queue in self._queues.values() for record in queue]

    def refresh_drafts(self, drafts: Sequence[OutboxRecord]) -> None:
        """Read `drafts` again, without finalizing them."""
        with self._lock:
            records = _reread_in_transaction(connections[self.relay.using], drafts)
            for draft, record in zip(drafts, records, strict=True):
                draft.event = record.event

    @override
    def handle_unit_end(self) -> None:
        if not self._is_inline:
            super().handle_unit_end()
        elif not _is_in_event_loop():  # There the ORM refuses queries, so leave it to `flush()`.
            self._finalize_queues()

    @override
    def run(self, repository: OutboxRepository | None) -> None:
        try:
            self._finalize_queues()
        finally:
            connections[self.relay.using].close()

    def _finalize_queues(self) -> None:
        self._scan_at = monotonic() + _SCAN_INTERVAL_SECONDS
        for unit in list(self.units):
            if unit.has_ended:
                self._finalize_queue(unit, _finalize_always)
            elif unit.script_thread:
                self._finalize_queue(unit, self._is_script_draft_final)

    def _finalize_queue(self, unit: UnitOfWork, is_final: FinalizationRule) -> None:
        connection = connections[self.relay.using]
        with self._lock:
            drafts = [record for record in self._queues.get(unit, ()) if record.is_draft]
            for draft in drafts:
                draft.age_seconds = monotonic() - self._created_at[draft.event.id]
        if not unit.has_ended:
            drafts = [draft for draft in drafts if draft.age_seconds >= _SCAN_INTERVAL_SECONDS]
        try:  # This may be the project's thread, even in a test that forbids queries.
            records = call_in_savepoint(
                connection, lambda: _reread_drafts(connection, drafts, is_final, is_own=True)
            )
        except SavepointRolledBack as failure:
            records = park_as_unreadable(drafts, failure.error)
        replacements = dict(zip(drafts, records, strict=True))
        with self._lock:
            queue = [replacements.get(record, record) for record in self._queues.pop(unit, ())]
            finalized = list(takewhile(lambda record: not record.is_draft, queue))
            for record in finalized:
                del self._created_at[record.event.id]
                if record.reason:
                    reports.report_unsendable(record, False)
            self.relay.send([record for record in finalized if not record.reason])
            if remaining := queue[len(finalized) :]:
                self._queues[unit] = remaining
            else:
                self._remove_unit(unit)


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def attach_finalizer(relay: Relay, **_: Any) -> None:
    """Receive `relay_created`."""
    finalizer_class = OutboxDraftFinalizer if relay.stores else MemoryDraftFinalizer
    relay.periodic_tasks.append(finalizer_class(relay))


def get_finalizer(relay: Relay) -> DraftFinalizer:
    """Return the finalizer that `attach_finalizer` gave `relay`."""
    return next(task for task in relay.periodic_tasks if isinstance(task, DraftFinalizer))


def end_units_of_work(closing: bool, **_: Any) -> None:
    """Receive `flushing`. End the caller's unit and those of exited threads, or all if closing."""
    end_current_unit()
    for relay in process.list_relays():
        finalizer = get_finalizer(relay)
        for unit in list(finalizer.units):
            if closing or (unit.script_thread and not unit.script_thread.is_alive()):
                unit.end()
        if finalizer.units:
            finalizer.handle_unit_end()


# What a later write does to the drafts of its rows.


def refresh_drafts(
    connection: BaseDatabaseWrapper, reader: RowReader, states: Mapping[RowKey, RowState]
) -> None:
    """Read the drafts of locked rows again, before a write deletes them or changes their status.

    Such a draft is then finalized with the values that it has, whichever process owns it.
    """
    mapping = reader.mapping
    if not mapping.collections:
        return
    row_keys = {
        str(key)
        for key, state in states.items()
        if mapping.resource != TRANSACTION or state.code in (lifecycle.APPROVED, lifecycle.CANCELED)
    }
    if not row_keys:
        return
    with suppress(SavepointRolledBack):
        for finalizer in _list_finalizers(connection):
            if isinstance(finalizer, MemoryDraftFinalizer):
                queued = _filter_by_row(finalizer.list_records(), reader, row_keys)
                finalizer.refresh_drafts([record for record in queued if record.is_draft])
        if not _stores_drafts(connection):
            return
        repository = _get_repository(connection)

        def refresh_unit(unit_id: int) -> None:
            drafts = repository.read_row_drafts(mapping.label, row_keys, unit_id, lock=True)
            _store_drafts(repository, drafts, _reread_in_transaction(connection, drafts))

        # One unit at a time, because MySQL's locking read waits for every row that it scans.
        unlocked_drafts = repository.read_row_drafts(mapping.label, row_keys)
        for unit_id in sorted({draft.unit_id for draft in unlocked_drafts}):
            call_in_savepoint(connection, partial(refresh_unit, unit_id))


def find_absorbed_keys(
    connection: BaseDatabaseWrapper, reader: RowReader, row_keys: Collection[RowKey]
) -> set[RowKey]:
    """Return the rows whose list changes will be in a `created` draft of the current unit.

    The row's newest event must be a draft of that unit too, or it would carry older lists. Stored
    drafts stay locked until the commit, so that they are finalized after it.
    """
    unit, keys = find_current_unit(), {str(key): key for key in row_keys}
    owners = (finalizer for finalizer in _list_finalizers(connection) if unit in finalizer.units)
    finalizer = next(owners, None)
    if unit is None or finalizer is None:
        return set()
    if isinstance(finalizer, MemoryDraftFinalizer):
        queued = finalizer.list_records()
        newest = {record.ordering_key: record for record in queued}
        return {
            keys[record.row_key]
            for record in _filter_by_row(queued, reader, keys)
            if _is_created(record) and newest[record.ordering_key].is_draft
        }
    repository, mapping = _get_repository(connection), reader.mapping

    def lock_drafts() -> list[OutboxRecord]:
        drafts = repository.read_row_drafts(mapping.label, keys, unit.id, lock=True)
        # The `created` of another major version is from the same write, and may be the newest.
        for other in get_mappings_for_resource(mapping.resource):
            if other is not mapping and other.model is mapping.model:
                drafts += filter(
                    _is_created, repository.read_row_drafts(other.label, keys, unit.id)
                )
        return drafts

    try:
        drafts = call_in_savepoint(connection, lock_drafts)
    except SavepointRolledBack:  # At repeatable read, the finalizer has changed one.
        return set()
    newest_ids = repository.get_last_record_ids(drafts)
    newest_keys = {draft.row_key for draft in drafts if draft.id in newest_ids}
    return {
        keys[draft.row_key]
        for draft in _filter_by_row(drafts, reader, newest_keys)
        if _is_created(draft)
    }


def _reread_in_transaction(
    connection: BaseDatabaseWrapper, drafts: Sequence[OutboxRecord]
) -> list[OutboxRecord]:
    """Read `drafts` again inside the project's transaction. One that fails stays as it is."""

    def read_records() -> list[OutboxRecord]:
        records = _reread_drafts(connection, drafts, _keep_as_draft, is_own=False)
        # Undo a tenant context's `SET LOCAL`, which would apply to the project's next statement.
        transaction.set_rollback(True, connection.alias)
        return records

    records = call_in_savepoint(connection, read_records) if drafts else []
    return [
        record if record.is_draft and record.event.body else draft
        for draft, record in zip(drafts, records, strict=True)
    ]


def _filter_by_row(
    records: Sequence[OutboxRecord], reader: RowReader, row_keys: Collection[str]
) -> list[OutboxRecord]:
    label = reader.mapping.label
    return [
        record for record in records if record.mapping_label == label and record.row_key in row_keys
    ]


def _list_finalizers(connection: BaseDatabaseWrapper) -> list[DraftFinalizer]:
    relays = process.list_relays()
    return [get_finalizer(relay) for relay in relays if relay.using == connection.alias]


def _stores_drafts(connection: BaseDatabaseWrapper) -> bool:
    return uses_outbox() and table.can_hold_outbox(connection.alias)


def _get_repository(connection: BaseDatabaseWrapper) -> OutboxRepository:
    return OutboxRepository(connection.alias, headers.get_topic_name(conf.source))
