"""Backends that don't deliver, for this process or another."""

from midaz_streaming.backends import Backend


class FailingBackend(Backend):
    def send(self, event, done):
        done(ConnectionError("down"))


class UnresponsiveBackend(Backend):
    """Never reports, and prints the id of each event that it is given."""

    def send(self, event, done):
        print(f"Sending {event.id}", flush=True)
