"""A project that published events before it had the event log."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import call_command
from django.db.models import F

from midaz_streaming import flush, tenant
from midaz_streaming.models import EventLogEntry
from testproject.ledger import services
from testproject.ledger.models import Holder, Transaction
from tests import wire
from tests.apps.shop.models import Company
from tests.conftest import use_database
from tests.integration.audit.support import (
    delete_records,
    disable_streaming,
    list_findings,
    list_ids,
    read_repair_records,
    run_audit,
    simulate_upgrade,
    write_by_sql,
)
from tests.integration.mapping import conftest as mapping_fixtures
from tests.integration.outbox import test_upgrade as outbox_upgrade
from tests.processes import Processes
from tests.servers import wait_until
from tests.support import create_transaction, run_command

pytestmark = pytest.mark.slow
track = mapping_fixtures.track
extract_release = outbox_upgrade.extract_release

RELEASED_WRITER = """
import os, signal, threading
import midaz_streaming
from django.core.management import call_command
from testproject.ledger.models import Holder
assert midaz_streaming.__file__.startswith(os.environ["PYTHONPATH"])
for app in ("midaz_streaming", "ledger"):
    call_command("migrate", app, verbosity=0, skip_checks=True)
stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())
while not stop.wait(0.05):
    services.revert(services.post("@a", "@b", 1).pk)
    Transaction.objects.filter(pk=services.post("@a", "@b", 2).pk).update(status="CANCELED")
    Holder.objects.filter(pk=Holder.objects.create().pk).update(crm_id="new")
    flush()
    print("written")
"""


def test_rolling_upgrade_fills_log_and_publishes_nothing_twice(
    postgresql, kafka, stream, configure, extract_release, django_db_blocker
):
    release_directory = extract_release(outbox_upgrade.FORMAT_2)
    url = postgresql.create("audit_upgrade")
    kafka.create_topic(stream.topic)
    with (
        django_db_blocker.unblock(),
        use_database("default", url),
        Processes(DATABASE_URL=url, PYTHONPATH=release_directory, **stream.settings) as processes,
    ):
        old_writer = processes.start_script(RELEASED_WRITER, PYTHONSAFEPATH=1)
        wait_until(lambda: old_writer.output.count("written") > 3 or old_writer.poll(), 60)
        assert old_writer.poll() is None, old_writer.output
        call_command("migrate", run_syncdb=True, verbosity=0)
        configure(**stream.settings)
        for _ in range(3):
            services.post("@a", "@b", 3)
            assert list_findings("--repair") == {}
        assert "Sent 0." in run_command("streaming_backfill", "--send")
        old_writer.stop()

        # Any process that polls the outbox imports the rest.
        last_id = [record.id for record in stream.read() if "ce-sequence" not in record.headers][-1]
        with Processes(DATABASE_URL=url, **stream.settings) as new_processes:
            new_processes.start_command("streaming_relay")
            wait_until(EventLogEntry.objects.filter(pk=last_id).exists, 60)
        records = wire.deduplicate_records(stream.read())
        assert EventLogEntry.objects.count() == len(records)
        assert set(Counter(record.summary for record in records).values()) == {1}

        delete_records(kafka, stream)
        assert list_findings("--repair") == {}
        backfill = "streaming_backfill", "--before", "2100-01-01", "--include-updated", "--send"
        assert "Sent 0." in run_command(*backfill)
        holder = Holder.objects.earliest("created_at")
        write_by_sql(holder)
        assert list_findings("--repair") == {"orphan": list_ids(holder)}
        assert [record.summary for record in stream.read()] == [("deleted", str(holder.pk))]


def test_rows_whose_events_expired_before_the_upgrade_are_unknown(topic, kafka):
    holder, settled = Holder.objects.create(), services.post("@a", "@b", 5)
    ahead = services.post("@a", "@b", 5)
    Transaction.objects.filter(pk=ahead.pk).update(
        created_at=F("created_at") + timedelta(minutes=5)
    )
    assert flush()
    Holder.objects.update(crm_id="new")
    Transaction.objects.filter(pk=settled.pk).update(status="CANCELED")
    delete_records(kafka, topic, up_to=4)
    simulate_upgrade()
    with disable_streaming():
        recent = create_transaction()
        Transaction.objects.filter(pk=recent.pk).update(
            created_at=datetime.now(UTC) + timedelta(hours=2)
        )
    write_by_sql(settled, status="APPROVED")
    assert list_findings("--repair") == {
        "missing": list_ids(recent),
        "stale": list_ids(settled),
        "unknown": list_ids(topic.first, ahead),
    }
    report = run_audit()
    assert not report["log_complete"]
    assert holder.created_at < datetime.fromisoformat(report["sees_back_to"]) < datetime.now(UTC)
    assert "can see back to 20" in run_command("streaming_audit")
    assert "Left out 2 rows " in run_command("streaming_backfill", "--send")
    assert len(read_repair_records(topic)) == 2


def test_partition_emptied_before_the_upgrade_causes_no_repair(kafka, kafka_stream):
    kafka.create_topic(kafka_stream.topic, 8)
    create_transaction()
    with tenant("idle"):
        idle = Holder.objects.create()
    assert flush()
    partitions = {record.key: record.partition for record in kafka_stream.read()}
    assert len(set(partitions.values())) == 2
    delete_records(kafka, kafka_stream, partitions[b"idle"])
    simulate_upgrade()
    assert list_findings("--repair") == {"unknown": list_ids(idle)}
    assert read_repair_records(kafka_stream) == []


def test_row_of_unknown_age_is_unknown_until_backfilled_on_a_whole_topic(topic, track):
    track(Company, "company", fields={"email": "email"})
    with disable_streaming():
        unpublished = Company.objects.create()
    simulate_upgrade()
    assert "Map createdAt" in run_audit()["notes"][0]
    assert list_findings("--repair") == {"unknown": list_ids(unpublished)}
    assert "Sent 1." in run_command("streaming_backfill", "--send")
    assert list_findings() == {}
