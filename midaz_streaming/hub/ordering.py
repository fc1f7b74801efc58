"""Resolves the ordering keys of events, across chains of reversals.

A reversal names only its parent, which may be a reversal too, and a custom event names only its
subject. So the hub stores the key of each reversal that it reads, even if no subscription matches.
"""

from collections.abc import Sequence
from hashlib import blake2b

from django.db.models import QuerySet

from midaz_streaming.contract.event import Event
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.ordering import TRANSACTION_RESOURCE, OrderingKey, list_ordering_keys
from midaz_streaming.db.sql import build_id_list
from midaz_streaming.hub.models import Reversal


def resolve_ordering_keys(events: Sequence[Event], reversals: QuerySet[Reversal]) -> list[int]:
    """Return the hash of each event's ordering key, and store the keys of the new reversals.

    Args:
        events: The events, in their topic's order.
        reversals: All rows of `Reversal`, in the hub's database.
    """
    keys = []
    # The index and the hash of the own subject of each event that may be about a reversal.
    unresolved: list[tuple[int, int]] = []
    for index, event in enumerate(events):
        own_key, *parent_keys = list_ordering_keys(event)
        own_hash = _hash_key(event.source, own_key)
        keys.append(_hash_key(event.source, parent_keys[0]) if parent_keys else own_hash)
        if parent_keys or (
            own_key.resource == TRANSACTION_RESOURCE and event.key not in STATUS_AFTER
        ):
            unresolved.append((index, own_hash))
    if not unresolved:
        return keys
    stored = reversals.filter(id__in=build_id_list(keys[index] for index, _ in unresolved))
    root_keys = dict(stored.values_list("id", "root_key"))
    new_rows = {}
    for index, own_hash in unresolved:
        is_reversal = keys[index] != own_hash
        keys[index] = root_keys.get(keys[index], keys[index])
        if is_reversal:
            root_keys[own_hash] = keys[index]
            new_rows[own_hash] = reversals.model(id=own_hash, root_key=keys[index])
    # Sorted, so that two hubs cannot deadlock.
    reversals.bulk_create([new_rows[pk] for pk in sorted(new_rows)], ignore_conflicts=True)
    return keys


def compute_delivery_key(ordering_key: int, subscription_id: int) -> int:
    """Return the `Delivery.ordering_key` of an event's `ordering_key` for one subscription."""
    return ordering_key ^ subscription_id


def _hash_key(source: str, key: OrderingKey) -> int:
    digest = blake2b("\n".join((source, *key)).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
