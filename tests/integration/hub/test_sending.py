"""How the dispatcher sends stored deliveries."""

import ssl
import time
from datetime import timedelta
from itertools import pairwise

import pytest
import trustme
from django.db import connection
from standardwebhooks import Webhook, WebhookVerificationError

from midaz_streaming.hub.models import Delivery, Subscription
from midaz_streaming.hub.repository import AttemptReport, DeliveryRepository
from midaz_streaming.hub.sender import send_immediately
from midaz_streaming.hub.signals import subscription_disabled
from midaz_streaming.hub.sinks import Result
from tests.integration.hub.conftest import (
    DATABASES,
    MESSAGE,
    create_subscription,
    get_time_ms,
    queue_deliveries,
    run_receiver,
)
from tests.servers import find_free_port, wait_until
from tests.support import parametrize_databases, run_concurrently

pytestmark = pytest.mark.slow


def build_slow_responder(seconds):
    def handle_request(call):
        time.sleep(seconds)
        return 204, {}, b""

    return handle_request


def count_delivered(subscription):
    return subscription.deliveries.filter(delivered=True).count()


def verify_signature(secret, call):
    try:
        Webhook(secret).verify(call.body, call.headers)
    except WebhookVerificationError:
        return False
    return True


@parametrize_databases(*DATABASES)
def test_subscription_change_takes_effect_within_two_seconds(receiver, start_sending):
    paths = ("/deleted", "/disabled", "/moved", "/rotated")
    receiver.responders |= dict.fromkeys(paths, build_slow_responder(0.2))
    deleted, disabled, moved, rotated = (create_subscription(receiver.url + path) for path in paths)
    for subscription in (deleted, disabled, moved, rotated):
        queue_deliveries(subscription, 1000)
    start_sending()
    wait_until(lambda: all(len(receiver.calls[path]) > 3 for path in paths))
    old_secret = rotated.secret
    deleted.delete()
    disabled.disable()
    Subscription.objects.filter(pk=moved.pk).update(endpoint=receiver.url + "/new")
    rotated.rotate_secret()
    rotated.revoke_old_secrets()
    deadline = time.monotonic() + 2
    wait_until(
        lambda: (
            receiver.calls["/new"] and receiver.calls["/rotated"][-1].received_at > deadline + 0.5
        )
    )
    late_calls = {
        path: [call for call in receiver.calls[path] if call.received_at > deadline]
        for path in paths
    }
    assert [path for path in paths if late_calls[path]] == ["/rotated"]
    assert all(verify_signature(rotated.secret, call) for call in late_calls["/rotated"])
    assert not any(verify_signature(old_secret, call) for call in late_calls["/rotated"])
    # The leases have been released, and nothing was lost or counted twice.
    wait_until(lambda: not disabled.deliveries.exclude(holder=None))
    assert count_delivered(disabled) == len(receiver.calls["/disabled"])
    assert disabled.deliveries.exclude(due=None).count() == 1000 - count_delivered(disabled)


@parametrize_databases("postgresql", "mariadb", "mysql")
def test_deleting_subscription_during_sending_succeeds(receiver, start_sending):
    start_sending()
    for number in range(5):
        queue_deliveries(subscription := create_subscription(f"{receiver.url}/{number}"), 1000)
        wait_until(lambda: len(receiver.calls[f"/{number}"]) > 50 * number, 30, 0.01)  # noqa: B023
        subscription.delete()
    assert not Delivery.objects.exists()


def test_blocked_database_read_stops_new_requests(receiver, start_sending):
    queue_deliveries(create_subscription(receiver.url + "/hook"), 50)
    receiver.responders["/hook"] = build_slow_responder(0.1)
    start_sending()
    wait_until(lambda: receiver.calls["/hook"])
    with connection.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute(f"LOCK TABLE {Subscription._meta.db_table}")
        deadline = time.monotonic() + 2
        time.sleep(3)
        late_calls = [call for call in receiver.calls["/hook"] if call.received_at > deadline + 0.5]
        cursor.execute("COMMIT")
    assert not late_calls
    wait_until(lambda: not Delivery.objects.exclude(due=None))
    assert len(receiver.calls["/hook"]) == 50


