from contextlib import suppress

import pytest
import trustme
from django.contrib.admin.models import LogEntry
from django.db import IntegrityError
from django.test import Client
from standardwebhooks import Webhook

from midaz_streaming.hub.models import MAX_OLD_SECRETS, ApiKey, Delivery, Subscription
from tests.browser import create_staff_user
from tests.integration.hub.conftest import (
    DATABASES,
    DELIVERIES_URL,
    SUBSCRIPTIONS_URL,
    build_event,
    create_subscription,
    get_time_ms,
    list_messages,
    match_events,
    queue_deliveries,
    run_action,
)
from tests.servers import wait_until
from tests.support import parametrize_databases, run_concurrently

URL = "https://hooks.example.com/t0ken"
FORM = {
    "tenant_id": " acme ",
    "event_types": "Transaction.*,  *.reverted, ",
    "sink": "webhook",
    "endpoint": URL,
}


def list_results(client, url, **query):
    return set(client.get(url, query).context["cl"].result_list)


def get_form_errors(client, url, data):
    return client.post(url, data).context["adminform"].form.errors


def test_add_form_normalizes_input_and_list_hides_secrets(superuser_client):
    assert superuser_client.post(f"{SUBSCRIPTIONS_URL}add/", FORM).status_code == 302
    subscription = Subscription.objects.get()
    assert (subscription.tenant_id, subscription.event_types) == (
        "acme",
        ["transaction.*", "*.reverted"],
    )
    assert (
        subscription.secret
        in superuser_client.get(f"{SUBSCRIPTIONS_URL}{subscription.pk}/change/").text
    )
    listing = superuser_client.get(SUBSCRIPTIONS_URL).text
    assert "whsec_" not in listing and "t0ken" not in listing


@pytest.mark.parametrize(
    ("field", "value", "expected_text"),
    [
        ("endpoint", "http://example.com", "Plain HTTP"),
        ("endpoint", "", "required"),
        ("event_types", "posted", "not an event key"),
        ("event_types", " , ", "required"),
        ("event_types", "transaction.postd", "The nearest is transaction.posted."),
        ("event_types", "transactions.*", "The nearest is transaction.*."),
        ("source", "Ledger", "lower-case"),
    ],
)
def test_invalid_field_gets_specific_error(superuser_client, field, value, expected_text):
    form_errors = get_form_errors(
        superuser_client, f"{SUBSCRIPTIONS_URL}add/", FORM | {field: value}
    )
    assert list(form_errors) == [field] and expected_text in form_errors[field][0]


def test_only_new_unknown_event_type_needs_confirmation(superuser_client):
    form = FORM | {"event_types": "loan.opened"}
    assert "event_types" in get_form_errors(superuser_client, f"{SUBSCRIPTIONS_URL}add/", form)
    assert (
        superuser_client.post(f"{SUBSCRIPTIONS_URL}add/", form | {"keep_unknown": "on"}).status_code
        == 302
    )
    subscription = Subscription.objects.get()
    assert (
        superuser_client.post(f"{SUBSCRIPTIONS_URL}{subscription.pk}/change/", form).status_code
        == 302
    )
    queue_deliveries(subscription, event_key="loan.opened")
    assert (
        superuser_client.post(
            f"{SUBSCRIPTIONS_URL}add/", form | {"endpoint": f"{URL}2"}
        ).status_code
        == 302
    )


@parametrize_databases(*DATABASES)
def test_view_only_staff_cannot_read_tokens_or_secrets(database, client):
    subscription, broken = create_subscription(URL), create_subscription("example.com/t0ken")
    delivery = queue_deliveries(subscription)
    client.force_login(create_staff_user("view_subscription", "view_delivery"))
    for url in (
        *(f"{SUBSCRIPTIONS_URL}{row.pk}/change/" for row in (subscription, broken)),
        *(SUBSCRIPTIONS_URL, DELIVERIES_URL, f"{DELIVERIES_URL}{delivery.pk}/change/"),
    ):
        page = client.get(url)
        assert page.status_code == 200
        assert not [text for text in ("t0ken", "whsec_", "page-actions") if text in page.text]
    # A search or a lookup does not disclose them either.
    for url, row in ((SUBSCRIPTIONS_URL, subscription), (DELIVERIES_URL, delivery)):
        assert list_results(client, url, q="t0k") == list_results(client, url, q="/t0k") == set()
        for term in ("Hooks.example", URL, "https://hooks.example.com/wrong"):
            assert list_results(client, url, q=term) == {row}
    for column in ("secret", "endpoint", "previous_secret"):
        assert client.get(SUBSCRIPTIONS_URL, {f"{column}__startswith": "w"}).status_code == 400
        assert client.get(DELIVERIES_URL, {f"subscription__{column}__gt": "w"}).status_code == 400


