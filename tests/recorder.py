"""A backend that uses the outbox and the relay as Kafka's does, and keeps what it is sent."""

from midaz_streaming import flush
from midaz_streaming.backends import Backend


class RecordingBackend(Backend):
    events = []
    # A function of an event that returns the error to fail it with, or None.
    fault = None

    def send(self, event, done):
        error = RecordingBackend.fault and RecordingBackend.fault(event)
        if not error:
            self.events.append(event)
        done(error or None)


class SentEvents:
    def wait(self):
        assert flush(60)

    @property
    def events(self):
        self.wait()
        return list(RecordingBackend.events)

    @property
    def summaries(self):
        return [(event.key.split(".")[1], event.subject) for event in self.events]

    @property
    def names(self):
        return [name for name, _ in self.summaries]

    def clear(self):
        self.wait()
        RecordingBackend.events.clear()

    def fail(self, fault):
        RecordingBackend.fault = fault
