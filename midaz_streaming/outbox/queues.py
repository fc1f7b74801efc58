"""Decides which records may be sent now, from the outbox's queue for each ordering key."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from midaz_streaming.contract import headers
from midaz_streaming.db.clock import monotonic
from midaz_streaming.outbox.event_log import SEQUENCE_ID_BITS, LastDelivery
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.repository import (
    SEND_WINDOW_SECONDS,
    OutboxRepository,
    QueueRow,
    compute_sequence,
)

# How long a writer waits for another process's earlier row, before it releases its own.
_PREDECESSOR_TIMEOUT_SECONDS = 2
_RELEASE_DELAY_SECONDS = 0.5
# The rows that a queue lookup reads beyond the number of waiting records.
_EXTRA_ROW_COUNT = 100
_STANDARD_ID = headers.STANDARD_PREFIX + "id"
_STANDARD_SEQUENCE = headers.STANDARD_PREFIX + "sequence"


@dataclass
class SendPlan:
    """The result of `plan_sends`. A record in neither list keeps waiting."""

    # For each ordering key that may proceed, its records from the head of the queue, in order.
    chains: list[list[OutboxRecord]] = field(default_factory=list)
    # The records that are left to the poller, or whose rows no longer exist.
    released: list[OutboxRecord] = field(default_factory=list)


@dataclass
class _RowChanges:
    blocked: dict[int, list[OutboxRecord]] = field(default_factory=dict)  # By the parked row's id.
    delayed: list[OutboxRecord] = field(default_factory=list)
    unaligned_keys: list[int] = field(default_factory=list)


def plan_sends(repository: OutboxRepository, waiting: Mapping[int, list[OutboxRecord]]) -> SendPlan:
    """Find the `waiting` records, given by `entry_key`, that no other row precedes.

    Those records get their sequence and partition. The rows of released records are rescheduled.
    """
    plan, changes = SendPlan(), _RowChanges()
    # Most records of a backlog are alone in their queues, which one cheap query can confirm.
    polled = [
        records[0]
        for records in waiting.values()
        if len(records) == 1 and records[0].reserved_until == inf
    ]
    with repository.open_read():
        unpreceded = repository.filter_unpreceded(polled) if polled else []
        plan.chains += [[record] for record in unpreceded]
        groups_by_resource = defaultdict(list)
        planned_keys = {record.entry_key for record in unpreceded}
        for entry_key, records in waiting.items():
            if entry_key not in planned_keys:
                groups_by_resource[records[0].resource].append(records)
        for resource, groups in groups_by_resource.items():
            _plan_resource(repository, resource, groups, plan, changes)
        # After the queues: a row that has left them has its entry by now.
        entry_keys = [chain[0].entry_key for chain in plan.chains]
        deliveries = repository.event_log.find_last_deliveries(entry_keys) if entry_keys else {}
    if changes != _RowChanges():
        with repository.open_transaction():
            for parked_id, records in changes.blocked.items():
                repository.block_records(records, parked_id)
            repository.align_queues(changes.unaligned_keys)
            repository.reschedule_records(changes.delayed, _RELEASE_DELAY_SECONDS)
    for chain in plan.chains:
        if (delivery := deliveries.get(chain[0].entry_key)) or len(chain) > 1:
            _continue_ordering_key(repository, chain, delivery)
    return plan


def _plan_resource(
    repository: OutboxRepository,
    resource: str,
    groups: list[list[OutboxRecord]],
    plan: SendPlan,
    changes: _RowChanges,
) -> None:
    held = {record.event.id: record for records in groups for record in records}
    queues = repository.read_queues(
        resource,
        [records[0].ordering_key for records in groups],
        max([record.id for record in held.values()]),
        len(held) + _EXTRA_ROW_COUNT,
    )
    now = monotonic()
    for records in groups:
        queue = queues.get(records[0].ordering_key, [])
        if chain := _take_leading_records(queue, held, now):
            plan.chains.append(chain)
            continue
        if not queue:
            pass  # Another process has sent them, or a restore has removed them.
        elif queue[0].is_parked:
            changes.blocked[queue[0].id] = records
        elif queue[0].is_pending and all(record.reserved_until == inf for record in records):
            # The poller has read them before an earlier row, which became available later.
            changes.unaligned_keys.append(records[0].ordering_key)
        elif any(_has_timed_out(record, now) for record in records):
            changes.delayed += records
        else:
            continue
        plan.released += records


def _take_leading_records(
    queue: list[QueueRow], held: Mapping[str, OutboxRecord], now: float
) -> list[OutboxRecord]:
    """Return the `held` records that `queue` starts with, and set their `sequence`."""
    chain = []
    for _, row_id, event_id, created, is_parked, _ in queue:
        record = held.get(event_id)
        if record is None or record.id != row_id or is_parked or now >= record.reserved_until:
            break
        record.sequence = compute_sequence(created, row_id)
        chain.append(record)
    return chain


def _has_timed_out(record: OutboxRecord, now: float) -> bool:
    """A polled record doesn't wait for another process at all."""
    reserved_at = record.reserved_until - SEND_WINDOW_SECONDS
    return record.reserved_until == inf or now > reserved_at + _PREDECESSOR_TIMEOUT_SECONDS


def _continue_ordering_key(
    repository: OutboxRepository, chain: list[OutboxRecord], delivery: LastDelivery | None
) -> None:
    """Keep `chain` on the partition of the key's last `delivery`, with increasing sequences."""
    if delivery and delivery.tenant == chain[0].event.tenant_id:
        chain[0].event.partition = delivery.partition
    previous_sequence = delivery.sequence if delivery else 0
    for record in chain:
        if headers.SEQUENCE in record.event.headers:
            continue
        # A clock was set back or skewed, unless the event has been sent with this sequence.
        if record.sequence <= previous_sequence and not (
            _is_restored(record, previous_sequence)
            or repository.event_log.has_entry(record.event.id)
        ):
            with repository.open_transaction():
                repository.advance_sequence(record, previous_sequence)
        previous_sequence = max(previous_sequence, record.sequence)


def _is_restored(record: OutboxRecord, delivered_sequence: int) -> bool:
    """Return whether a polled row or a former draft has a lower id than a delivered event.

    A restore has then brought the row back, and the later event's report arrived afterwards.
    """
    id_distance = (delivered_sequence - record.sequence) % (1 << SEQUENCE_ID_BITS)
    is_read_from_outbox = record.reserved_until == inf or record.unit_id != 0
    return is_read_from_outbox and 0 < id_distance < 1 << (SEQUENCE_ID_BITS - 1)


def set_sequence_header(record: OutboxRecord) -> None:
    """Add `ce-sequence` to the event of `record`, unless a repair has stored the original one."""
    event_headers = record.event.headers
    if headers.SEQUENCE in event_headers:
        record.sequence = headers.parse_sequence(event_headers[headers.SEQUENCE])
    else:
        event_headers[headers.SEQUENCE] = headers.format_sequence(record.sequence)
    if _STANDARD_ID in event_headers:
        event_headers[_STANDARD_SEQUENCE] = event_headers[headers.SEQUENCE]
