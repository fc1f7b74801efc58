"""`streaming_hub` processes, from Kafka to webhooks."""

import socket
import time
from datetime import timedelta
from urllib.request import urlopen

import pytest
from cloudevents.core.formats.json import JSONFormat
from django.db import connection
from django.utils import timezone
from standardwebhooks import Webhook, WebhookVerificationError

from midaz_streaming.hub.models import Delivery
from tests.integration.hub.conftest import queue_deliveries
from tests.servers import find_free_port, wait_until
from tests.support import parametrize_databases

pytestmark = pytest.mark.slow


@parametrize_databases("postgresql", "sqlite", "mariadb", "mysql", "pgbouncer")
def test_event_reaches_only_matching_subscriptions_of_its_tenant(hub, receiver):
    hub.create_subscription("/all", "acme")
    hub.create_subscription(
        "/transactions", "acme", ["transaction.*", "transaction.posted"], source=hub.producer.source
    )
    hub.create_subscription("/elsewhere", "acme", source="lender")
    for tenant in ("ACME", "acme ", "", "default"):
        hub.create_subscription("/elsewhere", tenant)
    posted = hub.build_record("posted", tenantid="acme")
    fee = hub.build_record("fee", key="fee_charge.applied", tenantid="acme", schemaversion="2.0.0")
    hub.write_records(
        posted,
        posted,
        fee,
        hub.build_record("empty", tenantid=""),
        hub.build_record("missing", tenantid=None),
    )
    assert "Read 4, of which 2 had no tenant; delivered 3." in hub.run_until_idle()
    assert {path: sorted(receiver.list_event_ids(path)) for path in receiver.calls} == {
        "/all": ["fee", "posted"],
        "/transactions": ["posted"],
    }
    assert {(row.state, row.last_error, row.subject) for row in Delivery.objects.all()} == {
        ("delivered", "HTTP 204", "subject")
    }


def test_retry_after_rotation_is_signed_with_both_secrets(hub, receiver):
    subscription = hub.create_subscription("/hook")
    old, data = subscription.secret, {"description": "Pão <b>&</b> 🧀"}

    def fail_and_rotate(call):
        if len(receiver.calls["/hook"]) > 1:
            return 200, {}, b"thanks"
        subscription.rotate_secret()
        connection.close()
        return 500, {}, b""

    receiver.responders["/hook"] = fail_and_rotate
    hub.write_records(hub.build_record("e1", data))
    output = hub.start_process("--idle-exit", "3").wait_for_exit()
    first, second = receiver.calls["/hook"]
    for secret, call in ((old, first), (old, second), (subscription.secret, second)):
        assert Webhook(secret).verify(call.body, call.headers)["data"] == data
        assert secret not in output
    with pytest.raises(WebhookVerificationError):
        Webhook(subscription.secret).verify(first.body, first.headers)
    assert (first.body, first.headers["webhook-id"]) == (second.body, second.headers["webhook-id"])
    assert first.headers["Content-Type"] == "application/cloudevents+json"
    event = JSONFormat().read(None, first.body)
    assert (event.get_id(), event.get_source(), event.get_extension("tenantid")) == (
        "e1",
        hub.producer.source,
        "default",
    )
    subscription.rotated_at -= timedelta(hours=25)
    assert subscription.list_signing_secrets() == [subscription.secret]


def test_subscription_failing_for_120_hours_is_disabled_until_resumed(hub, receiver):
    young, old = (
        hub.create_subscription("/hook", failing_since=timezone.now() - timedelta(hours=hours))
        for hours in (119, 121)
    )
    receiver.set_response("/hook", 503)
    hub.write_records(hub.build_record("e1"))
    health_port = find_free_port()
    worker = hub.start_process("--health-port", health_port)
    wait_until(lambda: "Disabled subscription" in worker.output)
    with urlopen(f"http://127.0.0.1:{health_port}/") as response:
        assert response.status == 200
    receiver.responders.clear()
    hub.write_records(hub.build_record("e2"))
    wait_until(lambda: young.deliveries.filter(delivered=True).count() == 2)
    young.refresh_from_db()
    assert (young.enabled, young.failing_since) == (True, None)
    assert [row.state for row in old.deliveries.all()] == ["pending"] * 2
    old.resume()
    wait_until(lambda: old.deliveries.filter(delivered=True).count() == 2)
    worker.stop()


