"""Tests for pytest alone."""

from midaz_streaming import flush
from tests import wire
from tests.integration.testing.suite.backends import TOPIC, is_in_memory_backend
from tests.support import create_transaction, summarize_event
from tests.writes import create_operations, get_operation_amounts


def test_published_fixture_has_the_operations(published):
    create_operations(create_transaction(), 1, 2)
    assert [get_operation_amounts(event) for event in published] == [[1, 2]]


def test_embedded_broker_fixture_receives_the_event(transactional_db, embedded_broker):
    row = create_transaction()
    assert flush(30)
    assert [record.summary for record in wire.read_records(embedded_broker, TOPIC)] == [
        summarize_event("posted", row)
    ]


def test_backend_is_memory_again_after_the_embedded_broker(transactional_db):
    assert is_in_memory_backend(create_transaction())


def test_the_settings_fixture_wins(transactional_db, settings, capsys):
    settings.STREAMING_BACKEND = "console"
    row = create_transaction()
    assert flush(30)
    assert str(row.pk) in capsys.readouterr().out
