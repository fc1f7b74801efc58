"""The customers' API."""

import socket
import threading
from functools import partial

import pytest
import schemathesis
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.test import Client
from django.test.utils import CaptureQueriesContext
from hypothesis import HealthCheck, Phase, given
from hypothesis import settings as hypothesis_settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from standardwebhooks import Webhook
from yarl import URL

from midaz_streaming.hub import catch_up, feed, repository
from midaz_streaming.hub.api import access
from midaz_streaming.hub.models import Attempt, CatchUp, Delivery, Subscription
from midaz_streaming.hub.sinks import webhook
from tests.integration.hub.conftest import (
    DATABASES,
    ApiClient,
    build_event,
    create_subscription,
    get_time_ms,
    match_events,
    queue_deliveries,
    redirect_aws,
)
from tests.servers import wait_until
from tests.support import parametrize_databases, run_concurrently

NEW_WEBHOOK = {"event_types": ["transaction.*"], "endpoint": "https://hooks.example.com/t0ken"}


@pytest.fixture
def api(database, client):
    return ApiClient(client, "acme")


@pytest.fixture
def no_quotas(monkeypatch):
    for name in ("REQUEST_QUOTA", "OUTBOUND_QUOTA"):
        monkeypatch.setattr(access, name, access.Quota(name, 10**6, 60))


def list_operations(client):
    paths = client.get("/v1/openapi.json").json()["paths"]
    return [(method.upper(), path.removeprefix("/v1/")) for path in paths for method in paths[path]]


def read_event_ids(api, cursor, limit=100):
    page = api.send_request(
        "GET", f"events?limit={limit}" + (f"&cursor={cursor}" if cursor else "")
    )
    return [event["id"] for event in page["data"]], page["next_cursor"]


def test_customer_manages_subscription_and_its_deliveries(api, receiver, start_sending):
    body = NEW_WEBHOOK | {"endpoint": f" {receiver.url}/hook ", "headers": {"X-Key": "s3cret"}}
    created = api.send_request("POST", "subscriptions", body, status=201)
    path = f"subscriptions/{created['id']}"
    assert created["header_names"] == ["X-Key"] and "s3cret" not in str(created)
    assert api.send_request("GET", "subscriptions")["data"] == [api.send_request("GET", path)]

    rotated = api.send_request("POST", f"{path}/rotate-secret")
    receiver.set_response("/hook", 503, body=b"busy")
    result = api.send_request("POST", f"{path}/test")
    assert result == {"succeeded": False, "result": "HTTP 503", "status": 503, "response": "busy"}
    [call] = receiver.calls["/hook"]
    for secret in (created["secret"], rotated["secret"]):
        assert Webhook(secret).verify(call.body, call.headers)["tenantid"] == "acme"
    api.send_request("POST", f"{path}/revoke-old-secrets")
    assert Subscription.objects.get().list_signing_secrets() == [rotated["secret"]]

    receiver.set_response("/hook", 503, {"Retry-After": 3600}, b"busy")
    match_events(*(build_event(f"e{index}", tenantid="acme") for index in range(3)))
    start_sending()
    wait_until(Attempt.objects.exists)
    page = api.send_request("GET", "deliveries?limit=2&state=pending")
    last_page = api.send_request("GET", f"deliveries?cursor={page['next_cursor']}")
    assert [row["event_id"] for row in page["data"] + last_page["data"]] == ["e2", "e1", "e0"]
    assert last_page["next_cursor"] is None
    delivery_path = f"deliveries/{last_page['data'][0]['id']}"
    [attempt] = api.send_request("GET", f"{delivery_path}/attempts")["data"]
    assert (attempt["status"], attempt["response"]) == (503, "busy")
    assert api.send_request("POST", f"{delivery_path}/skip")["state"] == "skipped"
    api.send_request("POST", f"{delivery_path}/skip", status=409)

    updated = api.send_request("PATCH", path, {"endpoint": f"{receiver.url}/new"})
    assert updated["header_names"] == ["X-Key"]
    wait_until(lambda: receiver.list_event_ids("/new") == ["e1", "e2"])
    api.send_request("POST", f"{delivery_path}/replay", status=202)
    wait_until(lambda: api.send_request("GET", delivery_path)["state"] == "delivered", 30, 0.1)
    assert api.send_request("PATCH", path, {"enabled": False})["enabled"] is False
    api.send_request("DELETE", path, status=204)
    assert not Delivery.objects.exists()


