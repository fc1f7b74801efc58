"""The helpers, used as a project's tests would use them."""

import threading
from decimal import Decimal

import pytest
from django.db import connection, transaction
from django.test import TestCase

from midaz_streaming import flush, publish, tenant, testing
from testproject.ledger import services
from testproject.ledger.models import Position
from tests import wire
from tests.conftest import use_database
from tests.support import create_transaction
from tests.unit.contract.samples import PAYLOAD


class UnderTestCase(TestCase):
    def test_capture_collects_only_committed_writes_of_its_block(self):
        threads = threading.active_count()
        create_transaction()
        with testing.capture() as published:
            row = services.post("@a", "@b", Decimal("10.50"), fee=Decimal(1))
            with transaction.atomic():
                create_transaction()
                transaction.set_rollback(True)
        create_transaction()
        assert published.keys == ["transaction.posted", "fee_charge.applied"]
        event = published.assert_published(
            "transaction.*", subject=row.pk, data={"amount": Decimal("10.50")}
        )
        assert len(event.transaction.operations) == 3
        assert threading.active_count() == threads

    def test_capture_works_with_capture_on_commit_callbacks(self):
        with testing.capture() as published, self.captureOnCommitCallbacks(execute=True):
            services.commit(services.hold("@a", "@b", Decimal(1)).pk)
        assert published.keys == ["transaction.committed"]


def test_the_fixture_is_live_and_failures_list_what_was_published(published):
    published.assert_nothing_published()
    row = create_transaction(amount=5)
    assert len(published) == 1
    with pytest.raises(
        AssertionError,
        match=rf"(?s)found 0.*transaction.posted subject={row.pk} tenant_id=default amount='5'",
    ):
        published.assert_published("transaction.posted", data={"amount": "6"})
    with pytest.raises(AssertionError, match=r"(?s)Expected no events.*transaction.posted"):
        published.assert_nothing_published()


def test_capture_with_real_commits_collects_after_the_commit(database):
    with testing.capture() as published, transaction.atomic():
        create_transaction()
        assert list(published) == []
    assert published[0].key == "transaction.posted"


def test_an_earlier_tests_draft_does_not_fail_a_test_that_forbids_queries(
    database, configure, client, django_db_blocker
):
    configure(STREAMING_ENABLED=True, STREAMING_CLOUDEVENTS_SOURCE="ledger")
    create_transaction()
    connection.close()
    with django_db_blocker.block():
        assert client.get("/v1/streaming/manifest").status_code == 200


def test_an_event_that_would_be_parked_fails_the_test(db):
    with (
        pytest.raises(AssertionError, match="would have been parked"),
        testing.capture(),
        tenant(""),
    ):
        create_transaction()


def test_deliver_runs_handlers_once_and_propagates_errors(build_event, deliver):
    event = build_event("transaction.posted", PAYLOAD)
    assert (deliver(event), deliver(event)) == (True, False)
    assert Position.objects.get(alias="@ana").total == Decimal("-99.9")
    with pytest.raises(RuntimeError):
        deliver(build_event("job.done", {"fail": 1}))
    with pytest.raises(AssertionError, match="No handler takes"):
        deliver(build_event("transaction.posted", source="lender"))


def test_embedded_broker_receives_events_from_in_memory_sqlite(
    transactional_db, embedded_broker, settings
):
    assert connection.is_in_memory_db()
    settings.STREAMING_CLOUDEVENTS_SOURCE = "shop"
    settings.STREAMING_ENABLED = True
    publish("order.placed", {"n": 1}, subject="a")
    assert flush()
    assert [
        record.data for record in wire.read_records(embedded_broker, "lerian.streaming.shop")
    ] == [{"n": 1}]


def test_a_test_database_can_be_dropped_while_the_relay_runs(sent, database):
    with use_database("default", database, TEST={"NAME": "dropped"}):
        name = connection.settings_dict["NAME"]
        connection.creation.create_test_db(verbosity=0)
        create_transaction()
        assert sent.names == ["posted"]
        connection.creation.destroy_test_db(name, verbosity=0)
        assert "midaz-streaming" not in [thread.name for thread in threading.enumerate()]
