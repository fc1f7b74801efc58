"""The hub's admin pages, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from midaz_streaming.hub.models import Delivery, Subscription
from tests.browser import MARKUP, open_admin_browser
from tests.integration.hub.conftest import (
    build_event,
    create_subscription,
    get_time_ms,
    match_events,
    queue_deliveries,
)
from tests.servers import wait_until

pytestmark = pytest.mark.slow
VIEW_PERMISSIONS = ("view_subscription", "view_delivery")
ALL_PERMISSIONS = (
    *VIEW_PERMISSIONS,
    "replay_delivery",
    "skip_delivery",
    *(f"{action}_subscription" for action in ("add", "change", "delete")),
)


@pytest.fixture
def operator(database, bare_processes, start_sending):
    env = {"DATABASE_URL": database, "STREAMING_HUB_ALLOW_PRIVATE_SINKS": "true"}
    with open_admin_browser("midaz_streaming_hub", bare_processes, **env) as operator:
        yield operator


def check_edit_conflict(operator, receiver):
    page = operator.page
    other_page = page.context.browser.new_page(storage_state=page.context.storage_state())
    other_page.goto(page.url)
    other_page.fill("#id_endpoint", f"{receiver.url}/t0ken2")
    other_page.click("[name=_save]")
    expect(other_page.locator(".messagelist")).to_contain_text("changed successfully")
    page.fill("#id_name", "ERP")
    operator.click_button("Save")
    operator.assert_text(".errorlist", "Someone else changed this subscription")
    operator.save_screenshot("conflict")
    stored = Subscription.objects.get()
    assert (stored.name, stored.endpoint) == ("", f"{receiver.url}/t0ken2")


def check_questions(operator, receiver):
    page = operator.page
    match_events(build_event("e1", tenantid="globex"))
    duplicate = {
        "tenant_id": "acme",
        "event_types": "transaction.postd",
        "endpoint": f"{receiver.url}/t0ken2",
    }
    for changes, question in (
        ({"source": "ledgr"}, "No known source is ledgr. The nearest is ledger."),
        ({"tenant_id": "ACME"}, "No known tenant is ACME. The nearest is acme."),
        ({"tenant_id": "Globex"}, "No known tenant is Globex. The nearest is globex."),
        ({"name": "Backup"}, "is the same, so each event would arrive twice."),
    ):
        operator.open_page("subscription/add/")
        for name, value in (duplicate | changes).items():
            page.fill(f"#id_{name}", value)
        operator.click_button("Save")
        operator.assert_text("#subscription_form", question)
        assert Subscription.objects.count() == 1
    operator.save_screenshot("duplicate")
    page.get_by_label("Save it as typed").check()
    operator.click_button("Save")
    labels = [f"#{row.pk} {row.name}".strip() for row in Subscription.objects.order_by("-id")]
    expect(page.locator("#result_list .field-get_label")).to_have_text(labels)
    operator.save_screenshot("same-host")


def test_operator_adds_and_edits_subscription(operator, receiver):
    page = operator.page
    operator.log_in_staff("subscription/", *ALL_PERMISSIONS)
    operator.open_page("subscription/add/")
    expect(page.get_by_text("Save it as typed")).to_be_hidden()
    page.fill("#id_tenant_id", "acme")
    page.fill("#id_event_types", "transaction.postd")
    page.fill("#id_endpoint", f"{receiver.url}/t0ken")
    for _ in range(2):
        operator.click_button("Save")
        operator.assert_text(".errorlist", "The nearest is transaction.posted.")
    assert not Subscription.objects.exists()
    operator.save_screenshot("unknown-key")
    page.get_by_label("Save it as typed").check()
    operator.click_button("Save and continue editing")
    operator.assert_text(".field-get_status", "Active")
    first = Subscription.objects.get().secret

    page.fill("#id_endpoint", f"{receiver.url}/unsaved")
    operator.click_button("Send a test event")
    operator.assert_text("#unsaved-changes", "Save your changes first.")
    expect(page.locator("#id_endpoint")).to_have_value(f"{receiver.url}/unsaved")
    operator.save_screenshot("unsaved")
    assert not receiver.calls
    page.fill("#id_endpoint", f"{receiver.url}/t0ken")
    operator.click_button("Send a test event")
    operator.assert_text(".messagelist", "succeeded: HTTP 204.")
    for count in ("1 old secret", "2 old secrets"):
        operator.click_button("Rotate the secret")
        operator.assert_text(
            ".field-get_signing_secret", f"Also signing: {count}, for up to 24 hours more."
        )
    assert first in Subscription.objects.get().list_signing_secrets()
    page.click(".field-get_signing_secret summary")
    expect(page.get_by_text(Subscription.objects.get().secret)).to_be_visible()
    operator.save_screenshot("subscription")
    operator.click_button("Revoke the old secrets")
    operator.assert_text("#content h1", "Revoke the old secrets of 1 subscription?")
    operator.save_screenshot("revoke")
    operator.click_button("Yes, revoke them")
    operator.assert_text(".messagelist", "Revoked the old secrets of 1 subscription.")
    operator.assert_text(".field-get_status", "Active")
    assert len(Subscription.objects.get().list_signing_secrets()) == 1

    check_edit_conflict(operator, receiver)
    check_questions(operator, receiver)

    page.context.clear_cookies()
    operator.log_in_staff("subscription/", *VIEW_PERMISSIONS)
    operator.click_link("acme")
    expect(page.locator(".field-get_destination .readonly")).to_have_text("http://127.0.0.1")
    assert not re.search("t0ken|whsec_|page-actions", page.content())
    operator.save_screenshot("view-only")


def check_history_and_skip(operator, receiver):
    page = operator.page
    subscription = create_subscription(f"{receiver.url}/first-t0ken", "acme", name="ERP")
    receiver.set_response("/first-t0ken", 500, body=f"Cannot POST /first-t0ken {MARKUP}".encode())
    match_events(
        build_event("posted", tenantid="acme", subject="t1"),
        build_event(
            "reverted",
            "transaction.reverted",
            {"parentTransactionId": "t1"},
            tenantid="acme",
            subject="t2",
        ),
    )
    posted, reverted = subscription.deliveries.order_by("id")
    wait_until(posted.history.exists)
    # A long backoff, so that no attempt is running when the operator skips.
    wait_until(
        lambda: subscription.deliveries.filter(pk=posted.pk, holder=None).update(
            due=get_time_ms(3600)
        )
    )
    Subscription.objects.filter(pk=subscription.pk).update(endpoint=f"{receiver.url}/second")
    operator.open_page("delivery/")
    for term, event_ids in (
        (posted.message_id, ["posted"]),
        ("transaction.reverted", ["reverted"]),
        ("acme posted", ["posted"]),
    ):
        operator.search_list(term)
        expect(page.locator("#result_list .field-event_id")).to_have_text(event_ids)
    operator.open_page(f"delivery/{reverted.pk}/change/")
    operator.assert_text(".field-get_details", "Waiting for an earlier event")
    operator.click_link("transaction.posted posted")
    operator.assert_text("#attempts", f"Cannot POST /first-t0ken {MARKUP}")
    expect(page.locator("#attempts .endpoint").first).to_have_text(f"{receiver.url}/first-t0ken")
    expect(page.locator("#content img, #content b")).to_have_count(0)
    operator.save_screenshot("attempts")
    operator.click_button("Skip")
    operator.assert_text("#content h1", "Skip 1 delivery?")
    operator.save_screenshot("skip")
    operator.click_button("Yes, skip")
    operator.assert_text(".field-get_details", "Skipped")
    wait_until(lambda: receiver.list_event_ids("/second") == ["reverted"])

    operator.click_link("acme to http://127.0.0.1")
    operator.click_link("1 skipped")
    operator.search_list("done")
    operator.assert_text("#changelist-filter", f"(#{subscription.pk} ERP)")
    operator.save_screenshot("filtered")
    for _ in range(2):
        page.locator("#changelist-filter li:not(.selected)").get_by_role(
            "link", name="All", exact=True
        ).first.click()
        page.wait_for_load_state()
    expect(page.locator("#result_list .field-event_id")).to_have_text(["done"])


def check_bulk_replay(operator):
    subscription = create_subscription("https://bulk.test", "bulk", enabled=False)
    queue_deliveries(subscription, 2405, due=None, delivered=True, finished_at=get_time_ms())
    operator.open_page("delivery/?q=bulk")
    operator.run_list_action("replay", every_page=True)
    operator.assert_text("#content h1", "Replay 2,405 deliveries?")
    operator.assert_text("#content", "already received 2,405 of them")
    operator.save_screenshot("replay")
    assert not subscription.deliveries.exclude(due=None)
    operator.click_button("Yes, replay them")
    operator.assert_text(".messagelist", "Queued 2,405 deliveries")
    assert Delivery.objects.exclude(due=None).count() == 2405


def test_operator_finds_and_resumes_failing_delivery(operator, receiver, start_sending):
    page, three_hours_ago = operator.page, get_time_ms(-3 * 3600)
    subscription = create_subscription(f"{receiver.url}/hook", "acme")
    body = b'{"id": "e0", "note": "<b>bold</b>"}'
    queue_deliveries(
        subscription, created=three_hours_ago, subject="order-7", event_key=MARKUP, body=body
    )
    queue_deliveries(
        create_subscription("https://other.test", "other"),
        due=None,
        delivered=True,
        event_id="done",
    )

    def respond_and_wait(status, headers, trigger_attempt):
        receiver.set_response("/hook", status, headers)
        trigger_attempt()
        attempted = subscription.deliveries.filter(last_error=f"HTTP {status}")
        wait_until(attempted.exists, 20)

    respond_and_wait(429, {"Retry-After": 3600}, start_sending)
    operator.log_in_staff("subscription/", *ALL_PERMISSIONS)
    operator.assert_text("#result_list", "paused for another 60 minutes")
    operator.save_screenshot("subscriptions")
    operator.open_page("delivery/")
    operator.save_screenshot("deliveries")
    for term in ("e0", "order-7", "acme", f"{receiver.url}/hook"):
        operator.search_list(term)
        expect(page.locator("#result_list .field-event_id")).to_have_text(["e0"])
    operator.open_page("delivery/")
    page.get_by_role("link", name="Failed", exact=True).click()
    expect(page.locator("#result_list .field-get_age")).to_have_text(["3 hours ago"])
    page.click("#result_list tbody th a")
    operator.assert_text(".field-get_details", "its subscription is paused")
    operator.assert_text(".field-get_payload", "<b>bold</b>")
    expect(page.locator("#content img, #content b")).to_have_count(0)
    operator.save_screenshot("delivery")

    respond_and_wait(503, {"Retry-After": 3600}, lambda: operator.click_button("Replay"))
    operator.assert_text(
        ".messagelist .success", "Queued 1 delivery for a running hub to send now."
    )
    operator.click_link("acme to http://127.0.0.1")
    operator.assert_text(".field-get_last_failure", "HTTP 503")
    respond_and_wait(410, {}, lambda: operator.click_button("Resume"))
    page.reload()
    operator.assert_text(".field-get_status", "Disabled, because its endpoint answered 410 Gone.")
    operator.save_screenshot("disabled")

    operator.click_link("1 retrying")
    operator.run_list_action("replay")
    operator.assert_text(".messagelist .warning", "will not be sent until you resume acme to")
    expect(page.locator(".messagelist .success")).to_have_count(0)
    page.click(".messagelist a")
    respond_and_wait(200, {}, lambda: operator.click_button("Resume"))
    operator.assert_text(
        ".messagelist", "Resumed 1 subscription. A running hub will now try 1 delivery."
    )

    page.click(".deletelink")
    operator.assert_text("#content", "Deliveries: 1")
    page.click("#content [type=submit]")
    operator.assert_text(".messagelist", "deleted successfully")
    assert Delivery.objects.get().event_id == "done"

    check_history_and_skip(operator, receiver)
    check_bulk_replay(operator)
