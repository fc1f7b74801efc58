"""The feed of a pull subscription.

Delivery ids are allocated before their transactions commit, so a cursor over ids could pass a row
that commits later. A reader therefore numbers the committed deliveries itself, under the
subscription's lock, and the cursor is that position.
"""

from typing import NamedTuple

from django.db.models.functions import Length

from midaz_streaming.db import sql
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.hub import repository
from midaz_streaming.hub.models import Delivery, Feed, FeedEntry, Subscription
from midaz_streaming.hub.repository import DeliveryRepository

# A page has at least one event, whatever its size.
MAX_PAGE_BYTES = 4 << 20
_ENTRY_COLUMNS = frozendict(feed_id="bigint", position="bigint", delivery_id="bigint")


class UnknownCursorError(StreamingError):
    """The cursor is beyond the end of the feed."""


class ExpiredCursorError(StreamingError):
    """Events that follow the cursor have been deleted."""

    def __init__(self) -> None:
        super().__init__(
            f"Events after this cursor were deleted {repository.RETENTION.days} days after they "
            "were first read. Read without a cursor, or replay the subscription."
        )


class FeedPage(NamedTuple):
    """Structured CloudEvents, and the position of the last one."""

    bodies: list[bytes]
    position: int
    has_more: bool


def read_page(subscription: Subscription, position: int | None, limit: int) -> FeedPage:
    """Return up to `limit` events after `position`, or from the oldest that is retained."""
    using = subscription.get_database()
    queue = DeliveryRepository(using)
    entries = FeedEntry.objects.using(using).filter(feed=subscription.id).order_by("position")
    with queue.open_transaction(wait=True), repository.lock_subscriptions(using, [subscription.id]):
        feed, _ = Feed.objects.using(using).get_or_create(subscription=subscription)
        if position is None:
            first_position = entries.values_list("position", flat=True).first()
            position = first_position - 1 if first_position else feed.last_position
        if position > feed.last_position:
            raise UnknownCursorError("The cursor is beyond the end of this subscription's events.")
        missing_count = position + limit - feed.last_position
        has_more = missing_count <= 0 or _append_entries(queue, feed, missing_count)
        following = entries.filter(position__gt=position)
        rows = list(following.values_list("position", "delivery_id")[:limit])
        if position < feed.last_position and (not rows or rows[0][0] != position + 1):
            raise ExpiredCursorError
        bodies = _read_bodies(using, [delivery_id for _, delivery_id in rows])
    return FeedPage(bodies, position + len(bodies), has_more or len(bodies) < len(rows))


def _append_entries(queue: DeliveryRepository, feed: Feed, limit: int) -> bool:
    """Number up to `limit` due deliveries, and return whether there may be more."""
    if not repository.filter_sendable(queue.using).filter(id=feed.pk).exists():
        return False
    backlog = queue.read_backlogs({feed.pk: limit}, max_run_length=limit)[feed.pk]
    available = sorted(entry for run in backlog.runs for entry in run)
    delivery_ids = [entry.id for entry in available[:limit]]
    if delivery_ids:
        positions = enumerate(delivery_ids, start=feed.last_position + 1)
        rows = [(feed.pk, position, delivery_id) for position, delivery_id in positions]
        sql.insert_rows(queue.connection, FeedEntry._meta.db_table, _ENTRY_COLUMNS, rows)
        feed.last_position += len(rows)
        feed.save(update_fields=["last_position"])
        queue.finish_deliveries(delivery_ids, delivered=True)
        queue.unblock_successors(delivery_ids, [feed.pk])
    return limit in (backlog.examined_count, len(delivery_ids))


def _read_bodies(using: str, delivery_ids: list[int]) -> list[bytes]:
    """Return the bodies of the first deliveries that fit in `MAX_PAGE_BYTES`."""
    deliveries = Delivery.objects.using(using)
    selected = deliveries.filter(id__in=sql.build_id_list(delivery_ids))
    sizes = dict(selected.values_list("id", Length("body")))
    if len(sizes) < len(set(delivery_ids)):  # A hub is pruning them.
        raise ExpiredCursorError
    batches = sql.batch_by_size(
        delivery_ids, sizes.__getitem__, max_count=len(delivery_ids), max_bytes=MAX_PAGE_BYTES
    )
    page_ids = next(batches, [])
    bodies = dict(deliveries.filter(id__in=sql.build_id_list(page_ids)).values_list("id", "body"))
    return [bytes(bodies[delivery_id]) for delivery_id in page_ids]
