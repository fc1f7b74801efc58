"""Upgrading from earlier releases, whose own code writes the rows."""

import signal
import subprocess
import time
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from django.core.management import call_command
from django.core.signals import request_finished, request_started
from django.db import transaction
from django.db.models import F

from midaz_streaming import publish
from midaz_streaming.models import EntryKind, EventLogCheckpoint, EventLogEntry
from testproject.ledger.models import Position, Transaction
from tests import wire
from tests.apps.shop.models import Effect
from tests.conftest import require_programs, use_database
from tests.integration.outbox.support import group_by_subject, outbox, publish_orders
from tests.processes import ROOT, Processes
from tests.servers import MissingProgramError, wait_until
from tests.servers.base import find_program
from tests.support import create_transaction, run_command, summarize_event

pytestmark = pytest.mark.slow
# The commits of releases 0.1.1 and 0.2.0.
FORMAT_1, FORMAT_2 = "6e72a6c", "c81a01f"
VENDORS = ("postgresql", "mysql", "mariadb", "sqlite")


@pytest.fixture(scope="session")
def extract_release(tmp_path_factory):
    @cache
    def extract_commit(commit):
        directory = tmp_path_factory.mktemp("release")
        with require_programs():
            archive = [find_program("git", "git"), "archive", commit]
            archived = subprocess.run(archive, cwd=ROOT, capture_output=True)
            if archived.returncode:
                raise MissingProgramError(f"Commit {commit} was not found: clone the whole history")
        subprocess.run(["tar", "-x", "-C", directory], input=archived.stdout, check=True)
        return directory

    return extract_commit


@pytest.fixture(params=VENDORS)
def empty_database(request, tmp_path, django_db_blocker):
    """A database with no tables, as `default`."""
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/db.sqlite3"
    else:
        url = request.getfixturevalue(request.param).create("upgraded")
    with django_db_blocker.unblock(), use_database("default", url):
        yield url


@pytest.fixture
def start_released_job(empty_database, extract_release, stream, kafka):
    """Starts a function of `released.py` with the code of a commit."""
    kafka.create_topic(stream.topic)
    script = Path(__file__).with_name("released.py")
    with Processes(DATABASE_URL=empty_database, **stream.settings) as processes:
        yield lambda commit, name, **env: processes.start_python(
            "-P", script, name, PYTHONPATH=extract_release(commit), **env
        )


def run_migrations():
    for app in ("midaz_streaming", "ledger", "shop"):
        call_command("migrate", app, verbosity=0, skip_checks=False)


def group_orders(records):
    return group_by_subject(
        item for item in wire.deduplicate_records(records) if item.summary[0] == "placed"
    )


def summarize_lifecycle(records):
    return [
        item.summary for item in wire.deduplicate_records(records) if item.summary[0] != "placed"
    ]


@pytest.mark.parametrize(
    ("commit", "empty_database"),
    [(FORMAT_1, vendor) for vendor in VENDORS] + [(FORMAT_2, "postgresql"), (FORMAT_2, "mariadb")],
    indirect=["empty_database"],
)
def test_released_rows_are_delivered_in_order_before_new_ones(
    start_released_job, commit, stream, configure
):
    start_released_job(commit, "write_unsent_rows").wait_for_exit(-signal.SIGKILL)
    stored = {key: bytes(body) for key, body in outbox.values_list("event_id", "body")}
    assert len(stored) == 16
    configure(**stream.settings)
    run_migrations()
    for subject in ("waiting", "leased", "refused", "tenant"):
        publish("order.placed", {"n": 3}, subject=subject)
    waiting, unhooked = (Transaction.objects.get(description=item) for item in ("waiting", "hook"))
    with transaction.atomic():
        Transaction.objects.filter(pk=waiting.pk).update(status="CANCELED")
        reversal = create_transaction(parent_transaction=unhooked)
    assert "3 parked" in run_command("streaming_relay", "--once")
    records = stream.read()
    assert group_orders(records) == {"waiting": [0, 1, 2, 3], "leased": [0, 1, 2, 3]}
    assert summarize_lifecycle(records) == [
        summarize_event("posted", waiting),
        summarize_event("reverted", waiting.reversals.get()),
        summarize_event("canceled", waiting),
    ]
    run_command("streaming_requeue", "--tenant", "default")
    wait_until(lambda: not outbox.exists())
    records = stream.read()
    assert list(group_orders(records).values()) == [[0, 1, 2, 3]] * 4
    assert summarize_lifecycle(records)[3:] == [
        summarize_event("posted", unhooked),
        summarize_event("canceled", unhooked),
        summarize_event("reverted", reversal),
    ]
    assert len(records) == 22
    assert stored.items() <= {record.id: record.value for record in records}.items()
    assert {str(entry.event_id) for entry in EventLogEntry.objects.all()} == {
        record.id for record in records
    }
    assert all("ce-sequence" in record.headers for record in records)


