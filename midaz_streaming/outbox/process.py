"""This process's relays: started on first use, replaced after a fork, and closed at exit."""

import atexit
import ctypes
import multiprocessing.util
import os
import signal
import threading
from functools import partial
from typing import Any

from django.dispatch import Signal

from midaz_streaming.backends import uses_outbox
from midaz_streaming.conf import conf
from midaz_streaming.db.clock import monotonic
from midaz_streaming.outbox import table
from midaz_streaming.outbox.relay import Relay, fork_lock
from midaz_streaming.outbox.sigterm import SigtermWatcher

# While closing, a relay with an outbox waits this long for each acknowledgement. Its events are
# stored, so an outage need not use up the grace period that follows SIGTERM.
CLOSE_IDLE_TIMEOUT_SECONDS = 3

# For the packages that add periodic tasks to a relay.
relay_created = Signal()  # Sent with `relay`.
flushing = Signal()  # Sent with `closing`.

_relays: dict[tuple[str, str, bool], Relay] = {}
_lock = threading.RLock()
_has_exited = False


def get_relay(using: str, *, stores: bool, source: str = "", preferred: bool = False) -> Relay:
    """Return the running relay of the database `using`, for `source` or else this service's."""
    source = source or conf.source
    key = using, source, stores
    if (relay := _relays.get(key)) is None:
        with _lock:
            if (relay := _relays.get(key)) is None:
                if not _relays:
                    _register_worker_exit(best_effort=not stores)
                relay = Relay(using, source, stores=stores, preferred=preferred)
                relay_created.send(Relay, relay=relay)
                _relays[key] = relay
                if relay.delivers:
                    relay.start()
    return relay


def list_relays() -> list[Relay]:
    """Return this process's relays."""
    return list(_relays.values())


def start_polling(**_: Any) -> None:
    """Start a relay for every database. Receives `request_started`, so that web workers poll."""
    if uses_outbox() and not _has_exited:
        for alias in table.list_outbox_aliases():
            get_relay(alias, stores=True)


def flush(timeout: float | None = None) -> bool:
    """Wait until the events that this process committed are sent, and return whether they are.

    Args:
        timeout: The most seconds to wait. The default is `STREAMING_CLOSE_TIMEOUT_S`.
    """
    flushing.send(Relay, closing=False)
    deadline = monotonic() + (conf.close_timeout_s if timeout is None else timeout)
    results = [relay.flush(lambda: deadline) for relay in list_relays()]
    return all(results)


def has_exited() -> bool:
    """Return whether this module's `atexit` function has run. The project's may still write."""
    return _has_exited


def close_relays(timeout: float | None = None, *, poll_first: bool = False, **_: Any) -> None:
    """Flush the relays, release what is unsent, and end their threads.

    Args:
        timeout: The most seconds that all this takes. The default is `STREAMING_CLOSE_TIMEOUT_S`.
        poll_first: Also send the pending rows that other processes have left.
    """
    flushing.send(Relay, closing=True)
    if relays := list_relays():
        timeout = conf.close_timeout_s if timeout is None else timeout
        started_at = monotonic()
        flush_deadline = started_at + timeout - min(0.5, timeout / 4)
        for relay in relays:
            relay.begin_close(poll_first=poll_first)
        for relay in relays:
            relay.flush(partial(_get_close_deadline, relay, started_at, flush_deadline))
        _relays.clear()
        for relay in relays:
            relay.stop()
        for relay in relays:
            relay.join(started_at + timeout)
    table.clear_table_caches()


def _get_close_deadline(relay: Relay, started_at: float, deadline: float) -> float:
    if not relay.stores:
        return deadline
    return min(deadline, max(started_at, relay.sender.delivered_at) + CLOSE_IDLE_TIMEOUT_SECONDS)


def close_short_lived() -> None:
    """Close a process that was forked for one task, and will end without running `atexit`.

    Such processes may be the only ones, and end before they poll, so this polls once.
    """
    close_relays(poll_first=True)


def _close_at_exit() -> None:
    global _has_exited
    close_relays()
    _has_exited = True


def _register_worker_exit(*, best_effort: bool) -> None:
    """Close the relays also in a `multiprocessing` worker, which doesn't run `atexit`."""
    multiprocessing.util.Finalize(None, close_relays, exitpriority=0)
    is_pool_worker = multiprocessing.current_process().daemon
    is_main_thread = threading.current_thread() is threading.main_thread()
    has_handler = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    if best_effort and is_pool_worker and is_main_thread and not has_handler:
        # `with Pool()` ends with SIGTERM.
        SigtermWatcher(partial(close_relays, 5), timeout=6).install_handler()


def _reset_after_fork() -> None:
    """Leak the parent's relays: freeing a producer hangs, and its sockets are shared."""
    global _relays, _lock
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_relays))
    _relays, _lock = {}, threading.RLock()
    fork_lock._at_fork_reinit()  # type: ignore[attr-defined]  # noqa: SLF001


atexit.register(_close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_lock.acquire,
        after_in_parent=fork_lock.release,
        after_in_child=_reset_after_fork,
    )