def test_hub_stays_healthy_and_sends_stored_deliveries_while_broker_is_down(hub, receiver):
    subscription = hub.create_subscription("/hook")
    health_port = find_free_port()
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_broker:
        address = f"127.0.0.1:{unresponsive_broker.getsockname()[1]}"
        worker = hub.start_process("--health-port", health_port, STREAMING_BROKERS=address)
        for delivery_count in range(1, 5):
            queue_deliveries(subscription)
            wait_until(lambda expected=delivery_count: len(receiver.calls["/hook"]) == expected)
            with urlopen(f"http://127.0.0.1:{health_port}/") as response:
                assert response.status == 200
        worker.stop()


def test_private_sinks_are_refused_by_default(hub, receiver):
    hub.create_subscription("/plain")
    named = hub.create_subscription("/named")
    named.endpoint = f"https://0x7f000001:{receiver.server_port}/named"
    named.save()
    hub.write_records(hub.build_record("e1"))
    hub.run_until_idle(STREAMING_HUB_ALLOW_PRIVATE_SINKS="")
    plain, loopback = Delivery.objects.order_by("subscription").values_list("last_error", flat=True)
    assert plain.startswith("Plain HTTP is refused") and loopback.startswith("Loopback, private")
    assert not receiver.calls


def test_events_arrive_in_order_despite_kills_and_database_restart(hub, receiver, postgresql):
    tenants = [f"tenant-{number}" for number in range(20)]
    for tenant in tenants:
        hub.create_subscription(f"/{tenant}", tenant)
    hub.write_records(
        *(
            hub.build_record(number, tenantid=tenants[number % 20], subject=f"s{number % 500}")
            for number in range(10_000)
        )
    )

    def count_received():
        return sum(map(len, list(receiver.calls.values())))

    workers = [hub.start_process(), hub.start_process()]
    for number, request_count in enumerate((1000, 3000)):
        wait_until(lambda: count_received() > request_count, 60)  # noqa: B023
        workers[number].kill()
        workers[number] = hub.start_process()
    wait_until(lambda: count_received() > 5000, 60)
    connection.close()
    postgresql.stop()
    time.sleep(1)
    postgresql.start()
    wait_until(lambda: Delivery.objects.filter(delivered=True).count() == 10_000, 90, 0.5)
    assert all("Traceback" not in worker.stop() for worker in workers)
    assert Delivery.objects.count() == 10_000
    for index, tenant in enumerate(tenants):
        first_arrivals = list(dict.fromkeys(map(int, receiver.list_event_ids(f"/{tenant}"))))
        assert set(first_arrivals) == set(range(index, 10_000, 20))
        by_subject = sorted(first_arrivals, key=lambda number: number % 500)
        assert by_subject == sorted(by_subject, key=lambda number: (number % 500, number))


def test_unstorable_record_is_dead_lettered_and_replayed(hub, receiver):
    hub.create_subscription("/hook")
    table = Delivery._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {table} ADD CONSTRAINT refuse CHECK (event_id <> 'odd')")
        try:
            hub.write_records(hub.build_record("odd"), hub.build_record("plain"))
            hub.run_until_idle(STREAMING_CONSUMER_RETRY_BUDGET=0)
        finally:
            cursor.execute(f"ALTER TABLE {table} DROP CONSTRAINT refuse")
    assert receiver.list_event_ids("/hook") == ["plain"]
    assert "transaction.posted odd" in hub.processes.start_command("streaming_dlq").wait_for_exit()
    assert (
        "[replayed]"
        in hub.processes.start_command("streaming_dlq", "--replay", "odd").wait_for_exit()
    )
    assert Delivery.objects.get(event_id="odd").state == "pending"


def test_non_json_payload_is_sent_as_valid_json(hub, receiver):
    hub.create_subscription("/hook")
    values = {"latin": '{"a": "é"}'.encode("latin-1"), "cut": b'{"a":', "fine": b'{"a": 1e999}'}
    hub.write_records(
        *(hub.build_record(name) | {"value": value} for name, value in values.items())
    )
    hub.run_until_idle()
    assert "fine" in receiver.list_event_ids("/hook")  # This parses every body.
