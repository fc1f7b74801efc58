import pytest
from django.db import connection
from rest_framework.test import APIClient

from midaz_streaming import testing
from testproject.ledger.models import Transaction
from tests.contrib.together.urls import TransactionSerializer
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.writes import get_operation_amounts

URL = "/api/transactions/"


def build_body(*values, **fields):
    operations = [{"amount": item} for item in values]
    return {"status": "APPROVED", "amount": 3, "operations": operations} | fields


def post(*values, **fields):
    return APIClient().post(URL, build_body(*values, **fields), format="json")


@pytest.mark.parametrize("pause", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_nested_create_publishes_one_complete_event(sent, pause):
    created = post(1, 2, pause=pause).json()
    wait_until(lambda: RecordingBackend.events)
    assert sent.summaries == [("posted", created["id"])]
    assert get_operation_amounts(sent.events[0]) == [1, 2]


def test_nested_create_outside_request_publishes_complete_event(sent):
    serializer = TransactionSerializer(data=build_body(1, 2))
    serializer.is_valid(raise_exception=True)
    serializer.save()
    wait_until(lambda: RecordingBackend.events)
    assert [get_operation_amounts(event) for event in sent.events] == [[1, 2]]


def test_capture_of_nested_create_includes_operations(database):
    with testing.capture() as published:
        post(1, 2)
    assert [get_operation_amounts(event) for event in published] == [[1, 2]]


def test_partial_update_publishes_committed(sent):
    pk = post(1, 2, status="PENDING").json()["id"]
    assert APIClient().patch(f"{URL}{pk}/", {"status": "APPROVED"}).status_code == 200
    assert sent.summaries == [("committed", pk)]


@pytest.mark.parametrize(("atomic_requests", "published"), [(False, [[1]]), (True, [])])
def test_failing_nested_create_publishes_committed_rows(sent, atomic_requests, published):
    connection.settings_dict["ATOMIC_REQUESTS"] = atomic_requests
    assert post(1, -2).status_code == 400
    assert Transaction.objects.count() == len(published)
    assert [get_operation_amounts(event) for event in sent.events] == published
