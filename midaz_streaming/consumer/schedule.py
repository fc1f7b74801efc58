"""The records that are fetched and unfinished, and the order in which workers get them.

A record is ready when no earlier record with one of its ordering keys is unfinished. The oldest
ready record goes first, so a single worker that meets no failure follows the partition's order.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from threading import Condition, Lock
from time import monotonic

from confluent_kafka import Message

from midaz_streaming.consumer.failures import RetryState
from midaz_streaming.consumer.registry import Handler
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.ordering import OrderingKey, list_ordering_keys

MAX_BATCH_EVENTS = 1000
MAX_BATCH_BYTES = 4 << 20
MAX_BUFFERED_BYTES = 32 << 20
_RECORD_OVERHEAD_BYTES = 4000  # The memory of a record's headers and objects.
_arrival_indexes = count()


@dataclass(eq=False)
class Partition:
    """The unfinished records of one partition, or of one snapshot."""

    # An ordered set, by arrival.
    unfinished: dict[Record, None] = field(default_factory=dict)
    last_record_by_key: dict[OrderingKey, Record] = field(default_factory=dict)


class Record:
    """A fetched message. One without an `event` is invalid, and waits to be dead-lettered."""

    def __init__(
        self,
        message: Message,
        partition: Partition,
        event: Event | None = None,
        handlers: tuple[Handler, ...] = (),
        is_reread: bool = False,
    ) -> None:
        self.message, self.partition = message, partition
        self.event, self.handlers = event, handlers
        # The group had passed this offset before `--from-time` rewound it.
        self.is_reread = is_reread
        self.arrival_index = next(_arrival_indexes)
        self.offset = message.offset() or 0
        self.size = len(message)
        self.ordering_keys = list_ordering_keys(event) if event else ()
        self.predecessor_count = 0
        self.successors: list[Record] = []
        self.max_batch_size = MAX_BATCH_EVENTS
        self.retry_state: RetryState | None = None


class Schedule:
    """A thread-safe queue between the polling thread and the workers."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._work_available = Condition(self._lock)
        self._capacity_available = Condition(self._lock)
        # Heaps, by arrival and by the time of the next attempt.
        self._ready: list[tuple[int, Record]] = []
        self._delayed: list[tuple[float, int, Record]] = []
        self._prefer_ready_until = 0.0
        self._is_closed = False
        self.buffered_bytes = 0
        self.last_active_at = monotonic()
        # Since when every attempt has failed because a database is unavailable.
        self.paused_since: float | None = None

    def add_records(self, records: Iterable[Record]) -> None:
        """Queue `records` behind the unfinished ones that have the same ordering keys."""
        with self._lock:
            for record in records:
                partition = record.partition
                partition.unfinished[record] = None
                self.buffered_bytes += record.size + _RECORD_OVERHEAD_BYTES
                for key in record.ordering_keys:
                    if predecessor := partition.last_record_by_key.get(key):
                        predecessor.successors.append(record)
                        record.predecessor_count += 1
                    partition.last_record_by_key[key] = record
                if record.handlers and not record.predecessor_count:
                    heappush(self._ready, (record.arrival_index, record))
            self.last_active_at = monotonic()
            self._work_available.notify(len(self._ready))

    def take_records(self, timeout: float) -> list[Record]:
        """Return the records for one database transaction, or none after `timeout` seconds."""
        with self._lock:
            deadline = monotonic() + timeout
            while not self._is_closed:
                now = monotonic()
                retry_at = self._delayed[0][0] if self._delayed else float("inf")
                if retry_at <= now and (not self._ready or now >= self._prefer_ready_until):
                    return [heappop(self._delayed)[2]]
                if self._ready:
                    first = heappop(self._ready)[1]
                    if all(handler.batch for handler in first.handlers):
                        return self._build_batch(first)
                    return [first]
                if now >= deadline:
                    break
                self._work_available.wait(min(retry_at, deadline) - now)
            return []

    def finish_records(self, records: Iterable[Record]) -> None:
        """Remove `records`, and make ready the successors that waited only for them."""
        with self._lock:
            finished = [record for record in records if record in record.partition.unfinished]
            for record in finished:
                del record.partition.unfinished[record]
                self.buffered_bytes -= record.size + _RECORD_OVERHEAD_BYTES
                for key in record.ordering_keys:
                    if record.partition.last_record_by_key[key] is record:
                        del record.partition.last_record_by_key[key]
            for record in finished:
                for successor in record.successors:
                    successor.predecessor_count -= 1
                    if self._push_if_ready(successor):
                        self._work_available.notify()
            self.last_active_at = monotonic()
            if self.buffered_bytes < MAX_BUFFERED_BYTES:
                self._capacity_available.notify()

    def requeue_records(
        self, records: Iterable[Record], max_batch_size: int = MAX_BATCH_EVENTS
    ) -> None:
        """Make taken `records` available again, in batches of at most `max_batch_size`."""
        with self._lock:
            for record in records:
                record.max_batch_size = min(record.max_batch_size, max_batch_size)
                self._push_if_ready(record)
            self._work_available.notify(len(self._ready))

    def delay_record(self, record: Record, delay: float, attempt_seconds: float) -> None:
        """Retry `record` after `delay` seconds. Its failed attempt took `attempt_seconds`."""
        with self._lock:
            now = monotonic()
            # Slow failures leave at least half of the time to the other ordering keys.
            self._prefer_ready_until = max(self._prefer_ready_until, now + attempt_seconds)
            if record in record.partition.unfinished:
                heappush(self._delayed, (now + delay, record.arrival_index, record))
                self._work_available.notify()

    def drop_partition(self, partition: Partition) -> None:
        """Remove the records of `partition`. Workers complete those that they have taken."""
        with self._lock:
            for record in partition.unfinished:
                self.buffered_bytes -= record.size + _RECORD_OVERHEAD_BYTES
            partition.unfinished.clear()
            partition.last_record_by_key.clear()
            self._ready = [item for item in self._ready if item[-1].partition is not partition]
            self._delayed = [item for item in self._delayed if item[-1].partition is not partition]
            heapify(self._ready)
            heapify(self._delayed)

    def list_unfinished(self, partition: Partition) -> list[Record]:
        """Return the unfinished records of `partition`, in order of arrival."""
        with self._lock:
            return list(partition.unfinished)

    def wait_for_capacity(self, timeout: float) -> bool:
        """Return whether more records fit in memory, after at most `timeout` seconds."""
        with self._lock:
            return self._capacity_available.wait_for(
                lambda: self.buffered_bytes < MAX_BUFFERED_BYTES, timeout
            )

    def close(self) -> None:
        """Make `take_records()` return no more records."""
        with self._lock:
            self._is_closed = True
            self._work_available.notify_all()

    def _push_if_ready(self, record: Record) -> bool:
        if record.predecessor_count or record not in record.partition.unfinished:
            return False
        heappush(self._ready, (record.arrival_index, record))
        return True

    def _build_batch(self, first: Record) -> list[Record]:
        """Extend `first` in order, with ready records and those that wait only for the batch."""
        batch, batch_bytes, max_size = [first], first.size, first.max_batch_size
        predecessors_in_batch: Counter[Record] = Counter()
        unblocked: list[tuple[int, Record]] = []
        while True:
            for successor in batch[-1].successors:
                predecessors_in_batch[successor] += 1
                if predecessors_in_batch[successor] == successor.predecessor_count:
                    heappush(unblocked, (successor.arrival_index, successor))
            heap = self._ready
            if unblocked and (not heap or unblocked[0] < heap[0]):
                heap = unblocked
            if not heap:
                return batch
            candidate = heap[0][1]
            batch_bytes += candidate.size
            max_size = min(max_size, candidate.max_batch_size)
            if (
                len(batch) >= max_size
                or batch_bytes > MAX_BATCH_BYTES
                or candidate.handlers != first.handlers
            ):
                return batch
            batch.append(heappop(heap)[1])
