"""Decides which subscriptions send next, within fixed totals of requests and of bytes.

A batch belongs to one subscription and makes one request at a time. It occupies a slot in one of
two pools. The default pool serves every subscription in turn, so endpoints that hang can fill it.
The overflow pool has a short timeout and admits no endpoint that is known to be slow.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from midaz_streaming.hub.sinks.base import TIMEOUT_SECONDS

# Concurrent requests to one subscription.
MAX_CONCURRENCY = 8
POOL_SLOTS = 256
POOL_BYTES = 24 << 20
OVERFLOW_TIMEOUT_SECONDS = 2

# A batch is sized to take half of this, and releases what it has not started by then.
BATCH_SECONDS = 1
MAX_BATCH_SIZE = 50
MAX_BATCH_BYTES = 512 << 10
_MAX_FAILING_BATCH_SIZE = 10

# These keep the transaction of one claim short.
MAX_CLAIM_BATCHES = 128
MAX_CLAIM_BYTES = 8 << 20


@dataclass(eq=False)
class Pool:
    """The remaining capacity for batches that share a timeout."""

    timeout: float
    free_slots: int = POOL_SLOTS
    free_bytes: int = POOL_BYTES


@dataclass(slots=True)
class EndpointStats:
    """What this hub has observed of one subscription's endpoint."""

    batch_count: int = 0
    # The duration of the last request for each delivery in it, or None before the first.
    latency: float | None = None
    consecutive_failures: int = 0

    @property
    def is_healthy(self) -> bool:
        return self.latency is not None and not self.consecutive_failures

    @property
    def is_slow(self) -> bool:
        return self.latency is not None and self.latency > OVERFLOW_TIMEOUT_SECONDS

    @property
    def available_concurrency(self) -> int:
        return (MAX_CONCURRENCY if self.is_healthy else 1) - self.batch_count

    @property
    def batch_size(self) -> int:
        size = _MAX_FAILING_BATCH_SIZE if self.consecutive_failures else MAX_BATCH_SIZE
        if self.latency:
            size = min(size, int(BATCH_SECONDS / 2 / self.latency))
        return max(1, size)


class QueueEntry(NamedTuple):
    """A delivery that may be sent. Entries of one ordering key sort in sending order."""

    sort_order: int
    id: int
    size: int


@dataclass(slots=True)
class Backlog:
    """The sendable deliveries of one subscription, as one run of entries for each ordering key."""

    runs: list[list[QueueEntry]] = field(default_factory=list)
    # The due deliveries that were read, including those that were then blocked.
    examined_count: int = 0


class Allocation(NamedTuple):
    """Capacity for some batches of one subscription."""

    subscription_id: int
    pool: Pool
    batch_count: int
    batch_size: int

    @property
    def delivery_count(self) -> int:
        return self.batch_count * self.batch_size


class Batch(NamedTuple):
    """Deliveries to send sequentially."""

    subscription_id: int
    pool: Pool
    delivery_ids: tuple[int, ...]
    byte_count: int


class ClaimPlan(NamedTuple):
    """The batches for some allocations."""

    batches: list[Batch]
    # For each subscription that had its turn, whether it may have more due deliveries.
    has_more: dict[int, bool]


