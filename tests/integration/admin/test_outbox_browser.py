"""The outbox admin in Chromium, with Apache Kafka."""

import re
import time
from decimal import Decimal

import pytest
from django.db.models import F
from playwright.sync_api import Locator, expect

from midaz_streaming import flush, tenant
from midaz_streaming.models import EventLogEntry, OutboxEvent
from midaz_streaming.ops.requeue import discard_events
from midaz_streaming.outbox import process
from midaz_streaming.outbox.lease import LEASE_SECONDS
from testproject.ledger import services
from tests.browser import MARKUP, open_admin_browser
from tests.integration.outbox.support import outbox, publish_orders
from tests.servers import find_free_port, wait_until
from tests.support import create_transaction

pytestmark = pytest.mark.slow
ALL_PERMISSIONS = ("view_outboxevent", "requeue_outboxevent", "discard_outboxevent")


def test_parked_events_are_found_and_requeued(kafka_stream, processes, kafka):
    kafka.create_topic(kafka_stream.topic, config={"max.message.bytes": "200"})
    with tenant("acme"):
        first = services.post("@ana", "@shop", Decimal("99.90"), description=MARKUP)
        assert flush(30)
        services.revert(first.pk)
    with tenant(""):
        tenantless = create_transaction()
    assert flush(30)
    process.close_relays(1)  # From here on, the server delivers.
    outbox.update(created=F("created") - 3 * 3_600_000)

    with open_admin_browser("midaz_streaming", processes) as browser:
        page = browser.page
        keys = page.locator("#result_list .field-event_key")
        browser.log_in_staff("outboxevent/", *ALL_PERMISSIONS)
        expect(page.locator("#outbox-summary td")).to_have_text(["2", "1", "3 hours"])
        expect(page.locator("#result_list .field-get_age")).to_have_text(["3 hours ago"] * 3)
        expect(page.locator(".errornote")).to_have_count(0)
        browser.search_list(str(first.pk))
        expect(page.locator("#outbox-timeline tbody tr")).to_contain_text(["Parked", "Waiting"])
        browser.save_screenshot("outbox")
        for term, expected_keys in (
            (outbox[1].event_id, ["transaction.reverted"]),
            (str(tenantless.pk), ["transaction.posted"]),
            ("acme", ["transaction.posted", "transaction.reverted"]),
        ):
            browser.search_list(term)
            expect(keys).to_have_text(expected_keys)

        browser.click_link("Waiting behind a parked event")
        expect(keys).to_have_text(["transaction.reverted"])
        browser.click_link("transaction.reverted")
        expect(page.locator("#page-actions")).to_have_count(0)
        browser.save_screenshot("blocked")
        browser.click_link("the parked transaction.posted")
        browser.assert_text(".field-get_remedy", "max.message.bytes")
        browser.assert_text(".field-get_later_events", "1 later event")
        browser.assert_text(".field-get_payload", "<b>bold</b>")
        expect(page.locator("#content img, #content b")).to_have_count(0)
        browser.click_button("Requeue")
        browser.assert_text(
            ".messagelist", "Could not send 1 event. Still parked: Refused by the broker"
        )
        expect(page.locator(".messagelist li")).to_have_class(["error"])
        browser.save_screenshot("refused")
        kafka.alter_topic_config(kafka_stream.topic, {"max.message.bytes": "1000000"})
        browser.click_button_twice("Requeue")
        expect(page.locator(".messagelist")).to_have_text("The broker accepted 1 event.")

        browser.click_link("Empty or illegal tenant")
        browser.run_list_action("requeue")
        browser.assert_text("#content h1", "Give 1 event a tenant")
        page.get_by_label("Tenant").fill("x" * 257)
        browser.click_button("Requeue")
        browser.assert_text(".errornote", "longer than 256 bytes")
        page.get_by_label("Tenant").fill("globex")
        browser.save_screenshot("tenant")
        browser.click_button("Requeue")
        browser.assert_text(".messagelist", "The broker accepted 1 event.")

        wait_until(lambda: not outbox.exists())
        browser.search_list(str(first.pk))
        expect(page.locator("#outbox-timeline tbody tr")).to_contain_text(
            ["Delivered to partition 0, offset 0", "Delivered to partition 0"]
        )
        browser.save_screenshot("timeline")

    events_by_tenant = {"acme": [], "globex": []}
    for record in kafka_stream.read():
        events_by_tenant[record.headers["ce-tenantid"]].append(record.summary[0])
    assert events_by_tenant == {"acme": ["posted", "reverted"], "globex": ["posted"]}