@parametrize_databases("postgresql", "mysql")
def test_resume_ends_retry_after_pause(receiver, start_sending):
    subscription = create_subscription(receiver.url + "/hook")
    receiver.set_response("/hook", 429, {"Retry-After": 3600})
    queue_deliveries(subscription, 3, attempts=20)
    start_sending()
    wait_until(lambda: Delivery.objects.filter(last_error="HTTP 429"))
    assert len(receiver.calls["/hook"]) == 1
    receiver.responders.clear()
    assert subscription.resume() == 3
    wait_until(lambda: count_delivered(subscription) == 3, 10)
    assert len(receiver.calls["/hook"]) == 4


def test_slow_or_failing_endpoints_do_not_delay_healthy_ones(receiver, start_sending):
    receiver.responders |= {
        "/hanging": lambda _: (receiver.closing.wait(60), (200, {}, b""))[1],
        "/slow": build_slow_responder(12),
        "/broken": lambda _: (500, {}, b""),
        "/busy": lambda _: (429, {"Retry-After": "4"}, b""),
        "/overloaded": lambda _: (502, {}, b""),
        "/moved": lambda _: (307, {"Location": "/target"}, b""),
        "/endless": lambda _: (200, {"Content-Length": 1 << 40}, b"x" * 200_000),
        "/wordy": lambda _: (200, {"X-Policy": "x" * 10_240}, b""),
    }
    subscriptions = {}
    for path in [*["/hanging"] * 40, *receiver.responders, "/healthy"]:
        subscriptions[path] = create_subscription(receiver.url + path)
        queue_deliveries(subscriptions[path], 1 if path == "/slow" else 50)
    for _ in range(2):  # The slow response outlasts a lease, which must not pass to the other hub.
        start_sending()
    wait_until(
        lambda: all(
            count_delivered(subscriptions[path]) == 50
            for path in ("/healthy", "/endless", "/wordy")
        )
    )
    assert not Delivery.objects.filter(last_error__contains="No answer")
    wait_until(
        lambda: subscriptions["/hanging"].deliveries.filter(
            last_error="No answer within 15 seconds"
        )
    )
    assert (count_delivered(subscriptions["/slow"]), len(receiver.calls["/slow"])) == (1, 1)
    assert "/target" not in receiver.calls
    assert not subscriptions["/broken"].deliveries.filter(due=None)
    assert len(receiver.calls["/broken"]) < 400


@pytest.mark.parametrize(
    ("status", "headers", "wait"), [(429, {"Retry-After": 2}, 2), (502, {}, 1)]
)
def test_overloaded_endpoint_pauses_subscription(receiver, start_sending, status, headers, wait):
    receiver.set_response("/busy", status, headers)
    queue_deliveries(create_subscription(receiver.url + "/busy"), 50)
    start_sending()
    wait_until(lambda: len(receiver.calls["/busy"]) >= 2)
    assert all(
        second.received_at - first.received_at >= wait
        for first, second in pairwise(receiver.calls["/busy"])
    )


@parametrize_databases("postgresql", "mysql")
def test_410_disables_subscription_and_keeps_deliveries(receiver, start_sending):
    notifications = []

    def record_notification(subscription, **_):
        notifications.append((subscription.pk, subscription.disabled_reason))

    subscription_disabled.connect(record_notification)
    receiver.set_response("/hook", 410)
    queue_deliveries(subscription := create_subscription(receiver.url + "/hook"), 5)
    start_sending()
    wait_until(lambda: Delivery.objects.filter(last_error="HTTP 410"))
    wait_until(lambda: not Delivery.objects.exclude(holder=None))
    assert notifications == [(subscription.pk, "gone")]
    assert not Subscription.objects.get().enabled
    assert [row.state for row in Delivery.objects.all()] == ["pending"] * 5
    assert len(receiver.calls["/hook"]) == 1


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/a%2Fb/%7e?sig=a%2Bb%3D&x=%2f+[1]", None),
        ("/a/../b//c;d=1|2", None),
        ("/pão?q=é#fragment", "/p%C3%A3o?q=%C3%A9"),
        ("?token=1", "/?token=1"),
    ],
)
def test_request_target_preserves_endpoint_encoding(database, receiver, configure, path, sent):
    configure(STREAMING_HUB_ALLOW_PRIVATE_SINKS=True)
    subscription = Subscription(tenant_id="acme", event_types=["*"], endpoint=receiver.url + path)
    subscription.full_clean()
    assert send_immediately([(subscription, MESSAGE)])[0].delivered
    assert list(receiver.calls) == [sent or path]