class Scheduler:
    """Tracks the pools' capacity and the order in which subscriptions get their turn."""

    def __init__(self) -> None:
        self.default_pool = Pool(TIMEOUT_SECONDS)
        self.overflow_pool = Pool(OVERFLOW_TIMEOUT_SECONDS)
        self.stats: defaultdict[int, EndpointStats] = defaultdict(EndpointStats)
        # The subscriptions that may have a due delivery, longest waiting first.
        self._waiting: dict[int, None] = {}

    def enqueue_subscriptions(self, subscription_ids: Iterable[int]) -> None:
        """Give these subscriptions a turn."""
        self._waiting.update(dict.fromkeys(subscription_ids))

    def allocate_capacity(self) -> list[Allocation]:
        """Divide the free slots among the waiting subscriptions, without reserving them."""
        ready_ids = [pk for pk in self._waiting if self.stats[pk].available_concurrency > 0]
        pool = self.default_pool
        allocations = self._allocate_slots(pool, ready_ids, MAX_CLAIM_BATCHES)
        if pool.free_slots > len(allocations) and pool.free_bytes > 0:
            return allocations
        overflow_ids = [pk for pk in ready_ids[len(allocations) :] if not self.stats[pk].is_slow]
        overflow_ids.sort(key=lambda pk: not self.stats[pk].is_healthy)
        max_slots = MAX_CLAIM_BATCHES - len(allocations)
        return allocations + self._allocate_slots(self.overflow_pool, overflow_ids, max_slots)

    def _allocate_slots(self, pool: Pool, ready_ids: list[int], max_slots: int) -> list[Allocation]:
        slot_count = min(pool.free_slots, max_slots) if pool.free_bytes > 0 else 0
        allocations = []
        for subscription_id in ready_ids[:slot_count]:
            stats = self.stats[subscription_id]
            batch_count = min(stats.available_concurrency, max(1, slot_count // len(ready_ids)))
            allocations.append(Allocation(subscription_id, pool, batch_count, stats.batch_size))
        return allocations

    def reserve_capacity(self, plan: ClaimPlan) -> None:
        """Occupy the slots of `plan`'s batches, and move its subscriptions to the back."""
        for batch in plan.batches:
            self.stats[batch.subscription_id].batch_count += 1
            batch.pool.free_slots -= 1
            batch.pool.free_bytes -= batch.byte_count
        for subscription_id, has_more in plan.has_more.items():
            del self._waiting[subscription_id]
            if has_more:
                self._waiting[subscription_id] = None

    def release_capacity(self, batch: Batch) -> None:
        """Free the slot of a batch that has ended."""
        self.stats[batch.subscription_id].batch_count -= 1
        batch.pool.free_slots += 1
        batch.pool.free_bytes += batch.byte_count


def plan_batches(allocations: Sequence[Allocation], backlogs: Mapping[int, Backlog]) -> ClaimPlan:
    """Pack each backlog into its allocation. It changes no state, so any thread may call it."""
    plan = ClaimPlan([], {})
    claim_bytes = MAX_CLAIM_BYTES
    pool_bytes = {allocation.pool: allocation.pool.free_bytes for allocation in allocations}
    for allocation in allocations:
        pool = allocation.pool
        backlog = backlogs.get(allocation.subscription_id, Backlog())
        runs = backlog.runs
        if runs and min(claim_bytes, pool_bytes[pool]) <= 0:
            continue  # It keeps its turn.
        remaining_count = sum(map(len, runs))
        # Round-robin, so that a few ordering keys are sent concurrently, the oldest first.
        for index in range(min(allocation.batch_count, len(runs))):
            max_bytes = min(claim_bytes, pool_bytes[pool], MAX_BATCH_BYTES)
            if max_bytes > 0:
                batch = _build_batch(allocation, runs[index :: allocation.batch_count], max_bytes)
                plan.batches.append(batch)
                claim_bytes -= batch.byte_count
                pool_bytes[pool] -= batch.byte_count
                remaining_count -= len(batch.delivery_ids)
        is_truncated = backlog.examined_count == allocation.delivery_count
        plan.has_more[allocation.subscription_id] = is_truncated or remaining_count > 0
    return plan


def _build_batch(allocation: Allocation, runs: Sequence[list[QueueEntry]], max_bytes: int) -> Batch:
    """Take a prefix of each run, interleaved, so that one request can carry several keys."""
    runs = runs[: allocation.batch_size]
    depth = max(map(len, runs))
    entries = [run[index] for index in range(depth) for run in runs if index < len(run)]
    delivery_ids: list[int] = []
    byte_count = 0
    for entry in entries[: allocation.batch_size]:
        if delivery_ids and byte_count + entry.size > max_bytes:
            break
        delivery_ids.append(entry.id)
        byte_count += entry.size
    return Batch(allocation.subscription_id, allocation.pool, tuple(delivery_ids), byte_count)
