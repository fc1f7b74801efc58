"""django-pghistory and pgtrigger prepend their own SQL to each statement."""

import pghistory
import pgtrigger
import pytest
from django.db import DatabaseError

from midaz_streaming import publish
from tests.contrib.together.books.models import Triggered
from tests.writes import (
    create_operations,
    get_operation_amounts,
    in_and_out_of_atomic,
    parametrize_write_methods,
    prepare_approval,
    with_all_write_methods,
)

FINAL = "books.Triggered:final"


@pytest.fixture(autouse=True)
def tracked(track_transactions):
    track_transactions(Triggered)


def list_history():
    return list(Triggered.pgh_event_model.objects.filter(status="APPROVED"))


@with_all_write_methods
@in_and_out_of_atomic
def test_write_in_history_context_publishes_event_and_keeps_context(sent, way, block):
    payment = prepare_approval(way, Triggered)
    with pghistory.context(job="settling"), block():
        payment.write()
        create_operations(payment.row, 1, 2)
        publish("order.placed", {}, subject="1")
    assert sorted(sent.summaries) == sorted([payment.summary, ("placed", "1")])
    assert [get_operation_amounts(item) for item in sent.events if item.subject != "1"] == [[1, 2]]
    assert [item.pgh_context.metadata for item in list_history()] == [{"job": "settling"}]


@with_all_write_methods
def test_write_in_request_publishes_event_and_records_user(sent, run_in_request, user, way):
    payment = prepare_approval(way, Triggered)
    run_in_request(payment.write)
    assert sent.summaries == [payment.summary]
    assert [item.pgh_context.metadata["user"] for item in list_history()] == [user.pk]


@with_all_write_methods
@in_and_out_of_atomic
def test_write_with_ignored_trigger_publishes_event(sent, way, block):
    payment = prepare_approval(way, Triggered)
    with pgtrigger.ignore(FINAL), block():
        payment.write()
        assert Triggered.objects.update(status="CANCELED") == 1
    assert sent.names == [payment.summary[0], "canceled"]


@parametrize_write_methods("save", "update")
def test_change_rejected_by_trigger_publishes_nothing(sent, way):
    row = Triggered.objects.create(status="APPROVED")
    row.status = "CANCELED"
    with pytest.raises(DatabaseError, match="Cannot update"):
        row.save() if way == "save" else Triggered.objects.update(status="CANCELED")
    assert sent.names == ["posted"]
    assert len(list_history()) == 1
