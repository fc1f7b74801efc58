"""Delays the termination by SIGTERM until a function has run on another thread.

A Python signal handler can't do that work. It may interrupt the holder of a lock that the function
needs, and it never runs if the signal arrives just before the main thread blocks.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

_SIGTERM_BYTE = bytes([signal.SIGTERM])


class SigtermWatcher:
    """Calls `callback` after SIGTERM, for at most `timeout` seconds, and then ends the process."""

    def __init__(self, callback: Callable[[], object], timeout: float) -> None:
        self._callback, self._timeout = callback, timeout
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def install_handler(self) -> None:
        """Start watching. Call it on the main thread."""
        signal.signal(signal.SIGTERM, self._handle_signal)
        if (previous_descriptor := signal.set_wakeup_fd(self._writer.fileno())) != -1:
            signal.set_wakeup_fd(previous_descriptor)  # It belongs to an event loop.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._remove_handler)
        threading.Thread(target=self._wait_for_signal, name="midaz-sigterm", daemon=True).start()

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle_signal

    def _handle_signal(self, *_: object) -> None:
        with suppress(BlockingIOError):  # Needed only if the wakeup descriptor is not ours.
            self._writer.send(_SIGTERM_BYTE)

    def _remove_handler(self) -> None:
        """A forked child has no watcher thread, and must not wake its parent's."""
        if self._is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)

    def _wait_for_signal(self) -> None:
        while self._reader.recv(1) != _SIGTERM_BYTE or not self._is_installed():
            pass
        thread = threading.Thread(target=self._callback, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting by itself.
            return
        thread.join(self._timeout)
        os._exit(128 + signal.SIGTERM)
