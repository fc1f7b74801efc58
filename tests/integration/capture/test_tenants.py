"""Row-level security and custom schemas, with `STREAMING_TENANT_CONTEXT`."""

import json
import time
from contextlib import nullcontext

import pytest
from django.contrib.auth.models import User
from django.core import checks
from django.core.management import CommandError
from django.db import transaction

from midaz_streaming import EventType, publish, register, tenant
from testproject.ledger.models import Holder
from tests.apps.bank.models import TRANSFERS, Transfer
from tests.apps.shop.models import Invoice
from tests.apps.urls import JOB
from tests.conftest import use_database
from tests.integration.audit.support import (
    disable_streaming,
    list_findings,
    read_repair_records,
    run_audit,
)
from tests.integration.capture.tenancy import Policies, Schemas
from tests.integration.mapping.conftest import track  # noqa: F401
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import run_command
from tests.writes import (
    create_operations,
    execute_sql,
    get_operation_amounts,
    in_and_out_of_atomic,
    list_park_reasons,
    list_parked_events,
    prepare_approval,
    with_all_write_methods,
    with_main_write_methods,
)

AMOUNTS = {"a": 10, "b": 20}
EXPECTED_PAYMENTS = [("a", "10", [10]), ("b", "20", [20])]


@pytest.fixture(params=[Policies, Schemas])
def isolation(request, sent, database, configure):
    """Connected as an ordinary role, since policies don't bind a superuser."""
    isolation = request.param
    if not execute_sql("SELECT 1 FROM pg_roles WHERE rolname = 'app'"):
        execute_sql("CREATE ROLE app LOGIN")
    for statement in (*isolation.install, "GRANT pg_read_all_data, pg_write_all_data TO app"):
        execute_sql(statement)
    with use_database("default", database, USER="app"):
        configure(**TRANSFERS, STREAMING_TENANT_RESOLVER=isolation.get_current_tenant)
        yield isolation
    for statement in isolation.remove:
        execute_sql(statement)


@pytest.fixture
def context(isolation, configure):
    configure(STREAMING_TENANT_CONTEXT=isolation.enter)


def prepare_payment(isolation, name, way="create"):
    with isolation.enter(name):
        return prepare_approval(
            way, Transfer, pk=isolation.keys[name], tenant=name, amount=AMOUNTS[name]
        )


def create_payment(isolation, name, payment=None):
    payment = payment or prepare_payment(isolation, name)
    with isolation.enter(name):
        payment.write()
        create_operations(payment.row, AMOUNTS[name])


def summarize_payments(events):
    return sorted(
        (item.tenant_id, item.data["amount"], get_operation_amounts(item)) for item in events
    )


def run_checks():
    return {item.id: item for item in checks.run_checks(databases=["default"])}


@with_all_write_methods
@in_and_out_of_atomic
def test_each_write_method_publishes_row_of_own_tenant(isolation, context, sent, way, block):
    payments = {name: prepare_payment(isolation, name, way) for name in "ab"}
    with block():
        for name, payment in payments.items():
            create_payment(isolation, name, payment)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


@with_main_write_methods
def test_commit_under_other_tenant_publishes_row_of_writing_tenant(isolation, context, sent, way):
    prepare_payment(isolation, "b", "save")
    payment = prepare_payment(isolation, "a", way)
    with isolation.enter("b"), transaction.atomic():
        create_payment(isolation, "a", payment)
        with isolation.enter("b"):
            assert Transfer.objects.get().amount == 20
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS[:1]


def test_tenant_block_selects_tenant_context(isolation, context, sent, configure):
    configure(STREAMING_TENANT_RESOLVER=None)
    with transaction.atomic():
        for name in "ab":
            with tenant(name):
                create_payment(isolation, name)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


@pytest.mark.parametrize("isolation", [Schemas], indirect=True)
def test_relay_thread_finalizes_draft_in_tenant_context(isolation, context, sent):
    for name in "ab":
        create_payment(isolation, name)
    wait_until(lambda: len(RecordingBackend.events) == 2)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


@pytest.mark.urls("tests.apps.urls")
def test_custom_event_is_sent_after_draft_of_tracked_row(isolation, context, sent, track, client):  # noqa: F811
    def write_rows():
        with tenant("a"):
            invoice = Invoice.objects.create()
            publish("invoice.emailed", {}, subject=invoice.pk)
        time.sleep(0.3)
        assert RecordingBackend.events == []

    track(Invoice, "invoice", fields={"roles": "items__role"})
    register(EventType("invoice", "emailed"))
    client.get("/", **{JOB: write_rows})
    assert sent.names == ["created", "emailed"]


def test_missing_context_reports_check_error_with_setting_name(isolation, configure):
    error = run_checks()["midaz_streaming.E009"]
    assert "STREAMING_TENANT_CONTEXT" in f"{error.msg} {error.hint}"
    for value in (None, isolation.enter):
        configure(STREAMING_TENANT_CONTEXT=value)
        assert run_checks() == {}


