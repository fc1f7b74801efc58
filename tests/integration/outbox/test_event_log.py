"""The event log's entries, and their pruning."""

import random
from datetime import UTC, datetime
from uuid import uuid7

import pytest
from django.db import connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from midaz_streaming import publish, tenant
from midaz_streaming.contract import headers
from midaz_streaming.contract.catalog import EventType
from midaz_streaming.contract.event import Event, build_headers
from midaz_streaming.db.sql import execute_sql
from midaz_streaming.mapping.digests import compute_digest
from midaz_streaming.models import EntryKind, EventLogEntry
from midaz_streaming.outbox import process, pruning
from midaz_streaming.outbox.event_log import EventLog, ImportedEvent, filter_discards
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.repository import OutboxRepository, load_record
from tests.integration.outbox.support import (
    keep_events_unsent,
    on_each_database,
    outbox,
    publish_orders,
)
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import create_transaction, parametrize_databases, run_command

TOPIC = "lerian.streaming.ledger"
DAY_MS = 86_400_000
entries = EventLogEntry.objects.order_by("sequence")


def build_record(event_key, subject, tenant_id="acme", version="1.0.0", sequence=0):
    event_type = EventType(*event_key.split("."), schema_version=version)
    event_headers = build_headers(
        event_type, "ledger", str(uuid7()), datetime.now(UTC), subject, tenant_id
    )
    event = Event(event_headers, b"{}", TOPIC, tenant_id)
    return OutboxRecord(event, ordering_key=1, sequence=sequence, digest=b"tracked")


def backdate_entries(days):
    entries.update(
        logged_at=F("logged_at") - days * DAY_MS,
        retention_start=F("retention_start") - days * DAY_MS,
    )


def prune_all_batches():
    while pruning.prune_event_log(OutboxRepository("default", TOPIC)):
        pass


@on_each_database
def test_acknowledged_event_has_entry_without_payload(sent):
    with tenant("acmé"), transaction.atomic():
        row = create_transaction(description="private")
    [event] = sent.events
    [entry] = EventLog("default", "ledger").find_entries([str(row.pk)])
    assert (str(entry.event_id), entry.kind, entry.event_key, entry.subject, entry.tenant) == (
        event.id,
        EntryKind.DELIVERED,
        "transaction.posted",
        str(row.pk),
        "acmé",
    )
    assert headers.format_sequence(entry.sequence) == event.sequence
    assert entry.event_time == round(event.time.timestamp() * 1_000_000)
    assert 0 <= entry.logged_at - entry.event_time // 1000 < 60_000
    assert bytes(entry.digest) == compute_digest(event) != b""
    assert (entry.partition, entry.offset, outbox.count()) == (None, None, 0)
    assert "private" not in str(list(entries.values()))
    assert EventLog("default", "lender").find_entries([str(row.pk)]) == []


@on_each_database
def test_drained_backlog_has_one_entry_for_each_event(sent):
    publish_orders(range(3500), subject=lambda number: f"order {number % 3000}")
    expected = {(event.id, event.subject, int(event.sequence)) for event in sent.events}
    assert {(str(entry.event_id), entry.subject, entry.sequence) for entry in entries.all()} == (
        expected
    )
    assert (len(expected), outbox.count()) == (3500, 0)


@on_each_database
def test_failed_delete_rolls_back_entry_and_is_retried(sent, monkeypatch):
    calls = []

    def fail_delete(repository, records):
        calls.append(records)
        raise ConnectionError("lost")

    with monkeypatch.context() as patch:
        patch.setattr(OutboxRepository, "delete_records", fail_delete)
        publish_orders([0])
        wait_until(lambda: calls)
        assert (entries.count(), outbox.count()) == (0, 1)
    assert (len(sent.events), entries.count(), outbox.count()) == (1, 1, 0)


def test_write_runs_one_statement_on_outbox_and_none_on_log(sent):
    publish_orders([0], str)
    with CaptureQueriesContext(connection) as queries:
        publish_orders([1], str)
    statements = [query["sql"] for query in queries if query["sql"] not in ("BEGIN", "COMMIT")]
    assert [statement.split()[:3] for statement in statements] == [
        ["INSERT", "INTO", '"midaz_streaming_outboxevent"']
    ]


@on_each_database
def test_redelivery_keeps_first_entry_and_repair_replaces_it(sent):
    log, record = EventLog("default", "ledger"), build_record("order.placed", "1")
    offsets = []
    for offset, extensions in enumerate([{}, {}, {headers.REPAIRED: "true"}]):
        record.event.partition, record.event.offset = 0, offset
        record.event.headers |= extensions
        log.add_delivered([record])
        offsets.append(entries.get().offset)
    assert offsets == [0, 0, 2]


