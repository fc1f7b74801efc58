"""The outbox admin, through Django's test client."""

from contextlib import nullcontext

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.core.management import CommandError
from django.db import connection, transaction
from django.db.models import F
from django.utils.html import strip_tags

from midaz_streaming import publish, suppress, tenant
from midaz_streaming.backends import Refused
from midaz_streaming.mapping.declarations import list_tracked_models
from midaz_streaming.models import DeliveryError, OutboxEvent
from testproject.ledger import services
from testproject.ledger.models import Holder
from tests.browser import MARKUP, create_staff_user
from tests.integration.outbox.support import (
    get_order_numbers,
    keep_events_unsent,
    outbox,
    publish_orders,
)
from tests.servers import wait_until
from tests.support import create_transaction, on_all_databases, parametrize_databases, run_command

URL = "/admin/midaz_streaming/outboxevent/"


@pytest.fixture
def superuser_client(sent, client):
    client.force_login(User.objects.create_superuser("root"))
    return client


def run_action(client, action, *rows, **fields):
    """Run an action, and return each message's level and text."""
    data = {"action": action, "_selected_action": [row.pk for row in rows], **fields}
    messages = client.post(URL, data, follow=True).context["messages"]
    return [(message.level_tag, strip_tags(message)) for message in messages]


def park_refused_events(sent, *events, subject=lambda number: "one"):
    """Commit an event for each number, while the broker refuses them."""
    sent.fail(lambda event: Refused(f"Too large {MARKUP}"))
    publish_orders(events, subject)
    sent.wait()
    return list(outbox.all())


@on_all_databases
def test_search_and_filters_list_matching_events(sent, client):
    with tenant(""):
        original, _ = create_transaction(), create_transaction()
        publish("order.placed", {}, subject="Order-1")
    reversal = create_transaction(parent_transaction=original)
    sent.wait()
    client.force_login(create_staff_user("view_outboxevent"))

    def list_events(**query):
        return [
            row.event_key.split(".")[1] for row in client.get(URL, query).context["cl"].result_list
        ]

    assert (
        list_events(q=f" {str(original.pk).upper()} ")
        == list_events(q=reversal.pk)
        == ["posted", "reverted"]
    )
    assert list_events(q="Order-1") == list_events(key="order.placed") == ["placed"]
    assert list_events(q=outbox[0].event_id) == ["posted"]
    assert list_events(q=outbox[3].event_id.upper()) == list_events(q="default") == ["reverted"]
    assert list_events(state="waiting") == list_events(state="blocked") == ["reverted"]
    assert list_events(ordering_key=outbox[0].ordering_key) == ["posted", "reverted"]
    assert (
        list_events(state="parked")
        == list_events(reason__exact="tenant")
        == ["posted", "posted", "placed"]
    )
    assert (
        list_events(q="%' --")
        == list_events(q="\N{MONEY BAG}")
        == list_events(state="failing")
        == []
    )
    for name in ("q", "key", "state", "reason__exact"):
        assert client.get(URL, {name: "\0"}).status_code == 200
    assert list_events(q="\0") == list_events(key="\0") == []
    assert client.get(f"{URL}discarded/", {"q": "\0"}).context["events"] == []


def test_action_without_its_permission_changes_nothing(sent, client):
    sent.fail(lambda event: Refused("no"))
    create_transaction()
    sent.wait()
    row = OutboxEvent.objects.get()
    for permission, action in (
        ("discard_outboxevent", "requeue"),
        ("requeue_outboxevent", "discard"),
    ):
        client.force_login(create_staff_user("view_outboxevent", permission))
        client.post(URL, {"action": action, "_selected_action": row.pk, "confirmed": "yes"})
        assert OutboxEvent.objects.get().reason == "refused"
    client.force_login(create_staff_user())
    assert client.get(f"{URL}discarded/").status_code == 403
    client.force_login(User.objects.create_superuser("root"))
    assert [
        client.post(URL + path).status_code
        for path in ("add/", f"{row.pk}/change/", f"{row.pk}/delete/")
    ] == [403] * 3


def test_unredacted_payload_is_hidden(sent, client, configure):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: 1 / 0)
    create_transaction(description="private")
    sent.wait()
    client.force_login(create_staff_user("view_outboxevent"))
    page = client.get(f"{URL}{OutboxEvent.objects.get().pk}/change/").text
    assert "ZeroDivisionError" in page and "private" not in page
    assert client.get(URL, {"body__gt": "{"}).status_code == 400  # Nor can it be guessed.