def test_action_without_permission_changes_nothing(database, client):
    delivery = queue_deliveries(subscription := create_subscription(URL), due=None)
    client.force_login(create_staff_user("view_subscription", "view_delivery"))
    for action in ("disable", "rotate_secret"):
        client.post(SUBSCRIPTIONS_URL, {"action": action, "_selected_action": subscription.pk})
    for action in ("replay", "skip"):
        client.post(
            DELIVERIES_URL, {"action": action, "_selected_action": delivery.pk, "confirmed": "yes"}
        )
    stored = Subscription.objects.get()
    assert (stored.enabled, stored.secret) == (True, subscription.secret)
    assert Delivery.objects.get().state == "failed"


@parametrize_databases(*DATABASES)
def test_search_and_filters_select_expected_rows(superuser_client):
    acme, other = (
        create_subscription(URL, "acme"),
        create_subscription("https://other.test/", "other", enabled=False),
    )
    event = build_event("0198-abc", "order.placed", tenantid="acme", subject="Pedido é🧀")
    match_events(event)
    fresh = Delivery.objects.get()
    retrying = queue_deliveries(other, attempts=9, last_error="HTTP 500")
    refused, delivered = (
        queue_deliveries(other, due=None),
        queue_deliveries(other, due=None, delivered=True),
    )
    for term in (
        f" {event.id.upper()} ",
        "Pedido é🧀",
        "acme",
        URL,
        "hooks.example",
        "order.placed",
        fresh.message_id,
        f"acme {event.id}",
        f"#{acme.pk}",
    ):
        assert list_results(superuser_client, DELIVERIES_URL, q=term) == {fresh}
    assert (
        list_results(superuser_client, DELIVERIES_URL, q="%' --")
        == list_results(superuser_client, DELIVERIES_URL, q=f"other {event.id}")
        == set()
    )
    assert (
        list_results(superuser_client, DELIVERIES_URL, subscription="x")
        == list_results(superuser_client, DELIVERIES_URL, subscription=0)
        == set()
    )
    assert "Pedido é🧀" in superuser_client.get(f"{DELIVERIES_URL}{fresh.pk}/change/").text
    assert list_results(superuser_client, DELIVERIES_URL, state="failed") == {retrying, refused}
    assert list_results(superuser_client, DELIVERIES_URL, state="retrying") == {retrying}
    assert list_results(superuser_client, DELIVERIES_URL, state="pending") == {fresh, retrying}
    assert list_results(
        superuser_client, DELIVERIES_URL, state="delivered", subscription=other.pk
    ) == {delivered}
    assert (
        list_results(superuser_client, SUBSCRIPTIONS_URL, q="t0ken")
        == list_results(superuser_client, SUBSCRIPTIONS_URL, q="ACM")
        == {acme}
    )
    assert list_results(
        superuser_client, SUBSCRIPTIONS_URL, state="active", sink__exact="webhook"
    ) == {acme}
    assert list_results(superuser_client, SUBSCRIPTIONS_URL, state="disabled") == {other}