@on_each_database
def test_import_skips_known_events_and_accepts_foreign_headers(sent):
    log = EventLog("default", "ledger")
    records = [build_record("order.placed", str(number)) for number in range(30)]
    log.add_delivered(records[:5])
    records[-1].event.headers |= {
        headers.ID: "no UUID",
        headers.SUBJECT: "a\0b\x1f\N{MONEY BAG}",
        headers.SEQUENCE: "9" * 19,
    }
    events = [ImportedEvent(record.event, timestamp_ms=1234) for record in records]
    assert [log.add_imported(events * 2), log.add_imported(events)] == [25, 0]
    [entry] = log.find_entries(["a\0b\x1f\N{MONEY BAG}"])
    assert (entry.kind, entry.logged_at, entry.sequence) == (EntryKind.IMPORTED, 1234, 0)


@on_each_database
def test_discard_moves_row_to_log_with_actor(sent):
    with tenant(""):
        publish_orders([0], str)
    with transaction.atomic():
        OutboxRepository("default", TOPIC).discard_record(load_record(outbox.get()), "José")
    [entry] = filter_discards(entries)
    assert (entry.actor, entry.reason, entry.subject, outbox.count()) == ("José", "tenant", "0", 0)


@on_each_database
def test_unpublished_entries_sort_after_earlier_deliveries(sent):
    publish_orders([0], str)
    sent.wait()
    records = [build_record(key, "0") for key in ("order.created", "order.deleted")]
    log = EventLog("default", "ledger")
    log.add_unpublished(records, EntryKind.SUPPRESSED)
    assert [(entry.event_key, bytes(entry.digest)) for entry in log.find_entries(["0"])] == [
        ("order.placed", b""),
        ("order.created", b""),
        ("order.deleted", b""),
    ]


@on_each_database
def test_pruning_deletes_exactly_entries_superseded_before_retention(sent, monkeypatch):
    monkeypatch.setattr(pruning, "_BATCH_SIZE", 40)
    generator, log = random.Random(1), EventLog("default", "ledger")
    keys = ["a.created", "a.updated", "a.updated", "a.deleted", "ab.updated", "transaction.posted"]
    records = [
        build_record(
            generator.choice(keys),
            generator.choice("12345"),
            generator.choice(["acme", "ACME"]),
            generator.choice(["1.0.0", "2.0.0"]),
            sequence,
        )
        for sequence in range(1, 401)
    ]
    expired = records[:300]
    log.add_delivered(expired)
    backdate_entries(2)
    log.add_delivered(records[300:])
    backdate_entries(89)

    def is_superseded(older, newer):
        resource = older.key.split(".")[0]
        return (
            resource != "transaction"
            and newer.key in (older.key, f"{resource}.deleted")
            and (older.subject, older.tenant_id, older.schema_version)
            == (newer.subject, newer.tenant_id, newer.schema_version)
        )

    expected_ids = [
        record.event.id
        for index, record in enumerate(records)
        if not any(is_superseded(record.event, newer.event) for newer in expired[index + 1 :])
    ]
    prune_all_batches()
    assert [str(entry.event_id) for entry in entries.all()] == expected_ids
    assert 150 < len(expected_ids) < 300


def test_suppressed_write_does_not_supersede_delivery(sent):
    log = EventLog("default", "ledger")
    log.add_delivered([build_record("a.updated", "1", sequence=1)])
    log.add_unpublished([build_record("a.deleted", "1")], EntryKind.SUPPRESSED)
    backdate_entries(91)
    prune_all_batches()
    assert entries.filter(kind=EntryKind.DELIVERED).count() == 1


@pytest.mark.parametrize(("retention_days", "expected_count"), [(30, 1), (32, 1201)])
def test_relay_prunes_custom_events_after_retention(
    sent, configure, retention_days, expected_count
):
    with keep_events_unsent():
        publish_orders(range(1200))
        with transaction.atomic():
            create_transaction()
    run_command("streaming_relay", "--once")
    backdate_entries(31)
    configure(STREAMING_EVENT_LOG_RETENTION_DAYS=retention_days)
    RecordingBackend.events.clear()
    publish("order.placed", {})
    wait_until(lambda: process.list_relays()[0].poller.is_leader)
    sent.wait()
    wait_until(lambda: entries.count() == expected_count + 1)
    assert entries.filter(event_key="transaction.posted").exists()


def count_log_reads():
    if connection.vendor == "mysql":
        rows = execute_sql(connection, "SHOW SESSION STATUS LIKE 'Handler_read%'")
        return sum(int(count) for _, count in rows)
    select = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = %s"
    return execute_sql(connection, select, [EventLogEntry._meta.db_table])[0][0]


@parametrize_databases("postgresql", "mysql", "mariadb")
def test_last_delivery_lookup_does_not_scan_history(sent):
    repository = OutboxRepository("default", TOPIC)
    records = [build_record("a.updated", "1", sequence=number) for number in range(1, 3001)]
    repository.event_log.add_delivered(records)
    entry_key = entries.first().ordering_key
    with repository.open_read():
        read_count = count_log_reads()
        deliveries = repository.event_log.find_last_deliveries([entry_key, *range(100)])
        assert count_log_reads() - read_count < 1000
    assert deliveries == {entry_key: (3000, None, "acme")}
