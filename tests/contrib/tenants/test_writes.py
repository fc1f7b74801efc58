"""django-tenants needs no setting: the tenant is the schema."""

import pytest
from django.core import checks
from django.db import connection, transaction
from django.test import Client
from django_tenants.utils import schema_context, tenant_context

from midaz_streaming import publish, tenant, testing
from tests.apps.bank.models import Transfer
from tests.apps.urls import JOB
from tests.contrib.tenants.customers.models import Customer
from tests.contrib.tenants.payments import (
    EXPECTED_PAYMENTS,
    create_payment,
    prepare_payment,
    summarize_payments,
)
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.writes import (
    create_operations,
    get_operation_amounts,
    in_and_out_of_atomic,
    with_all_write_methods,
    with_main_write_methods,
)


def test_system_checks_report_no_issue(sent):
    assert checks.run_checks(databases=["default"]) == []


@with_all_write_methods
@in_and_out_of_atomic
def test_each_write_method_publishes_row_of_own_tenant(sent, way, block):
    payments = {name: prepare_payment(name, way) for name in "ab"}
    with block():
        for name, payment in payments.items():
            create_payment(name, payment)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS
    assert connection.schema_name == "public"


@with_main_write_methods
@pytest.mark.parametrize("outer", ["b", "public"])
@pytest.mark.parametrize("limit_set_calls", [False, True])
def test_commit_in_other_schema_publishes_row_of_writing_schema(
    sent, settings, way, outer, limit_set_calls
):
    settings.TENANT_LIMIT_SET_CALLS = limit_set_calls
    prepare_payment("b", "save")
    payment, customer = prepare_payment("a", way), Customer.objects.get(schema_name=outer)
    with tenant_context(customer):
        with transaction.atomic():
            create_payment("a", payment)
        assert summarize_payments(sent.events) == EXPECTED_PAYMENTS[:1]
        assert connection.tenant is customer
        if outer == "b":
            assert Transfer.objects.get().amount == 20


@pytest.mark.urls("tests.apps.urls")
def test_request_through_middleware_publishes_row_of_its_schema(sent):
    for name, amount in (("a", 10), ("b", 20)):

        def write_rows(amount=amount):
            create_operations(
                Transfer.objects.create(pk=1, status="APPROVED", amount=amount), amount
            )

        Client().get("/", headers={"host": f"{name}.test"}, **{JOB: write_rows})
    wait_until(lambda: len(RecordingBackend.events) == 2)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


def test_relay_thread_finalizes_draft_in_its_schema(sent):
    for name in "ab":
        create_payment(name)
    wait_until(lambda: len(RecordingBackend.events) == 2)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


@in_and_out_of_atomic
def test_resolver_or_block_sets_tenant_and_keeps_schema(sent, configure, block):
    configure(STREAMING_TENANT_RESOLVER=lambda: f"customer-{connection.schema_name}")
    with block():
        create_payment("a")
        with tenant("a"):
            create_payment("b")
    assert summarize_payments(sent.events) == [("a", "20", [20]), ("customer-a", "10", [10])]


def test_custom_event_uses_schema_as_tenant(sent):
    with schema_context("a"):
        publish("order.placed", {})
    assert [event.tenant_id for event in sent.events] == ["a"]


def test_deleted_reversal_is_read_in_its_schema(sent):
    create_payment("b")
    sent.clear()
    with schema_context("b"), transaction.atomic():
        create_payment("a")
        with schema_context("a"):
            Transfer.objects.create(pk=2, status="APPROVED", amount=11, parent_transaction_id=1)
            Transfer.objects.filter(pk=2).delete()
        Transfer.objects.all().delete()
    assert summarize_payments(sent.events) == [EXPECTED_PAYMENTS[0], ("a", "11", [])]
    assert sent.names == ["posted", "reverted"]


def test_parked_event_does_not_block_equal_id_in_other_schema(sent, configure):
    configure(STREAMING_PAYLOAD_HOOK=lambda item: item if item["amount"] == "20" else 1 / 0)
    for name in "ab":
        create_payment(name)
    with schema_context("b"):
        Transfer.objects.update(status="CANCELED")
    assert sent.names == ["posted", "canceled"]


def test_capture_collects_events_of_each_schema(database):
    with testing.capture() as published:
        for name in "ab":
            create_payment(name)
    assert get_operation_amounts(
        published.assert_published("transaction.posted", tenant_id="b")
    ) == [20]
    assert summarize_payments(published) == EXPECTED_PAYMENTS
