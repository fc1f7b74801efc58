"""`FieldTracker` wraps a model's `save_base` before this package's `ready()`."""

import pytest

from tests.contrib.together.books.models import Versioned
from tests.writes import in_and_out_of_atomic, prepare_approval, with_all_write_methods


@pytest.fixture(autouse=True)
def tracked(track_transactions):
    track_transactions(Versioned)


@with_all_write_methods
@in_and_out_of_atomic
def test_each_write_method_publishes_one_event(sent, way, block):
    payment = prepare_approval(way, Versioned)
    with block():
        payment.write()
    assert sent.summaries == [payment.summary]


def test_field_tracker_reports_unsaved_fields_after_partial_save(sent):
    row = Versioned.objects.create()
    row.status, row.amount = "APPROVED", 5
    row.save(update_fields=["status"])
    assert (row.tracker.changed(), sent.names) == ({"amount": 0}, ["committed"])
