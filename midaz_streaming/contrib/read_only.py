"""django-read-only: lets this package store and deliver the events of permitted writes.

Its `temp_writes()` is no help: it applies to all threads, and always ends in read-only mode.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import django_read_only

from midaz_streaming.capture.commit import register_commit_context
from midaz_streaming.orm.patches import wrap_method

_is_committing = ContextVar("midaz_streaming.is_committing", default=False)


@cache
def install_integration() -> None:
    """Exempt the statements that run just before a commit, and those of the relay's threads."""
    register_commit_context(_allow_writes)
    wrap_method(django_read_only, "should_block", _should_block)


@contextmanager
def _allow_writes() -> Iterator[None]:
    token = _is_committing.set(True)
    try:
        yield
    finally:
        _is_committing.reset(token)


def _should_block(should_block: Callable[[object], bool], sql: object) -> bool:
    if _is_committing.get() or threading.current_thread().name.startswith("midaz-streaming"):
        return False
    return should_block(sql)
