"""Backends that stay inside the process."""

from typing import ClassVar

from midaz_streaming.backends.base import Backend, Done
from midaz_streaming.contract.event import Event
from midaz_streaming.redaction import escape_unprintable


class NoopBackend(Backend):
    """Discards events."""

    delivers = False

    def send(self, event: Event, done: Done) -> None:
        done(None)


class ConsoleBackend(Backend):
    """Prints each event to standard output, for development."""

    delivers = False

    def send(self, event: Event, done: Done) -> None:
        line = f"{event.key} id={event.id} tenant={event.tenant_id} {event.body.decode()}"
        print(escape_unprintable(line), flush=True)
        done(None)


class MemoryBackend(Backend):
    """Keeps events in `MemoryBackend.events`, for tests."""

    delivers = False
    events: ClassVar[list[Event]] = []

    def send(self, event: Event, done: Done) -> None:
        self.events.append(event)
        done(None)