def test_table_without_isolation_passes_checks_without_context(sent):
    assert run_checks() == {}


@in_and_out_of_atomic
def test_missing_context_parks_events_until_requeue_with_context(isolation, sent, configure, block):
    with block():
        for name in "ab":
            create_payment(isolation, name)
    assert sent.events == []
    assert ["STREAMING_TENANT_CONTEXT" in row.last_error for row in list_parked_events()] == [
        True,
        True,
    ]
    with pytest.raises(CommandError):
        run_command("streaming_status")

    configure(STREAMING_TENANT_CONTEXT=isolation.enter)
    run_command("streaming_requeue")
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


def test_context_set_to_none_publishes_events(isolation, sent, configure):
    configure(STREAMING_TENANT_CONTEXT=None)
    for name in "ab":
        with isolation.enter(name), transaction.atomic():
            create_payment(isolation, name)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


def test_row_hidden_by_context_parks_event(isolation, sent, configure):
    configure(STREAMING_TENANT_CONTEXT=lambda name: isolation.enter("b"))
    with transaction.atomic():
        create_payment(isolation, "a")
    assert (sent.events, list_park_reasons()) == ([], ["unreadable"])

    configure(STREAMING_TENANT_CONTEXT=isolation.enter)
    run_command("streaming_requeue", "--reason", "unreadable")
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS[:1]


@in_and_out_of_atomic
def test_failing_context_parks_only_events_of_its_tenant(isolation, sent, configure, block):
    def enter(name):
        return isolation.enter(name) if name == "b" else nullcontext(execute_sql("SELECT 1 / 0"))

    configure(STREAMING_TENANT_CONTEXT=enter)
    with block():
        for name in "ab":
            create_payment(isolation, name)
    with isolation.enter("a"):
        assert Transfer.objects.get().status == "APPROVED"
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS[1:]
    assert len(list_park_reasons()) == 1


@pytest.fixture
def oversized_events(isolation, context, sent, configure):
    """Both tenants have a parked event that must be read from its row again."""
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: payload | build_padding(payload))
    with transaction.atomic():
        for name in "ab":
            create_payment(isolation, name)
    assert (sent.events, list_park_reasons()) == ([], ["too_large"] * 2)
    for name in "ab":
        with isolation.enter(name):
            Transfer.objects.update(description="short")


def build_padding(payload):
    return {} if payload.get("description") == "short" else {"padding": "x" * 1_100_000}


def test_requeue_reads_each_row_in_its_context(oversized_events, sent):
    assert "Requeued 2" in run_command("streaming_requeue")
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


def test_admin_requeue_reads_each_row_in_its_context(oversized_events, sent, client):
    client.force_login(User.objects.create_superuser("root"))
    selected = {"action": "requeue", "_selected_action": [row.pk for row in list_parked_events()]}
    client.post("/admin/midaz_streaming/outboxevent/", selected | {"confirmed": "yes"})
    wait_until(lambda: len(sent.events) == 2)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


def test_status_with_tenant_option_previews_row_of_tenant(isolation, context):
    with disable_streaming():
        for name in "ab":
            create_payment(isolation, name)
    for name in "ab":
        options = "--transaction", isolation.keys[name], "--tenant", name
        payload = json.loads(run_command("streaming_status", *options))["payload"]
        assert payload["amount"] == str(AMOUNTS[name])


def test_backfill_publishes_rows_of_each_named_tenant(isolation, context, sent):
    with disable_streaming():
        for name in "ab":
            create_payment(isolation, name)
    backfill = "streaming_backfill", "--before", "2100-01-01", "--send"
    with pytest.raises(CommandError, match="--tenant"):
        run_command(*backfill)
    assert "Left out ledger.Account" in run_command(*backfill, "--tenant", "a", "--tenant", "b")
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS
    assert len({event.id for event in sent.events}) == 2


@pytest.mark.slow
def test_audit_repairs_each_tenant_that_has_events(isolation, context, stream, configure):
    configure(**stream.settings)
    for name in "ab":
        create_payment(isolation, name)
    with isolation.enter("a"):
        Holder.objects.create()
    assert list_findings() == {}
    with isolation.enter("b"):
        execute_sql("UPDATE bank_transfer SET status = 'CANCELED'")
    execute_sql("UPDATE ledger_holder SET crm_id = 'new'")
    stale = run_audit("--repair")["ids"]["stale"]
    assert stale[1:] == [{"resource": "transaction", "id": str(isolation.keys["b"]), "tenant": "b"}]
    assert sorted(
        (item.key, item.summary[0], item.data.get("amount")) for item in read_repair_records(stream)
    ) == [
        (b"a", "updated", None),
        (b"b", "canceled", "20"),
    ]
    assert list_findings() == {}
