"""The queue of deliveries: inserts, leases, ordering, history and operators' changes.

Every change to a subscription's queue except an insert holds the lock on the subscription's row.
Under that lock, a delivery that is not the first unfinished one of its ordering key is marked
`BLOCKED`, and finishing a delivery unblocks the next. So a failing key is not scanned repeatedly.
"""

import random
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from itertools import batched
from typing import Any, NamedTuple

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import BigIntegerField, Count, F, Max, Q, QuerySet
from django.db.models.expressions import RawSQL

from midaz_streaming.db import sql
from midaz_streaming.db.clock import build_time_sql
from midaz_streaming.db.grouped import select_first_rows
from midaz_streaming.db.queues import open_queue_transaction
from midaz_streaming.hub.encryption import encrypt_repeated_text, get_cipher
from midaz_streaming.hub.models import BLOCKED, Attempt, CatchUp, Delivery, FeedEntry, Subscription
from midaz_streaming.hub.scheduler import MAX_BATCH_SIZE, Backlog, QueueEntry
from midaz_streaming.hub.sinks import PULL, Message, Result
from midaz_streaming.outbox.table import get_outbox_table

LEASE_SECONDS = 10
MAX_BACKOFF_SECONDS = 3600
RETENTION = timedelta(days=7)
PRUNE_BATCH_SIZE = 5000
# A delivery keeps its first attempt and its latest ones, up to this many in all.
MAX_ATTEMPTS_KEPT = 50

# Larger statements cost more CPU for each row, because each copy of one allocates new pages.
_MAX_INSERT_BYTES = 256 << 10
_DELIVERIES = Delivery._meta.db_table
_SUBSCRIPTIONS = Subscription._meta.db_table
_ATTEMPT_COLUMNS = frozendict(
    delivery_id="bigint",
    number="integer",
    started_at="bigint",
    duration_ms="integer",
    status="integer",
    succeeded="boolean",
    result="text",
    endpoint="text",
    response="text",
)


class NewDelivery(NamedTuple):
    """The columns of a delivery to insert."""

    subscription_id: int
    ordering_key: int
    sort_order: int
    event_id: str
    event_key: str
    source: str
    subject: str
    message_id: str
    body: bytes


_DELIVERY_COLUMNS = frozendict(
    zip(NewDelivery._fields, ["bigint"] * 3 + ["text"] * 5 + ["bytea"], strict=True)
)


class AttemptReport(NamedTuple):
    """The result of one request, which has not been stored yet."""

    subscription: Subscription
    delivery_id: int
    number: int
    started_at: float
    duration: float
    result: Result


def build_time(using: str, offset_seconds: float = 0) -> RawSQL:
    """Return the database's time plus `offset_seconds`, in milliseconds, as an expression."""
    return RawSQL(build_time_sql(connections[using], offset_seconds), (), BigIntegerField())


def compute_backoff(failure_count: int) -> float:
    """Return a delay that doubles from one second to an hour, less a jitter of up to half."""
    return min(1 << min(failure_count, 12), MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)


def insert_deliveries(using: str, deliveries: Sequence[NewDelivery]) -> None:
    """Insert `deliveries` in order, due now."""
    connection = connections[using]
    now = build_time_sql(connection)
    for batch in sql.batch_by_size(
        deliveries, lambda delivery: len(delivery.body), max_count=500, max_bytes=_MAX_INSERT_BYTES
    ):
        sql.insert_rows(
            connection,
            _DELIVERIES,
            _DELIVERY_COLUMNS,
            batch,
            expressions={"created": now, "due": now},
            is_unicode=get_outbox_table(using).stores_unicode,
        )


@contextmanager
def lock_subscriptions(using: str, subscription_ids: Iterable[int]) -> Iterator[None]:
    """Open a transaction, and wait for the locks of these subscriptions."""
    subscriptions = Subscription.objects.using(using)
    with transaction.atomic(using):
        # An UPDATE, because SQLite has no SELECT FOR UPDATE.
        locked = subscriptions.filter(id__in=sql.build_id_list(subscription_ids))
        locked.update(paused_until=F("paused_until"))
        yield


