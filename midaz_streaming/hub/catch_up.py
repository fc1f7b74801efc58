"""Queues a subscription's past events from Kafka, in order with its other deliveries.

The subscription sends nothing during a catch-up. Its unfinished deliveries get the lowest
`sort_order`, and each event that is read gets the next one, whether its delivery is new or was
already waiting. Deliveries that the consumer inserts meanwhile keep 0, and so come last.
"""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from confluent_kafka import KafkaException, Message
from django.db import Error, connections, reset_queries
from django.db.models import F, Max, QuerySet

from midaz_streaming.conf import conf
from midaz_streaming.consumer.records import decode_message
from midaz_streaming.contract.headers import get_topic_name
from midaz_streaming.contract.serialization import InvalidEvent
from midaz_streaming.db.sql import build_id_list
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.hub import repository
from midaz_streaming.hub.matching import EventFilter, build_deliveries, read_event_filters
from midaz_streaming.hub.models import CatchUp, Delivery, Subscription
from midaz_streaming.hub.repository import DeliveryRepository, NewDelivery, build_time
from midaz_streaming.kafka.reader import TopicReader, TopicReadError
from midaz_streaming.logs import ErrorLog
from midaz_streaming.redaction import describe_error

_LEASE_SECONDS = 30
_RETRY_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.5
_MIN_SORT_ORDER = -(2**62)


class CatchUpError(StreamingError):
    """A catch-up cannot be requested."""


class FutureTimeError(CatchUpError, ValueError):
    """The start time of a catch-up is in the future."""


class _InterruptedError(StreamingError):
    """The hub is stopping, or the catch-up was replaced, canceled or taken over."""


class KafkaHistory(NamedTuple):
    """How far back the hub's topics reach.

    Args:
        available_since: The time from which Kafka has every record, or `None` if it never had one.
        is_complete: Whether Kafka has deleted no record of these topics.
    """

    available_since: datetime | None
    is_complete: bool

    def __str__(self) -> str:
        if self.available_since is None:
            return "Kafka has no events yet."
        start = f"{self.available_since:%Y-%m-%d %H:%M:%S} UTC"
        if self.is_complete:
            return f"Kafka reaches back to its first event, at {start}."
        return f"Kafka reaches back to {start}, and has deleted earlier events."


def read_kafka_history(source: str = "") -> KafkaHistory:
    """Return how far back the topic of `source` reaches, or else all of the hub's topics."""
    if not (conf.consumer_apps and (conf.consumer_brokers or conf.brokers)):
        raise CatchUpError(
            "A catch-up needs the hub's STREAMING_BROKERS and STREAMING_CONSUMER_APPS in this "
            "process."
        )
    complete_times, truncated_times = [], []
    try:
        with _open_readers(conf.consumer_apps, source) as readers:
            for reader in readers:
                start_offsets = reader.get_start_offsets()
                first_times = _read_first_times(reader, start_offsets)
                for partition, offset in start_offsets.items():
                    if offset > 0:
                        truncated_times.append(first_times.get(partition, datetime.now(UTC)))
                    elif partition in first_times:
                        complete_times.append(first_times[partition])
    except (TopicReadError, KafkaException) as error:
        raise CatchUpError(f"Kafka could not be read: {describe_error(error)}") from error
    if truncated_times:
        return KafkaHistory(max(truncated_times), is_complete=False)
    return KafkaHistory(min(complete_times, default=None), is_complete=True)


def _read_first_times(reader: TopicReader, start_offsets: dict[int, int]) -> dict[int, datetime]:
    # A few offsets, because the first ones may be transaction markers.
    end_offsets = {
        partition: min(offset, start_offsets.get(partition, 0) + 10)
        for partition, offset in reader.get_end_offsets().items()
    }
    first_times: dict[int, datetime] = {}
    for records in reader.read_range(start_offsets, end_offsets):
        for record in records:
            record_time = datetime.fromtimestamp(record.timestamp()[1] / 1000, UTC)
            first_times.setdefault(record.partition() or 0, record_time)
    return first_times


@contextmanager
def _open_readers(sources: Sequence[str], selected_source: str) -> Iterator[list[TopicReader]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(TopicReader(get_topic_name(source), consuming=True))
            for source in sources
            if selected_source in ("", source)
        ]


