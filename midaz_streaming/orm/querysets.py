"""Keeps this package's reads away from the packages that cache querysets."""

from collections.abc import Callable
from typing import Any

from django.db.models import QuerySet

type CacheBypass = Callable[[Any], Any]

_cache_bypasses: list[CacheBypass] = []


def register_cache_bypass(bypass: CacheBypass) -> None:
    """Register a function that takes a queryset and returns one that a query cache ignores."""
    if bypass not in _cache_bypasses:
        _cache_bypasses.append(bypass)


def bypass_cache[QuerySetT: QuerySet[Any]](queryset: QuerySetT) -> QuerySetT:
    """Return a queryset that always reads from the database.

    A query cache is not invalidated by raw SQL, nor by the passing of time.
    """
    for bypass in _cache_bypasses:
        queryset = bypass(queryset)
    return queryset


def copy_plain_queryset(queryset: Any) -> QuerySet[Any]:
    """Return a plain `QuerySet` of the same rows. A subclass's methods may mutate it in place."""
    return QuerySet(queryset.model, queryset.query.chain(), queryset._db, queryset._hints)
