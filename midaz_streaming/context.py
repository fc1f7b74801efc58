"""Context variables that apply to writes: the tenant, and whether events are suppressed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_tenant: ContextVar[str | None] = ContextVar("midaz_streaming.tenant", default=None)
suppressed: ContextVar[bool] = ContextVar("midaz_streaming.suppressed", default=False)


@contextmanager
def tenant(tenant_id: object) -> Iterator[None]:
    """Set the tenant of the events that the block publishes.

    Args:
        tenant_id: The tenant's id. It is converted with `str()`.
    """
    token = _tenant.set(convert_to_text(tenant_id))
    try:
        yield
    finally:
        _tenant.reset(token)


@contextmanager
def suppress() -> Iterator[None]:
    """Publish no events for the writes that this thread or task makes in the block."""
    token = suppressed.set(True)
    try:
        yield
    finally:
        suppressed.reset(token)


def get_current_tenant() -> str | None:
    """Return the tenant of the enclosing `tenant()` block, or `None` outside one."""
    return _tenant.get()


def convert_to_text(value: object) -> str:
    """Return `str(value)`, or an empty string for `None`."""
    return "" if value is None else str(value)
