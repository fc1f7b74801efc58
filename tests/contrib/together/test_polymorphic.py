"""django-polymorphic's querysets turn rows into instances of their child models."""

import pytest

from tests.contrib.together.books.models import Card, Poly
from tests.support import summarize_event
from tests.writes import (
    CHANGES,
    INSERTS,
    create_operations,
    get_operation_amounts,
    in_and_out_of_atomic,
    parametrize_write_methods,
    prepare_approval,
)


@parametrize_write_methods(*INSERTS, *CHANGES[:-1])  # Its `bulk_create` has no `update_conflicts`.
def test_each_write_method_on_parent_publishes_event(sent, track_transactions, way):
    track_transactions(Poly)
    payment = prepare_approval(way, Poly)
    payment.write()
    assert sent.summaries == [payment.summary]


@parametrize_write_methods(
    "create", "get_or_create", "save", "update", "bulk_update", "update_or_create"
)
@pytest.mark.parametrize("model", [Poly, Card])
def test_each_write_method_on_child_publishes_event(sent, track_transactions, model, way):
    track_transactions(model)
    payment = prepare_approval(way, Card)
    payment.write()
    create_operations(payment.row, 1, 2)
    assert sent.summaries == [payment.summary]
    assert get_operation_amounts(sent.events[0]) == [1, 2]


def test_update_filtered_by_type_publishes_matching_rows(sent, track_transactions):
    track_transactions(Poly)
    plain, card = Poly.objects.create(), Card.objects.create()
    assert Poly.objects.instance_of(Card).update(status="APPROVED") == 1
    assert Poly.objects.not_instance_of(Card).update(status="CANCELED") == 1
    assert Poly.objects.filter(Card___brand="visa").update(status="CANCELED") == 1
    assert sorted(sent.summaries) == sorted(
        [
            summarize_event("committed", card),
            summarize_event("canceled", plain),
            summarize_event("canceled", card),
        ]
    )


@in_and_out_of_atomic
def test_child_deleted_after_create_keeps_event(sent, track_transactions, block):
    track_transactions(Poly)
    with block():
        card = Card.objects.create(status="APPROVED")
        Poly.objects.get().delete()
    assert sent.summaries == [summarize_event("posted", card)]


def test_create_from_super_publishes_no_second_event(sent, track_transactions):
    track_transactions(Poly)
    row = Poly.objects.create(status="APPROVED")
    Card.objects.create_from_super(row, brand="elo")
    assert sent.names == ["posted"]