def filter_sendable(using: str) -> QuerySet[Subscription]:
    """Return the subscriptions that are not disabled, paused or catching up."""
    return Subscription.objects.using(using).filter(
        enabled=True, paused_until__lte=build_time(using), catch_up__due__isnull=True
    )


def make_deliveries_due(subscription: Subscription) -> int:
    """End the backoff of a locked subscription's deliveries, and count the pending ones."""
    using = subscription.get_database()
    pending = Delivery.objects.using(using).filter(subscription=subscription, due__isnull=False)
    pending.filter(due__gt=build_time(using), holder=None).update(due=build_time(using))
    return pending.count()


def unblock_deliveries(subscription: Subscription) -> None:
    """Have the order checked again, since a blocked delivery may now be the first of its key."""
    using = subscription.get_database()
    blocked = Delivery.objects.using(using).filter(subscription=subscription, due=BLOCKED)
    blocked.update(due=build_time(using))


def has_leased_deliveries(subscription: Subscription) -> bool:
    """Return whether a hub holds an unexpired lease on a delivery of `subscription`."""
    using = subscription.get_database()
    deliveries = Delivery.objects.using(using).filter(subscription=subscription)
    lease_range = build_time(using), build_time(using, LEASE_SECONDS)
    return deliveries.filter(holder__isnull=False, due__range=lease_range).exists()


def replay_deliveries(deliveries: QuerySet[Delivery]) -> dict[int, int]:
    """Make those that no hub is sending due now, and count them by subscription id."""
    with _lock_unleased(deliveries) as (unleased, counts):
        unleased.update(due=build_time(deliveries.db), holder=None, finished_at=0)
        subscriptions = Subscription.objects.using(deliveries.db)
        subscriptions.filter(id__in=sql.build_id_list(counts)).update(paused_until=0)
    return counts


def skip_deliveries(deliveries: QuerySet[Delivery]) -> dict[int, int]:
    """Finish those that are unfinished and unleased, and count them by subscription id."""
    repository = DeliveryRepository(deliveries.db)
    with _lock_unleased(deliveries.filter(finished_at=0)) as (unleased, counts):
        for ids in batched(unleased.values_list("id", flat=True), sql.BATCH_SIZE, strict=False):
            repository.finish_deliveries(ids, delivered=False)
            repository.unblock_successors(ids, counts)
    return counts


@contextmanager
def _lock_unleased(
    deliveries: QuerySet[Delivery],
) -> Iterator[tuple[QuerySet[Delivery], dict[int, int]]]:
    deliveries = deliveries.order_by()
    subscription_ids = deliveries.values_list("subscription", flat=True).distinct()
    with lock_subscriptions(deliveries.db, list(subscription_ids)):
        unleased = deliveries.filter(Q(holder=None) | Q(due__lte=build_time(deliveries.db)))
        yield unleased, dict(unleased.values_list("subscription").annotate(Count("id")))


