"""The dead letters in the admin, in Chromium."""

import pytest
from playwright.sync_api import expect

from midaz_streaming.models import DeadLetterEvent
from tests.browser import MARKUP, open_admin_browser
from tests.integration.consumer.conftest import service  # noqa: F401

pytestmark = pytest.mark.slow
PERMISSIONS = [f"{verb}_deadletterevent" for verb in ("view", "replay", "discard", "purge")]


def test_operator_replays_discards_and_purges_dead_letters(service):  # noqa: F811
    service.create_topics()
    service.write_records(
        service.build_record("job.done", "fixed", {"fail": 9, "note": MARKUP}, subject=MARKUP),
        service.build_record("job.done", "permanent", {"fault": "permanent"}),
        service.build_record("job.updated", "outdated", {"fail": 9}, subject="7"),
        service.build_record("job.updated", "personal", {"fail": 9, "cpf": "x123"}, subject="7"),
        service.build_record("job.deleted", "deleted", subject="7"),
    )
    service.run_consumer(STREAMING_CONSUMER_RETRY_BUDGET=0)
    ids = dict(DeadLetterEvent.objects.values_list("event_id", "id"))
    with open_admin_browser("midaz_streaming", service.processes, FIXED=1) as browser:
        page = browser.page

        def open_letter(event_id):
            browser.open_page(f"deadletterevent/{ids[event_id]}/change/")

        browser.log_in_staff("deadletterevent/", "view_deadletterevent")
        browser.assert_text("#result_list", "handler: DeadLetter: no such account")
        browser.assert_text("#result_list", MARKUP)
        expect(page.locator("[name=action]")).to_have_count(0)
        open_letter("fixed")
        browser.assert_text(".field-get_payload", "<b>bold</b>")
        expect(page.locator("#page-actions, #content img, #content b")).to_have_count(0)

        page.context.clear_cookies()
        browser.log_in_staff("deadletterevent/", *PERMISSIONS)
        browser.run_list_action("replay")
        browser.assert_text(".messagelist", "Replayed 1 dead letter.")
        browser.assert_text(".messagelist", "Skipped 2 dead letters: superseded.")
        browser.assert_text(".messagelist", "(DeadLetter: no such account)")
        browser.save_screenshot("dead-letters")
        assert service.effects == ["deleted", "fixed"]

        open_letter("outdated")
        browser.assert_text(".field-get_state_description", "Superseded.")
        browser.save_screenshot("dead-letter")
        browser.click_button("Force replay")
        browser.click_button("Yes, replay")
        browser.assert_text(".field-get_state_description", "Handled by operator2")
        assert service.effects == ["deleted", "fixed", "outdated"]

        open_letter("personal")
        browser.assert_text(".field-get_payload", "x123")
        browser.click_button("Discard")
        browser.click_button("Yes, discard")
        browser.assert_text(".field-get_state_description", "Discarded by operator2")
        browser.click_button("Purge payload")
        browser.click_button("Yes, purge")
        browser.assert_text(".messagelist", "Purged 1 dead letter.")
        assert "x123" not in page.locator("#content").inner_text()
        assert [letter.id for letter in service.dead_letters] == ["permanent"]

        browser.open_page("deadletterevent/")
        browser.search_list("permanent")
        expect(page.locator("#result_list tbody tr")).to_have_count(1)
