"""The checker finds each kind of violation, and a restore excuses only what it undid."""

import json
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from tests.chaos.checker import Timeline, check_events, count_mishandled_keys, count_wrong_balances
from tests.wire import WireRecord


def make_time(second):
    return datetime.fromtimestamp(second, UTC)


def make_change(position, second, key, before, after, operations=("op",)):
    return position, make_time(second), key, None, before, after, 1, list(operations)


def make_record(
    event_id, name, subject="a", operations=("op",), second=1, repaired=False, **other_keys
):
    data = {
        "id": subject,
        "status": {"code": "CANCELED" if name == "canceled" else "APPROVED"},
        "amount": "1",
        "operations": [{"id": operation_id} for operation_id in operations],
    }
    headers = {
        "ce-id": event_id,
        "ce-eventtype": name,
        "ce-subject": subject,
        "ce-time": make_time(second).isoformat(),
    }
    if repaired:
        headers["ce-repaired"] = "true"
    return WireRecord(headers, b"", json.dumps(data | other_keys), 0, 0)


def list_violations(timelines, records):
    return [name for name, count in check_events(timelines, records)[1].items() if count]


POSTING, CANCELING = (
    make_change(1, 1, "a", None, "APPROVED"),
    make_change(2, 2, "a", "APPROVED", "CANCELED"),
)
POSTED, CANCELED = make_record(1, "posted"), make_record(2, "canceled")


@pytest.mark.parametrize(
    ("records", "violations"),
    [
        ([POSTED, CANCELED, POSTED], []),
        ([POSTED], ["lost"]),
        ([POSTED, CANCELED, make_record(3, "posted", "b")], ["invented"]),
        ([POSTED, CANCELED, make_record(3, "canceled")], ["doubled"]),
        ([POSTED, CANCELED, make_record(1, "posted", route="other")], ["doubled"]),
        ([make_record(1, "posted", operations=()), CANCELED], ["incomplete"]),
        ([make_record(1, "posted", operations=()), CANCELED, POSTED], ["incomplete"]),
        ([CANCELED, POSTED], ["out of order"]),
        ([POSTED, CANCELED, make_record(1, "posted", repaired=True, route="other")], []),
        (
            [POSTED, CANCELED, make_record(1, "posted", operations=(), repaired=True)],
            ["incomplete"],
        ),
        ([POSTED, CANCELED, make_record(3, "canceled", repaired=True)], ["invented"]),
    ],
)
def test_checker_names_each_kind_of_violation(records, violations):
    assert (
        list_violations([Timeline(make_time(9), [POSTING, CANCELING], {})], records) == violations
    )


CANCELED_AGAIN = make_record(3, "canceled", second=6)


@pytest.mark.parametrize(
    ("records", "violations"),
    [
        ([POSTED, CANCELED_AGAIN], []),
        ([POSTED, CANCELED, CANCELED_AGAIN], []),
        ([POSTED, CANCELED_AGAIN, CANCELED], []),
        ([POSTED, CANCELED], ["lost"]),
        ([CANCELED, CANCELED_AGAIN], ["lost"]),
        ([POSTED, CANCELED_AGAIN, make_record(4, "canceled", second=7)], ["doubled"]),
        ([POSTED, make_record(2, "canceled", operations=()), CANCELED_AGAIN], ["incomplete"]),
        ([CANCELED_AGAIN, POSTED], ["out of order"]),
    ],
)
def test_change_undone_and_repeated_needs_only_its_stored_event(records, violations):
    timelines = [
        Timeline(make_time(5), [POSTING, CANCELING], {}),
        Timeline(make_time(9), [POSTING, make_change(2, 6, "a", "APPROVED", "CANCELED")], {}),
    ]
    assert list_violations(timelines, records) == violations


HALF_UNDONE = [
    Timeline(
        make_time(5),
        [make_change(1, 1, "a", None, "APPROVED", ["op", "later"])],
        {"op": ("@a", -1), "later": ("@b", 1)},
    ),
    Timeline(make_time(9), [POSTING], {"op": ("@a", -1)}),
]
COMPLETE = make_record(1, "posted", operations=["op", "later"])


def test_restore_between_two_operations_allows_either_payload_only():
    for records in ([COMPLETE], [POSTED], [COMPLETE, POSTED]):
        assert list_violations(HALF_UNDONE, records) == []
    assert list_violations(HALF_UNDONE, [make_record(1, "posted", operations=())]) == ["incomplete"]


@pytest.mark.parametrize(
    ("records", "totals", "wrong_count"),
    [
        ([POSTED], {"@a": -1}, 0),
        ([COMPLETE, POSTED], {"@a": -1, "@b": 1}, 0),
        ([POSTED], {"@a": -1, "@b": 1}, 1),
        ([COMPLETE], {"@a": -1}, 1),
        ([POSTED], {"@a": -2}, 1),
        ([], {}, 1),
    ],
)
def test_balances_count_what_is_stored_and_what_was_published_before_it_was_undone(
    records, totals, wrong_count
):
    assert count_wrong_balances(HALF_UNDONE, records, totals) == wrong_count


@pytest.mark.parametrize(
    ("handled", "count"),
    [([1, 2, 3], 0), ([3, 1, 2], 0), ([2, 1, 3], 1), ([1, 2], 1), ([1, 1, 2, 3, 3], 2)],
)
def test_each_ordering_key_must_be_handled_once_and_in_order(handled, count):
    reversal = make_record(2, "reverted", "r", parentTransactionId="a")
    assert (
        count_mishandled_keys([POSTED, reversal, POSTED, make_record(3, "posted", "b")], handled)
        == count
    )


CREATED, UPDATED = (
    make_record(n, name, externalId=n) for n, name in (("a", "created"), ("b", "updated"))
)
DELETED = make_record("c", "deleted")


@pytest.mark.parametrize(
    ("records", "violations"),
    [
        ([CREATED, UPDATED, DELETED], []),
        ([CREATED, DELETED], ["lost"]),
        ([CREATED, UPDATED, DELETED, make_record("d", "deleted")], ["doubled"]),
        ([CREATED, make_record("b", "updated", externalId="a"), DELETED], ["incomplete"]),
        ([CREATED, DELETED, UPDATED], ["out of order"]),
    ],
)
def test_entity_history_expects_an_event_only_for_each_published_change(records, violations):
    values = [None, "a", "a", "b", None, None]
    entity_changes = [
        (position, make_time(1), "a", *pair) for position, pair in enumerate(pairwise(values))
    ]
    assert list_violations([Timeline(make_time(9), [], {}, entity_changes)], records) == violations
