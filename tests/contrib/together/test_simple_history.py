import pytest
from simple_history.utils import bulk_create_with_history, bulk_update_with_history

from tests.contrib.together.books.models import Historied
from tests.support import summarize_event
from tests.writes import parametrize_write_methods, prepare_approval


@pytest.fixture(autouse=True)
def tracked(track_transactions):
    track_transactions(Historied)


@parametrize_write_methods("create", "save", "update_or_create")
def test_historical_record_publishes_no_second_event(sent, run_in_request, user, way):
    payment = prepare_approval(way, Historied)
    run_in_request(payment.write)
    assert sent.summaries == [payment.summary]
    assert Historied.history.get(status="APPROVED").history_user == user


def test_bulk_history_helpers_publish_one_event_per_row(sent):
    rows = [Historied(status="APPROVED"), Historied()]
    approved, pending = bulk_create_with_history(rows, Historied)
    pending.status = "APPROVED"
    bulk_update_with_history(rows, Historied, ["status"])
    assert sorted(sent.summaries) == [
        summarize_event("committed", pending),
        summarize_event("posted", approved),
    ]
    assert Historied.history.count() == 4


def test_revert_to_earlier_version_publishes_status_change(sent):
    row = Historied.objects.create(status="APPROVED")
    row.status = "CANCELED"
    row.save_without_historical_record()
    row.history.get().instance.save(force_update=True)
    assert sent.names == ["posted", "canceled", "committed"]
