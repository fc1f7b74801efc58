"""Tests that look at the backend, or ask for one."""

from confluent_kafka import Producer
from django.test import TransactionTestCase, override_settings

from midaz_streaming import flush
from midaz_streaming.backends.local import MemoryBackend
from midaz_streaming.testing import embedded_broker
from tests import wire
from tests.recorder import SentEvents
from tests.support import create_transaction, summarize_event

TOPIC = "lerian.streaming.ledger"


def is_in_memory_backend(row):
    assert flush(30)
    return str(row.pk) in [event.subject for event in MemoryBackend.events]


class Backends(TransactionTestCase):
    def test_memory_is_the_default(self):
        assert is_in_memory_backend(create_transaction())

    def test_an_override_wins(self):
        with override_settings(STREAMING_BACKEND="tests.recorder.RecordingBackend"):
            row = create_transaction()
            assert SentEvents().summaries == [summarize_event("posted", row)]
        assert is_in_memory_backend(create_transaction())

    def test_the_embedded_broker_gets_kafka(self):
        with embedded_broker() as address, override_settings(STREAMING_BROKERS=address):
            row = create_transaction()
            assert flush(30)
            assert [record.summary for record in wire.read_records(address, TOPIC)] == [
                summarize_event("posted", row)
            ]
        assert is_in_memory_backend(create_transaction())

    def test_an_override_with_the_projects_own_backend_wins_too(self):
        cluster = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        [broker] = cluster.list_topics(timeout=10).brokers.values()
        address = f"{broker.host}:{broker.port}"
        with override_settings(STREAMING_BACKEND="kafka", STREAMING_BROKERS=address):
            row = create_transaction()
            assert flush(30)
        assert [record.summary for record in wire.read_records(address, TOPIC)] == [
            summarize_event("posted", row)
        ]