@parametrize_databases(*DATABASES)
def test_replay_reports_outcome_of_each_delivery(superuser_client):
    in_one_hour = get_time_ms(3600)
    paused, disabled = (
        create_subscription(URL, paused_until=in_one_hour),
        create_subscription(URL, "off", enabled=False),
    )
    queue_deliveries(paused, 700, due=None, delivered=True)
    leased, waiting = (
        queue_deliveries(paused, due=in_one_hour, holder=1),
        queue_deliveries(disabled, due=None),
    )
    busy, queued, held = run_action(
        superuser_client,
        f"{DELIVERIES_URL}?q=example",
        "replay",
        waiting,
        select_across=1,
        confirmed="yes",
    )
    assert busy == ("warning", "Did not replay 1 delivery that a hub is sending.")
    assert queued[0] == "success" and "Queued 700 deliveries" in queued[1]
    assert held[0] == "warning" and "1 delivery that will not be sent until you resume" in held[1]
    assert Delivery.objects.filter(due__lt=in_one_hour).count() == 701
    assert Delivery.objects.get(due=in_one_hour) == leased
    assert Subscription.objects.get(enabled=True).paused_until == 0
    assert set(LogEntry.objects.values_list("change_message", flat=True)) == {
        "Replayed 700 deliveries.",
        "Replayed 1 delivery.",
    }


def test_delivery_page_shows_non_json_body(superuser_client):
    """Format 1 stored whatever a producer sent."""
    delivery = queue_deliveries(create_subscription(URL), body=b'{"data": broken \xff}')
    assert "broken \ufffd}" in superuser_client.get(f"{DELIVERIES_URL}{delivery.pk}/change/").text


def test_actions_count_only_changed_subscriptions(superuser_client):
    webhook, bus = (
        create_subscription(URL),
        create_subscription("bus", sink="eventbridge", enabled=False),
    )
    queue_deliveries(webhook, 2)
    assert run_action(
        superuser_client, f"{SUBSCRIPTIONS_URL}?state=active", "disable", webhook
    ) == [("success", "Disabled 1 subscription. Deliveries are kept until you resume.")]
    assert run_action(superuser_client, SUBSCRIPTIONS_URL, "disable", webhook, bus) == [
        ("warning", "Skipped 2 subscriptions: already disabled.")
    ]
    assert run_action(
        superuser_client, f"{SUBSCRIPTIONS_URL}?state=disabled", "resume", webhook, bus
    ) == [("success", "Resumed 2 subscriptions. A running hub will now try 2 deliveries.")]
    assert run_action(superuser_client, SUBSCRIPTIONS_URL, "revoke_old_secrets", webhook) == [
        ("warning", "Skipped 1 subscription: no old secret still signs.")
    ]
    rotated, skipped = run_action(
        superuser_client, SUBSCRIPTIONS_URL, "rotate_secret", webhook, bus
    )
    assert rotated[1].startswith("Rotated the secret of 1 subscription.")
    assert skipped == ("warning", "Skipped 1 subscription: only a webhook has a secret.")
    for _ in range(MAX_OLD_SECRETS - 1):
        webhook.rotate_secret()
    [(level, expected_text)] = run_action(
        superuser_client, SUBSCRIPTIONS_URL, "rotate_secret", webhook
    )
    assert level == "error" and "Revoke them" in expected_text


def test_test_event_action_reports_response(superuser_client, receiver, configure):
    configure(STREAMING_HUB_ALLOW_PRIVATE_SINKS=True)
    receiver.set_response("/bad", 500)
    good, bad = (
        create_subscription(receiver.url, "acme"),
        create_subscription(receiver.url + "/bad"),
    )
    off = create_subscription(receiver.url + "/off", enabled=False)
    messages = dict(
        run_action(superuser_client, SUBSCRIPTIONS_URL, "send_test_event", good, bad, off)
    )
    assert (
        messages["success"]
        == f"The test of acme to http://127.0.0.1 (#{good.pk}) succeeded: HTTP 204."
    )
    assert (
        messages["error"].endswith("failed: HTTP 500.")
        and "until you resume" in messages["warning"]
    )
    [call] = receiver.calls["/"]
    assert Webhook(good.secret).verify(call.body, call.headers)["tenantid"] == "acme"
    many = [create_subscription(receiver.url + "/many") for _ in range(21)]
    assert (
        "Nothing was sent"
        in run_action(superuser_client, SUBSCRIPTIONS_URL, "send_test_event", *many)[0][1]
    )
    assert "/many" not in receiver.calls