def test_select_all_discards_700_events(sent, bare_processes, database):
    with tenant(""):
        publish_orders(range(700), subject=lambda number: f"order-{number} {MARKUP}")
    sent.wait()
    events = [row.envelope for row in outbox.all()]
    with open_admin_browser("midaz_streaming", bare_processes, DATABASE_URL=database) as browser:
        page = browser.page
        browser.log_in_staff("outboxevent/", *ALL_PERMISSIONS)
        page.locator("#result_list tbody th a").first.click()
        browser.click_button("Discard")
        browser.assert_text("#content h1", "Discard 1 event for good?")
        browser.click_button("No, take me back")
        browser.assert_text(".field-get_state", "Parked")
        browser.open_page("outboxevent/")
        browser.run_list_action("discard", every_page=True)
        browser.assert_text("#content h1", "Discard 700 events for good?")
        browser.assert_text("#content", "and 690 more")
        expect(page.locator("#content img, #content b")).to_have_count(0)
        browser.save_screenshot("discard")
        browser.click_button("Yes, discard")
        browser.assert_text(".messagelist", "Discarded 700 events")
        page.click(".messagelist a")
        browser.assert_text("#content", "700 in all")
        browser.click_link("Older")
        browser.save_screenshot("discarded")
        browser.search_list(events[7].id)
        browser.assert_text(
            "#discarded tbody tr",
            re.compile(r"order.placed.*Discarded by operator1\s.*order-7 <img", re.DOTALL),
        )
    assert not OutboxEvent.objects.exists()
    logged = EventLogEntry.objects.values_list("event_id", "event_key", "subject")
    assert {(str(event_id), key, subject) for event_id, key, subject in logged} == {
        (event.id, event.key, event.subject) for event in events
    }


def test_stale_pages_tenant_conflict_and_phone_width(kafka_stream, processes):
    with tenant(""):
        original = services.post("@ana", "@shop", 1)
        publish_orders([1], lambda _: "discarded by a colleague")
        publish_orders([2], lambda _: "blocking")
    with tenant("acme"):
        services.revert(original.pk)
        publish_orders([3], lambda _: "blocking")
    assert flush(30)
    process.close_relays(1)
    outbox.update(created=F("created") - 600_000)
    posted, stale, blocking, *_ = outbox.all()

    with open_admin_browser("midaz_streaming", processes) as browser:
        page = browser.page
        browser.log_in_staff(f"outboxevent/{stale.pk}/change/", *ALL_PERMISSIONS)
        browser.assert_text(".field-get_state", "Parked")
        discard_events("default", [stale.pk], "colleague")
        browser.click_button("Requeue")
        expect(page.locator(".messagelist")).to_have_text(
            "Skipped 1 event: already discarded by colleague."
        )

        page.set_viewport_size({"width": 375, "height": 800})
        browser.search_list(str(original.pk))
        browser.save_screenshot("phone")
        cells = page.locator("#result_list td, #outbox-timeline td").all()
        assert len(cells) == 20
        assert all(box["x"] + box["width"] <= 375 for box in map(Locator.bounding_box, cells))
        page.set_viewport_size({"width": 1440, "height": 900})
        browser.open_page("outboxevent/?key=%00")
        browser.assert_text(".paginator", "0 outbox events")

        browser.open_page(f"outboxevent/{blocking.pk}/change/")
        browser.click_button("Discard")
        browser.click_button("Yes, discard")
        expect(page.locator(".messagelist li")).to_have_class(["success"])
        expect(page.locator(".errornote")).to_have_count(0)

        browser.open_page(f"outboxevent/{posted.pk}/change/")
        browser.click_button("Requeue")
        page.get_by_label("Tenant").fill("globex")
        browser.click_button("Requeue")
        browser.assert_text(".errornote", "have the tenant acme")
        assert outbox.get(pk=posted.pk).reason == "tenant"
        browser.save_screenshot("conflict")
        browser.click_button("Requeue anyway")
        browser.assert_text(".messagelist", "The broker accepted 1 event.")
        browser.search_list(str(original.pk))
        browser.assert_text(
            "#outbox-timeline", re.compile("operator1, .* the tenant 'globex', although")
        )


@pytest.mark.parametrize("cause", ["The TLS handshake failed", "The connection was refused"])
def test_unusable_broker_shows_one_steady_error(kafka_stream, processes, configure, cause):
    if "TLS" in cause:
        settings = {"STREAMING_TLS_ENABLED": True}
    else:
        settings = {"STREAMING_BROKERS": f"127.0.0.1:{find_free_port()}"}
    configure(**settings)
    publish_orders([1])
    with open_admin_browser("midaz_streaming", processes, **settings) as browser:
        note = browser.page.locator(".errornote")
        browser.log_in_staff("outboxevent/", *ALL_PERMISSIONS)
        wait_until(lambda: browser.page.reload() and note.count(), 10, 0.5)
        browser.save_screenshot("failure")
        # Longer than a poller keeps its lease while it can't reach the broker.
        deadline = time.monotonic() + LEASE_SECONDS + 4
        while time.monotonic() < deadline:
            assert cause in note.inner_text(timeout=1000)
            time.sleep(1)
            browser.page.reload()
