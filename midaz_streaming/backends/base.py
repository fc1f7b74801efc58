"""The interface of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from midaz_streaming.contract.event import Event
from midaz_streaming.exceptions import StreamingError

type Done = Callable[[Exception | None], None]


class Refused(StreamingError):
    """The destination will never take this event as it is, so it is parked, not retried."""


class PartitionUnavailable(StreamingError):
    """Only this event's partition is failing, so it is retried without slowing other events."""


class Backend(ABC):
    """Sends events. One instance serves one database, for all the threads of a process."""

    #: False for a backend that reaches no consumer. It never writes to or empties the outbox.
    delivers = True

    @abstractmethod
    def send(self, event: Event, done: Done) -> None:
        """Start sending an event.

        Args:
            event: The finished record: its `topic`, `partition_key`, `headers` and `body`.
            done: Call this once: with `None` when the event is stored, and else with the error.
        """

    def poll(self) -> None:
        """Report finished sends without waiting. Called often, from one thread."""

    def flush(self, timeout: float) -> None:
        """Send buffered events now.

        Args:
            timeout: The most seconds to wait for them.
        """

    def close(self) -> None:
        """Abandon the sends that are in progress, at once."""

    def get_error(self) -> Exception | None:
        """Return the known cause of slow or failing sends, for `streaming_status` to show."""
        return None

    @classmethod
    def check(cls) -> list[str]:
        """Return the errors in the configuration, without using the network."""
        return []
