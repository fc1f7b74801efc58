"""django-cachalot: this package's queries bypass the cache."""

from functools import cache
from typing import Any

from django.core.exceptions import FullResultSet
from django.db.models import Lookup, QuerySet
from django.db.models.functions import Now

from midaz_streaming.orm.querysets import register_cache_bypass


@cache
def install_integration() -> None:
    """Register the bypass."""
    register_cache_bypass(_mark_uncacheable)


def _mark_uncacheable(queryset: QuerySet[Any]) -> QuerySet[Any]:
    """Add a condition with `Now`, because django-cachalot caches no query that has one."""
    return queryset.filter(_AlwaysTrue(Now(), Now()))


class _AlwaysTrue(Lookup):
    """A condition that compiles to no SQL."""

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        raise FullResultSet
