"""Tests that never mention a backend."""

from contextlib import suppress

from django.db import transaction
from django.test import TestCase, TransactionTestCase, override_settings

from midaz_streaming import flush, publish
from midaz_streaming.models import OutboxEvent
from midaz_streaming.testing import capture
from tests.support import create_transaction
from tests.writes import create_operations, get_operation_amounts


class RolledBack(TestCase):
    @classmethod
    def setUpTestData(cls):
        create_transaction()

    def test_request_succeeds_with_captured_callbacks(self):
        body = {"source": "@a", "destination": "@b", "amount": "1"}
        with self.captureOnCommitCallbacks(execute=True):
            response = self.client.post("/transactions", body, "application/json")
        assert response.json()["status"] == "APPROVED"

    def test_capture_shows_the_operations(self):
        with capture() as published:
            create_operations(create_transaction(), 1, 2)
        assert [get_operation_amounts(event) for event in published] == [[1, 2]]

    def test_at_most_one_callback_is_ours(self):
        with capture() as published, self.captureOnCommitCallbacks(execute=True) as callbacks:
            for _ in range(3):
                with transaction.atomic():
                    create_transaction()
            publish("order.placed", {})
        assert len(callbacks) <= 1
        assert len(published) == 4

    def test_at_most_one_callback_is_ours_without_capture(self):
        with self.captureOnCommitCallbacks() as callbacks:
            for _ in range(3):
                create_transaction()
        assert len(callbacks) <= 1


class Committed(TransactionTestCase):
    def test_commits_leave_no_outbox_row(self):
        create_transaction()
        with suppress(ZeroDivisionError), transaction.atomic():
            create_transaction()
            raise ZeroDivisionError
        publish("order.placed", {}, subject="committed-in-a-test")
        assert flush(5)
        assert not OutboxEvent.objects.exists()

    @override_settings(STREAMING_PARTITION_KEY="transaction")
    def test_overriding_another_setting_keeps_the_test_backend(self):
        create_transaction()
        assert flush(5)

    def test_capture_shows_the_operations(self):
        with capture() as published:
            create_operations(create_transaction(), 1, 2)
        assert [get_operation_amounts(event) for event in published] == [[1, 2]]