@pytest.mark.parametrize("empty_database", ["postgresql", "sqlite"], indirect=True)
def test_format_2_draft_is_sent_and_discard_is_copied(start_released_job, stream, configure):
    start_released_job(FORMAT_2, "write_draft_and_discard").wait_for_exit(-signal.SIGKILL)
    configure(**stream.settings)
    run_migrations()
    discard = EventLogEntry.objects.get()
    assert (discard.kind, discard.event_key, discard.source) == (
        EntryKind.DISCARDED,
        "order.placed",
        stream.source,
    )
    assert (discard.subject, discard.tenant) == ("discarded \N{EURO SIGN}", "")
    assert (discard.actor, discard.reason) == ("maria", "tenant")
    assert abs(discard.logged_at / 1000 - time.time()) < 120
    assert EventLogCheckpoint.objects.filter(topic="").exists()
    outbox.update(created=F("created") - 20_000)  # Its writer has been dead for that long.
    run_command("streaming_relay", "--once")
    [record] = stream.read()
    assert len(record.data["operations"]) == 1


@pytest.mark.parametrize("empty_database", ["sqlite"], indirect=True)
def test_migration_of_unused_outbox_adds_no_checkpoint(empty_database):
    run_migrations()
    assert not EventLogCheckpoint.objects.exists()
    assert not outbox.exists()


def test_format_2_process_keeps_writing_after_migrate(start_released_job, stream, configure):
    def increment_counter():
        with transaction.atomic():
            Position.objects.update(total=F("total") + 1)
            publish_orders([int(Position.objects.get().total)], subject=lambda _: "counter")

    def count_old_transactions():
        assert writer.poll() is None, writer.output
        return Transaction.objects.filter(source=["@old"]).count()

    writer = start_released_job(FORMAT_2, "write_continuously")
    wait_until(lambda: writer.poll() is not None or stream.read(), 90)
    configure(**stream.settings)
    run_migrations()
    target_count, request_rows = count_old_transactions() + 12, []
    while count_old_transactions() < target_count:
        increment_counter()
        request_started.send(None)
        request_rows.append(create_transaction())
        time.sleep(0.1)
        request_rows[-1].operations.create(type="DEBIT", amount=1)
        request_finished.send(None)
    with transaction.atomic():
        Position.objects.update(total=F("total"))
        last = int(Position.objects.get().total)
        Position.objects.all().delete()
    writer.wait_for_exit()
    run_command("streaming_relay", "--once")
    records = stream.read()
    assert group_orders(records) == {"counter": list(range(1, last + 1))}
    assert Counter(summarize_lifecycle(records)) == Counter(
        summarize_event("reverted" if row.parent_transaction_id else "posted", row)
        for row in Transaction.objects.all()
    )
    new = {summarize_event("posted", row) for row in request_rows}
    assert {len(item.data["operations"]) for item in records if item.summary in new} == {1}


def test_format_1_inbox_records_still_deduplicate(start_released_job, empty_database, stream):
    consuming = {
        "STREAMING_CONSUMER_GROUP": stream.source,
        "STREAMING_CONSUMER_APPS": stream.source,
    }
    wire.write_records(
        stream.address, [wire.build_midaz_record(stream.source, "job.done", n) for n in range(4)]
    )
    start_released_job(FORMAT_1, "consume_events", **consuming).wait_for_exit()
    assert Effect.objects.count() == 4
    run_migrations()
    again = [("job.done", 0), ("job.done", 4), ("bulk.item", 2), ("bulk.item", 3), ("bulk.item", 5)]
    wire.write_records(
        stream.address, [wire.build_midaz_record(stream.source, key, n) for key, n in again]
    )
    with Processes(DATABASE_URL=empty_database, **stream.settings, **consuming) as new:
        new.start_command("streaming_consume", "--idle-exit", "0.5").wait_for_exit()
    assert sorted(item.name.split()[2] for item in Effect.objects.all()) == list("012345")