class DeliveryRepository:
    """One worker's access to the queue. Methods that write need the subscriptions' locks."""

    def __init__(self, using: str) -> None:
        self.using = using
        self._holder = secrets.randbits(63)

    @property
    def connection(self) -> BaseDatabaseWrapper:
        """The current thread's connection."""
        return connections[self.using]

    def open_transaction(self, *, wait: bool = False) -> AbstractContextManager[None]:
        """Open a READ COMMITTED transaction with the planner settings of a queue."""
        return open_queue_transaction(self.connection, wait=wait, set_isolation=True)

    def try_locks(self, subscription_ids: Collection[int]) -> set[int]:
        """Lock subscriptions, and return the ids of those that exist and were not busy."""
        # On MySQL, each insert of a delivery holds a conflicting lock, so skipping would starve.
        can_skip = self.connection.features.has_select_for_no_key_update
        subscriptions = Subscription.objects.using(self.using)
        subscriptions = subscriptions.filter(id__in=sql.build_id_list(subscription_ids))
        locked = subscriptions.select_for_update(no_key=can_skip, skip_locked=can_skip)
        return set(locked.values_list("id", flat=True))

    def list_subscriptions_with_work(self) -> list[int]:
        """Return the ids of the push subscriptions that have a due delivery."""
        first_due = (
            f"SELECT MIN(due) FROM {_DELIVERIES} WHERE subscription_id = {_SUBSCRIPTIONS}.id"
        )
        subscriptions = self._filter_push().alias(
            first_due=RawSQL(first_due, (), BigIntegerField())
        )
        subscriptions = subscriptions.filter(first_due__lte=build_time(self.using))
        return list(subscriptions.values_list("id", flat=True))

    def read_sendable(self, subscription_ids: Collection[int]) -> list[Subscription]:
        """Return those of these subscriptions that a hub may send to now."""
        return list(self._filter_push().filter(id__in=sql.build_id_list(subscription_ids)))

    def has_unattempted_work(self, excluded_ids: Collection[int]) -> bool:
        """Return whether a catch-up, or a working push subscription's delivery, has not failed."""
        # First, since a catch-up that finishes leaves deliveries.
        if CatchUp.objects.using(self.using).filter(due__isnull=False, last_error="").exists():
            return True
        subscriptions = Subscription.objects.using(self.using).exclude(sink=PULL)
        subscriptions = subscriptions.exclude(id__in=excluded_ids)
        return subscriptions.filter(
            enabled=True, failing_since=None, deliveries__due__lt=BLOCKED, deliveries__attempts=0
        ).exists()

    def read_backlogs(
        self, limits: Mapping[int, int], max_run_length: int = MAX_BATCH_SIZE
    ) -> dict[int, Backlog]:
        """Return what each subscription may send next, and block the deliveries that must wait.

        Args:
            limits: Maps each subscription's id to the number of due deliveries to examine.
            max_run_length: The most deliveries to return for one ordering key.
        """
        # `shared_key` is NULL for a delivery that is the only unfinished one of its key.
        candidates = select_first_rows(
            self.connection,
            "SELECT subscription_id, sort_order, id, LENGTH(body) AS size, ("
            f"SELECT other.ordering_key FROM {_DELIVERIES} other WHERE own.finished_at = 0 "
            "AND other.ordering_key = own.ordering_key AND other.finished_at = 0 "
            f"AND other.id <> own.id LIMIT 1) AS shared_key FROM {_DELIVERIES} own "
            f"WHERE subscription_id = {{group}} AND due <= {self._now_sql} "
            "ORDER BY due, id LIMIT {limit}",
            limits,
        )
        shared_keys = {row[-1] for row in candidates} - {None}
        runs = self._read_runs(dict.fromkeys(shared_keys, max_run_length))
        sendable_ids = {entry.id for run in runs.values() for entry in run}
        backlogs = {subscription_id: Backlog() for subscription_id in limits}
        blocked_ids = []
        for subscription_id, sort_order, delivery_id, size, shared_key in candidates:
            backlog = backlogs[subscription_id]
            backlog.examined_count += 1
            if shared_key is None:
                backlog.runs.append([QueueEntry(sort_order, delivery_id, size)])
            elif delivery_id not in sendable_ids:
                blocked_ids.append(delivery_id)
            elif shared_key in runs:
                backlog.runs.append(runs.pop(shared_key))
        self._update_rows(blocked_ids, f"due = {BLOCKED}, holder = NULL")
        return backlogs

    def _read_runs(self, limits: Mapping[int, int]) -> dict[int, list[QueueEntry]]:
        """Return, for each ordering key, the longest prefix of its queue that may be sent now."""
        rows = select_first_rows(
            self.connection,
            "SELECT ordering_key, sort_order, id, LENGTH(body) AS size, attempts, "
            f"(due <= {self._now_sql} OR due = {BLOCKED}) AS is_available FROM {_DELIVERIES} "
            "WHERE ordering_key = {group} AND finished_at = 0 "
            "ORDER BY sort_order, id LIMIT {limit}",
            limits,
        )
        runs = defaultdict(list)
        ended_keys = set()
        for key, sort_order, delivery_id, size, attempts, is_available in sorted(rows):
            if is_available and key not in ended_keys:
                runs[key].append(QueueEntry(sort_order, delivery_id, size))
            # A retry is likely to fail again, so its successors are not leased with it.
            if attempts or not is_available:
                ended_keys.add(key)
        return runs

    def lease_deliveries(self, delivery_ids: Sequence[int]) -> dict[int, Message]:
        """Lease deliveries that `read_backlogs()` returned in this transaction, and read them."""
        expiry = build_time_sql(self.connection, LEASE_SECONDS)
        self._update_rows(delivery_ids, f"due = {expiry}, holder = {self._holder}")
        columns = "id, attempts, source, event_id, event_key, body, ordering_key"
        return {
            row[0]: Message._make((*row[:5], bytes(row[5]), row[6]))
            for row in self._select_rows(columns, delivery_ids)
        }

    def renew_leases(self, delivery_ids: Collection[int]) -> None:
        """Extend the leases that this worker still holds on these deliveries."""
        expiry = build_time_sql(self.connection, LEASE_SECONDS)
        self._update_rows(delivery_ids, f"due = {expiry}", condition=f"holder = {self._holder}")

    def release_leases(self, delivery_ids: Collection[int]) -> None:
        """Make deliveries that this worker leased, and did not attempt, due again."""
        assignments = f"due = {self._now_sql}, holder = NULL"
        self._update_rows(delivery_ids, assignments, condition=f"holder = {self._holder}")

    def store_attempts(self, reports: Sequence[AttemptReport]) -> set[int]:
        """Store results and history, and return the subscriptions that had a delivery unblocked."""
        # A report is dropped if its delivery was deleted, or leased again during a stall.
        reports_by_attempt = {(report.delivery_id, report.number): report for report in reports}
        leased = self._select_rows(
            "id, attempts + 1",
            [report.delivery_id for report in reports],
            condition=f"holder = {self._holder}",
        )
        reports = [reports_by_attempt[key] for key in leased if key in reports_by_attempt]
        delivered, failed = defaultdict(list), defaultdict(list)
        for _, delivery_id, number, _, _, result in reports:
            if result.delivered:
                delivered[result.text].append(delivery_id)
            else:
                failed[result.text, result.final, number].append(delivery_id)
        counted = "holder = NULL, attempts = attempts + 1, last_error = %s"
        for text, ids in delivered.items():
            finished = f"due = NULL, delivered = TRUE, finished_at = {self._now_sql}"
            self._update_rows(ids, f"{finished}, {counted}", [text])
        for (text, final, number), ids in failed.items():
            due = "NULL" if final else build_time_sql(self.connection, compute_backoff(number - 1))
            self._update_rows(ids, f"due = {due}, delivered = FALSE, {counted}", [text])
        self._insert_attempts(reports)
        return self.unblock_successors(
            [delivery_id for ids in delivered.values() for delivery_id in ids],
            {report.subscription.id for report in reports},
        )

    def _insert_attempts(self, reports: Sequence[AttemptReport]) -> None:
        cipher = get_cipher()
        rows = []
        expired = defaultdict(list)
        for subscription, delivery_id, number, started_at, duration, result in reports:
            rows.append(
                (
                    delivery_id,
                    number,
                    int(started_at * 1000),
                    round(duration * 1000),
                    result.status,
                    result.delivered,
                    result.text,
                    encrypt_repeated_text(subscription.endpoint, cipher),
                    encrypt_repeated_text(result.response.decode(errors="replace"), cipher),
                )
            )
            if number > MAX_ATTEMPTS_KEPT:
                expired[number - MAX_ATTEMPTS_KEPT + 1].append(delivery_id)
        for batch in batched(rows, 500, strict=False):
            sql.insert_rows(self.connection, Attempt._meta.db_table, _ATTEMPT_COLUMNS, batch)
        for number, ids in expired.items():
            attempts = Attempt.objects.using(self.using)
            attempts.filter(delivery__in=sql.build_id_list(ids), number=number).delete()

    def finish_deliveries(self, delivery_ids: Collection[int], *, delivered: bool) -> None:
        """Mark deliveries as delivered or as skipped, without an attempt."""
        assignments = f"due = NULL, holder = NULL, finished_at = {self._now_sql}, delivered = %s"
        self._update_rows(delivery_ids, assignments, [delivered])

    def unblock_successors(
        self, finished_ids: Collection[int], subscription_ids: Collection[int]
    ) -> set[int]:
        """Make the next delivery of each finished one's key due, and return their subscriptions."""
        if not finished_ids:
            return set()
        any_blocked = (
            f"EXISTS (SELECT 1 FROM {_DELIVERIES} blocked WHERE blocked.due = {BLOCKED} "
            f"AND blocked.subscription_id {self._build_condition(subscription_ids)})"
        )
        rows = self._select_rows(
            f"subscription_id, (SELECT successor.id FROM {_DELIVERIES} successor "
            "WHERE successor.ordering_key = own.ordering_key AND successor.finished_at = 0 "
            "ORDER BY successor.sort_order, successor.id LIMIT 1)",
            finished_ids,
            condition=any_blocked,
        )
        successors = {
            successor_id: subscription_id for subscription_id, successor_id in rows if successor_id
        }
        self._update_rows(successors, f"due = {self._now_sql}", condition=f"due = {BLOCKED}")
        return set(successors.values())

    def prune_deliveries(self) -> int:
        """Delete one batch of the deliveries that finished over `RETENTION` ago, and count it."""
        cutoff = build_time(self.using, -RETENTION.total_seconds())
        expired = Delivery.objects.using(self.using).filter(
            finished_at__gt=0, finished_at__lt=cutoff, due=None
        )
        entries = FeedEntry.objects.using(self.using)
        with self.open_transaction():
            oldest = expired.order_by("finished_at").values_list("id", flat=True)
            ids = sql.build_id_list(oldest[:PRUNE_BATCH_SIZE])
            # A feed loses only a prefix, so that a gap always means that a cursor has expired.
            positions = (
                entries.filter(delivery__in=ids).values_list("feed").annotate(Max("position"))
            )
            for feed_id, position in positions:
                entries.filter(feed=feed_id, position__lte=position).delete()
            return expired.filter(id__in=ids).only("id").delete()[0]

    @property
    def _now_sql(self) -> str:
        return build_time_sql(self.connection)

    def _filter_push(self) -> QuerySet[Subscription]:
        return filter_sendable(self.using).exclude(sink=PULL)

    def _build_condition(self, ids: Collection[int]) -> str:
        return sql.build_in_condition(self.connection, list(ids))[0]

    def _select_rows(
        self, columns: str, ids: Collection[int], condition: str = "TRUE"
    ) -> list[Any]:
        if not ids:
            return []
        where = f"own.id {self._build_condition(ids)} AND {condition}"
        return sql.execute_sql(
            self.connection, f"SELECT {columns} FROM {_DELIVERIES} own WHERE {where}"
        )

    def _update_rows(
        self,
        ids: Collection[int],
        assignments: str,
        params: Sequence[object] = (),
        condition: str = "TRUE",
    ) -> None:
        if ids:
            where = f"id {self._build_condition(ids)} AND {condition}"
            statement = f"UPDATE {_DELIVERIES} SET {assignments} WHERE {where}"
            sql.execute_and_count(self.connection, statement, params)