def request_catch_up(subscription: Subscription, since: datetime) -> None:
    """Store a catch-up for a hub to run. An unfinished one restarts from the earlier time."""
    since_ms = max(0, int(since.timestamp() * 1000))
    if since_ms > time.time() * 1000:
        raise FutureTimeError(f"The time {since.isoformat()} is in the future.")
    using = subscription.get_database()
    with repository.lock_subscriptions(using, [subscription.id]):
        unfinished = filter_unfinished(using).filter(subscription=subscription)
        since_ms = min([since_ms, *unfinished.values_list("since", flat=True)])
        CatchUp(subscription_id=subscription.id, since=since_ms, due=0).save(using=using)


def cancel_catch_up(subscription: Subscription) -> bool:
    """End an unfinished catch-up, and return whether there was one. What it queued is sent."""
    using = subscription.get_database()
    with repository.lock_subscriptions(using, [subscription.id]):
        deleted_count, _ = filter_unfinished(using).filter(subscription=subscription).delete()
        repository.unblock_deliveries(subscription)
    return deleted_count > 0


def filter_unfinished(using: str) -> QuerySet[CatchUp]:
    """Return the catch-ups that are waiting or running."""
    return CatchUp.objects.using(using).filter(due__isnull=False)


class CatchUpWorker:
    """Runs the requested catch-ups, one at a time.

    Args:
        using: The alias of the hub's database.
        sources: The producers whose topics the hub reads.
        stop: Ends `run()`. An interrupted catch-up restarts in the next hub.
    """

    def __init__(self, using: str, sources: Sequence[str], stop: threading.Event) -> None:
        self._using = using
        self._sources = sources
        self._stop = stop
        self._repository = DeliveryRepository(using)
        self._holder = secrets.randbits(63)
        self._errors = ErrorLog()

    def run(self) -> None:
        """Poll for catch-ups until `stop` is set."""
        while not self._stop.is_set():
            reset_queries()
            try:
                if catch_up := self._lease_next():
                    self._run_leased(catch_up)
                    continue
            except Error:  # The dispatcher reports it.
                with suppress(Error):
                    connections.close_all()
            self._stop.wait(_POLL_INTERVAL_SECONDS)
        connections.close_all()

    def _lease_next(self) -> CatchUp | None:
        due = CatchUp.objects.using(self._using).filter(due__lte=build_time(self._using))
        catch_up = due.select_related("subscription").order_by("due").first()
        if catch_up is None:
            return None
        with self._repository.open_transaction(wait=True):
            is_leased = due.filter(pk=catch_up.pk, since=catch_up.since).update(
                due=build_time(self._using, _LEASE_SECONDS), holder=self._holder, event_count=0
            )
        return catch_up if is_leased else None

    def _run_leased(self, catch_up: CatchUp) -> None:
        leased = CatchUp.objects.using(self._using).filter(pk=catch_up.pk, holder=self._holder)
        try:
            self._queue_events(catch_up)
        except _InterruptedError:
            leased.update(due=0, holder=None)
        except Exception as error:  # One catch-up must not stop the hub.
            cause = describe_error(error)
            self._errors.log_error_once(
                "The catch-up of subscription %d failed: %s", catch_up.pk, cause
            )
            leased.update(
                due=build_time(self._using, _RETRY_SECONDS), holder=None, last_error=cause
            )

    def _queue_events(self, catch_up: CatchUp) -> None:
        subscription = catch_up.subscription
        tenant_filters = read_event_filters(self._using, [subscription.tenant_id])
        filters = [
            event_filter
            for event_filter in tenant_filters[subscription.tenant_id]
            if event_filter.subscription_id == subscription.id
        ]
        since = datetime.fromtimestamp(catch_up.since / 1000, UTC)
        with _open_readers(self._sources, subscription.source) as readers:
            self._wait_for_hub(subscription, readers)
            sort_orders = self._reorder_unfinished(subscription)
            for reader in readers:
                start_offsets = reader.get_offsets_for_time(since)
                for records in reader.read_range(start_offsets, reader.get_end_offsets()):
                    deliveries = self._match_records(records, subscription.tenant_id, filters)
                    with self._renew_lease(subscription) as leased:
                        self._store_deliveries(deliveries, sort_orders)
                        leased.update(event_count=F("event_count") + len(deliveries))
        with self._renew_lease(subscription) as leased:
            repository.unblock_deliveries(subscription)
            leased.update(due=None, holder=None, last_error="")

    def _wait_for_hub(self, subscription: Subscription, readers: list[TopicReader]) -> None:
        """Wait until the consumer has read every existing record, and no request is in flight.

        Otherwise an event could be queued twice, or an older one behind the catch-up's.
        """
        for reader in readers:
            start_offsets, end_offsets = reader.get_start_offsets(), reader.get_end_offsets()
            while True:
                # A reader keeps the client of each call open until it is closed.
                with TopicReader(reader.topic, consuming=True) as group_reader:
                    committed_offsets = group_reader.get_committed_offsets(conf.hub_group)
                if all(
                    max(committed_offsets.get(partition, 0), start_offsets.get(partition, 0)) >= end
                    for partition, end in end_offsets.items()
                ):
                    break
                self._sleep_with_lease(subscription)
        while repository.has_leased_deliveries(subscription):
            self._sleep_with_lease(subscription)

    def _sleep_with_lease(self, subscription: Subscription) -> None:
        self._stop.wait(_POLL_INTERVAL_SECONDS)
        with self._renew_lease(subscription):
            pass

    def _reorder_unfinished(self, subscription: Subscription) -> Iterator[int]:
        """Move the unfinished deliveries to the front, and return the sort orders that follow."""
        deliveries = Delivery.objects.using(self._using)
        unfinished = deliveries.filter(subscription=subscription, finished_at=0)
        with self._renew_lease(subscription):
            last = unfinished.filter(sort_order__lt=0).aggregate(last=Max("sort_order"))["last"]
            sort_orders = count((last or _MIN_SORT_ORDER) + 1)
            unfinished.filter(sort_order=0).update(sort_order=next(sort_orders))
        return sort_orders

    def _match_records(
        self, records: list[Message], tenant_id: str, filters: list[EventFilter]
    ) -> list[NewDelivery]:
        events = []
        for record in records:
            with suppress(InvalidEvent):  # The consumer has dead-lettered it.
                event = decode_message(record)
                if event.tenant_id == tenant_id and event.source in self._sources:
                    events.append(event)
        deliveries: dict[str, NewDelivery] = {}
        with self._repository.open_transaction(wait=True):
            for delivery in build_deliveries(self._using, events, {tenant_id: filters}):
                deliveries.setdefault(delivery.message_id, delivery)
        return list(deliveries.values())

    def _store_deliveries(self, deliveries: list[NewDelivery], sort_orders: Iterator[int]) -> None:
        rows = Delivery.objects.using(self._using)
        unfinished = rows.filter(
            ordering_key__in=build_id_list({delivery.ordering_key for delivery in deliveries}),
            finished_at=0,
            message_id__in=[delivery.message_id for delivery in deliveries],
        )
        existing_ids = dict(unfinished.values_list("message_id", "id"))
        new_deliveries, reordered = [], []
        for delivery, sort_order in zip(deliveries, sort_orders, strict=False):
            if delivery.message_id in existing_ids:
                reordered.append(
                    Delivery(id=existing_ids[delivery.message_id], sort_order=sort_order)
                )
            else:
                new_deliveries.append(delivery._replace(sort_order=sort_order))
        repository.insert_deliveries(self._using, new_deliveries)
        rows.bulk_update(reordered, ["sort_order"], batch_size=100)

    @contextmanager
    def _renew_lease(self, subscription: Subscription) -> Iterator[QuerySet[CatchUp]]:
        """Lock the subscription and extend the lease, or raise `_InterruptedError`."""
        leased = CatchUp.objects.using(self._using).filter(pk=subscription.id, holder=self._holder)
        with (
            self._repository.open_transaction(wait=True),
            repository.lock_subscriptions(self._using, [subscription.id]),
        ):
            if self._stop.is_set() or not leased.update(
                due=build_time(self._using, _LEASE_SECONDS)
            ):
                raise _InterruptedError
            yield leased
