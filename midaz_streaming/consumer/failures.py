"""Classifies a handler's errors, and decides whether and when its event is retried."""

import traceback
from collections.abc import Iterable
from datetime import UTC, datetime
from enum import StrEnum
from time import monotonic
from types import FrameType
from typing import NamedTuple

from midaz_streaming.conf import conf
from midaz_streaming.consumer.records import SourceMismatchError
from midaz_streaming.consumer.registry import DeadLetter
from midaz_streaming.contract.serialization import InvalidEvent, UnreadablePayload
from midaz_streaming.db.errors import is_conflict, is_disconnect
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.redaction import describe_error

# How long an event is retried, and how long one call of a handler may run.
TIMEOUT_SECONDS = 15 * 60
# An outage costs an event one connection. After more in a row, the handler is the likelier cause.
_MAX_UNCOUNTED_DISCONNECTS = 5


class Cause(StrEnum):
    """The values of a dead letter's `cause-kind` header."""

    CODEC = "codec"
    SOURCE_MISMATCH = "source_mismatch"
    HANDLER = "handler"


class Failure(NamedTuple):
    """The reason for which a record is dead-lettered."""

    cause: Cause
    error: BaseException
    first_failed_at: datetime
    retry_count: int = 0

    @classmethod
    def from_invalid_record(cls, error: InvalidEvent) -> Failure:
        """Return the failure of a record for which `read_event()` raised `error`."""
        cause = Cause.SOURCE_MISMATCH if isinstance(error, SourceMismatchError) else Cause.CODEC
        return cls(cause, error, datetime.now(UTC))


class ConnectionEnded(StreamingError):
    """The database is up, but repeatedly closes the connection before a handler finishes."""


class RetryState:
    """The failed attempts to handle one event."""

    def __init__(self) -> None:
        self.first_failed_at = datetime.now(UTC)
        self._attempt_count = self._retry_count = self._disconnect_count = 0
        self._deadline = float("inf")

    def record_error(self, error: BaseException) -> Failure | None:
        """Count `error`. Return the failure to dead-letter, or `None` if the event is retried."""
        self._attempt_count += 1
        if isinstance(error, DeadLetter):
            return self._build_failure(Cause.HANDLER, error)
        if isinstance(error, UnreadablePayload):
            return self._build_failure(Cause.CODEC, error)
        if is_conflict(error):
            return None
        self._disconnect_count = self._disconnect_count + 1 if is_disconnect(error) else 0
        if self._disconnect_count > _MAX_UNCOUNTED_DISCONNECTS:
            error = ConnectionEnded(
                f"The database ended the handler's connection {self._disconnect_count} times in a "
                "row. Is the handler slower than its timeout for idle transactions? "
                f"{describe_error(error)}"
            )
        elif self._disconnect_count:
            return None
        self._deadline = min(self._deadline, monotonic() + TIMEOUT_SECONDS)
        if self._is_exhausted():
            return self._build_failure(Cause.HANDLER, error)
        self._retry_count += 1
        return None

    def get_backoff_seconds(self) -> float:
        """Return the delay before the next attempt, which doubles with each error."""
        exponent = min(self._attempt_count - 1, 30)
        backoff_ms = max(1, conf.consumer_retry_backoff_initial_ms) << exponent
        return min(backoff_ms, conf.consumer_retry_backoff_max_ms) / 1000

    def _is_exhausted(self) -> bool:
        if conf.consumer_retry_budget is None:
            return monotonic() >= self._deadline
        return self._retry_count >= conf.consumer_retry_budget

    def _build_failure(self, cause: Cause, error: BaseException) -> Failure:
        return Failure(cause, error, self.first_failed_at, self._retry_count)


def format_error_location(error: BaseException) -> str:
    """Return the type and traceback of `error`, without its message, which may quote a payload."""
    if isinstance(error, InvalidEvent):
        return describe_error(error)
    return type(error).__name__ + format_frames(traceback.walk_tb(error.__traceback__))


def format_frames(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return one indented line for each pair of a frame and a line number."""
    return "".join(
        f"\n  {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames
    )
