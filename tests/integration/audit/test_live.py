"""Beside writers and other repairs, the audit reports nothing false and repairs nothing twice."""

import signal
from collections import Counter, defaultdict
from itertools import pairwise
from threading import Event

import pytest
from django.db import connection, transaction

from midaz_streaming import unit_of_work
from midaz_streaming.models import OutboxEvent
from testproject.ledger.models import Holder, Transaction
from tests import wire
from tests.integration.audit.support import (
    disable_streaming,
    list_findings,
    list_ids,
    read_repair_records,
    run_audit,
    start_writers,
    summarize_topic,
    write_by_sql,
)
from tests.servers import wait_until
from tests.support import (
    build_transaction,
    create_transaction,
    parametrize_databases,
    run_command,
    run_concurrently,
    summarize_event,
)

pytestmark = pytest.mark.slow


@parametrize_databases("postgresql", "mariadb")
def test_audit_beside_live_writers_finds_nothing(topic, processes):
    writers = start_writers(processes, 1, 2, 3)
    for arguments in [[], ["--repair"]] * 5:
        assert list_findings(*arguments) == {}
    for writer in writers:
        writer.stop()
    assert list_findings() == {}
    assert read_repair_records(topic) == []


def test_audit_beside_writer_with_outbox_off_finds_nothing(topic, processes, configure):
    """There is only one writer, since the events of two could really arrive out of order."""
    configure(STREAMING_OUTBOX=False)
    start_writers(processes, 1, STREAMING_OUTBOX="false")
    assert list_findings("--repair") == {}


def test_backfill_after_rolling_go_live_publishes_each_change_once(kafka_stream, processes):
    """Old processes publish nothing, and change rows that new ones have published."""
    old_writers = start_writers(processes, 1, 2, STREAMING_ENABLED="false")
    new_writers = start_writers(processes, 3)
    old_writers.pop().stop()
    new_writers += start_writers(processes, 4)
    old_writers.pop().stop()
    for worker_count in (2, 1):
        arguments = "--send", "--workers", worker_count
        processes.start_command("streaming_backfill", *arguments).wait_for_exit()
    for writer in new_writers:
        writer.stop()
    run_command("streaming_relay", "--once")

    records_by_id, records = defaultdict(list), wire.deduplicate_records(kafka_stream.read())
    for record in records:
        records_by_id[record.summary[1]].append(record)
    for row in Transaction.objects.prefetch_related("operations"):
        row_records = records_by_id.pop(str(row.pk), [])
        allowed = {"PENDING": [[]], "CANCELED": [["canceled"]]}.get(row.status) or (
            [["reverted"]] if row.parent_transaction_id else [["posted"], ["committed"]]
        )
        assert [record.summary[0] for record in row_records] in allowed
        for record in row_records:
            operation_ids = sorted(operation["id"] for operation in record.data["operations"])
            assert operation_ids == list_ids(*row.operations.all())
    for row in Holder.objects.all():
        row_records = records_by_id.pop(str(row.pk), [])
        names = [record.summary[0] for record in row_records]
        if row.archived:
            assert names[-1:] in ([], ["deleted"])
        else:
            assert "created" in names
            assert names[-1] != "deleted"
            assert row_records[-1].data["externalId"] == row.crm_id
        for earlier, later in pairwise(row_records):
            if "ce-repaired" in later.headers:  # A repair never duplicates the last event.
                assert (earlier.summary, earlier.data.get("externalId")) != (
                    later.summary,
                    later.data.get("externalId"),
                )
    assert {remaining[-1].summary[0] for remaining in records_by_id.values()} <= {"deleted"}
    indexes = {record.id: index for index, record in enumerate(records)}
    backfilled = {record.summary[1]: record for record in read_repair_records(kafka_stream)}
    for record in backfilled.values():
        if parent := backfilled.get(record.data.get("parentTransactionId")):
            assert indexes[parent.id] < indexes[record.id]
    assert 20 < len(backfilled) < len(records) - 20
    assert list_findings() == {}