@parametrize_databases("postgresql", "mariadb", "mysql")
def test_no_route_reads_or_changes_another_tenants_objects(api, client, no_quotas):
    for tenant_id in ("other", "ACME", "acme "):
        subscription = create_subscription("", tenant_id, sink="pull")
        delivery = queue_deliveries(subscription)

        def read_rows():
            return [list(model.objects.values()) for model in (Subscription, Delivery, CatchUp)]

        rows_before = read_rows()
        unscoped_operations = set()
        for method, template in list_operations(client):
            path = template.format(subscription_id=subscription.pk, delivery_id=delivery.pk)
            assert client.generic(method, f"/v1/{path}").status_code == 401
            if path == template:
                unscoped_operations.add((method, path))
            else:
                body = {"name": "x"} if method == "PATCH" else {"since": "2020-01-01T00:00:00Z"}
                api.send_request(method, path, body, status=404)
        assert len(unscoped_operations) == 5  # Each is checked below.
        assert api.send_request("GET", "tenant")["tenant_id"] == "acme"
        assert api.send_request("GET", "subscriptions")["data"] == []
        api.send_request(
            "POST", "subscriptions", NEW_WEBHOOK | {"tenant_id": tenant_id}, status=422
        )
        assert api.send_request("GET", "deliveries")["data"] == []
        api.send_request("GET", f"deliveries?subscription_id={subscription.pk}", status=404)
        api.send_request("GET", "events", status=400)
        api.send_request("GET", f"events?subscription_id={subscription.pk}", status=404)
        api.send_request("GET", f"events?cursor={subscription.pk}-0", status=404)
        assert read_rows() == rows_before


@pytest.mark.parametrize(
    ("changes", "field_name"),
    [
        ({"endpoint": "https://10.0.0.1/"}, "endpoint"),
        ({"endpoint": "https://0x7f000001/"}, "endpoint"),
        ({"endpoint": "http://example.com/"}, "endpoint"),
        ({"endpoint": ""}, "endpoint"),
        ({"event_types": ["posted"]}, "event_types"),
        ({"event_types": [" , "]}, "event_types"),
        ({"headers": {"Host": "internal"}}, "headers"),
        ({"sink": "pull"}, "endpoint"),
        ({"sink": "smtp"}, "sink"),
        ({"name": "a\0"}, "name"),
        ({"secret": "whsec_mine"}, "secret"),
    ],
)
def test_invalid_subscription_is_refused_with_its_field(api, changes, field_name):
    existing = api.send_request("POST", "subscriptions", NEW_WEBHOOK, status=201)
    path = f"subscriptions/{existing['id']}"
    for method, target in (("POST", "subscriptions"), ("PATCH", path)):
        error = api.send_request(method, target, NEW_WEBHOOK | changes, status=422)
        assert list(error["errors"]) == [field_name]
    assert api.send_request("GET", "subscriptions")["data"] == [existing]


