"""Deduplicated logging, for errors that recur on every iteration of a loop."""

import logging

from midaz_streaming.db.clock import monotonic

logger = logging.getLogger("midaz_streaming")

DEDUPLICATION_SECONDS = 60


class ErrorLog:
    """Logs each distinct message at most once in `DEDUPLICATION_SECONDS`."""

    def __init__(self) -> None:
        self._messages: set[str] = set()
        self._reset_at = 0.0

    def log_error_once(self, message: str, *args: object) -> None:
        """Log `message % args` as a warning, unless the same text was logged recently."""
        if monotonic() >= self._reset_at:
            self._messages = set()
            self._reset_at = monotonic() + DEDUPLICATION_SECONDS
        text = message % args if args else message
        if text not in self._messages:
            self._messages.add(text)
            logger.warning(message, *args)
