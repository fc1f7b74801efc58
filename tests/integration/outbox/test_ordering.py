"""The order of an ordering key's events, and their `ce-sequence`."""

from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.models import F

from midaz_streaming import publish, tenant, unit_of_work
from midaz_streaming.models import EventLogEntry, OutboxEvent
from midaz_streaming.outbox.record import OutboxStatus
from midaz_streaming.outbox.repository import (
    OutboxRepository,
    annotate_status,
    filter_by_status,
    load_record,
)
from testproject.ledger.models import Transaction
from tests.integration.outbox.support import (
    get_order_numbers,
    keep_events_unsent,
    on_each_database,
    outbox,
    publish_orders,
)
from tests.servers import wait_until
from tests.support import create_transaction, run_command

HOUR_MS = 3_600_000


def publish_to_one_subject(*numbers):
    publish_orders(numbers, subject=lambda _: "one")


def assert_increasing_sequences(events):
    sequences = [event.sequence for event in events]
    assert sequences == sorted(set(sequences))
    assert get_order_numbers(events) == list(range(len(events)))


@on_each_database
def test_sequence_increases_after_restore_reuses_ids(sent):
    publish_to_one_subject(0, 1, 2)
    sent.wait()
    tables = [OutboxEvent._meta.db_table, EventLogEntry._meta.db_table]
    operations = connection.ops
    operations.execute_sql_flush(operations.sql_flush(no_style(), tables, reset_sequences=True))
    publish_to_one_subject(3)
    assert_increasing_sequences(sent.events)


@on_each_database
def test_sequence_increases_and_survives_redelivery_after_clock_is_set_back(sent):
    with keep_events_unsent():
        publish_to_one_subject(0, 1)
    outbox.filter(id=outbox.first().id).update(created=F("created") + HOUR_MS)
    run_command("streaming_relay", "--once")
    attempts = []

    def fail_first_attempt(event):
        attempts.append(event.sequence)
        return len(attempts) == 1 and ConnectionError("down")

    sent.fail(fail_first_attempt)
    publish_to_one_subject(2, 3)
    assert_increasing_sequences(sent.events)
    assert attempts[:2] == [sent.events[2].sequence] * 2


def test_row_restored_beside_its_entry_is_sent_with_same_sequence(sent):
    with keep_events_unsent():
        publish_to_one_subject(0, 1)
    backup = list(outbox.all())
    run_command("streaming_relay", "--once")
    OutboxEvent.objects.bulk_create(backup)
    run_command("streaming_relay", "--once")
    sequences = [event.sequence for event in sent.events]
    assert sequences[2:] == sequences[:2]


@on_each_database
def test_row_restored_before_entry_of_its_successor_keeps_its_sequence(sent):
    with keep_events_unsent():
        publish_to_one_subject(0, 1)
    restored_row = outbox.first()
    run_command("streaming_relay", "--once")
    EventLogEntry.objects.filter(pk=restored_row.event_id).delete()
    OutboxEvent.objects.bulk_create([restored_row])
    run_command("streaming_relay", "--once")
    original, _, duplicate = sent.events
    assert (duplicate.id, duplicate.sequence) == (original.id, original.sequence)


@on_each_database
def test_draft_restored_before_entry_of_its_successor_keeps_its_sequence(sent):
    with unit_of_work():
        create_transaction()
        with transaction.atomic():
            Transaction.objects.update(status="CANCELED")
        draft, successor = map(load_record, outbox.order_by("id"))
        repository = OutboxRepository("default", successor.event.topic)
        with transaction.atomic():
            repository.acknowledge_records([successor])
    assert int(sent.events[0].sequence) == draft.sequence < successor.sequence


@on_each_database
def test_reused_primary_key_waits_for_events_of_deleted_row(sent):
    sent.fail(lambda event: event.key == "transaction.canceled" and ConnectionError("down"))
    with transaction.atomic():
        row = create_transaction()
    with transaction.atomic():
        Transaction.objects.update(status="CANCELED")
    Transaction.objects.all().delete()
    wait_until(outbox.filter(attempts__gt=0).exists)
    with transaction.atomic():
        create_transaction(pk=row.pk)
    attempt_count = outbox.first().attempts
    wait_until(outbox.filter(attempts__gt=attempt_count).exists)
    sent.fail(None)
    assert sent.names == ["posted", "canceled", "posted"]


@on_each_database
def test_parked_event_blocks_only_its_own_resource(sent):
    with tenant(""):
        publish_to_one_subject(0)
    publish_to_one_subject(*range(1, 300))
    publish("fee_charge.applied", {}, subject="one")
    assert [event.key for event in sent.events] == ["fee_charge.applied"]
    statuses = [row.status for row in annotate_status(outbox)]
    assert statuses == [OutboxStatus.PARKED] + [OutboxStatus.BLOCKED] * 299
    assert filter_by_status(outbox, OutboxStatus.BLOCKED, OutboxStatus.DRAFT).count() == 299