def test_event_waiting_in_outbox_is_not_missing(topic, processes):
    processes.start_script(
        "import os; services.post('@a', '@b', 1); os._exit(0)",
        STREAMING_BACKEND="tests.integration.audit.backends.UnresponsiveBackend",
    ).wait_for_exit()
    row = Transaction.objects.exclude(pk=topic.first.pk).get()
    assert OutboxEvent.objects.count() == 1
    assert list_findings() == {}
    write_by_sql(row, status="CANCELED")
    assert list_findings("--repair") == {"stale": list_ids(row)}
    assert summarize_topic(topic)[1:] == [
        summarize_event("posted", row),
        summarize_event("canceled", row),
    ]


def test_parked_event_is_not_missing(topic, configure):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: 1 / 0)
    create_transaction()
    report = run_audit("--repair")
    assert (report["clean"], report["left_out"]["parked"]) == (True, 1)
    assert OutboxEvent.objects.count() == 1


def test_draft_event_is_not_missing(topic):
    has_draft, is_audited = Event(), Event()

    @unit_of_work()
    def write_transaction():
        row = create_transaction()
        has_draft.set()
        is_audited.wait(2)
        row.operations.create(type="DEBIT", amount=1)

    def run_repair():
        has_draft.wait()
        return list_findings("--repair", wait=False)

    assert run_concurrently(write_transaction, run_repair)[1] == {}
    assert read_repair_records(topic) == []


@parametrize_databases("postgresql", "mysql")
def test_repair_skips_locked_row_and_follows_its_commit(topic):
    with disable_streaming():
        locked, unlocked = create_transaction(), create_transaction()
    is_locked = Event()

    def cancel_transaction():
        with transaction.atomic():
            Transaction.objects.filter(pk=locked.pk).update(status="CANCELED")
            is_locked.set()
            wait_until(lambda: len(topic.read()) == 2)

    def run_repair():
        is_locked.wait()
        return list_findings("--repair", wait=False)

    assert run_concurrently(cancel_transaction, run_repair)[1] == {"missing": list_ids(unlocked)}
    assert summarize_topic(topic)[1:] == [
        summarize_event("posted", unlocked),
        summarize_event("canceled", locked),
    ]


@parametrize_databases("postgresql", "mariadb", "sqlite")
def test_concurrent_and_killed_repairs_publish_each_event_once(topic, processes):
    holders = Holder.objects.bulk_create([Holder() for _ in range(600)])
    with disable_streaming():
        Holder.objects.all().delete()
        rows = Transaction.objects.bulk_create([build_transaction() for _ in range(3000)])
    command = "streaming_audit", "--repair", "--confirm-deletions"
    killed = processes.start_command(*command)
    wait_until(lambda: OutboxEvent.objects.exists() or read_repair_records(topic), pause=0.01)
    killed.send_signal(signal.SIGKILL)
    connection.close()
    for repair in [processes.start_command(*command) for _ in range(2)]:
        repair.wait(90)
        assert "Compared" in repair.output
    run_command("streaming_relay", "--once")
    expected = [
        *(summarize_event("deleted", holder) for holder in holders),
        *(summarize_event("posted", row) for row in rows),
    ]
    records = read_repair_records(topic)
    summaries = [record.summary for record in wire.deduplicate_records(records)]
    assert Counter(summaries) == Counter(expected)
    assert len({(record.id, record.value) for record in records}) == len(expected)
    assert list_findings() == {}


def test_reversal_is_not_repaired_before_its_busy_original(topic, monkeypatch):
    monkeypatch.setattr("midaz_streaming.audit.auditor._RETRY_SECONDS", 0.2)
    with disable_streaming():
        original = create_transaction()
        create_transaction(parent_transaction=original)
    with transaction.atomic():
        Transaction.objects.select_for_update().get(pk=original.pk)
        [report] = run_concurrently(lambda: run_audit("--repair", wait=False))
    assert (report["published"], report["left_out"]["busy"]) == (0, 2)
