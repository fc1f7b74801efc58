"""`streaming_snapshot`, and a consumer that starts from its file."""

import json
from collections import Counter
from contextlib import nullcontext

import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from django.core.management import CommandError
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from midaz_streaming import flush, suppress, tenant, unit_of_work
from midaz_streaming.audit.tables import TrackedTable
from midaz_streaming.models import OutboxEvent
from testproject.ledger import services
from testproject.ledger.models import Holder, Transaction
from tests.apps.shop.models import Effect, Invoice
from tests.integration.audit.support import (
    delete_records,
    disable_streaming,
    read_repair_records,
    start_writers,
    write_by_sql,
)
from tests.integration.mapping import conftest as mapping_fixtures
from tests.servers import wait_until
from tests.support import create_transaction, parametrize_databases, run_command, summarize_event

pytestmark = pytest.mark.slow
track = mapping_fixtures.track

CONSUMER = """
import os, sys
from django.core.management import call_command
from midaz_streaming import handler
from tests.apps.shop.models import Effect

@handler("transaction.*", "holder.*")
def record_event(event):
    value = event.data.get("amount") or event.data.get("externalId")
    group = os.environ["STREAMING_CONSUMER_GROUP"][-5:]
    Effect.objects.create(name=f"{group} {event.key} {event.subject} {value}")

call_command("streaming_consume", "--idle-exit", "0.5", *os.environ["ARGUMENTS"].split())
"""


def write_snapshot(tmp_path, *arguments):
    """Return the documents of a new snapshot, and the command's output."""
    assert flush()
    path = tmp_path / "snapshot.jsonl"
    output = run_command("streaming_snapshot", "--output", path, *arguments)
    return [json.loads(line) for line in path.read_text().splitlines()], output


def summarize_document(document):
    return document["eventtype"], document["subject"]


def start_consumer(processes, stream, name, arguments=""):
    return processes.start_script(
        CONSUMER,
        STREAMING_ENABLED="false",
        STREAMING_CONSUMER_GROUP=f"{stream.source}-{name}",
        STREAMING_CONSUMER_APPS=stream.source,
        ARGUMENTS=arguments,
    )


def read_consumer_state(name):
    """Return how often a consumer has handled each transaction event, and its holders."""
    transactions, holders = Counter(), {}
    for effect in Effect.objects.filter(name__startswith=name).order_by("pk"):
        _, key, subject, value = effect.name.split()
        if key.startswith("transaction."):
            transactions[key, subject, value] += 1
        elif key == "holder.deleted":
            holders.pop(subject, None)
        else:
            holders[subject] = value
    return transactions, holders


@parametrize_databases("postgresql", "mysql", "sqlite")
def test_snapshot_has_expired_events_under_their_own_ids(kafka_stream, kafka, tmp_path):
    canceled, reverted = services.post("@a", "@b", 100), services.post("@a", "@b", 100)
    services.revert(reverted.pk)
    Transaction.objects.filter(pk=canceled.pk).update(status="CANCELED")
    holder = Holder.objects.create(crm_id="old")
    Holder.objects.update(crm_id="new")
    Holder.objects.create().delete()
    create_transaction("PENDING")
    with suppress():
        create_transaction()
        Holder.objects.create()
    with disable_streaming():
        unpublished = create_transaction()
    records = {record.summary: record for record in kafka_stream.read()}
    delete_records(kafka, kafka_stream)

    (started, state, *events, completed), output = write_snapshot(tmp_path)
    assert kafka_stream.read() == []
    assert "Wrote 6 events" in output
    assert (started["data"]["offsets"], completed["data"]) == ({"0": 8}, {"eventCount": 6})
    assert (tmp_path / "snapshot.jsonl").stat().st_mode & 0o777 == 0o600
    for document in (started, state, *events, completed):
        JSONFormat().read(CloudEvent, json.dumps(document))
    assert state["id"] == records[summarize_event("created", holder)].id
    assert state["sequence"] == records[summarize_event("updated", holder)].headers["ce-sequence"]
    assert (state["snapshotstate"], state["data"]["externalId"]) == ("true", "new")

    summaries = list(map(summarize_document, events))
    assert summaries[-1][0] == "reverted"
    posted_index = summaries.index(summarize_event("posted", canceled))
    assert summaries[posted_index + 1] == summarize_event("canceled", canceled)
    derived = events.pop(summaries.index(summarize_event("posted", unpublished)))
    for document in events:
        record, payload = records[summarize_document(document)], document.pop("data")
        assert {f"ce-{name}": value for name, value in document.items()} == record.headers
        assert payload["operations"] == record.data["operations"]
        assert payload["status"]["code"] == record.data["status"]["code"]
    run_command("streaming_backfill", "--send")
    assert [record.id for record in read_repair_records(kafka_stream)] == [derived["id"]]


def test_snapshot_applies_hooks_and_filters(kafka_stream, track, configure, tmp_path):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: payload | {"description": "hidden"})
    track(
        Invoice,
        "invoice",
        fields={"note": "note"},
        facts={"paid": Q(state="paid")},
        payload_hook=lambda payload: payload | {"note": "hidden"},
    )
    for name in "ab":
        with tenant(name):
            row = create_transaction(description="secret")
            Invoice.objects.create(note="secret", state="paid")
    assert flush()
    write_by_sql(row, amount=6)
    (_, *documents, _), output = write_snapshot(tmp_path, "--tenant", "a")
    assert [(document["eventtype"], document["tenantid"]) for document in documents] == [
        ("created", "a"),
        ("paid", "a"),
        ("posted", "a"),
    ]
    assert "secret" not in json.dumps(documents)
    assert str(row.pk) not in output
    (started, *documents, _), output = write_snapshot(tmp_path, "--resource", "transaction")
    assert (started["data"]["resources"], len(documents)) == (["transaction"], 2)
    assert f"had others when published. The transactions include {row.pk}." in output


