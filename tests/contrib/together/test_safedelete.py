"""django-safedelete's managers and querysets hide rows that are still stored."""

import pytest
from django.db.models import Q
from safedelete.models import HARD_DELETE

from tests.contrib.together.books.models import Safe
from tests.support import summarize_event
from tests.writes import (
    create_operations,
    execute_sql,
    get_operation_amounts,
    in_and_out_of_atomic,
    prepare_approval,
    with_all_write_methods,
)


@pytest.fixture(autouse=True)
def tracked(track_transactions):
    track_transactions(Safe)


@with_all_write_methods
def test_each_write_method_publishes_event(sent, way):
    payment = prepare_approval(way, Safe)
    payment.write()
    assert sent.summaries == [payment.summary]


@in_and_out_of_atomic
@pytest.mark.parametrize("policy", [None, HARD_DELETE], ids=["soft", "hard"])
def test_row_deleted_after_create_keeps_event(sent, block, policy):
    with block():
        Safe.objects.create(status="APPROVED").delete(force_policy=policy)
    assert not Safe.objects.exists()
    assert sent.names == ["posted"]


def test_undelete_publishes_nothing(sent):
    row = Safe.objects.create(status="APPROVED")
    row.delete()
    row.undelete()
    assert sent.names == ["posted"]


@pytest.mark.parametrize("manager", ["objects", "all_objects", "deleted_objects"])
def test_update_changes_same_rows_as_with_streaming_disabled(sent, configure, manager):
    Safe.objects.create()
    Safe.objects.create().delete()
    outcomes = []
    for enabled in (False, True):
        execute_sql("UPDATE books_safe SET status = 'PENDING'")
        configure(STREAMING_ENABLED=enabled)
        count = getattr(Safe, manager).update(status="APPROVED")
        outcomes.append((count, set(Safe.all_objects.filter(status="APPROVED"))))
    assert outcomes[0] == outcomes[1]
    assert sorted(sent.summaries) == sorted(
        summarize_event("committed", row) for row in outcomes[1][1]
    )


@pytest.mark.parametrize(("condition", "listed"), [(None, [1, 2]), (Q(deleted=None), [2])])
def test_deleted_operations_are_listed_unless_filtered(sent, configure, condition, listed):
    configure(STREAMING_OPERATION_FILTER=condition)
    row = Safe.objects.create(status="APPROVED")
    create_operations(row, 1, 2)
    row.operations.get(amount=1).delete()
    assert [get_operation_amounts(event) for event in sent.events] == [listed]
