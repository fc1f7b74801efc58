"""Units of work: the request, task or block that an autocommit write belongs to.

The current unit is held in a `ContextVar`, so `sync_to_async` and `asyncio.to_thread` stay in it.
A write outside all of those belongs to its thread's script unit, which has no known end.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from secrets import randbits
from typing import TYPE_CHECKING, Any, overload

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

_REQUEST = "request"


class UnitOfWork:
    """The owner of drafts that are finalized together."""

    def __init__(self, script_thread: threading.Thread | None = None) -> None:
        self.id = randbits(60)
        # Set only for a script unit.
        self.script_thread = script_thread
        self.has_ended = False
        self.end_callbacks: set[Callable[[], None]] = set()
        self._process_id = os.getpid()

    def end(self) -> None:
        """Mark the unit as ended and run its callbacks, unless a forked child inherited it."""
        if self._process_id == os.getpid() and not self.has_ended:
            self.has_ended = True
            for callback in list(self.end_callbacks):
                callback()


class _Scope:
    """One request, task or block. `flush()` ends its unit and gives it a new one."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.parent = _find_scope()
        self.unit = UnitOfWork()
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        self.unit.end()

    # Otherwise the drafts of a request that never sends `request_finished` would stay for ever.
    __del__ = close


_current_scope: ContextVar[_Scope | None] = ContextVar("midaz_streaming.unit", default=None)
_script_state = threading.local()


@overload
def unit_of_work() -> _GeneratorContextManager[None]: ...
@overload
def unit_of_work[F: Callable[..., Any]](function: F, /) -> F: ...
def unit_of_work(function: Callable[..., Any] | None = None, /) -> Any:
    """Group writes made outside `atomic()`, as a context manager or a decorator.

    The drafts written inside are finalized when it exits, also after an exception, so a
    transaction's event has every operation that the block stored. It opens no database transaction.

    Args:
        function: The decorated function, when written as `@unit_of_work` without parentheses.
    """
    return _open_scope() if function is None else _open_scope()(function)


@contextmanager
def _open_scope() -> Iterator[None]:
    scope = _Scope()
    _current_scope.set(scope)
    try:
        yield
    finally:
        _current_scope.set(scope.parent)
        scope.close()


def run_task[T](function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` in a unit of work. An eager task joins the unit of its caller."""
    if _find_scope():
        return function(*args, **kwargs)
    with unit_of_work():
        return function(*args, **kwargs)


def start_task(task_id: str) -> None:
    """Begin what `run_task` does, for a queue that signals the start and the end of a task."""
    if _find_scope() is None:
        _current_scope.set(_Scope(task_id))


def finish_task(task_id: str) -> None:
    """End the unit that `start_task(task_id)` began, if it began one."""
    scope = _find_scope()
    if scope and scope.name == task_id:
        scope.close()


def start_request(**_: Any) -> None:
    """Receive `request_started`."""
    finish_task(_REQUEST)  # The response to the previous request may not have been closed.
    start_task(_REQUEST)


def finish_request(**_: Any) -> None:
    """Receive `request_finished`."""
    finish_task(_REQUEST)


def find_current_unit() -> UnitOfWork | None:
    """Return the unit of the current context or thread, or `None` if it has none yet."""
    if scope := _find_scope():
        if scope.unit.has_ended:
            scope.unit = UnitOfWork()
        return scope.unit
    unit: UnitOfWork | None = getattr(_script_state, "unit", None)
    return None if unit is None or unit.has_ended else unit


def get_current_unit() -> UnitOfWork:
    """Return the unit of the current context, or else the script unit of this thread."""
    unit = find_current_unit()
    if unit is None:
        unit = _script_state.unit = UnitOfWork(threading.current_thread())
    return unit


def end_current_unit() -> None:
    """End the current unit. Later writes of the same request, task or script get a new one."""
    if unit := find_current_unit():
        unit.end()


def _find_scope() -> _Scope | None:
    """Return the innermost open scope. A copy of the context can outlive its scope."""
    scope = _current_scope.get()
    while scope and not scope.is_open:
        scope = scope.parent
    return scope


def _reset_after_fork() -> None:
    _current_scope.set(None)
    _script_state.unit = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