@parametrize_databases(*DATABASES)
def test_limits_are_enforced_for_each_tenant(api, client, monkeypatch):
    api.send_request("POST", "subscriptions", NEW_WEBHOOK | {"name": "x" * 70_000}, status=413)
    for path in ("deliveries", "events"):
        assert "limit" in api.send_request("GET", f"{path}?limit=501", status=422)["errors"]
    monkeypatch.setattr(access, "MAX_SUBSCRIPTIONS", 2)

    def post_subscription():
        arguments = {"content_type": "application/json", "headers": api.headers}
        return Client().post("/v1/subscriptions", NEW_WEBHOOK, **arguments).status_code

    assert sorted(run_concurrently(*[post_subscription] * 4)) == [201, 201, 409, 409]
    monkeypatch.setattr(access, "REQUEST_QUOTA", access.Quota("test requests", 3, 60))
    responses = [client.get("/v1/tenant", headers=api.headers) for _ in range(4)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert responses[-1]["Retry-After"] == "60" and "no-store" in responses[0]["Cache-Control"]
    ApiClient(client, "other").send_request("GET", "tenant")
    access.filter_rate_limit("acme", access.REQUEST_QUOTA).update(window_end=get_time_ms(-1))
    statuses = [client.get("/v1/tenant", headers=api.headers).status_code for _ in range(4)]
    assert statuses == [200, 200, 200, 429]


def test_project_authenticator_replaces_keys_and_cookies_need_csrf_token(api, configure):
    configure(
        STREAMING_HUB_API_AUTHENTICATOR=lambda request: request.COOKIES.get("tenant"),
        MIDDLEWARE=[*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"],
    )
    client = Client(enforce_csrf_checks=True)
    assert client.get("/v1/tenant", headers=api.headers).status_code == 401
    client.cookies["tenant"] = "globex"
    assert client.get("/v1/tenant").json()["tenant_id"] == "globex"
    post = partial(client.post, "/v1/subscriptions", NEW_WEBHOOK, content_type="application/json")
    assert post().status_code == 403
    client.cookies["csrftoken"] = "a" * 32
    assert post(headers={"X-CSRFToken": "a" * 32}).status_code == 201


@parametrize_databases("postgresql")
def test_pull_cursor_misses_no_delivery_that_commits_late(api):
    create_subscription("", "acme", sink="pull")
    match_events(build_event("known", tenantid="acme"))
    inserted, released = threading.Event(), threading.Event()

    def commit_late():
        with transaction.atomic():
            match_events(build_event("late", tenantid="acme", subject="a"))
            inserted.set()
            released.wait(30)

    def read_early():
        inserted.wait(30)
        try:
            match_events(build_event("early", tenantid="acme", subject="b"))
            return read_event_ids(api, None)
        finally:
            released.set()

    _, (event_ids, cursor) = run_concurrently(commit_late, read_early)
    assert event_ids == ["known", "early"]
    assert Delivery.objects.get(event_id="late").pk < Delivery.objects.get(event_id="early").pk
    assert read_event_ids(api, cursor)[0] == read_event_ids(api, cursor)[0] == ["late"]


@parametrize_databases(*DATABASES)
def test_pull_pages_keep_order_and_cost_and_report_expired_cursor(api, no_quotas, monkeypatch):
    subscription = create_subscription("", "acme", sink="pull")
    subjects = ["hot" if index % 3 else f"s{index}" for index in range(200)]
    match_events(
        *(
            build_event(index, tenantid="acme", subject=subject)
            for index, subject in enumerate(subjects)
        )
    )
    event_ids, cursors, query_counts = [], [None], []
    for _ in range(10):
        with CaptureQueriesContext(connection) as queries:
            page_ids, cursor = read_event_ids(api, cursors[-1], limit=20)
        event_ids += page_ids
        cursors.append(cursor)
        query_counts.append(len(queries))
    assert event_ids == list(map(str, range(200)))
    assert len(set(query_counts[1:])) == 1
    assert api.send_request("GET", f"events?cursor={cursor}") == {
        "data": [],
        "next_cursor": cursor,
        "has_more": False,
    }
    api.send_request("GET", f"events?cursor={subscription.pk}-201", status=400)
    api.send_request("POST", f"subscriptions/{subscription.pk}/test")
    [event] = api.send_request("GET", f"events?cursor={cursor}")["data"]
    assert event["type"].endswith("hub.test")

    Delivery.objects.filter(event_id__in=["0", "25"]).update(finished_at=1)
    assert repository.DeliveryRepository("default").prune_deliveries() == 2
    api.send_request("GET", f"events?cursor={cursors[1]}", status=410)
    monkeypatch.setattr(feed, "MAX_PAGE_BYTES", 1)
    assert read_event_ids(api, None) == (["26"], f"{subscription.pk}-27")


@pytest.fixture
def loopback_only(receiver, monkeypatch):
    """Replaces the target of every outgoing request with `receiver`, and refuses any other."""
    monkeypatch.setattr(webhook, "build_url", lambda endpoint: URL(receiver.url))
    redirect_aws(monkeypatch, receiver.url)
    monkeypatch.setattr(catch_up, "read_kafka_history", lambda _: catch_up.KafkaHistory(None, True))
    refused_targets = []
    connect, resolve = socket.socket.connect, socket.getaddrinfo

    def check_target(host, port):
        if (host, port) != ("127.0.0.1", receiver.server_port):
            refused_targets.append((host, port))
            raise OSError("Only the test's receiver may be reached.")

    def connect_checked(self, address):
        check_target(*address[:2])
        return connect(self, address)

    def resolve_checked(host, port, *arguments, **options):
        check_target(host, port)
        return resolve(host, port, *arguments, **options)

    monkeypatch.setattr(socket.socket, "connect", connect_checked)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_checked)
    yield
    assert refused_targets == []


@pytest.mark.slow
def test_schemathesis_finds_no_error_or_schema_violation(
    api, receiver, allow_private_sinks, no_quotas, loopback_only
):
    schema = schemathesis.openapi.from_wsgi("/v1/openapi.json", get_wsgi_application())
    selected_checks = [
        not_a_server_error,
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_schema_conformance,
    ]
    create_subscription("", "acme", sink="pull")
    successful_labels = set()

    def fuzz_operation(operation, mode):
        @hypothesis_settings(
            max_examples=15 if operation.body or operation.query else 1,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate],
        )
        @given(case=operation.as_strategy(generation_mode=mode))
        def send_case(case):
            subscription = create_subscription(NEW_WEBHOOK["endpoint"], "acme")
            existing_ids = {
                "subscription_id": subscription.pk,
                "delivery_id": queue_deliveries(subscription).pk,
            }
            if mode == GenerationMode.POSITIVE:
                for name in case.path_parameters or ():
                    case.path_parameters[name] = existing_ids[name]
                if isinstance(case.body, dict) and list(case.body) == ["event_types"]:
                    case.body = dict(NEW_WEBHOOK)
            response = case.call_and_validate(headers=api.headers, checks=selected_checks)
            if response.status_code < 300:
                successful_labels.add(operation.label)
            Subscription.objects.filter(sink="webhook").delete()

        send_case()

    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in operations:
        fuzz_operation(operation, GenerationMode.POSITIVE)
        if operation.body or operation.query:
            fuzz_operation(operation, GenerationMode.NEGATIVE)
    assert successful_labels == {operation.label for operation in operations}
    assert receiver.calls["/"]
