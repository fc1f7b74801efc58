from midaz_streaming.backends import Backend


class UnresponsiveBackend(Backend):
    """Never acknowledges an event, so every row stays in the outbox."""

    def send(self, event, done):
        pass
