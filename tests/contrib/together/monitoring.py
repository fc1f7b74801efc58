from sentry_sdk.transport import Transport


class RecordingTransport(Transport):
    """Keeps what Sentry would have sent."""

    items = []

    def capture_envelope(self, envelope):
        self.items.extend(envelope.items)