def test_failure_text_omits_url(receiver, configure):
    configure(STREAMING_HUB_ALLOW_PRIVATE_SINKS=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    receiver.set_response("/t0ken", 200, {"X-Policy": "x" * 40_000})
    with run_receiver(context) as untrusted:
        hosts = {
            f"http://127.0.0.1:{find_free_port()}": "Connection refused",
            untrusted.url: "The TLS certificate was refused",
            receiver.url: "a header of over 32 KiB",
        }
        results = send_immediately(
            [(Subscription(endpoint=f"{host}/t0ken"), MESSAGE) for host in hosts]
        )
    for result, expected_text in zip(results, hosts.values(), strict=True):
        assert expected_text in result.text and "t0ken" not in result.text


def test_each_rotated_secret_signs_for_24_hours(database, receiver, configure, monkeypatch):
    configure(STREAMING_HUB_ALLOW_PRIVATE_SINKS=True)
    subscription, now = create_subscription(receiver.url), time.time()
    stale, secrets = Subscription.objects.get(), [subscription.secret]
    subscription.rotate_secret()
    Subscription.objects.update(rotated_at=subscription.rotated_at - timedelta(hours=20))
    stale.rotate_secret()
    secrets += subscription.secret, stale.secret

    def verify_secrets(hours_later):
        monkeypatch.setattr("midaz_streaming.hub.models.time", lambda: now + hours_later * 3600)
        send_immediately([(Subscription.objects.get(), MESSAGE)])
        return [verify_signature(secret, receiver.calls["/"][-1]) for secret in secrets]

    assert verify_secrets(3) == [True, True, True]
    assert verify_secrets(5) == [False, True, True]
    assert verify_secrets(25) == [False, False, True]
    subscription.revoke_old_secrets()
    assert verify_secrets(0) == [False, False, True]


@parametrize_databases("postgresql", "mysql")
def test_concurrent_rotations_keep_every_secret(database):
    first = create_subscription("https://example.com").secret
    copies = [Subscription.objects.get() for _ in range(4)]
    run_concurrently(*(copy.rotate_secret for copy in copies))
    issued_secrets = {first, *(copy.secret for copy in copies)}
    assert set(Subscription.objects.get().list_signing_secrets()) == issued_secrets


@parametrize_databases("postgresql", "mariadb", "mysql")
def test_concurrent_hubs_send_each_delivery_once(receiver, start_sending):
    for number in range(10):
        queue_deliveries(create_subscription(f"{receiver.url}/{number}"), 60)
    for _ in range(3):
        start_sending()
    wait_until(lambda: not Delivery.objects.exclude(due=None))
    assert [len(receiver.calls[f"/{number}"]) for number in range(10)] == [60] * 10


@parametrize_databases(*DATABASES)
def test_stalled_hub_cannot_overwrite_result_of_next_lease(database):
    delivery = queue_deliveries(subscription := create_subscription("https://example.com"))
    stalled, successor = DeliveryRepository("default"), DeliveryRepository("default")

    def lease_due(repository):
        [backlog] = repository.read_backlogs({subscription.pk: 10}).values()
        return list(repository.lease_deliveries([run[0].id for run in backlog.runs]))

    def build_report(result):
        return AttemptReport(subscription, delivery.pk, 1, time.time(), 0.1, result)

    assert lease_due(stalled) == [delivery.pk]
    assert not lease_due(successor)
    Delivery.objects.update(due=0)
    assert lease_due(successor)
    successor.store_attempts([build_report(Result("HTTP 204", delivered=True))] * 2)
    stalled.store_attempts([build_report(Result("HTTP 500"))])
    stalled.release_leases([delivery.pk])
    stalled.renew_leases([delivery.pk])
    delivery.refresh_from_db()
    assert (delivery.state, delivery.attempts, delivery.last_error) == ("delivered", 1, "HTTP 204")


@parametrize_databases(*DATABASES)
def test_pruning_deletes_only_deliveries_finished_seven_days_ago(start_sending):
    subscription = create_subscription("https://example.com", enabled=False)
    finished = {"due": None, "delivered": True, "created": 0}
    queue_deliveries(
        subscription, event_id="recent", finished_at=get_time_ms(-6 * 86_400), **finished
    )
    queue_deliveries(subscription, event_id="refused", due=None, created=0)
    queue_deliveries(subscription, event_id="replayed", delivered=True, created=0)
    queue_deliveries(subscription, event_id="old", finished_at=get_time_ms(-8 * 86_400), **finished)
    start_sending()
    wait_until(lambda: Delivery.objects.count() < 4)
    assert {row.event_id for row in Delivery.objects.all()} == {"recent", "refused", "replayed"}
