"""A backend for the processes that tests start."""

from midaz_streaming.backends import Backend


class UnresponsiveBackend(Backend):
    def send(self, event, done):
        """Never report a delivery."""