def test_changing_endpoint_ends_pause(superuser_client):
    in_one_hour = get_time_ms(3600)
    queue_deliveries(
        subscription := create_subscription("https://old.test", paused_until=in_one_hour),
        due=in_one_hour,
    )
    response = superuser_client.post(
        f"{SUBSCRIPTIONS_URL}{subscription.pk}/change/", FORM, follow=True
    )
    assert ("info", "A running hub will now try 1 delivery.") in list_messages(response)
    assert (Subscription.objects.get().paused_until, Subscription.objects.get().endpoint) == (
        0,
        URL,
    )
    assert Delivery.objects.get().due < in_one_hour


@parametrize_databases("postgresql", "mysql")
def test_deleting_subscription_during_inserts_succeeds(superuser_client):
    subscription = create_subscription(URL)

    def store_deliveries():
        for _ in range(100):
            # The consumer would retry, and no longer find the subscription.
            with suppress(IntegrityError):
                match_events(build_event("e1"))

    def delete_subscription():
        wait_until(Delivery.objects.exists, 30, 0.001)
        return superuser_client.post(
            f"{SUBSCRIPTIONS_URL}{subscription.pk}/delete/", {"post": "yes"}
        ).status_code

    assert run_concurrently(store_deliveries, store_deliveries, delete_subscription)[-1] == 302
    assert not Subscription.objects.exists() and not Delivery.objects.exists()


def test_change_form_stores_headers_and_never_shows_client_key(superuser_client):
    certificate = trustme.CA().issue_cert("hub.test")
    key_pem = certificate.private_key_pem.bytes().decode()
    form = FORM | {
        "headers": "Authorization: Bearer a:b\r\n\r\n X-Key :1",
        "client_certificate": certificate.cert_chain_pems[0].bytes().decode(),
    }
    add_url = f"{SUBSCRIPTIONS_URL}add/"
    assert list(get_form_errors(superuser_client, add_url, form)) == ["client_key"]
    assert (
        "Line 1"
        in get_form_errors(superuser_client, add_url, FORM | {"headers": "x"})["headers"][0]
    )
    assert superuser_client.post(add_url, form | {"client_key": key_pem}).status_code == 302
    change_url = f"{SUBSCRIPTIONS_URL}{Subscription.objects.get().pk}/change/"
    assert "PRIVATE KEY" not in superuser_client.get(change_url).text
    assert superuser_client.post(change_url, form | {"name": "ERP"}).status_code == 302
    stored = Subscription.objects.get()
    assert stored.headers == {"Authorization": "Bearer a:b", "X-Key": "1"}
    assert (stored.name, stored.client_key) == ("ERP", key_pem.strip())
    assert (
        superuser_client.post(
            change_url, FORM | {"client_certificate": "", "client_key": ""}
        ).status_code
        == 302
    )
    assert Subscription.objects.get().client_key == ""


@parametrize_databases("postgresql", "mysql")
def test_concurrent_edits_of_one_version_save_only_one(superuser_client):
    change_url = f"{SUBSCRIPTIONS_URL}{create_subscription(URL, 'acme').pk}/change/"
    version = superuser_client.get(change_url).context["adminform"].form.initial["version"]

    def save_name(name):
        client = Client()
        client.cookies.update(superuser_client.cookies)
        return client.post(change_url, FORM | {"version": version, "name": name}).status_code

    statuses = run_concurrently(lambda: save_name("first"), lambda: save_name("second"))
    assert sorted(statuses) == [200, 302]
    assert Subscription.objects.get().name == ("first", "second")[statuses.index(302)]


def test_added_api_key_is_shown_once_and_stored_as_hash(superuser_client):
    url = "/admin/midaz_streaming_hub/apikey/"
    response = superuser_client.post(f"{url}add/", {"tenant_id": " acme ", "name": "ERP"})
    token = response.context["token"]
    headers = {"Authorization": f"Bearer {token}"}
    assert token not in str(
        [*ApiKey.objects.values(), *LogEntry.objects.values(), response.cookies]
    )
    api_key = ApiKey.objects.get()
    assert (
        token
        not in superuser_client.get(url).text
        + superuser_client.get(f"{url}{api_key.pk}/change/").text
    )
    assert superuser_client.get("/v1/tenant", headers=headers).json()["tenant_id"] == "acme"
    superuser_client.post(f"{url}{api_key.pk}/delete/", {"post": "yes"})
    assert superuser_client.get("/v1/tenant", headers=headers).status_code == 401
