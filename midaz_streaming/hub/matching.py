"""Stores one delivery for each subscription that an event matches."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from django.db import router, transaction
from django.db.models import TextField
from django.db.models.expressions import RawSQL
from django.db.models.functions import Cast

from midaz_streaming import telemetry
from midaz_streaming.conf import conf
from midaz_streaming.consumer.groups import ConsumerGroup
from midaz_streaming.consumer.registry import Handler, HandlerRegistry
from midaz_streaming.contract import catalog
from midaz_streaming.contract.event import Event
from midaz_streaming.db import sql
from midaz_streaming.hub.models import (
    Delivery,
    KnownTenant,
    Reversal,
    Subscription,
    escape_text,
    hash_text,
    normalize_patterns,
)
from midaz_streaming.hub.ordering import compute_delivery_key, resolve_ordering_keys
from midaz_streaming.hub.repository import NewDelivery, insert_deliveries
from midaz_streaming.hub.sinks.signing import compute_message_id

_MAX_CACHED_TENANTS = 100_000


class EventFilter(NamedTuple):
    """The columns of a subscription that select among its tenant's events."""

    subscription_id: int
    source: str
    event_types_json: str

    def matches_event(self, source: str, event_key: str) -> bool:
        """Return whether the subscription selects an event of its tenant."""
        return self.source in ("", source) and _matches_key(event_key, self.event_types_json)


class Matcher:
    """The hub's handler. It runs in the inbox's transaction, on the events of any tenants.

    Args:
        using: The alias of the hub's database.
        on_stored: Called after the commit with the subscriptions that have new deliveries.
    """

    def __init__(self, using: str, on_stored: Callable[[set[int]], object] | None = None) -> None:
        self.using = using
        self.tenantless_count = 0
        self._on_stored = on_stored
        self._known_tenants: set[str] = set()

    def __call__(self, events: list[Event]) -> None:
        tenant_events = [event for event in events if event.tenant_id.strip()]
        if tenantless_count := len(events) - len(tenant_events):
            transaction.on_commit(partial(self._count_tenantless, tenantless_count), self.using)
        tenant_ids = {event.tenant_id for event in tenant_events}
        self._store_tenants(tenant_ids - self._known_tenants)
        filters = read_event_filters(self.using, tenant_ids)
        deliveries = build_deliveries(self.using, tenant_events, filters)
        # A stable sort, which clusters each subscription's rows and keeps their order.
        deliveries.sort(key=lambda delivery: delivery.subscription_id)
        insert_deliveries(self.using, deliveries)
        if deliveries and self._on_stored:
            subscription_ids = {delivery.subscription_id for delivery in deliveries}
            transaction.on_commit(partial(self._on_stored, subscription_ids), self.using)

    def _store_tenants(self, tenant_ids: set[str]) -> None:
        if not tenant_ids:
            return
        # Sorted, so that two hubs cannot deadlock.
        tenants = [KnownTenant(hash_text(name), escape_text(name)) for name in sorted(tenant_ids)]
        KnownTenant.objects.using(self.using).bulk_create(tenants, ignore_conflicts=True)
        if len(self._known_tenants) > _MAX_CACHED_TENANTS:
            self._known_tenants.clear()
        transaction.on_commit(partial(self._known_tenants.update, tenant_ids), self.using)

    def _count_tenantless(self, count: int) -> None:
        self.tenantless_count += count
        telemetry.increment_counter("streaming_hub_tenantless_total", count)


def read_event_filters(using: str, tenant_ids: Iterable[str]) -> dict[str, list[EventFilter]]:
    """Group these tenants' filters by the stored tenant id, since a collation may ignore case."""
    in_list = RawSQL(*sql.build_in_list(list(tenant_ids)))
    subscriptions = Subscription.objects.using(using).filter(tenant_id__in=in_list)
    filters = defaultdict(list)
    for tenant_id, *columns in subscriptions.values_list(
        "tenant_id", "id", "source", Cast("event_types", TextField())
    ):
        filters[tenant_id].append(EventFilter._make(columns))
    return filters


def build_deliveries(
    using: str, events: Sequence[Event], filters: Mapping[str, Sequence[EventFilter]]
) -> list[NewDelivery]:
    """Return the deliveries of `events`, in order, and store the keys of their reversals.

    Args:
        using: The alias of the hub's database.
        events: The events, in their topic's order.
        filters: The filters of each event's tenant, by tenant id.
    """
    ordering_keys = resolve_ordering_keys(events, Reversal.objects.using(using))
    deliveries = []
    for event, ordering_key in zip(events, ordering_keys, strict=True):
        deliveries += _match_event(event, ordering_key, filters[event.tenant_id])
    return deliveries


def _match_event(
    event: Event, ordering_key: int, filters: Sequence[EventFilter]
) -> list[NewDelivery]:
    source, event_key = event.source, event.key
    subscription_ids = [
        event_filter.subscription_id
        for event_filter in filters
        if event_filter.matches_event(source, event_key)
    ]
    if not subscription_ids:
        return []
    columns = (
        event.id,
        event_key,
        source,
        escape_text(event.subject),
        compute_message_id(source, event.id),
        event.structured(),
    )
    return [
        NewDelivery(pk, compute_delivery_key(ordering_key, pk), 0, *columns)
        for pk in subscription_ids
    ]


@lru_cache(maxsize=4096)
def _matches_key(event_key: str, event_types_json: str) -> bool:
    patterns = normalize_patterns(json.loads(event_types_json))
    return catalog.matches_patterns(event_key.lower(), patterns)


def build_consumer_group(matcher: Matcher | None = None) -> ConsumerGroup:
    """Return the hub's consumer group, for its own consumer or for replaying its dead letters."""
    matcher = matcher or Matcher(router.db_for_write(Delivery))
    registry = HandlerRegistry()
    registry.handlers.append(Handler(matcher, ("*",), None, None, batch=True, forwards=True))
    return ConsumerGroup(conf.hub_group, registry, matcher.using)
