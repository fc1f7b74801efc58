"""A subject's timeline, in `streaming_status` and in the admin's search."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from midaz_streaming import flush, publish, suppress, tenant
from midaz_streaming.models import EventLogCheckpoint, EventLogEntry, OutboxEvent
from midaz_streaming.ops.lookup import EventLookup
from midaz_streaming.outbox import event_log
from testproject.ledger import services
from testproject.ledger.models import Holder
from tests.browser import create_staff_user
from tests.support import create_transaction, on_all_databases, run_command

URL = "/admin/midaz_streaming/outboxevent/"


def describe_transaction(row):
    return json.loads(run_command("streaming_status", "--transaction", str(row.pk)))


def summarize_timeline(report):
    return [(event["event_key"].split(".")[1], event["state"]) for event in report["timeline"]]


@pytest.mark.slow
def test_delivered_payment_has_time_partition_and_offset(kafka_stream):
    services.post("@a", "@b", 1)
    payment = services.post("@a", "@b", 2)
    assert flush(30)
    report = describe_transaction(payment)
    [event] = report["timeline"]
    assert report["published"] and event["event_id"] == kafka_stream.read()[1].headers["ce-id"]
    assert (event["state"], event["partition"], event["offset"]) == ("delivered", 0, 1)
    assert datetime.now(UTC) - datetime.fromisoformat(event["time"]) < timedelta(minutes=1)


@on_all_databases
def test_payment_without_event_says_why(sent, client, configure):
    with suppress():
        suppressed = services.post("@a", "@b", 1)
    with transaction.atomic():
        canceled = create_transaction("CANCELED")
    configure(STREAMING_ENABLED=False)
    unpublished = services.post("@a", "@b", 1)
    client.force_login(create_staff_user("view_outboxevent"))
    for row, expected_timeline, expected_text in (
        (suppressed, [("posted", "suppressed")], "the write was suppressed"),
        (canceled, [("canceled", "created_canceled")], "created as canceled"),
        (unpublished, [], "Never published"),
    ):
        report = describe_transaction(row)
        assert (report["published"], summarize_timeline(report)) == (False, expected_timeline)
        assert expected_text in client.get(URL, {"q": row.pk}).text


@on_all_databases
def test_discarded_reversal_is_found_by_original_after_user_is_deleted(sent, client):
    original = services.post("@a", "@b", 1)
    with tenant(""):
        reversal = services.revert(original.pk)
    sent.wait()
    expected = [("posted", "delivered"), ("reverted", "parked")]
    assert summarize_timeline(describe_transaction(original)) == expected
    assert not describe_transaction(reversal)["published"]

    user = create_staff_user("view_outboxevent", "discard_outboxevent")
    client.force_login(user)
    row = OutboxEvent.objects.get()
    client.post(URL, {"action": "discard", "_selected_action": row.pk, "confirmed": "yes"})
    User.objects.all().delete()
    for subject in (original, reversal):
        report = describe_transaction(subject)
        assert summarize_timeline(report) == [("posted", "delivered"), ("reverted", "discarded")]
        assert report["timeline"][1]["discarded_by"] == user.username
    client.force_login(User.objects.create_superuser("root"))
    for url in (URL, f"{URL}discarded/"):
        for term in (original.pk, str(reversal.pk).upper(), row.event_id):
            assert f"Discarded by {user.username}" in client.get(url, {"q": term}).text


def test_deleted_row_keeps_timeline_of_its_own_resource(sent):
    holder = Holder.objects.create(name="Ana")
    holder_id = str(holder.pk)
    publish("order.placed", {}, subject=holder_id)
    holder.delete()
    sent.wait()
    report = json.loads(run_command("streaming_status", "--row", "holder", holder_id))
    assert summarize_timeline(report) == [("created", "delivered"), ("deleted", "delivered")]
    assert (report["published"], report["payload"]) == (True, None)


def test_incomplete_log_does_not_claim_that_row_was_never_published(sent, client, configure):
    configure(STREAMING_OUTBOX=False)
    payment = services.post("@a", "@b", 1)
    assert len(sent.events) == 1 and describe_transaction(payment)["published"] is None
    configure(STREAMING_OUTBOX=True)
    EventLogCheckpoint.objects.create(topic="")
    assert describe_transaction(payment)["published"] is None
    client.force_login(create_staff_user("view_outboxevent"))
    page = client.get(URL, {"q": payment.pk}).text
    assert "The log may lack events" in page and "Never published" not in page


def test_imported_events_without_ordering_key_stay_apart(sent):
    first, _ = services.post("@a", "@b", 1), services.post("@a", "@b", 2)
    events = list(sent.events)
    EventLogEntry.objects.all().delete()
    imports = [event_log.ImportedEvent(event, timestamp_ms=0) for event in events]
    event_log.EventLog("default", "ledger").add_imported(imports)
    assert summarize_timeline(describe_transaction(first)) == [("posted", "delivered")]


def test_timeline_reads_large_log_only_through_indexes(sent):
    payment = services.post("@a", "@b", 1)
    sent.wait()
    table = EventLogEntry._meta.db_table
    generated_values = {"event_id": "gen_random_uuid()", "row_hash": "n", "ordering_key": "n"}
    columns = [field.column for field in EventLogEntry._meta.fields]
    values = ", ".join(generated_values.get(column, f'"{column}"') for column in columns)
    names = ", ".join(f'"{column}"' for column in columns)
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({names}) SELECT {values} FROM {table}, "
            f"generate_series(1, 20000) n; ANALYZE {table}"
        )
        with CaptureQueriesContext(connection) as queries:
            timeline = EventLookup("default").search_events(str(payment.pk)).timeline
        assert [entry.subject for entry in timeline.entries] == [str(payment.pk)]
        assert len(queries) == 3 and "LIKE" not in str(queries.captured_queries)
        for query in queries.captured_queries:
            cursor.execute(f"EXPLAIN {query['sql']}")
            assert f"Seq Scan on {table}" not in str(cursor.fetchall())
