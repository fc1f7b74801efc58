"""Tests shared by every package that caches querysets."""

import re
import time
from contextlib import suppress
from io import StringIO

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command

from midaz_streaming import tenant, watch
from midaz_streaming.hub.models import Delivery, Subscription
from testproject.ledger.models import Transaction
from tests.integration.hub.conftest import create_subscription, queue_deliveries
from tests.servers import wait_until
from tests.support import create_transaction, run_command, summarize_event
from tests.writes import execute_sql

OUTBOX, HUB = "/admin/midaz_streaming/outboxevent/", "/admin/midaz_streaming_hub/"


class CacheBypassTests:
    """A project with a query cache inherits these tests."""

    @pytest.fixture
    def admin(self, database, client):
        client.force_login(User.objects.create_superuser("operator"))
        return client

    @pytest.fixture
    def park_event(self, sent):
        def park_event():
            with tenant(""):
                create_transaction()
            sent.wait()

        return park_event

    def test_watch_with_stale_cache_reads_matching_rows(self, sent, execute_externally):
        rows = [create_transaction("PENDING"), create_transaction("PENDING")]
        for row in rows:
            assert not Transaction.objects.filter(status="READY").values_list("pk", flat=True)
            execute_externally(
                "UPDATE ledger_transaction SET status = 'READY' WHERE id = %s", [row.pk]
            )
            with watch(Transaction.objects.filter(status="READY")):
                execute_sql(
                    "UPDATE ledger_transaction SET status = 'APPROVED' WHERE status = 'READY'"
                )
        assert sent.summaries == [summarize_event("committed", row) for row in rows]

    def test_hub_retries_failed_delivery(self, receiver, start_sending):
        receiver.set_response("/hook", 500)
        queue_deliveries(
            create_subscription(f"{receiver.url}/hook"), due=int(time.time() * 1000) + 1000
        )
        start_sending()
        wait_until(lambda: len(receiver.calls["/hook"]) == 2, 5)

    def test_hub_resumes_delivery_after_pause(self, receiver, start_sending):
        queue_deliveries(
            create_subscription(f"{receiver.url}/hook", paused_until=int(time.time() * 1000) + 1000)
        )
        start_sending()
        wait_until(lambda: receiver.calls["/hook"], 3)

    def test_hub_reads_subscription_changed_by_sql(
        self, receiver, start_sending, execute_externally
    ):
        queue_deliveries(create_subscription(f"{receiver.url}/old", enabled=False))
        start_sending()
        time.sleep(0.5)
        change = "UPDATE midaz_streaming_hub_subscription SET enabled = true, endpoint = %s"
        execute_externally(change, [f"{receiver.url}/new"])
        wait_until(lambda: receiver.calls["/new"], 2)

    def test_hub_models_read_rows_changed_by_sql(self, database, execute_externally):
        def read_delivery():
            delivery = Delivery.objects.defer("body").get()
            return bytes(delivery.body), delivery.subscription.enabled

        queue_deliveries(create_subscription("https://hooks.example.com/"), body=b"old")
        assert read_delivery() == (b"old", True)
        execute_externally("UPDATE midaz_streaming_hub_subscription SET enabled = false")
        execute_externally("UPDATE midaz_streaming_hub_delivery SET body = 'new'")
        assert read_delivery() == (b"new", False)
        Subscription.objects.get().delete()
        assert not Delivery.objects.exists()

    def test_hub_admin_counts_rows_changed_by_sql(self, admin, execute_externally):
        queue_deliveries(subscription := create_subscription("https://hooks.example.com/"), 2)
        page = f"{HUB}subscription/{subscription.pk}/change/"
        assert "2 pending" in admin.get(page).text
        execute_externally("UPDATE midaz_streaming_hub_delivery SET due = NULL, delivered = true")
        assert "2 delivered" in admin.get(page).text

    def test_status_and_requeue_read_rows_changed_by_sql(
        self, sent, park_event, execute_externally
    ):
        def count_listed_events():
            output = StringIO()
            with suppress(CommandError):
                call_command("streaming_status", "--json", stdout=output)
            return len(re.findall(r'"event_id"', output.getvalue()))

        park_event()
        execute_externally("UPDATE midaz_streaming_outboxevent SET topic = 'aside.' || topic")
        assert count_listed_events() == 0
        assert "Requeued 0." in run_command("streaming_requeue")
        execute_externally("UPDATE midaz_streaming_outboxevent SET topic = substr(topic, 7)")
        assert count_listed_events() == 1
        assert run_command("streaming_requeue", "--tenant", "acme") == "Requeued 1.\n"
        assert count_listed_events() == 0

    def test_admin_discard_history_reads_rows_changed_by_sql(
        self, admin, park_event, execute_externally
    ):
        def count_listed_events():
            return len(admin.get(f"{OUTBOX}discarded/").context["events"])

        park_event()
        [row] = admin.get(OUTBOX).context["cl"].result_list
        admin.post(OUTBOX, {"action": "discard", "_selected_action": row.pk, "confirmed": "yes"})
        assert count_listed_events() == 1
        execute_externally("DELETE FROM midaz_streaming_eventlogentry")
        assert count_listed_events() == 0
