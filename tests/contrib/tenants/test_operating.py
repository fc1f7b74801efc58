"""Status, requeue, backfill and the admin, across schemas."""

import json
import time

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError
from django.db import connection, transaction
from django.test import Client
from django.utils import timezone
from django_tenants.utils import schema_context

from midaz_streaming import flush, publish, tenant
from tests.apps.bank.models import Transfer
from tests.contrib.tenants.payments import (
    AMOUNTS,
    EXPECTED_PAYMENTS,
    create_payment,
    summarize_payments,
)
from tests.integration.audit.support import (
    disable_streaming,
    list_findings,
    read_repair_records,
    run_audit,
)
from tests.servers import wait_until
from tests.support import run_command
from tests.writes import list_park_reasons, list_parked_events

URL = "/admin/midaz_streaming/outboxevent/"
BACKFILL = "streaming_backfill", "--before", "2100-01-01", "--send"


@pytest.fixture
def suppressed_rows(sent):
    with disable_streaming():
        for name in "ab":
            create_payment(name)


@pytest.fixture
def oversized_events(sent, configure):
    """Both tenants have a parked event that must be read from its row again."""

    def add_padding(payload):
        return payload | {"padding": "x" * 1_100_000 * ("description" not in payload)}

    configure(STREAMING_PAYLOAD_HOOK=add_padding)
    with transaction.atomic():
        for name in "ab":
            create_payment(name)
    assert (sent.events, list_park_reasons()) == ([], ["too_large"] * 2)
    for name in "ab":
        with schema_context(name):
            Transfer.objects.update(description="short")
    return dict(zip("ab", list_parked_events(), strict=True))


def log_in_admin(name):
    client = Client(headers={"host": f"{name}.test"})
    with schema_context(name):
        client.force_login(User.objects.create_superuser("root"))
    return client


def test_status_counts_events_of_all_schemas(oversized_events):
    with pytest.raises(CommandError, match="Problems found: 1"):
        run_command("streaming_status")


def test_status_without_parked_events_reports_no_problem(suppressed_rows):
    assert "Nothing needs attention" in run_command("streaming_status")


def test_status_with_tenant_option_previews_row_of_tenant(suppressed_rows):
    for name in "ab":
        output = run_command("streaming_status", "--transaction", "1", "--tenant", name)
        assert json.loads(output)["payload"]["amount"] == str(AMOUNTS[name])
    with pytest.raises(CommandError, match="--tenant"):
        run_command("streaming_status", "--transaction", "1")


def test_requeue_reads_each_row_in_its_schema(oversized_events, sent):
    assert "Requeued 2" in run_command("streaming_requeue")
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS


def test_backfill_without_tenant_publishes_all_schemas(suppressed_rows, sent):
    run_command(*BACKFILL)
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS
    assert len({event.id for event in sent.events}) == 2


def test_backfill_with_tenant_publishes_only_that_schema(suppressed_rows, sent):
    run_command(*BACKFILL, "--tenant", "b")
    assert summarize_payments(sent.events) == EXPECTED_PAYMENTS[1:]
    with pytest.raises(CommandError, match="nobody"):
        run_command(*BACKFILL, "--tenant", "nobody")


def test_backfill_uses_tenant_resolver_in_each_schema(suppressed_rows, sent, configure):
    configure(STREAMING_TENANT_RESOLVER=lambda: f"customer-{connection.schema_name}")
    run_command(*BACKFILL, "--resource", "transaction")  # The resolver can't resolve shared rows.
    assert sorted(event.tenant_id for event in sent.events) == ["customer-a", "customer-b"]


@pytest.mark.parametrize(("name", "visible"), [("a", "a"), ("b", "b"), ("public", "ab")])
def test_admin_lists_only_events_of_own_schema(oversized_events, name, visible):
    client = log_in_admin(name)
    for query in ({}, {"state": "parked"}):
        listed = client.get(URL, query).context["cl"].result_list
        assert {row.pk for row in listed} == {oversized_events[item].pk for item in visible}
    for item, row in oversized_events.items():
        assert (client.get(f"{URL}{row.pk}/change/").status_code == 200) == (item in visible)
        results = client.get(URL, {"q": row.event_id}).context["cl"].result_list
        assert len(results) == (item in visible)


