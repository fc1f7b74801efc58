import json

import jsonschema
import pytest
from django.core.management import CommandError
from django.db import connections
from django.test import Client
from django.urls import include, path

from midaz_streaming import EventType, InvalidEvent, register
from midaz_streaming.contract.catalog import catalog
from tests.apps.shop.streaming import PLACED
from tests.support import run_command
from tests.unit.contract.samples import PAYLOAD

URL = "/v1/streaming/manifest"
urlpatterns = [path("api/", include("midaz_streaming.urls"))]


def test_manifest_is_served_without_streaming_or_database(client, monkeypatch):
    monkeypatch.setitem(connections.settings["default"], "ATOMIC_REQUESTS", True)
    response = client.get(URL)
    names = ("Content-Type", "Cache-Control", "X-Content-Type-Options", "X-Frame-Options")
    assert [response[name] for name in names] == ["application/json", "no-store", "nosniff", "DENY"]
    document = response.json()
    events = document.pop("events")
    assert document == {
        "version": "1.0.0",
        "publisher": {
            "serviceName": "ledger",
            "source": "ledger",
            "routePath": URL,
            "outboxSupported": True,
        },
        "topic": "lerian.streaming.ledger",
        "dlqTopic": "lerian.streaming.ledger.dlq",
    }
    assert [entry["key"] for entry in events] == sorted(catalog)
    assert [entry["description"] for entry in events if entry["key"] == "order.placed"] == [PLACED]
    assert events[-1] == {
        "key": "transaction.reverted",
        "resourceType": "transaction",
        "eventType": "reverted",
        "eventKey": "transaction.reverted",
        "schemaVersion": "1.0.0",
        "dataContentType": "application/json",
        "systemEvent": False,
        "class": "fact",
        "defaultPolicy": {"enabled": True, "direct": "direct", "outbox": "always", "dlq": "never"},
    }


def test_manifest_allows_only_get_and_head():
    client = Client(enforce_csrf_checks=True)
    assert (client.head(URL).status_code, client.head(URL).content) == (200, b"")
    assert (client.post(URL).status_code, client.post(URL)["Allow"]) == (405, "GET, HEAD")


def test_manifest_reflects_settings_and_route(client, configure):
    configure(ROOT_URLCONF=__name__, STREAMING_OUTBOX="no", STREAMING_CLOUDEVENTS_SOURCE="shop")
    document = client.get(f"/api{URL}").json()
    assert document["publisher"] == {
        "serviceName": "shop",
        "source": "shop",
        "routePath": f"/api{URL}",
        "outboxSupported": False,
    }
    assert document["events"][0]["defaultPolicy"]["outbox"] == "never"
    assert json.loads(run_command("streaming_manifest")) == document


def test_manifest_requires_login_under_login_middleware(client, settings):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    assert client.get(URL).status_code == 302


def test_register_rejects_conflicts_and_illegal_names(isolated_catalog):
    register(EventType("order", "placed", description=PLACED))
    assert register(EventType("order", "placed", schema_version="2.1.0")).key == "order.placed.v2"
    with pytest.raises(InvalidEvent, match="already registered"):
        register(EventType("order", "placed", schema_version="1.1.0"))
    for name in ("", "a.b", "a b", "x" * 129, "a\n"):
        with pytest.raises(InvalidEvent, match="not a legal"):
            EventType(name, "placed")


def test_manifest_check_fails_on_removed_event_or_new_major(isolated_catalog, tmp_path):
    saved = tmp_path / "manifest.json"
    saved.write_text(run_command("streaming_manifest"), encoding="utf-16")
    register(EventType("order", "shipped"))
    output = run_command("streaming_manifest", "--check", saved)
    assert "still published" in output
    assert "Payloads were not compared" in output
    del isolated_catalog["order.placed"], isolated_catalog["balance.config_changed"]
    register(EventType("order", "placed", schema_version="2.0.0"))
    with pytest.raises(
        CommandError,
        match=r"balance\.config_changed is no longer published; "
        r"order\.placed changed its major version from 1 to 2",
    ):
        run_command("streaming_manifest", "--check", saved)
    saved.write_text("[]")
    with pytest.raises(CommandError, match="not a readable manifest"):
        run_command("streaming_manifest", "--check", saved)


def test_asyncapi_describes_the_payload():
    document = json.loads(run_command("streaming_manifest", "--asyncapi"))
    assert (document["asyncapi"], document["channels"]["facts"]["address"]) == (
        "3.0.0",
        "lerian.streaming.ledger",
    )
    assert (
        set(document["components"]["messages"])
        == set(document["channels"]["facts"]["messages"])
        == set(catalog)
    )
    schema = document["components"]["schemas"]["Transaction"]
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    assert validator.is_valid(PAYLOAD)
    for invalid_keys in (
        {"amount": 99.9},
        {"amount": "99.90"},
        {"operations": [{}]},
        {"status": {"code": "APPROVED"}},
    ):
        assert not validator.is_valid(PAYLOAD | invalid_keys)
