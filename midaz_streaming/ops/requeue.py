"""Requeues and discards parked events, and reports what has become of them."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from time import monotonic, sleep

from django.db import connections, transaction

from midaz_streaming.contract import headers
from midaz_streaming.db.sql import BATCH_SIZE, build_id_list
from midaz_streaming.db.sqlite_lock import acquire_write_lock
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.models import EntryKind, EventLogEntry, OutboxEvent, ParkReason
from midaz_streaming.ops import databases
from midaz_streaming.ops.lookup import filter_later_rows, find_blocker
from midaz_streaming.ops.rebuild import rebuild_parked_record
from midaz_streaming.outbox import event_log, process
from midaz_streaming.outbox.record import OutboxRecord, OutboxStatus
from midaz_streaming.outbox.repository import (
    OutboxRepository,
    filter_by_status,
    is_parked,
    load_record,
)
from midaz_streaming.redaction import escape_unprintable

logger = logging.getLogger("midaz_streaming")

_POLL_INTERVAL_SECONDS = 0.1

# The event id of each outbox row, by primary key. It identifies an event after its row is gone.
type EventIds = Mapping[int, str]


class TenantConflictError(StreamingError):
    """A tenant for parked events differs from the tenant of related events."""


@dataclass
class Outcome:
    """What has become of some events."""

    event_ids: set[str] = field(default_factory=set)
    delivered_count: int = 0
    discard_counts_by_actor: Counter[str] = field(default_factory=Counter)
    # Gone without a log entry: placeholders whose write had nothing to publish.
    removed_count: int = 0
    waiting: list[OutboxEvent] = field(default_factory=list)
    blocked: list[OutboxEvent] = field(default_factory=list)
    parked: list[OutboxEvent] = field(default_factory=list)


def requeue_events(
    using: str,
    row_ids: Iterable[int],
    tenant: str | None,
    actor: str,
    on_requeue: Callable[[OutboxEvent], object] | None = None,
) -> None:
    """Rebuild each of these rows that is parked, and make it available under the same event id.

    Args:
        using: The database alias.
        row_ids: The primary keys of the outbox rows, in ascending order.
        tenant: The tenant for the events that have none.
        actor: Who chose `tenant`.
        on_requeue: Called with each row before it is changed, in the same transaction.
    """
    for row_id in row_ids:
        with _lock_parked_row(using, row_id) as row:
            if row is None:
                continue
            if on_requeue is not None:
                on_requeue(row)
            if tenant and not row.envelope.tenant_id:
                message = "%s gave the parked event %s the tenant %a."
                logger.warning(message, escape_unprintable(actor), row, tenant)
            _requeue_row(OutboxRepository(using, row.topic), row, tenant)


def discard_events(using: str, row_ids: Iterable[int], actor: str) -> set[int]:
    """Discard each of these rows that is parked, and return the primary keys of those."""
    discarded_ids = set()
    for row_id in row_ids:
        with _lock_parked_row(using, row_id) as row:
            if row is None:
                continue
            message = "%s discarded the parked event %s (%s)."
            logger.warning(message, escape_unprintable(actor), row, row.reason)
            repository = OutboxRepository(using, row.topic)
            repository.discard_record(load_record(row), actor)
            _unblock_later_rows(repository, row)
            discarded_ids.add(row_id)
    return discarded_ids


def requeue_and_send(
    source: str, event_ids: Collection[str], *, reason: str | None, tenant: str | None, force: bool
) -> Outcome:
    """Requeue the parked events of `source` in every database, and send them from this process.

    Args:
        source: The source that the events are stored under.
        event_ids: The events to requeue. Empty means all.
        reason: Limits them to one park reason.
        tenant: The tenant for the events that have none.
        force: Whether to give `tenant` even if related events have another one.

    Raises:
        TenantConflictError: Related events have another tenant. Nothing was requeued.
    """
    rows = OutboxEvent.objects.filter(topic=headers.get_topic_name(source)).defer("body")
    rows = filter_by_status(rows, OutboxStatus.PARKED).order_by("id")
    if event_ids:
        rows = rows.filter(event_id__in=event_ids)
    if reason:
        rows = rows.filter(reason=reason)
    rows_by_alias = {alias: list(rows.using(alias)) for alias in databases.list_outbox_databases()}
    if tenant is not None:
        headers.validate_header(headers.TENANT, tenant)
        for alias, parked_rows in rows_by_alias.items():
            if not force and (other_tenants := find_other_tenants(alias, parked_rows, tenant)):
                raise TenantConflictError(
                    f"Events of the same transaction or subject have the tenant "
                    f"{', '.join(map(repr, other_tenants))}, so nothing was requeued. To give "
                    f"the tenant {tenant!r} anyway, add --force."
                )
    for alias, parked_rows in rows_by_alias.items():
        if parked_rows:
            requeue_events(alias, [row.id for row in parked_rows], tenant, "streaming_requeue")
            process.get_relay(alias, stores=True, source=source).request_poll()
    process.flush()
    outcome = Outcome()
    for alias, parked_rows in rows_by_alias.items():
        _add_outcome(outcome, alias, {row.id: row.event_id for row in parked_rows})
    process.close_relays(1)
    return outcome


def find_other_tenants(using: str, rows: Sequence[OutboxEvent], tenant: str) -> list[str]:
    """Return the tenants other than `tenant` in the ordering keys of the tenantless `rows`."""
    tenants = set[str]()
    tenantless_rows = [row for row in rows if not row.envelope.tenant_id]
    for batch in batched(tenantless_rows, BATCH_SIZE, strict=False):
        topic = batch[0].topic
        source = topic.removeprefix(headers.get_topic_name(""))
        keys = {(row.resource, row.ordering_key) for row in batch}
        related_rows = (
            OutboxEvent.objects.using(using)
            .defer("body")
            .filter(
                topic=topic, ordering_key__in=build_id_list({row.ordering_key for row in batch})
            )
        )
        for row in related_rows:
            if (row.resource, row.ordering_key) in keys:
                tenants.add(row.envelope.tenant_id)
        entry_keys = {event_log.compute_entry_key(source, *key) for key in keys}
        entries = event_log.EventLog(using, source).entries
        related_entries = entries.filter(ordering_key__in=build_id_list(entry_keys))
        tenants.update(related_entries.order_by().values_list("tenant", flat=True).distinct())
    return sorted(tenants - {"", tenant})


def wait_for_outcome(using: str, event_ids: EventIds, timeout: float = 0) -> Outcome:
    """Look these events up, and wait up to `timeout` seconds for those that can be sent."""
    if not connections[using].get_autocommit():
        timeout = 0  # The poller can't see the changes of the caller's transaction.
    deadline = monotonic() + timeout
    outcome = Outcome()
    _add_outcome(outcome, using, event_ids)
    while outcome.waiting and monotonic() < deadline:
        sleep(_POLL_INTERVAL_SECONDS)
        waiting_rows, outcome.waiting = outcome.waiting, []
        _add_outcome(outcome, using, {row.id: row.event_id for row in waiting_rows})
    return outcome


def _add_outcome(outcome: Outcome, using: str, event_ids: EventIds) -> None:
    outcome.event_ids.update(event_ids.values())
    for row_ids in batched(event_ids, BATCH_SIZE, strict=False):
        absent_ids = {event_ids[row_id] for row_id in row_ids}
        rows = OutboxEvent.objects.using(using).defer("body")
        for row in rows.filter(id__in=row_ids, event_id__in=absent_ids).order_by("id"):
            absent_ids.discard(row.event_id)
            if is_parked(row):
                outcome.parked.append(row)
            elif find_blocker(row):
                outcome.blocked.append(row)
            else:
                outcome.waiting.append(row)
        entry_ids = [event_log.to_entry_id(event_id) for event_id in absent_ids]
        entries = list(EventLogEntry.objects.using(using).filter(event_id__in=entry_ids))
        outcome.removed_count += len(absent_ids) - len(entries)
        for entry in entries:
            if entry.kind == EntryKind.DISCARDED:
                outcome.discard_counts_by_actor[entry.actor] += 1
            else:
                outcome.delivered_count += 1


@contextmanager
def _lock_parked_row(using: str, row_id: int) -> Iterator[OutboxEvent | None]:
    """Open a transaction, and yield the locked row, or None if it is not parked any more."""
    with acquire_write_lock(connections[using], wait=True), transaction.atomic(using):
        rows = OutboxEvent.objects.using(using).select_for_update().filter(id=row_id)
        yield filter_by_status(rows, OutboxStatus.PARKED).first()


def _requeue_row(repository: OutboxRepository, row: OutboxEvent, tenant: str | None) -> None:
    next_placeholder = _find_next_placeholder(row)
    records = rebuild_parked_record(
        repository.connection, load_record(row), tenant, next_placeholder
    )
    if records:
        repository.requeue_records(records)
    else:  # The write that could not be read has no event.
        repository.delete_records([load_record(row)])
    if not (records and records[0].reason):
        _unblock_later_rows(repository, row)


def _unblock_later_rows(repository: OutboxRepository, row: OutboxEvent) -> None:
    unblock = partial(repository.unblock_records, row.ordering_key)
    unblock()
    # Again after the commit, since this transaction's snapshot may predate its wait for the lock.
    transaction.on_commit(unblock, repository.connection.alias)


def _find_next_placeholder(row: OutboxEvent) -> OutboxRecord | None:
    """Return the next write to the same tracked row that could not be read either."""
    if row.reason != ParkReason.UNREADABLE:
        return None
    later_rows = filter_later_rows(row).filter(row_key=row.row_key, reason=row.reason)
    for later_row in later_rows.order_by("id"):
        if later_row.envelope.tenant_id == row.envelope.tenant_id:
            return load_record(later_row)
    return None