def test_payload_awaiting_hook_of_tracked_model_is_hidden(sent, superuser_client, monkeypatch):
    with tenant(""):
        Holder.objects.create(name="Ana", crm_id="private")
    sent.wait()
    url = f"{URL}{outbox.get().pk}/change/"
    assert "private" in superuser_client.get(url).text
    [tracked] = [tracked for tracked in list_tracked_models() if tracked.model is Holder]
    monkeypatch.setitem(vars(tracked), "payload_hook", lambda payload: {})
    assert "private" not in superuser_client.get(url).text


@on_all_databases
def test_requeue_reports_outcome_of_each_event(sent, superuser_client, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    rows = park_refused_events(sent, 1, 2, 3, 4, subject=lambda number: "abcc"[number - 1])
    sent.fail(lambda event: event.data["n"] == 2 and Refused(f"Still large {MARKUP}"))
    skipped, accepted, refused = run_action(superuser_client, "requeue", rows[0], rows[1], rows[3])
    assert accepted == ("success", "The broker accepted 1 event.")
    assert refused[0] == "error" and refused[1].startswith("Could not send 1 event. Still parked")
    assert "Still large &lt;img" in refused[1] and "max.message.bytes" in refused[1]
    assert skipped == ("warning", "Skipped 1 event: not parked.")
    assert (get_order_numbers(sent.events), LogEntry.objects.count()) == ([1], 2)


def test_requeue_of_blocked_event_is_not_reported_as_sent(sent, superuser_client):
    with tenant(""):
        publish_orders([1, 2, 3], lambda number: "one")
    first, second, third = outbox.all()
    assert f"{first.pk}/change/" in superuser_client.get(f"{URL}{second.pk}/change/").text
    [(level, text)] = run_action(
        superuser_client, "requeue", second, confirmed="yes", tenant="acme"
    )
    assert level == "warning" and "until you requeue or discard an earlier parked event" in text
    output = run_command("streaming_requeue", third.event_id, "--tenant", "acme")
    assert f"Waiting behind another parked event: {third}" in output
    [(level, text)] = run_action(superuser_client, "requeue", first, confirmed="yes", tenant=" ")
    assert level == "error" and "Empty or illegal tenant" in text
    run_action(superuser_client, "discard", first, confirmed="yes")
    wait_until(lambda: get_order_numbers(sent.events) == [2, 3])
    assert "with the tenant 'acme'" in LogEntry.objects.get(object_id=second.pk).change_message


def test_requeue_gives_tenant_only_to_confirmed_events(sent, superuser_client):
    with tenant(""):
        publish_orders([1])
        select_all = {"action": "requeue", "_selected_action": outbox[0].pk, "select_across": 1}
        asked_ids = superuser_client.post(URL, select_all).context["ids"]
        publish_orders([2])
    superuser_client.post(
        URL, select_all | {"confirmed": "yes", "tenant": "acme", "ids": asked_ids}
    )
    assert (get_order_numbers(sent.events), outbox.get().envelope.tenant_id) == ([1], "")


def test_requeue_of_write_without_event_is_reported_as_removed(sent, superuser_client, configure):
    configure(STREAMING_TENANT_CONTEXT=lambda name: 1 / 0)
    row = create_transaction("PENDING")
    with transaction.atomic():
        row.status = "APPROVED"
        row.save()
    with suppress():
        row.status = "PENDING"
        row.save()
    configure(STREAMING_TENANT_CONTEXT=nullcontext)
    assert run_action(superuser_client, "requeue", outbox.last()) == [
        ("success", "Removed 1 event: the change had nothing to publish.")
    ]
    assert sent.events == []


def test_requeue_during_outage_is_reported_as_waiting(sent, superuser_client, monkeypatch):
    monkeypatch.setattr("midaz_streaming.admin.actions.OUTCOME_TIMEOUT_SECONDS", 0.3)
    [row] = park_refused_events(sent, 1)
    sent.fail(lambda event: ConnectionError("down"))
    [(level, text)] = run_action(superuser_client, "requeue", row)
    assert level == "warning" and "the broker has not accepted yet" in text
    wait_until(lambda: superuser_client.get(URL, {"state": "failing"}).context["cl"].result_list)
    sent.fail(None)
    sent.wait()
    wait_until(lambda: not outbox.exists())
    assert (
        "not in the outbox any more"
        in superuser_client.get(f"{URL}{row.pk}/change/", follow=True).text
    )


def test_requeue_inside_project_transaction_is_reported_as_waiting(sent, superuser_client):
    [row] = park_refused_events(sent, 1)
    sent.fail(None)
    with transaction.atomic():
        [(level, text)] = run_action(superuser_client, "requeue", row)
    assert level == "warning" and "Reload the page" in text
    wait_until(lambda: sent.events)


@parametrize_databases("postgresql", "sqlite", "mysql")
def test_discard_takes_only_confirmed_events(sent, superuser_client):
    subject = "\N{MONEY BAG}" + "x" * 1000
    first, blocked = park_refused_events(sent, 1, 2, subject=lambda number: subject)
    assert run_action(superuser_client, "discard", blocked) == [
        ("warning", "Skipped 1 event: not parked.")
    ]
    select_all = {"action": "discard", "_selected_action": first.pk, "select_across": 1}
    asked_ids = superuser_client.post(URL, select_all).context["ids"]
    park_refused_events(sent, 3)
    sent.fail(None)
    assert run_action(
        superuser_client, "discard", first, select_across=1, confirmed="yes", ids=asked_ids
    ) == [
        ("warning", "Skipped 1 event: parked after you were asked."),
        ("warning", "Skipped 1 event: not parked."),
        ("success", "Discarded 1 event, now listed under Discarded events."),
    ]
    wait_until(lambda: get_order_numbers(sent.events) == [2])
    [event] = superuser_client.get(f"{URL}discarded/", {"q": subject}).context["events"]
    assert (event["subject"], event["discarded_by"]) == (subject, "root")


def test_late_event_without_sender_suggests_relay(sent, superuser_client, configure):
    with keep_events_unsent():
        publish_orders([1])
    configure(STREAMING_ENABLED=False)
    DeliveryError.objects.update(failed_at=F("failed_at") - 600_000)
    outbox.update(available_at=F("created"))
    assert "errornote" not in superuser_client.get(URL).text
    outbox.update(created=F("created") - 600_000, available_at=F("available_at") - 600_000)
    for url in (URL, f"{URL}{outbox.get().pk}/change/"):
        page = superuser_client.get(url).text
        assert "10 minutes ago" in page and "start manage.py streaming_relay" in page


def test_action_on_stale_page_reports_real_outcome(sent, superuser_client):
    delivered, discarded = park_refused_events(sent, 1, 2, subject=str)
    listed = " ".join(f"{row.pk}:{row.event_id}" for row in (delivered, discarded))
    assert listed in superuser_client.get(URL).text
    sent.fail(None)
    run_action(superuser_client, "requeue", delivered)
    run_action(superuser_client, "discard", discarded, confirmed="yes")
    already_discarded = ("warning", "Skipped 1 event: already discarded by root.")
    assert run_action(superuser_client, "requeue", delivered, discarded, listed=listed) == [
        already_discarded,
        ("success", "The broker accepted 1 event."),
    ]
    assert run_action(superuser_client, "discard", delivered, discarded, listed=listed) == [
        ("warning", "Skipped 1 event: already delivered."),
        already_discarded,
    ]


def test_action_over_limit_takes_oldest_events_and_counts_the_rest(
    sent, superuser_client, monkeypatch
):
    monkeypatch.setattr("midaz_streaming.admin.actions.MAX_EVENTS_PER_ACTION", 2)
    rows = park_refused_events(sent, 1, 2, 3, subject=str)
    sent.fail(None)
    assert run_action(superuser_client, "requeue", rows[0], select_across=1) == [
        ("warning", "Skipped 1 event: an action takes 2, so run it again."),
        ("success", "The broker accepted 2 events."),
    ]
    assert outbox.get() == rows[2]


def test_requeue_command_needs_force_for_tenant_that_differs_from_original(sent, caplog):
    with tenant("acme"):
        original = services.post("@a", "@b", 1)
    with tenant(""):
        services.revert(original.pk)
    sent.wait()
    with pytest.raises(CommandError, match=r"have the tenant 'acme'.*--force"):
        run_command("streaming_requeue", "--tenant", "globex")
    assert outbox.get().reason == "tenant"
    assert "Requeued 1" in run_command("streaming_requeue", "--tenant", "globex", "--force")
    assert [event.tenant_id for event in sent.events] == ["acme", "globex"]
    assert "the tenant 'globex'" in caplog.text