def test_failed_snapshot_names_its_cause_and_leaves_no_file(topic, configure, tmp_path):
    for path, message in ((tmp_path / "absent" / "file", "No such file"), (tmp_path, "regular")):
        with pytest.raises(CommandError, match=message):
            run_command("streaming_snapshot", "--output", path)
    with tenant("acme"):
        Holder.objects.create()
    with disable_streaming():
        unpublished = Holder.objects.create()
    with pytest.raises(CommandError, match=f"{unpublished.pk} has no event, and its tenant"):
        write_snapshot(tmp_path, "--tenant", "acme")
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: 1 / 0)
    with pytest.raises(CommandError, match=f"{topic.first.pk} can't be built: ZeroDivisionError"):
        write_snapshot(tmp_path, "--resource", "transaction")
    configure(STREAMING_OUTBOX=False)
    with pytest.raises(CommandError, match="needs STREAMING_OUTBOX"):
        write_snapshot(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_late_consumer_ends_like_one_from_the_start(kafka_stream, kafka, processes, tmp_path):
    for _ in range(5):
        services.post("@a", "@b", 100)
    Holder.objects.create(crm_id="expired")
    assert flush()
    start_consumer(processes, kafka_stream, "early").wait_for_exit()
    delete_records(kafka, kafka_stream)
    services.post("@a", "@b", 100)
    now = timezone.now().isoformat()
    run_command("streaming_backfill", "--before", now, "--include-updated", "--send")
    assert flush()
    start_consumer(processes, kafka_stream, "early").wait_for_exit()
    handled_events, _ = read_consumer_state("early")
    assert sum(int(amount) for _, _, amount in handled_events.elements()) == 600
    writers, path = start_writers(processes, 1, 2), tmp_path / "snapshot.jsonl.zst"
    processes.start_command("streaming_snapshot", "--output", path, "--workers", 2).wait_for_exit()
    for writer in writers:
        writer.stop()
    run_command("streaming_relay", "--once")

    consumers = [
        start_consumer(processes, kafka_stream, "early"),
        start_consumer(processes, kafka_stream, "later", f"--snapshot {path}"),
    ]
    for consumer in consumers:
        consumer.wait_for_exit()
    transactions, holders = read_consumer_state("later")
    assert (transactions, holders) == read_consumer_state("early")
    assert set(transactions.values()) == {1}
    live_holders = Holder.objects.filter(archived=False)
    assert holders == {str(holder.pk): holder.crm_id for holder in live_holders}


def test_snapshot_does_not_wait_for_event_behind_a_draft(kafka_stream, processes, tmp_path):
    published, path = create_transaction(), tmp_path / "snapshot.jsonl"
    assert flush()
    with unit_of_work():
        row = create_transaction()
        cancel = f"Transaction.objects.filter(pk='{row.pk}').update(status='CANCELED')"
        writer = processes.start_script(f"with transaction.atomic(): {cancel}")
        wait_until(lambda: OutboxEvent.objects.count() == 2)
        processes.start_command("streaming_snapshot", "--output", path).wait_for_exit()
        writer.kill()
    run_command("streaming_relay", "--once")

    _, *events, _ = map(json.loads, path.read_text().splitlines())
    assert list(map(summarize_document, events)) == [summarize_event("posted", published)]
    start_consumer(processes, kafka_stream, "later", f"--snapshot {path}").wait_for_exit()
    handled_events, _ = read_consumer_state("later")
    assert sorted((key, subject) for key, subject, _ in handled_events.elements()) == sorted(
        [
            ("transaction.posted", str(published.pk)),
            ("transaction.posted", str(row.pk)),
            ("transaction.canceled", str(row.pk)),
        ]
    )


@pytest.mark.parametrize("write_context", [nullcontext, suppress])
def test_snapshot_invents_no_event_for_row_that_changes_after_it_is_read(
    kafka_stream, tmp_path, monkeypatch, write_context
):
    row, read_rows = create_transaction(), TrackedTable.read_rows

    def read_and_cancel(table, keys):
        rows = read_rows(table, keys)
        with write_context(), transaction.atomic():
            Transaction.objects.update(status="CANCELED")
        return rows

    monkeypatch.setattr(TrackedTable, "read_rows", read_and_cancel)
    (_, *events, _), _ = write_snapshot(tmp_path, "--resource", "transaction")
    assert list(map(summarize_document, events)) == [summarize_event("posted", row)]


def test_snapshot_state_supersedes_all_drafts_but_the_last(kafka_stream, track, tmp_path):
    track(Invoice, "invoice", fields={"note": "note", "tags": "tags__name"})
    Invoice.objects.create(note="created")
    assert flush()
    path = tmp_path / "snapshot.jsonl"
    with unit_of_work():
        Invoice.objects.update(note="older")
        Invoice.objects.update(note="newer")
        run_command("streaming_snapshot", "--output", path)
    assert flush()

    _, state, _ = map(json.loads, path.read_text().splitlines())
    applied_notes = [
        record.data["note"]
        for record in kafka_stream.read()
        if record.headers["ce-sequence"] > state["sequence"]
    ]
    assert (state["data"]["note"], applied_notes) == ("newer", ["newer"])


def test_snapshot_omits_event_that_a_restore_undid(kafka_stream, tmp_path):
    undone = create_transaction(amount=10)
    key = undone.pk
    assert flush()
    write_by_sql(undone)
    create_transaction(pk=key, amount=20)

    (_, *events, _), output = write_snapshot(tmp_path)
    assert [(event["id"], event["data"]["amount"]) for event in events] == [
        (kafka_stream.read()[1].id, "20")
    ]
    assert str(key) in output
