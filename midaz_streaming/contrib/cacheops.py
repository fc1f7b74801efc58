"""django-cacheops: this package's queries bypass the cache."""

from functools import cache
from typing import Any

from midaz_streaming.orm.querysets import register_cache_bypass


@cache
def install_integration() -> None:
    """Register the bypass."""
    register_cache_bypass(_disable_cache)


def _disable_cache(queryset: Any) -> Any:
    # django-cacheops adds the method in its own `ready()`, which may run after this package's.
    return queryset.nocache() if hasattr(queryset, "nocache") else queryset
