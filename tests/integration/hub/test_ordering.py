"""The order of a subscription's deliveries, and the history of their attempts."""

import random
import time
from collections import defaultdict
from itertools import batched

import pytest
from django.db import connection
from django.db.models import F

from midaz_streaming.db.sql import execute_sql
from midaz_streaming.hub import repository, sender
from midaz_streaming.hub.models import BLOCKED, Attempt, Delivery, Subscription
from tests.browser import create_staff_user
from tests.integration.hub.conftest import (
    DATABASES,
    DELIVERIES_URL,
    build_event,
    create_subscription,
    get_time_ms,
    match_events,
    queue_deliveries,
)
from tests.servers import wait_until
from tests.support import parametrize_databases

pytestmark = pytest.mark.slow


@pytest.fixture
def fast_retries(monkeypatch):
    monkeypatch.setattr(repository, "compute_backoff", lambda _: 0)
    monkeypatch.setattr("midaz_streaming.hub.dispatcher._POLL_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(sender, "COOLDOWN_SECONDS", 0)


@parametrize_databases(*DATABASES)
def test_failing_event_blocks_only_its_key_until_delivered_or_skipped(receiver, start_sending):
    failing_ids = {"posted", "poison"}
    receiver.responders["/hook"] = lambda call: (
        500 if call.event["id"] in failing_ids else 204,
        {},
        b"",
    )
    subscription = create_subscription(f"{receiver.url}/hook")
    create_subscription(f"{receiver.url}/other")
    match_events(
        build_event("posted", subject="t1"),
        build_event(
            "reverted", "transaction.reverted", {"parentTransactionId": "t1"}, subject="t2"
        ),
        build_event("unrelated", "customer.updated", subject="t1"),
        build_event("poison", "item.created", subject="1"),
        *(build_event(f"update{index}", "item.updated", subject="1") for index in range(120)),
    )
    start_sending()
    deliveries = subscription.deliveries
    wait_until(lambda: deliveries.filter(due=BLOCKED).count() == 121)
    wait_until(lambda: len(receiver.calls["/other"]) == 124)
    assert set(receiver.list_event_ids("/hook")) == {"posted", "unrelated", "poison"}

    failing_ids.remove("posted")
    wait_until(lambda: repository.skip_deliveries(deliveries.filter(event_id="poison")))
    wait_until(lambda: deliveries.filter(delivered=True).count() == 123)
    event_ids = receiver.list_event_ids("/hook")
    assert "posted" not in event_ids[event_ids.index("reverted") :]
    updates = [event_id for event_id in event_ids if event_id.startswith("update")]
    assert updates == [f"update{index}" for index in range(120)]
    assert deliveries.get(event_id="poison").state == "skipped"


@parametrize_databases(*DATABASES)
@pytest.mark.parametrize("batch_size", [1, 10])
def test_events_of_a_reversal_chain_wait_for_the_original(
    receiver, start_sending, fast_retries, batch_size
):
    def build_reversal(subject, parent_id):
        data = {"parentTransactionId": parent_id}
        return build_event(subject, "transaction.reverted", data, subject=subject)

    for path in ("/all", "/no-reversals"):
        receiver.responders[path] = lambda call: (500 if call.event["id"] == "t1" else 204, {}, b"")
    create_subscription(f"{receiver.url}/all")
    create_subscription(
        f"{receiver.url}/no-reversals", event_types=["transaction.posted", "transaction.flagged"]
    )
    create_subscription(f"{receiver.url}/other-tenant", "other")
    events = [
        build_event("t1", subject="t1"),
        build_reversal("t2", "t1"),
        build_reversal("t3", "t2"),
        build_reversal("t4", "t3"),
        build_event("flagged", "transaction.flagged", subject="t3"),
        build_event("unrelated", "transaction.flagged", subject="t5"),
        build_event("other-t1", subject="t1", tenantid="other"),
        build_event("other-t3", "transaction.flagged", subject="t3", tenantid="other"),
    ]
    for batch in batched(events, batch_size, strict=False):
        match_events(*batch)
    other_tenant = Delivery.objects.filter(subscription__tenant_id="other")
    assert other_tenant.values("ordering_key").distinct().count() == 2

    start_sending()
    wait_until(lambda: Delivery.objects.filter(due=BLOCKED).count() == 5)
    wait_until(lambda: Delivery.objects.filter(delivered=True).count() == 4)
    receiver.responders.clear()
    wait_until(lambda: not Delivery.objects.filter(delivered=False).exists())
    for path, expected in (
        ("/all", ["t2", "t3", "t4", "flagged"]),
        ("/no-reversals", ["flagged"]),
    ):
        event_ids = receiver.list_event_ids(path)
        event_ids.remove("unrelated")
        assert event_ids == ["t1"] * event_ids.count("t1") + expected


@parametrize_databases("postgresql")
def test_order_check_does_not_scan_a_backlog_that_statistics_lack(database):
    subscription = create_subscription("https://example.com/")
    match_events(*(build_event(f"old{index}", subject=f"old{index}") for index in range(2000)))
    Delivery.objects.update(due=None, delivered=True, finished_at=F("id"))
    table = Delivery._meta.db_table
    execute_sql(connection, f"VACUUM ANALYZE {table}")
    match_events(*(build_event(f"new{index}", subject=f"new{index}") for index in range(300)))
    count_sql = (
        "SELECT pg_stat_get_xact_tuples_returned(indexrelid) FROM pg_index "
        f"WHERE indrelid = '{table}'::regclass"
    )

    def count_index_reads():
        return sum(count for (count,) in execute_sql(connection, count_sql))

    queue = repository.DeliveryRepository("default")
    with queue.open_transaction():
        initial_count = count_index_reads()
        assert len(queue.read_backlogs({subscription.id: 100})[subscription.id].runs) == 100
        assert 100 <= count_index_reads() - initial_count < 500


@parametrize_databases(*DATABASES)
def test_partial_index_causes_no_system_check_warning(database):
    assert Delivery.check(databases=["default"]) == []


@parametrize_databases("postgresql", "mysql")
def test_several_hubs_keep_each_key_in_order_through_random_failures(
    receiver, start_sending, fast_retries
):
    generator = random.Random(26)
    accepted = defaultdict(list)

    def handle_request(call):
        if generator.random() < 0.15:
            return 500, {}, b""
        accepted[call.event["tenantid"], call.event["subject"]].append(call.event["id"])
        return 204, {}, b""

    receiver.responders["/"] = handle_request
    for tenant_id in "abc":
        create_subscription(receiver.url, tenant_id)
    keys = [(generator.choice("abc"), str(int(generator.paretovariate(0.7)))) for _ in range(400)]
    expected = defaultdict(list)
    for index, key in enumerate(keys):
        expected[key].append(str(index))
    for _ in range(3):
        start_sending()
    events = [
        build_event(index, tenantid=tenant_id, subject=subject)
        for index, (tenant_id, subject) in enumerate(keys)
    ]
    for start in range(0, len(events), 20):
        match_events(*events[start : start + 20])
    wait_until(lambda: not Delivery.objects.filter(delivered=False).exists(), 60)
    assert accepted == expected
    assert Attempt.objects.count() == len(receiver.calls["/"])


@parametrize_databases(*DATABASES)
def test_history_keeps_time_endpoint_status_and_response(
    receiver, start_sending, fast_retries, client
):
    responses = iter([(500, b"Cannot POST /t0ken k3y1"), (200, b"\0\xff" + b"x" * 5000)])

    def handle_request(call):
        status, body = next(responses)
        time.sleep(0.05)
        return status, {}, body

    receiver.responders["/t0ken"] = handle_request
    receiver.set_response("/new", 410, body="não".encode())
    subscription = create_subscription(f"{receiver.url}/t0ken", headers={"X-Key": "k3y1"})
    delivery = queue_deliveries(subscription, created=get_time_ms(-8 * 86_400))
    start_time = get_time_ms()
    start_sending()
    wait_until(Delivery.objects.filter(delivered=True).exists)
    assert repository.DeliveryRepository("default").prune_deliveries() == 0
    Subscription.objects.update(endpoint=f"{receiver.url}/new")
    repository.replay_deliveries(Delivery.objects.all())
    wait_until(lambda: Attempt.objects.count() == 3)

    attempts = list(delivery.history.order_by("number"))
    assert [(row.endpoint, row.status, row.succeeded, row.response) for row in attempts] == [
        (f"{receiver.url}/t0ken", 500, False, "Cannot POST /t0ken k3y1"),
        (f"{receiver.url}/t0ken", 200, True, "\0\ufffd" + "x" * 1022),
        (f"{receiver.url}/new", 410, False, "não"),
    ]
    times = [start_time, *(row.started_at for row in attempts), get_time_ms()]
    assert times == sorted(times)
    assert attempts[0].duration_ms >= 50
    client.force_login(create_staff_user("view_delivery"))
    page = client.get(f"{DELIVERIES_URL}{delivery.pk}/change/").text
    assert "Cannot POST /*** ***" in page and "t0ken" not in page
    subscription.delete()
    assert not Attempt.objects.exists()


def test_history_keeps_first_and_latest_attempts(
    receiver, start_sending, fast_retries, monkeypatch
):
    monkeypatch.setattr(repository, "MAX_ATTEMPTS_KEPT", 4)
    receiver.responders["/"] = lambda _: (500 if len(receiver.calls["/"]) < 9 else 204, {}, b"")
    queue_deliveries(create_subscription(receiver.url))
    start_sending()
    wait_until(Delivery.objects.filter(delivered=True).exists)
    assert sorted(Attempt.objects.values_list("number", flat=True)) == [1, 7, 8, 9]


def test_locked_subscription_delays_no_other_and_loses_no_result(receiver, start_sending):
    locked, other = (create_subscription(f"{receiver.url}/{path}") for path in ("locked", "other"))
    receiver.responders["/locked"] = lambda _: (receiver.closing.wait(10) and 204, {}, b"")
    queue_deliveries(locked)
    start_sending()
    wait_until(lambda: receiver.calls["/locked"])
    queue_deliveries(other, due=get_time_ms(0.5))
    with repository.lock_subscriptions("default", [locked.pk]):
        receiver.closing.set()
        wait_until(other.deliveries.filter(delivered=True).exists)
        assert not locked.deliveries.get().delivered
    wait_until(locked.deliveries.filter(delivered=True).exists)
    assert len(receiver.calls["/locked"]) == 1