def test_tenant_admin_search_finds_own_transaction(oversized_events):
    results = log_in_admin("b").get(URL, {"q": "1"}).context["cl"].result_list
    assert list(results) == [oversized_events["b"]]


@pytest.mark.parametrize(
    ("name", "requeued"), [("a", EXPECTED_PAYMENTS[:1]), ("public", EXPECTED_PAYMENTS)]
)
def test_admin_requeues_only_events_of_own_schema(oversized_events, sent, name, requeued):
    selected = [row.pk for row in oversized_events.values()]
    log_in_admin(name).post(
        URL, {"action": "requeue", "_selected_action": selected, "confirmed": "yes"}
    )
    wait_until(lambda: sent.events)
    assert summarize_payments(sent.events) == requeued


def test_tenant_admin_cannot_discard_event_of_other_tenant(oversized_events):
    selected = [row.pk for row in oversized_events.values()]
    log_in_admin("a").post(
        URL, {"action": "discard", "_selected_action": selected, "confirmed": "yes"}
    )
    assert list_parked_events() == [oversized_events["b"]]


def test_tenant_admin_requeue_rejects_other_tenant(sent):
    with schema_context("a"), tenant(""):
        publish("order.placed", {})
    client = log_in_admin("a")
    form = {"action": "requeue", "_selected_action": list_parked_events()[0].pk, "confirmed": "yes"}
    assert "can only be a." in client.post(URL, form | {"tenant": "b"}).text
    assert "accepted 1 event" in client.post(URL, form | {"tenant": "a"}, follow=True).text
    assert [event.tenant_id for event in sent.events] == ["a"]


def test_tenant_admin_hides_blocking_and_discarded_events_of_other_tenant(sent):
    with schema_context("a"), tenant(""):
        publish("order.placed", {}, subject="shared")
    with schema_context("b"):
        publish("order.placed", {}, subject="shared")
    [first], clients = list_parked_events(), {name: log_in_admin(name) for name in "ab"}
    assert "only the public schema&#x27;s admin shows" in clients["b"].get(URL).text
    assert "No other event" in clients["a"].get(f"{URL}{first.pk}/change/").text
    clients["a"].post(URL, {"action": "discard", "_selected_action": first.pk, "confirmed": "yes"})
    for name, client in clients.items():
        assert (first.event_id in client.get(f"{URL}discarded/").text) == (name == "a")


def test_tenant_admin_warns_if_app_is_in_tenant_apps(sent, settings):
    client = log_in_admin("a")
    assert "TENANT_APPS" not in client.get(URL).text
    settings.TENANT_APPS = [*settings.TENANT_APPS, "midaz_streaming"]
    assert "TENANT_APPS" in client.get(URL).text


def test_audit_distinguishes_equal_ids_in_two_schemas(kafka_stream):
    create_payment("a")
    assert flush()
    time.sleep(0.005)
    with disable_streaming():
        create_payment("b")
        with schema_context("b"):
            Transfer.objects.update(created_at=timezone.now())
    assert list_findings("--tenant", "a") == {}
    assert run_audit("--repair")["ids"]["missing"] == [
        {"resource": "transaction", "id": "1", "tenant": "b"}
    ]
    assert summarize_payments(read_repair_records(kafka_stream)) == EXPECTED_PAYMENTS[1:]
    with schema_context("a"), disable_streaming():
        Transfer.objects.all().delete()
    assert run_audit()["ids"]["orphan"] == [{"resource": "transaction", "id": "1", "tenant": "a"}]


def test_backfill_skips_event_whose_tenant_is_no_schema(kafka_stream):
    with tenant("default"):  # As 0.1.1 named every schema.
        create_payment("a")
    assert flush()
    assert "Sent 0." in run_command("streaming_backfill", "--send")
    assert list_findings() == {}
